import json

from hypothesis import given, settings
from hypothesis import strategies as st

from steerq import transcript
from tests.transcript.parts import steer, text

quick = settings(derandomize=True, deadline=None, database=None)
layouts = st.lists(st.booleans(), max_size=12)


def response(layout):
    return [steer(f"s{at}", at) if steers else text(f"t{at}") for at, steers in enumerate(layout)]


def only(kind, parts):
    return [part for part in parts if part["type"] == kind]


def test_live_reloaded_and_shared_views_of_a_real_run_agree(sq, session_id):
    chat = sq.session(session_id)
    chat.configure(pool="")
    chat.enqueue("The turn")
    stored = [text("one")]
    with chat.watch() as events:
        with chat.run(take_turn=True) as run:
            chat.steer("A", attachments=["https://example.com/plan.png"])
            chat.steer("B")
            for each in run.pull():
                run.ack(each, index=transcript.append_steer(stored, each))
            stored.append(text("two"))
            chat.steer("Pulled, and never injected")
            run.pull()
        live = only("text", stored)
        for event in events:
            live = transcript.splice(live, event.messages)
            if event.kind == "run_ended":
                break

    recorded = chat.messages(run_id=run.id)
    assert [part.get("steer") or part["text"] for part in stored] == ["one", "A", "B", "two"]
    assert stored[1]["attachments"][0]["uri"] == "https://example.com/plan.png"
    assert live == stored
    assert transcript.splice(json.loads(json.dumps(stored)), recorded) == stored
    assert transcript.splice(only("text", stored), recorded) == stored


def test_a_redelivered_steer_keeps_its_first_place(sq, session_id):
    chat, parts = sq.session(session_id), [text("one")]
    with chat.run() as run:
        chat.steer("A")
        [first] = run.pull()
        transcript.append_steer(parts, first)
        parts.append(text("two"))
        run.release(first)
        [again] = run.pull()
        assert (again.attempt, transcript.append_steer(parts, again)) == (2, 1)
        run.ack(again)
    assert [part["type"] for part in parts] == ["text", "steer", "text"]


def test_steers_acknowledged_without_an_index_go_last_in_order(sq, session_id):
    chat = sq.session(session_id)
    with chat.run() as run:
        chat.steer("A")
        chat.steer("B")
        run.ack(run.pull())
    parts = transcript.splice([text("one")], chat.messages())
    assert [part.get("steer") for part in parts] == [None, "A", "B"]
    assert transcript.splice(parts, chat.messages()) == parts


@quick
@given(layouts, st.randoms())
def test_steers_find_their_places_in_any_order_and_however_often(layout, random):
    whole = response(layout)
    arrivals = only("steer", whole) * 2
    random.shuffle(arrivals)
    parts = only("text", whole)
    for each in arrivals:
        parts = transcript.splice(parts, [each])
    assert parts == whole


@quick
@given(layouts)
def test_a_steer_that_outruns_the_text_moves_to_its_place(layout):
    whole = response(layout)
    parts = transcript.splice([], only("steer", whole))
    for each in only("text", whole):
        parts = transcript.splice([*parts, each], [])
    assert parts == whole


def test_splicing_changes_neither_its_input_nor_a_bare_steer_part():
    parts = [text("one"), {"type": "steer", "steer": "bare"}, text("two")]
    assert transcript.splice(parts, [steer("A", 3)]) == [*parts, steer("A", 3)]
    assert len(parts) == 3


@quick
@given(layouts, layouts)
def test_the_offset_places_a_frameworks_parts_around_steers_after_a_resume(before, after):
    whole = response(before + after)
    offset = transcript.IndexOffset(base=len(before))
    for part in only("steer", whole) * 2:
        offset.add_steer(part["index"])
    produced = only("text", whole[len(before) :])
    assert [whole[offset(index)] for index in range(len(produced))] == produced


def test_the_offset_moves_only_later_parts():
    offset = transcript.IndexOffset()
    offset.add_steer(2)
    assert [offset(index) for index in range(4)] == [0, 1, 3, 4]
