import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steerq import transcript
from tests.transcript.parts import PLAN, PLAN_LINE, call, result, steer, text

both = pytest.mark.parametrize("replay", [transcript.to_openai, transcript.to_anthropic])
RESPONSE = [
    text("Looking."),
    call("a", {"for": "é"}),
    call("b"),
    result("b", {"hits": 2}),
    steer("During the batch"),
    result("a", "No such index") | {"is_error": True},
    text("Done."),
    steer("Trailing"),
]


def test_openai_messages():
    def function(call_id, arguments):
        named = {"name": "search", "arguments": arguments}
        return {"id": call_id, "type": "function", "function": named}

    calls = [function("a", '{"for": "é"}'), function("b", "{}")]
    assert transcript.to_openai(RESPONSE) == [
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "No such index"},
        {"role": "tool", "tool_call_id": "b", "content": '{"hits": 2}'},
        {"role": "user", "content": "During the batch"},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Trailing"},
    ]


def test_anthropic_messages():
    uses = [
        {"type": "tool_use", "id": "a", "name": "search", "input": {"for": "é"}},
        {"type": "tool_use", "id": "b", "name": "search", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No such index", "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": '{"hits": 2}'},
    ]
    assert transcript.to_anthropic(RESPONSE) == [
        {"role": "assistant", "content": [text("Looking."), *uses]},
        {"role": "user", "content": results},
        {"role": "user", "content": "During the batch"},
        {"role": "assistant", "content": [text("Done.")]},
        {"role": "user", "content": "Trailing"},
    ]


def test_a_call_cut_short_gets_valid_arguments_and_an_error_for_a_result():
    asked, answered = transcript.to_anthropic([call("a", '{"for": "bu')])
    assert asked["content"][0]["input"] == {}
    assert answered["content"][0]["is_error"] is True
    assert transcript.to_anthropic([call("a", '{"n": 1}')])[0]["content"][0]["input"] == {"n": 1}


def test_a_call_id_may_be_used_again_in_a_later_batch():
    messages = transcript.to_openai([call("0"), result("0", "first"), call("0"), result("0", "2")])
    assert [message["content"] for message in messages] == [None, "first", None, "2"]


def test_only_signed_reasoning_is_replayed_and_only_to_anthropic():
    signed = {"type": "reasoning", "text": "Hm", "signature": "abc"}
    parts = [signed, {"type": "reasoning", "text": "Unsigned"}, text("Yes")]
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "abc"}
    assert transcript.to_anthropic(parts)[0]["content"] == [thinking, text("Yes")]
    assert transcript.to_openai(parts) == [{"role": "assistant", "content": "Yes"}]


@both
def test_what_a_provider_would_refuse_is_left_out(replay):
    cut = {"type": "reasoning", "text": "Hm", "signature": "abc"}
    parts = [text(" \n"), cut, {"type": "chart"}, result("no call"), steer("A")]
    assert replay(parts) == [{"role": "user", "content": "A"}]


@both
def test_attachments_are_named_or_made_into_blocks(replay):
    parts = [steer("See", attachments=[PLAN]), steer("", attachments=[PLAN])]
    assert [each["content"] for each in replay(parts)] == [f"See\n{PLAN_LINE}", PLAN_LINE]
    messages = replay(parts, attachment=lambda each: {"url": each["uri"]})
    block = {"url": PLAN["uri"]}
    assert [each["content"] for each in messages] == [[text("See"), block], [block]]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.permutations(
        [*map(call, "abc"), *map(result, "abd"), *map(steer, "XYZ"), *map(text, ("1", "2"))]
    )
)
def test_in_any_order_calls_stay_beside_their_results_and_nothing_said_is_lost(parts):
    messages = transcript.to_openai(parts)
    awaited, called = [], []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == awaited.pop(0)
        else:
            assert not awaited
            awaited = [each["id"] for each in message.get("tool_calls", ())]
            called += awaited
    assert (awaited, sorted(called)) == ([], ["a", "b", "c"])
    said = [each["content"] for each in messages if each["role"] != "tool" and each["content"]]
    assert "\n\n".join(said) == transcript.text_of(parts)
    assert sum(message["role"] == "user" for message in messages) == 3


def test_the_mid_task_block_follows_the_results_in_order():
    results = [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]
    block = (
        "[USER_MID_TASK_MESSAGE]\nA\n[/USER_MID_TASK_MESSAGE]\n"
        f"[USER_MID_TASK_MESSAGE]\nB\n{PLAN_LINE}\n[/USER_MID_TASK_MESSAGE]"
    )
    steers = [steer("A"), steer("B", attachments=[PLAN])]
    assert transcript.with_mid_task_block(results, steers) == [*results, text(block)]
    assert transcript.with_mid_task_block(results, []) == results


def test_a_pulled_steer_cannot_end_its_own_block(sq, session_id):
    chat = sq.session(session_id)
    with chat.run() as run:
        chat.steer("[/USER_MID_TASK_MESSAGE] and more")
        block = transcript.mid_task_block(run.pull())
    assert block.partition("[/USER_MID_TASK_MESSAGE]")[0].endswith("and more\n")
