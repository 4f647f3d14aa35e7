"""SQLAlchemy statements, compiled once and run on asyncpg's own connections."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ClauseElement,
    ColumnElement,
    FromClause,
    Table,
    Text,
    and_,
    bindparam,
    column,
    func,
    literal_column,
)
from sqlalchemy.dialects.postgresql import Insert, insert
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.selectable import TableValuedAlias

_DIALECT = PGDialect_asyncpg()  # type: ignore[no-untyped-call]

# The service's only clock.
NOW = func.steerq.now(type_=BigInteger)
# OFFSET 0 stops the planner from merging a subquery, which keeps it on its own index.
FENCE = literal_column("0", BigInteger)


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        compiled = clause.compile(dialect=_DIALECT)
        assert isinstance(compiled, SQLCompiler)
        self.sql = str(compiled)
        self._names = compiled.positiontup or []
        self._constants = {
            name: bind.value for bind, name in compiled.bind_names.items() if not bind.required
        }

    def arguments(self, values: Mapping[str, object]) -> list[object]:
        return [values[name] if name in values else self._constants[name] for name in self._names]


class Rows:
    """Any number of rows as a table in a statement, sent as one array for each column.

    The column `ordinal` numbers them from 1.
    """

    def __init__(self, name: str, **columns: Any) -> None:
        self._parameters = [f"{name}_{each}" for each in columns]
        arrays = [
            bindparam(parameter, type_=ARRAY(kind))
            for parameter, kind in zip(self._parameters, columns.values(), strict=True)
        ]
        typed = [column(each, kind) for each, kind in columns.items()]
        self.table: TableValuedAlias = (
            func.unnest(*arrays)
            .table_valued(*typed, with_ordinality="ordinal")
            .render_derived(name=name)
        )
        self.c = self.table.c

    def bind(self, rows: Sequence[Sequence[object]]) -> dict[str, object]:
        if not rows:
            return dict.fromkeys(self._parameters, ())
        return dict(zip(self._parameters, zip(*rows, strict=True), strict=True))


def keyed_rows(name: str, **columns: Any) -> Rows:
    return Rows(name, tenant=Text, session_id=Text, **columns)


def same(left: FromClause, right: FromClause, *names: str) -> ColumnElement[bool]:
    """Both are in the same session, and agree in the other named columns."""
    return and_(*(left.c[name] == right.c[name] for name in ("tenant", "session_id", *names)))


def given(table: FromClause, *names: str) -> ColumnElement[bool]:
    """The session and the other named columns equal the parameters `the_<name>`."""
    names = ("tenant", "session_id", *names)
    return and_(*(table.c[name] == bindparam(f"the_{name}") for name in names))


def the(key: tuple[str, str], **others: object) -> dict[str, object]:
    """The parameters for `given`."""
    values = {"tenant": key[0], "session_id": key[1], **others}
    return {f"the_{name}": value for name, value in values.items()}


def insertion(table: Table, **fixed: object) -> Insert:
    """Inserts one row. Each column that is not fixed here is a parameter of the same name."""
    return insert(table).values({each.name: bindparam(each.name) for each in table.c} | fixed)


def upsert(statement: Insert, where: ColumnElement[bool] | None = None) -> Insert:
    columns = statement.table.c
    return statement.on_conflict_do_update(
        index_elements=[each for each in columns if each.primary_key],
        set_={each.name: statement.excluded[each.name] for each in columns if not each.primary_key},
        where=where,
    )


def number(name: str) -> ColumnElement[int]:
    return bindparam(name, type_=BigInteger)


def string(name: str) -> ColumnElement[str]:
    return bindparam(name, type_=Text)
