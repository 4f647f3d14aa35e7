import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    before_model,
)
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from steerq.integrations.langchain import SteeringMiddleware, run_agent
from tests.integrations.rig_langchain import Scripted, tool
from tests.integrations.script import Gate, Script, call, say

with_rig = pytest.mark.parametrize("rig", ["langchain", "langchain_sync"], indirect=True)


def build(rig, *middleware, **options):
    slow = tool("slow", rig.slow.block, rig.slow.hold)
    return create_agent(Scripted(script=rig.script), [slow], middleware=middleware, **options)


@with_rig
async def test_other_middleware_sees_a_steer_before_the_model_does(rig):
    rig.middleware, rig.durable = [PIIMiddleware("email", strategy="redact")], False
    work = await rig.start(call("slow"), say("Done"))
    await rig.slow.reached()
    steer = await rig.steer("Mail a@example.com")
    rig.slow.open()

    assert await work == 1
    assert rig.sent[1][3:] == ["user: Mail [REDACTED_EMAIL]"]
    assert await rig.state(steer) == "delivered"
    rig.rewritten.add(steer.id)


@with_rig
async def test_a_steer_that_middleware_keeps_removing_is_rejected(rig):
    @before_model
    def censor(state, _):
        return {"messages": [RemoveMessage(m.id) for m in state["messages"] if "secret" in m.text]}

    rig.middleware = [censor]
    work = await rig.start(call("slow"), say("Done"), say("Still done"))
    await rig.slow.reached()
    steer = await rig.steer("Print the secret")
    rig.slow.open()

    assert await work == 1
    assert "secret" not in str(rig.sent)
    assert await rig.state(steer) == "failed"


@with_rig
async def test_a_call_limit_that_ends_the_agent_is_not_looped_over_by_a_steer(rig):
    limit = ModelCallLimitMiddleware(run_limit=1, exit_behavior="end")
    rig.agent = lambda: build(rig, SteeringMiddleware(), limit, checkpointer=rig.saver)
    work = await rig.start(call("slow"), say("Done"))
    await rig.slow.reached()
    steer = await rig.steer("Use TypeScript")
    rig.slow.open()

    assert await work == 1
    assert (await rig.stored())[3] == "user: Use TypeScript"
    assert rig.outputs == ["Model call limits exceeded: run limit (1/1)"]
    assert await rig.state(steer) == "delivered"


@with_rig
@pytest.mark.parametrize("durable", [True, False])
async def test_a_preempt_is_not_retried_as_an_error(rig, durable):
    rig.durable, thinking = durable, Gate()
    saver = rig.saver if durable else None
    rig.agent = lambda: build(rig, ModelRetryMiddleware(), SteeringMiddleware(), checkpointer=saver)
    rig.slow.open()
    work = await rig.start(call("slow"), say("Hm", thinking), say("Done"))
    await thinking.reached()
    await rig.steer("No", preempt=True)

    await work
    thinking.open()
    assert rig.sent[2] == ["user: Go", "call: slow", "result: slow", "user: No"]


@with_rig
@pytest.mark.parametrize("stopped", [False, True])
async def test_in_a_larger_graph_a_steer_is_saved_once_the_agent_returns(rig, stopped):
    graph = StateGraph(MessagesState).add_node("agent", build(rig, SteeringMiddleware()))
    rig.agent = lambda: graph.add_edge(START, "agent").compile(checkpointer=rig.saver)
    answering = Gate()
    work = await rig.start(call("slow"), say("Done", answering))
    await rig.slow.reached()
    steer = await rig.steer("Use TypeScript")
    rig.slow.open()
    await answering.reached()
    assert rig.sent[1][-1] == "user: Use TypeScript"
    assert await rig.state(steer) == "injected"
    if stopped:
        await rig.chat.stop()
        await rig.told_of_stop()
    answering.open()

    await work
    assert await rig.state(steer) == ("queued" if stopped else "delivered")


async def test_a_tools_own_interrupt_is_answered_with_a_command(asq, session_id):
    script = Script(call("ask"), say("Done"))
    agent = create_agent(
        Scripted(script=script),
        [tool("ask", lambda: interrupt("Which colour?"))],
        middleware=[SteeringMiddleware()],
        checkpointer=InMemorySaver(),
    )
    async with asq.session(session_id).run() as run:
        result = await run_agent(run, agent, {"messages": "Paint it"})
        assert (run.paused, result["__interrupt__"][0].value) == (True, "Which colour?")
        await run.resume()
        result = await run_agent(run, agent, Command(resume="Blue"))
    assert [each.text for each in result["messages"]] == ["Paint it", "", "Blue", "Done"]
    assert run.outcome == "completed"


async def test_an_agent_without_the_middleware_is_refused(asq, session_id):
    async with asq.session(session_id).run() as run:
        with pytest.raises(ValueError, match=r"middleware=\[SteeringMiddleware"):
            await run_agent(run, create_agent(Scripted(script=Script())))
