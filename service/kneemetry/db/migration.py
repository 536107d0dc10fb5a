"""Checks and upgrades the database schema with Alembic."""

from importlib.resources import files

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from kneemetry.config.settings import SettingsError
from kneemetry.db.database import Database
from kneemetry.disk import DISK_FULL, is_disk_full


def build_alembic_config(connection: Connection) -> Config:
    """Return an Alembic configuration that runs the packaged migrations on `connection`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("kneemetry_migrations")).replace("%", "%%"))
    return config


def get_schema_versions(database: Database) -> tuple[str | None, str | None]:
    """Return the schema version of `database`, or None if it is empty, and the version that this release expects.

    Raise `SettingsError` if the database cannot be opened or has a newer schema.
    """
    try:
        connection = database.engine.connect()
    except DBAPIError as error:
        message = f"Cannot open the database; check KNEEMETRY_DATABASE_URL: {error.orig}"
        raise SettingsError(f"Cannot open the database. {DISK_FULL}" if is_disk_full(error) else message) from None
    with connection:
        current = MigrationContext.configure(connection).get_current_revision()
        scripts = ScriptDirectory.from_config(build_alembic_config(connection))
    if current and current not in {script.revision for script in scripts.walk_revisions()}:
        raise SettingsError(f"The database has schema {current}, from a newer kneemetry. Upgrade this installation.")
    return current, scripts.get_current_head()


def ensure_schema(database: Database) -> None:
    """Create the schema in an empty `database`, and raise `SettingsError` for an outdated one.

    Only `kneemetry serve` upgrades a schema, because a service of the previous version may still be running.
    """
    current, expected = get_schema_versions(database)
    if current not in (None, expected):
        raise SettingsError(f"The database has schema {current}. Start `kneemetry serve` to upgrade it to {expected}.")
    upgrade_schema(database)


def upgrade_schema(database: Database) -> None:
    """Upgrade `database` in one transaction. A lock serializes hosts that start at the same time."""
    current, expected = get_schema_versions(database)
    if current != expected:
        with database.begin_write("schema") as session:
            command.upgrade(build_alembic_config(session.connection()), "head")
