"""A statement reads the rows that it is about, however many others there are."""

import pytest
from sqlalchemy import text

from steerq_server.store import leases, listing, schema
from steerq_server.store.database import Link
from steerq_server.store.sql import Statement

ROWS_READ = Statement(
    text("SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables")
)


@pytest.fixture
async def database(steerq_postgres):
    database = steerq_postgres.create_sibling()
    await schema.prepare(database.address)
    return database


async def result_and_rows_read(database, read):
    database.sql("ANALYZE")
    link = Link(database.address)
    async with link.transaction():
        result = await read(link)
        ((rows,),) = await link.fetch(ROWS_READ)
    await link.close()
    return result, rows


@pytest.mark.parametrize(
    ("members", "expected"),
    [([], ["2500", "5000"]), (["*"], ["0001", "0002", "0003"])],
    ids=["private", "shared"],
)
async def test_listing_a_users_sessions_does_not_read_everyone_elses(database, members, expected):
    database.sql(
        "INSERT INTO steerq.sessions SELECT 'default', lpad(i::text, 4, '0'), 1, 0, '', true, "
        "false, to_jsonb(('user' || i % 2500) || $1::text[]) FROM generate_series(1, 5000) i",
        members,
    )
    page = {"active_only": False, "prefix": "", "after": "", "count": 3, "capacity": 0}

    async def read(link):
        # Postgres may change to a plan that ignores the parameters after five executions.
        for _ in range(7):
            found = await listing.list_sessions(link, "default", user="user0", **page)
        return [each.session.id for each in found]

    found, rows = await result_and_rows_read(database, read)
    assert found == expected
    assert rows < 100


async def test_asking_after_a_stream_does_not_read_every_closed_one(database):
    database.sql(
        "INSERT INTO steerq.leases "
        "SELECT 'live/' || i || '0/', 0, 0 FROM generate_series(1, 5000) i "
        "UNION ALL VALUES ('dead/', 0, 0), ('live/', 2 ^ 62, 2 ^ 62)"
    )
    streams = ["live/1/", "live/10/", "dead/1/"]
    gone, rows = await result_and_rows_read(
        database, lambda link: leases.gone_streams(link, streams)
    )
    assert gone == {"live/10/", "dead/1/"}
    assert rows < 100
