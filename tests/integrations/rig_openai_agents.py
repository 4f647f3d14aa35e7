import base64
from dataclasses import dataclass

from agents import Agent, RunState, SQLiteSession, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from steerq.integrations.openai_agents import run_agent, steerable
from tests.integrations.rig import Rig
from tests.integrations.script import ModelDown, tool_of


def lines(history):
    return [line for item in history for line in _lines(item)]


def _lines(item):
    match item:
        case {"type": "function_call"}:
            yield f"call: {item['name']}"
        case {"type": "function_call_output"}:
            yield f"result: {tool_of(item['call_id'])}"
        case {"content": str(text)}:
            yield f"{item['role']}: {text}"
        case {"content": parts}:
            for part in parts:
                if "text" in part:
                    yield f"{item['role']}: {part['text']}"
                elif (url := part.get("image_url") or part["file_data"]).startswith("data:"):
                    mime_type, _, data = url.removeprefix("data:").partition(";base64,")
                    yield f"media: {mime_type} {base64.b64decode(data)}"
                else:
                    yield f"media: image/png {url}"


def scripted(script):
    async def respond(request):
        reply, calls = script.answer(lines(request.input))
        if reply.gate:
            await reply.gate.hold()
        if reply.fails:
            raise ModelDown
        items = [function_call(name, {}, call_id=call_id) for name, call_id in calls]
        return items or [assistant_message(reply.text, item_id=f"message-{len(script.sent)}")]

    return ScriptedModel([ModelStep.respond(respond)] * 10)


class OpenAIAgents(Rig):
    carries_ids = False
    carries_attachments = False
    keeps_finished_results = False
    keeps_partial_text = False

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.session = SQLiteSession(self.chat.id)
        self.states = {}
        self.agent_options = {}
        self.run_options = {}

    def handler(self):
        @function_tool
        async def fast():
            return "fast is done"

        @function_tool
        async def slow():
            await self.slow.hold()
            return "slow is done"

        @function_tool(needs_approval=True)
        async def deploy():
            self.deployed += 1
            return "deployed"

        subagent = Agent(name="subagent", model=scripted(self.subagent_script), tools=[slow])
        delegate = subagent.as_tool(
            "delegate", "Looks it up.", parameters=NoArguments, input_builder=lambda _: "Look"
        )
        agent = Agent(
            name="agent",
            model=scripted(self.script),
            tools=[fast, slow, deploy, delegate],
            **self.agent_options,
        )

        async def on_event(event):
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                await self.on_text(event.data.delta)

        @steerable
        async def handle(run):
            self.run = run
            result = await run_agent(
                run,
                agent,
                await RunState.from_string(agent, self.states[run.id]) if run.resumed else None,
                session=self.session if self.durable else None,
                save_state=lambda state: self.states.update({run.id: state.to_string()}),
                on_event=on_event if self.streams else None,
                max_turns=self.limit,
                **self.run_options,
            )
            if not run.paused:
                self.outputs.append(result.final_output)

        return handle

    async def stored(self):
        return lines(await self.session.get_items())

    async def stored_text(self):
        return str(await self.session.get_items())

    def close(self):
        super().close()
        self.session.close()


@dataclass
class NoArguments:
    pass
