from steerq_server.rules.session import Session
from steerq_server.store import reading
from steerq_server.store.database import Link


async def test_one_read_loads_only_so_much_and_every_command_is_still_answered(start_server):
    server = start_server(cache_mib=0)
    names = [f"large-{number}" for number in range(6)]
    async with server.async_client() as client:
        await client.enqueue_many([(name, "x" * 1_000_000) for name in names for _ in range(9)])

        link, sessions = (
            Link(server.database.address),
            [Session(("default", name)) for name in names],
        )
        deferred = (await reading.read(link, sessions, [], expect_changes=True)).deferred
        await link.close()
        assert [len(each.entries) for each in sessions] == [9, 9, 9, 9, 0, 0]
        assert deferred == {each.key for each in sessions[4:]}

        results = await client.enqueue_many([(name, "small") for name in names])
        assert [(each.folded, each.revision) for each in results] == [(True, 10)] * 6
