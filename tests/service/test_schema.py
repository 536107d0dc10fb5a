import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from kneemetry.config.settings import SettingsError
from kneemetry.db.base import OrmBase
from kneemetry.db.migration import upgrade_schema
from kneemetry.demo.scenario import find_free_ports


def test_migrations_match_orm_metadata(harness):
    with harness.context.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), OrmBase.metadata) == []


def test_newer_database_is_refused(harness):
    with harness.context.database.begin_write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SettingsError, match="newer kneemetry"):
        upgrade_schema(harness.context.database)


@pytest.mark.parametrize(
    "url", ["hunter2", "mysql://u:hunter2@localhost/db", "sqlite://", "postgresql://u:hunter2@{}/db"]
)
def test_database_url_error_omits_password(make_harness, url):
    with pytest.raises(SettingsError, match="KNEEMETRY_DATABASE_URL") as raised:
        make_harness(destination=None, database_url=url.format(f"127.0.0.1:{find_free_ports(1)[0]}"))
    assert "hunter2" not in str(raised.value)
