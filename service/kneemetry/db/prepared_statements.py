"""Statements that are compiled once and executed on the driver's cursor.

For a short statement, SQLAlchemy's execution takes several times as long as the query. Use this module only for
statements that run once per received image: it bypasses SQLAlchemy's events and statement log.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Dialect, Insert, Select, Update
from sqlalchemy.exc import DBAPIError

type _Statement = Select[*tuple[Any, ...]] | Insert | Update
type _Parameters = Sequence[Any] | Mapping[str, Any]


def execute_prepared(connection: Connection, statement: _Statement, parameters: Mapping[str, Any]) -> list[Any]:
    """Execute `statement` like `connection.execute`, and return its rows as named tuples.

    The compiled form is cached by the identity of `statement`, so pass the same object each time. Raise `ValueError` if
    `parameters` omits a column that has a Python-side default.
    """
    prepared = _prepare_statement(statement, connection.dialect, tuple(parameters))
    rows = execute_sql(connection, prepared.sql, prepared.convert_parameters(parameters))
    return [prepared.convert_row(row) for row in rows]


def execute_sql(connection: Connection, sql: str, parameters: _Parameters = ()) -> Sequence[Sequence[Any]]:
    """Execute `sql` on the driver's cursor and return its rows. Driver errors are raised as `DBAPIError`."""
    driver_error = connection.dialect.loaded_dbapi.Error
    try:
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []
    except driver_error as error:
        # `parameters` contains patient data, and errors are logged.
        raise DBAPIError.instance(sql, None, error, driver_error, dialect=connection.dialect) from error


class _PreparedStatement:
    """The SQL of `statement` in `dialect`, with the type conversions of its parameters and result columns."""

    def __init__(self, statement: _Statement, dialect: Dialect, parameter_names: Sequence[str]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=list(parameter_names))
        if omitted_names := [column.name for column in compiled.prefetch]:
            raise ValueError(f"The columns {omitted_names} have Python-side defaults, so they require parameters.")
        self.sql, self._positional_names = compiled.string, compiled.positiontup
        self._literals = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        self._bind_processors = {
            name: bind.type.dialect_impl(dialect).bind_processor(dialect) for bind, name in compiled.bind_names.items()
        }
        columns = statement.exported_columns
        self._row_type: Callable[..., Any] = namedtuple("Row", columns.keys())  # type: ignore[misc, arg-type]
        self._result_processors = [
            column.type.dialect_impl(dialect).result_processor(dialect, None) for column in columns
        ]

    def convert_parameters(self, parameters: Mapping[str, Any]) -> _Parameters:
        """Return `parameters` and the statement's literals in the types and parameter style of the driver."""
        values = {**self._literals, **parameters}
        converted = {name: _convert_value(values[name], processor) for name, processor in self._bind_processors.items()}
        return converted if self._positional_names is None else [converted[name] for name in self._positional_names]

    def convert_row(self, row: Sequence[Any]) -> Any:
        """Return the driver's `row` as a named tuple in the Python types of the selected columns."""
        return self._row_type(*map(_convert_value, row, self._result_processors, strict=True))


_prepare_statement = lru_cache(maxsize=16)(_PreparedStatement)


def _convert_value(value: Any, processor: Callable[[Any], Any] | None) -> Any:
    return processor(value) if processor else value
