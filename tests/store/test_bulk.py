import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from steerq_server.store import tables
from steerq_server.store.bulk import NULL, Bulk
from steerq_server.store.sql import Statement, number

ids = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.sampled_from("\n\\%,'\"")
)
numbers = st.integers(-(2**63), 2**63 - 1)


def as_postgres_reads(database, bulk, rows, **shared):
    statement = Statement(select(bulk.table))
    arguments = statement.arguments(bulk.bind(rows) | shared)
    return list(map(tuple, database.sql(statement.sql, *arguments)))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(*[ids] * 5, st.binary(), st.binary()), min_size=1, max_size=4), numbers)
def test_any_ids_and_bytes_arrive_as_they_were(steerq_postgres, rows, now):
    bulk = Bulk(tables.receipts, {"at": number("now")})
    expected = [(*row[:5], now, *row[5:]) for row in rows]
    assert as_postgres_reads(steerq_postgres, bulk, rows, now=now) == expected


def test_numbers_flags_json_and_nulls_arrive_as_they_were(steerq_postgres):
    users = json.dumps(["\x1e\x1f", "Zoë"])
    full = ("t", "s", 2**63 - 1, 0, b"\0", True, False, users, "pool", -1, 0, "stream")
    bare = ("", "", 1, 0, b"", False, True, *[NULL] * 5)
    read = as_postgres_reads(steerq_postgres, Bulk(tables.sessions, {}), [full, bare])
    assert json.loads(read[0][7]) == json.loads(users)
    assert read == [(*full[:7], read[0][7], *full[8:]), (*bare[:7], *[None] * 5)]


@pytest.mark.parametrize("separator", ["\x1e", "\x1f"])
def test_an_id_that_escaped_validation_cannot_shift_a_field(separator):
    with pytest.raises(ValueError, match="separator"):
        Bulk(tables.claims, {}).bind([("tenant", f"a{separator}b", "message", "upload", 1)])
