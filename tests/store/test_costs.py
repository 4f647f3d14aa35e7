"""A statement reads the rows that it is about, however many others there are."""

from itertools import product
from random import Random

import pytest
from sqlalchemy import text

from steerq.v1.message_pb2 import Message
from steerq_server.rules.entry import DELIVERED, PARKED, QUEUED
from steerq_server.store import history, leases, listing, schema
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


def hold_runs(database, streams):
    database.sql(
        "INSERT INTO steerq.sessions (tenant, session_id, revision, previous_revision, record, "
        "active, deleted, stream) SELECT 'default', n, 1, 0, '', true, false, stream "
        "FROM unnest($1::text[]) WITH ORDINALITY AS held (stream, n)",
        streams,
    )


@pytest.mark.parametrize(("closed", "holding"), [(5000, 3), (3, 5000)])
async def test_finding_lapsed_runs_reads_neither_every_closed_stream_nor_every_run(
    database, closed, holding
):
    database.sql(
        "INSERT INTO steerq.leases "
        "SELECT 'live/' || i || '0/', 0, 0 FROM generate_series(1, $1) i "
        "UNION ALL VALUES ('dead/', 0, 0), ('live/', 2 ^ 62, 2 ^ 62)",
        closed,
    )
    hold_runs(database, ["dead/1/", "live/20/", *(f"live/{n}1/" for n in range(holding))])
    lapsed, rows = await result_and_rows_read(database, lambda link: leases.lapsed_runs(link, 10))
    assert sorted(stream for _, stream in lapsed) == ["dead/1/", "live/20/"]
    assert rows < 100


async def test_no_lapsed_run_is_skipped_however_leases_and_runs_interleave(database):
    random = Random(0)
    replicas = [f"{n:x}/" for n in range(60)]
    streams = [f"{replica}{n}/" for replica, n in product(replicas, range(1, 13))]
    rows = random.sample(replicas, 50) + random.sample(streams, 300)
    over, held = random.sample(rows, 175), random.sample(streams, 150)
    database.sql(
        "INSERT INTO steerq.leases SELECT prefix, 0, CASE WHEN prefix = ANY($2) THEN 0 "
        "ELSE 2 ^ 62 END FROM unnest($1::text[]) AS prefix",
        rows,
        over,
    )
    hold_runs(database, held)
    lapsed, _ = await result_and_rows_read(database, lambda link: leases.lapsed_runs(link, 1000))
    assert {stream for _, stream in lapsed} == {each for each in held if each.startswith((*over,))}


@pytest.mark.parametrize(("newest_first", "first"), [(False, "2000"), (True, "4000")])
async def test_listing_open_messages_does_not_read_the_closed_ones(database, newest_first, first):
    ids = [f"{n:04}" for n in range(1, 6000)]
    database.sql(
        "INSERT INTO steerq.messages SELECT 'default', 'chat', id, 1, state, false, 0, 0, '', '', "
        f"head, CASE WHEN state = {DELIVERED} THEN 0 END "
        "FROM unnest($1::text[], $2::int[], $3::bytea[]) AS given (id, state, head)",
        ids,
        [{"2000": QUEUED, "4000": PARKED}.get(each, DELIVERED) for each in ids],
        [Message(id=each).SerializeToString() for each in ids],
    )
    page = {"after": "", "count": 1, "max_bytes": 1000, "run_id": "", "states": [QUEUED, PARKED]}
    (_, continue_after), rows = await result_and_rows_read(
        database,
        lambda link: history.list_messages(
            link, ("default", "chat"), newest_first=newest_first, **page
        ),
    )
    assert continue_after == first
    assert rows < 100
