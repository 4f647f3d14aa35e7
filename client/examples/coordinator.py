"""A parent agent coordinates children in a worker pool. With a server up: python coordinator.py

The parent gives each child a session and a task, passes on what the user says meanwhile, and gets
the children's reports as steers. Each `serve` could as well run on other machines.
"""

import asyncio
from uuid import uuid4

import steerq

PARENTS, CHILDREN = "example-parents", "example-children"


def plan(request: str) -> dict[str, str]:
    """Stands in for a model that splits up the work."""
    return {area: f"{request}: the {area}" for area in ("api", "docs", "tests")}


class Team:
    """In this example an agent's task id is its session's id."""

    def __init__(self, sq: steerq.AsyncClient) -> None:
        self.sq = sq

    def session(self, session_id: str, sender: steerq.AsyncRun) -> steerq.AsyncSession:
        agent = steerq.Agent(task_id=sender.session_id, session_id=sender.session_id)
        return self.sq.session(session_id, agent=agent)

    async def parent(self, run: steerq.AsyncRun) -> None:
        request = run.messages[-1]
        if request.sender_session_id:
            # A report that misses the parent's run comes as a turn. It is not a new request.
            print(request.content)
            return
        working = set()
        for area, task in plan(request.content).items():
            child = f"{run.session_id}/{area}"
            await self.sq.session(child).configure(parent_task_id=run.session_id, pool=CHILDREN)
            # With this request id, a turn that runs again does not hand the task out twice.
            await self.session(child, run).enqueue(task, request_id=f"task-{request.id}")
            working.add(child)

        reports = []
        # A report that found no room among the steers was queued, so take those too.
        while news := await run.pull(
            wait=60 if working else None, final=not working, include_queued=True
        ):
            for message in news:
                if message.sender_session_id:
                    working.discard(message.sender_session_id)
                    reports.append(message.content)
                elif working:
                    for child in working:
                        await self.session(child, run).steer(message.content, request_id=message.id)
                else:
                    reports.append(f"Noted: {message.content}")
            await run.ack(news)
        if working:
            raise steerq.RunFailed(f"No report from {', '.join(sorted(working))}")
        print("\n".join(sorted(reports)))

    async def child(self, run: steerq.AsyncRun) -> None:
        task = run.messages[-1]
        notes = [message.content for message in run.messages]
        await run.wait_for_steer(timeout=30)  # Stands in for slow work, which a steer wakes.
        while steers := await run.pull(final=True):
            notes += [steer.content for steer in steers]
            await run.ack(steers)
        if task.sender_session_id:
            parent = self.session(task.sender_session_id, run)
            await parent.steer(f"Done: {' + '.join(notes)}", request_id=f"report-{task.id}")


async def main() -> None:
    async with steerq.AsyncClient(fail_fast=True) as sq, asyncio.TaskGroup() as workers:
        team, done = Team(sq), asyncio.Event()
        project = f"project-{uuid4().hex[:8]}"
        await sq.session(project).configure(owner="alice", pool=PARENTS)
        for agent, pool in ((team.parent, PARENTS), (team.child, CHILDREN)):
            serving = sq.serve(agent, pool=pool, concurrency=8, attachments=False, until=done)
            workers.create_task(serving)

        alice = sq.session(project, user="alice")
        async with sq.watch([project, *(f"{project}/{area}" for area in plan(""))]) as events:
            await alice.enqueue("Review the release")
            started = 0
            async for event in events:
                if event.kind == "turn_acknowledged":
                    started += 1
                    if started == len(events.statuses):
                        await alice.steer("Be brief")
                elif event.kind == "run_ended" and event.session_id == project and event.run:
                    print(f"The parent's run {event.run.outcome}.")
                    break
        done.set()


if __name__ == "__main__":
    asyncio.run(main())
