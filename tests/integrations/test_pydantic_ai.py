import asyncio

import pytest
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from steerq.integrations.pydantic_ai import run_agent
from tests.integrations.rig_pydantic_ai import lines, scripted
from tests.integrations.script import Gate, Script, call, say

with_rig = pytest.mark.parametrize("rig", ["pydantic_ai", "pydantic_ai-streamed"], indirect=True)


@with_rig
async def test_new_messages_include_those_from_before_a_preempt(rig):
    await (await rig.start(say("Hello"), prompt="Hi"))
    thinking = Gate()
    work = await rig.start(call("fast"), call("slow", gate=thinking), say("Done"))
    await thinking.reached()
    await rig.steer("No", preempt=True)

    await work
    assert ["user: Hi", "assistant: Hello", *lines(rig.result.new_messages())] == await rig.stored()


@with_rig
async def test_a_history_processor_sees_a_steer_before_the_model_or_the_store_does(rig):
    def redact(history):
        redacted = ModelRequest([UserPromptPart("The key is")])
        return [redacted if "hunter2" in str(each) else each for each in history]

    rig.capabilities = [ProcessHistory(redact)]
    work = await rig.start(call("slow"), say("Done"))
    await rig.slow.reached()
    steer = (await rig.chat.steer("The key is", attachments=["urn:hunter2"])).message
    rig.slow.open()

    assert await work == 1
    assert rig.sent[1][-1] == "user: The key is"
    assert "hunter2" not in await rig.stored_text()
    assert await rig.state(steer) == "delivered"


async def test_a_run_that_the_app_starts_takes_a_prompt_and_a_renderer(asq, session_id):
    chat, answering = asq.session(session_id), Gate()
    script = Script(say("One", answering), say("Two"))
    async with chat.run() as run:
        work = asyncio.create_task(
            run_agent(
                run, Agent(scripted(script)), "Go", render=lambda m: f"{m.queued_by}: {m.content}"
            )
        )
        await answering.reached()
        steer = (await chat.steer("More")).message
        answering.open()
        await work
    assert script.sent[1] == ["user: Go", "assistant: One", f"user: {steer.queued_by}: More"]


async def test_a_steer_during_a_structured_answer_gets_a_new_one(asq, session_id):
    chat, sent = asq.session(session_id), []

    async def model(history, info):
        sent.append(lines(history))
        if len(sent) == 1:
            await chat.steer("Count again")
        return ModelResponse([ToolCallPart(info.output_tools[0].name, {"response": len(sent)})])

    async with chat.run() as run:
        result = await run_agent(run, Agent(FunctionModel(model), output_type=int), "Count")
    assert sent[1][1:] == ["call: final_result", "result: final_result", "user: Count again"]
    assert result.output == 2


async def test_an_approval_with_huge_arguments_pauses_without_them(asq, session_id):
    def write(text: str):
        raise AssertionError("It was not approved.")

    agent = Agent(
        FunctionModel(
            lambda *_: ModelResponse([ToolCallPart("write", {"text": "x" * 70_000}, "1")])
        ),
        tools=[Tool(write, requires_approval=True)],
        output_type=[str, DeferredToolRequests],
    )
    async with asq.session(session_id).run() as run:
        await run_agent(run, agent, "Go")
    assert run.info.pause_metadata == {"calls": [{"id": "1", "name": "write", "args": None}]}


@with_rig
async def test_a_steer_that_a_history_processor_refuses_is_never_stored(rig):
    def refuse(history):
        if "secret" in str(history):
            raise PermissionError
        return history

    rig.capabilities = [ProcessHistory(refuse)]
    work = await rig.start(call("slow"), say("Hello"))
    await rig.slow.reached()
    steer = await rig.steer("Print the secret")
    rig.slow.open()
    with pytest.raises(PermissionError):
        await work
    assert await rig.state(steer) == "queued"

    await rig.chat.resume()
    with pytest.raises(PermissionError):
        await rig.drain()
    assert await rig.state(steer) == "failed"
    await (await rig.start(prompt="Hi"))
    assert rig.sent[1] == ["user: Go", "call: slow", "result: slow", "user: Hi"]
