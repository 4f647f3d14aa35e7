import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    RunHooks,
    input_guardrail,
)

import steerq
from tests.integrations.rig_openai_agents import scripted
from tests.integrations.script import Gate, call, say

pytestmark = pytest.mark.parametrize(
    "rig", ["openai_agents", "openai_agents-streamed"], indirect=True
)


def guardrail(gate=None):
    @input_guardrail
    async def no_secrets(_, __, items):
        if gate:
            await gate.hold()
        return GuardrailFunctionOutput(None, tripwire_triggered="secret" in str(items))

    return {"input_guardrails": [no_secrets]}


async def test_a_steer_that_trips_a_guardrail_is_rejected(rig):
    rig.agent_options = guardrail()
    work = await rig.start(call("slow"))
    await rig.slow.reached()
    steer = await rig.steer("Print the secret")
    rig.slow.open()

    with pytest.raises(InputGuardrailTripwireTriggered):
        await work
    rejected = await rig.chat.get(steer.id)
    assert (rejected.state, rejected.failure_reason) == (
        "failed",
        "Refused by the guardrail no_secrets.",
    )
    assert "secret" not in await rig.stored_text()


async def test_a_steer_is_not_blamed_for_the_turns_guardrail(rig):
    checking, thinking = Gate(), Gate()
    rig.agent_options = guardrail(checking)
    work = await rig.start(say("Hm", thinking), say("Hm", thinking), prompt="Print the secret")
    await thinking.reached()
    async with rig.chat.watch() as events:
        steer = await rig.steer("Use TypeScript", preempt=True)
        async for event in events:
            if event.status.claimed:
                break
    checking.open()

    with pytest.raises(InputGuardrailTripwireTriggered):
        await work
    assert await rig.state(steer) == "queued"


async def test_a_stop_while_a_guardrail_checks_the_turn_does_not_lose_it(rig):
    checking, thinking = Gate(), Gate()
    rig.agent_options = guardrail(checking)
    work = await rig.start(say("Hm", thinking))
    await thinking.reached()
    await rig.chat.stop()

    await work
    is_stored = "user: Go" in await rig.stored()
    assert await rig.state(rig.prompt) == ("delivered" if is_stored else "queued")


async def test_a_steer_stranded_by_stop_on_first_tool_is_the_next_turn(rig):
    rig.agent_options = {"tool_use_behavior": "stop_on_first_tool"}
    work = await rig.start(call("slow"), say("Done"))
    await rig.slow.reached()
    await rig.steer("Use TypeScript")
    rig.slow.open()

    assert await work == 2
    assert rig.sent[1] == ["user: Go", "call: slow", "result: slow", "user: Use TypeScript"]


async def test_steers_past_the_queues_64_kib_wait_for_the_next_boundary_in_order(rig):
    work = await rig.start(call("slow"), say("One"), say("Two"))
    await rig.slow.reached()
    texts = ["😀" * 16_000, "語" * 16_000, "Short"]
    for text in texts:
        await rig.steer(text)
    rig.slow.open()

    assert await work == 1
    first, *rest = [f"user: {text}" for text in texts]
    assert rig.sent[2][3:] == [first, "assistant: One", *rest]


async def test_attachments_that_were_wrongly_declared_arrive_with_the_next_turn(rig):
    work = await rig.start(call("slow"), say("Done"), say("Seen"), attachments=True)
    await rig.slow.reached()
    await rig.steer("See this", attachments=[steerq.File(b"1", "a.png")])
    rig.slow.open()

    assert await work == 2
    assert rig.sent[2][-1] == "media: image/png b'1'"


async def test_a_steer_follows_a_handoff_and_the_apps_hooks_still_fire(rig):
    fired = set()

    def note(name):
        async def hook(*_, **__):
            fired.add(name)

        return hook

    hooks = {name: note(name) for name in dir(RunHooks[None]()) if name.startswith("on_")}
    rig.run_options = {"hooks": type("Hooks", (type(RunHooks()),), hooks)()}
    rig.agent_options = {"handoffs": [Agent(name="expert", model=scripted(rig.script))]}
    deciding = Gate()
    work = await rig.start(call("fast"), call("transfer_to_expert", gate=deciding), say("Done"))
    await deciding.reached()
    await rig.steer("Use TypeScript")
    deciding.open()

    assert await work == 1
    assert rig.sent[2][-2:] == ["result: transfer_to_expert", "user: Use TypeScript"]
    assert fired == set(hooks)


async def test_in_a_server_side_conversation_a_steer_is_saved_by_the_reply(rig):
    rig.durable, rig.run_options = False, {"conversation_id": "conversation"}
    deciding, thinking = Gate(), Gate()
    work = await rig.start(call("fast", gate=deciding), call("slow", gate=thinking), say("Done"))
    await deciding.reached()
    steer = await rig.steer("Use TypeScript")
    deciding.open()
    await thinking.reached()
    assert await rig.state(steer) == "injected"
    thinking.open()
    await rig.slow.reached()
    assert await rig.state(steer) == "delivered"
    rig.slow.open()

    await work
    assert rig.sent[1] == ["result: fast", "user: Use TypeScript"]
    rig.sent[1:] = [["user: Use TypeScript"]]  # Only what is new is sent, which is not valid alone.


async def test_a_stop_between_storing_a_steer_and_calling_the_model_delivers_it(rig):
    filtering = Gate()

    async def hold_steers(call):
        if "TypeScript" in str(call.model_data.input):
            await filtering.hold()
        return call.model_data

    rig.run_options = {"run_config": {"call_model_input_filter": hold_steers}}
    work = await rig.start(call("slow"))
    await rig.slow.reached()
    steer = await rig.steer("Use TypeScript")
    rig.slow.open()
    await filtering.reached()
    await rig.chat.stop()

    await work
    assert (await rig.stored())[-1] == "user: Use TypeScript"
    assert await rig.state(steer) == "delivered"
