"""Prepared statements give the same rows and errors as SQLAlchemy's execution."""

from datetime import datetime, timedelta, timezone

import pytest
from sqlalchemy import bindparam, insert, select, update
from sqlalchemy.exc import IntegrityError

from factories import build_radiograph
from kneemetry.db.prepared_statements import execute_prepared
from kneemetry.db.study_tables import Instance, Job, JobState, Retraction, StoredSeries

INSTANCE_ROW = {
    "series_id": 1,
    "uid": "SECRET\0\ud800'%s",
    "file": "a",
    "first_file": "b",
    "association": "c",
    "positions_mm": [1.5, -2.0],
    "stated_count": None,
    "removed": True,
    "retraction": Retraction.MOVED,
    "received_at": datetime(2025, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2))),
}


@pytest.fixture
def connection(harness):
    harness.ingest_images([build_radiograph()])
    with harness.context.database.engine.connect() as connection:
        connection.begin()
        yield connection


def test_insert_stores_same_values_as_sqlalchemy(connection):
    connection.execute(insert(Instance), INSTANCE_ROW)
    assert execute_prepared(connection, insert(Instance).inline(), INSTANCE_ROW) == []
    columns = [Instance.__table__.c[name] for name in INSTANCE_ROW]
    expected, actual = connection.execute(select(*columns).filter_by(file="a")).all()
    assert actual == expected


def test_select_converts_literals_parameters_and_columns(connection):
    statement = select(Job.state, Job.created_at, Job.reassigned, Job.due_at).where(
        Job.state == JobState.RECEIVING, Job.id >= bindparam("job"), Job.id <= bindparam("job")
    )
    (row,) = execute_prepared(connection, statement, {"job": 1})
    expected = connection.execute(statement, {"job": 1}).one()
    assert (row._asdict(), [*map(type, row)]) == (expected._asdict(), [*map(type, expected)])
    assert execute_prepared(connection, statement, {"job": 2}) == []


def test_update_sets_columns_named_by_parameters(connection):
    statement = update(StoredSeries).where(StoredSeries.id == bindparam("series"))
    execute_prepared(connection, statement, {"series": 1, "complete_at": INSTANCE_ROW["received_at"]})
    execute_prepared(connection, statement, {"series": 1, "label": "new"})
    row = connection.execute(select(StoredSeries.complete_at, StoredSeries.label)).one()
    assert row == (INSTANCE_ROW["received_at"], "new")


def test_driver_error_is_wrapped_without_parameters(connection):
    with pytest.raises(IntegrityError) as raised:
        execute_prepared(connection, insert(Instance).inline(), INSTANCE_ROW | {"series_id": 99})
    assert raised.value.__cause__ is raised.value.orig
    assert "SECRET" not in str(raised.value)


def test_omitted_column_with_python_default_is_refused(connection):
    row = {name: value for name, value in INSTANCE_ROW.items() if name != "removed"}
    with pytest.raises(ValueError, match="removed"):
        execute_prepared(connection, insert(Instance).inline(), row)
