"""The order of a watcher's work, which timing decides when it is seen through a server."""

import asyncio
from types import SimpleNamespace

from steerq.v1.session_pb2 import EVENT_KIND_QUEUE_PAUSED
from steerq_server.engine.followers import Followers
from steerq_server.engine.watching import Watcher
from steerq_server.rules.callers import Principal, Role, as_itself
from steerq_server.rules.context import Context
from steerq_server.rules.session import Session
from steerq_server.store.history import Backlog

OPERATOR = as_itself(Principal("token", "default", "app", Role.SERVICE))


async def test_a_session_with_news_does_not_starve_one_that_is_behind():
    busy, behind = Session(("default", "busy")), Session(("default", "behind"))
    for session in (busy, behind):
        session.record(EVENT_KIND_QUEUE_PAUSED, Context(now=1))

    async def read(_cursors):
        return [Backlog(behind, behind.changes)]

    cursors = {busy.key: 0, behind.key: 0}
    watcher = Watcher(OPERATOR, cursors, None, Followers(), SimpleNamespace(read=read))
    watcher.observe(behind, [])
    watcher.observe(busy, busy.changes)
    assert [news.session_id for news in await watcher.next()] == ["busy", "behind"]


async def test_snapshots_are_taken_only_as_fast_as_they_are_read():
    taken = []

    def submit(read, done):
        taken.append(read.key)
        asyncio.get_running_loop().call_soon(done, read.run(Session(read.key), Context(now=1)))

    async def execute_all(_commands):
        return []

    keys = [("default", f"{number}") for number in range(500)]
    committer = SimpleNamespace(submit=submit, execute_all=execute_all)
    watcher = Watcher(OPERATOR, dict.fromkeys(keys), committer, Followers(), None)
    news = await watcher.start()
    assert len(taken) <= 50
    while len(news) < len(keys):
        news += await watcher.next()
    assert [each.session_id for each in news] == [key[1] for key in keys]
