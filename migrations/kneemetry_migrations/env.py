"""Alembic environment.

It uses the connection that `kneemetry.db.migration` supplies. Under the `alembic` command, it opens the configured
database.
"""

from alembic import context
from sqlalchemy import Connection

from kneemetry.config.settings import load_settings
from kneemetry.context import AppContext
from kneemetry.db.base import OrmBase


def run_migrations(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=OrmBase.metadata, render_as_batch=True)
    context.run_migrations()


if supplied_connection := context.config.attributes.get("connection"):
    run_migrations(supplied_connection)
else:
    with AppContext(load_settings()).database.begin_write("schema") as session:
        run_migrations(session.connection())
