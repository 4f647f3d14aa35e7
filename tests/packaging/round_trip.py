"""Run by an interpreter that has only steerq-client. Prints what became of a turn and a steer."""

import asyncio
import json
import sys

import steerq
from steerq import transcript


async def main(session_id):
    async with steerq.AsyncClient() as client:
        chat = client.session(session_id)
        await chat.configure(pool="")
        await chat.enqueue("héllo", metadata={"n": [1, None]}, attachments=[b"bytes"])
        async with chat.run(take_turn=True) as run:
            with steerq.Client() as blocking:
                blocking.session(session_id).steer("世界")
            await run.ack(await run.pull(), index=0)
        try:
            await chat.steer("Too late", strict=True)
        except steerq.Conflict as error:
            refusal = error.reason
        turn, steer = await chat.messages()
        return {
            "turn": [turn.content, turn.state, turn.metadata],
            "file": (await chat.download(turn.attachments[0])).decode(),
            "steer": transcript.to_openai(transcript.splice([], [steer])),
            "refusal": refusal,
        }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(sys.argv[1]))))
