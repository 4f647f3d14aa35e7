"""An agent in one framework, with a session to talk to it through."""

import asyncio
from contextlib import suppress

import steerq
from tests.integrations.script import Gate, Script, call, say


class Rig:
    """A subclass gives `handler`, `stored` and the framework's model and tools."""

    carries_ids = True
    carries_attachments = True
    keeps_finished_results = True

    def __init__(self, chat, runtime, *, streams):
        self.chat = chat
        self.runtime = runtime
        self.streams = streams
        self.script = Script()
        self.subagent_script = Script(call("slow"), say("Found it"))
        self.slow = Gate()
        self.limit = 10
        self.durable = True
        self.deployed = 0
        self.outputs = []
        self.rewritten = set()
        self.streamed = []
        self.first_word = Gate()
        self.first_word.open()

    @property
    def keeps_partial_text(self):
        return self.streams

    @property
    def sent(self):
        return self.script.sent

    def play(self, *replies):
        self.script.replies += replies

    async def start(self, *replies, prompt="Go", **options):
        """Sends the prompt, and runs the session's turns in a task that gives their number."""
        self.play(*replies)
        if prompt:
            self.prompt = (await self.chat.enqueue(prompt)).message
        return asyncio.create_task(self.drain(**options))

    async def drain(self, **options):
        return await self.runtime.session(self.chat.id).drain(self.handler(), **options)

    async def approve(self, payload):
        """Answers the pause, and serves the session's pool until the run ends or pauses again."""
        await self.chat.configure(pool=self.chat.id)
        until = asyncio.Event()
        async with self.chat.watch() as events:
            await self.chat.approve(events.status.run.id, payload)
            worker = asyncio.create_task(self.serve(pool=self.chat.id, until=until))
            async for event in events:
                if event.kind in ("run_ended", "run_paused"):
                    break
        until.set()
        await worker

    async def serve(self, **options):
        await self.runtime.serve(self.handler(), **options)

    async def steer(self, text, **options):
        return (await self.chat.steer(text, strict=True, **options)).message

    async def state(self, message):
        return (await self.chat.get(message.id)).state

    async def told_of_stop(self):
        with suppress(steerq.RunStopped):
            await self.run.wait_for_stop()

    async def on_text(self, text):
        self.streamed.append(text)
        await self.first_word.hold()

    def close(self):
        self.slow.open()
