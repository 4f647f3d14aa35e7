"""A plain, blocking tool loop that can be steered. With a server up: python tool_loop.py"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any
from uuid import uuid4

import steerq

Entry = dict[str, Any]


def model(history: list[Entry]) -> Entry:
    """Stands in for a call to a model: it uses two tools, then answers."""
    if not any(entry["role"] == "tool" for entry in history):
        return {"role": "assistant", "content": "Looking.", "tools": ["read_files", "run_tests"]}
    asked = [entry["content"] for entry in history if entry["role"] == "user"]
    return {"role": "assistant", "content": f"Done: {' + '.join(asked)}", "tools": []}


def call_tool(name: str, run: steerq.Run) -> Entry:
    if name == "run_tests":
        run.wait_for_steer(timeout=30)  # A slow tool, which a steer or a stop wakes.
    return {"role": "tool", "content": f"{name} finished"}


def agent(run: steerq.Run) -> None:
    history: list[Entry] = []

    def record(entry: Entry) -> None:
        history.append(entry)
        print(f"{entry['role']}: {entry['content']}")

    for message in run.messages:
        record({"role": "user", "content": message.content})
    while True:
        record(reply := model(history))
        for name in reply["tools"]:
            record(call_tool(name, run))

        # The boundary: after the whole batch of results, or before an answer stands.
        steers = run.pull(final=not reply["tools"])
        if not steers and not reply["tools"]:
            return
        first = len(history)
        for steer in steers:
            record({"role": "user", "content": steer.content})
        run.ack(steers, index=first)


def main() -> None:
    with steerq.Client(fail_fast=True) as sq, ThreadPoolExecutor() as threads:
        chat = sq.session(f"tool-loop-{uuid4().hex[:8]}")
        chat.configure(pool="")  # No pool's workers take its turns: `drain` does.
        chat.enqueue("Write a parser")
        with chat.watch() as events:
            working = threads.submit(chat.drain, agent, attachments=False)
            next(event for event in events if event.kind == "turn_acknowledged")
        sent = chat.steer("Use TypeScript")  # This could come from any process.
        working.result()
        print(f"The steer was {chat.get(sent.message).state}.")


if __name__ == "__main__":
    main()
