"""Many new rows of a table, sent as one text and one string of bytes for each binary column.

An array for each column costs asyncpg several times as much to encode, and Postgres more to set up.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, count
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Integer,
    LargeBinary,
    Table,
    Text,
    bindparam,
    cast,
    func,
    literal_column,
    select,
)

from steerq_server.store.sql import FENCE, string

NULL = ""  # In a column that may be null, and so is never empty.

# No id has these control characters, and JSON escapes them.
_BETWEEN_ROWS, _BETWEEN_FIELDS = "\x1e", "\x1f"


class Bulk:
    """`table` is a subquery with the columns of the table that the rows are for.

    A row is a tuple in the table's order, without the `shared` columns, which all rows have alike.
    """

    def __init__(self, table: Table, shared: Mapping[str, ColumnElement[Any]]) -> None:
        self._name = table.name
        text = func.string_to_array(string(self._name), _literal(_BETWEEN_ROWS))
        line = select(func.unnest(text).label("line")).offset(FENCE).subquery().c.line
        numbers = count(1)

        def field() -> ColumnElement[Any]:
            number = literal_column(str(next(numbers)), Integer)
            return func.split_part(line, _literal(_BETWEEN_FIELDS), number)

        def value(column: Column[Any]) -> ColumnElement[Any]:
            if column.name in shared:
                return shared[column.name]
            if isinstance(column.type, LargeBinary):
                data = bindparam(self._parameter(column), type_=LargeBinary)
                return func.substr(data, cast(field(), Integer), cast(field(), Integer))
            text = func.nullif(field(), _literal(NULL)) if column.nullable else field()
            return text if isinstance(column.type, Text) else cast(text, column.type)

        self.table = select(*(value(each).label(each.name) for each in table.c)).subquery()
        self._fields = next(numbers) - 1
        self._format = _BETWEEN_FIELDS.join(["%s"] * self._fields)
        self._binary_parameters = [
            isinstance(each.type, LargeBinary) and self._parameter(each)
            for each in table.c
            if each.name not in shared
        ]

    def bind(self, rows: Sequence[Sequence[Any]]) -> dict[str, object]:
        values: dict[str, object] = {}
        fields: list[Iterable[object]] = []
        for parameter, column in zip(self._binary_parameters, zip(*rows, strict=True), strict=True):
            if parameter:
                values[parameter] = b"".join(column)
                lengths = list(map(len, column))
                fields += accumulate(lengths, initial=1), lengths
            else:
                fields.append(column)
        text = _BETWEEN_ROWS.join(map(self._format.__mod__, zip(*fields, strict=False)))
        if text.count(_BETWEEN_ROWS) + text.count(_BETWEEN_FIELDS) != self._fields * len(rows) - 1:
            raise ValueError(f"a row for {self._name} has a separator in it")
        values[self._name] = text
        return values

    def _parameter(self, column: Column[Any]) -> str:
        return f"{self._name}_{column.name}"


def _literal(text: str) -> ColumnElement[str]:
    return literal_column(f"E'{text.encode('unicode_escape').decode()}'", Text)
