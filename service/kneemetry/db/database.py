"""Connections and transactions, including the differences in locking between SQLite and PostgreSQL."""

import fcntl
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError
from sqlalchemy.orm import Session

from kneemetry.config.settings import Settings, SettingsError
from kneemetry.db.group_commit import GroupCommit
from kneemetry.db.prepared_statements import execute_sql
from kneemetry.db.study_tables import Job, StoredStudy
from kneemetry.errors import NotFoundError

_SQLITE_PRAGMAS = (
    "busy_timeout = 60000",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = ON",
)
# Without these, a client waits 15 minutes or more for a server that fails without closing its connections.
_POSTGRESQL_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}


def _get_database_url(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.data_dir / "ledger.sqlite"))
    try:
        url = make_url(settings.database_url.get_secret_value())
    except ArgumentError, ValueError:
        raise SettingsError("KNEEMETRY_DATABASE_URL is not a database URL.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise SettingsError("KNEEMETRY_DATABASE_URL must name a PostgreSQL database or an SQLite file.")


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # Disable the driver's implicit BEGIN; `_begin_sqlite` emits it.
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: Connection) -> None:
    # Under contention, upgrading a read lock fails immediately, so a writer takes the write lock at the start.
    execute_sql(connection, "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def _create_engine(url: URL) -> Engine:
    # Errors are logged, and statement parameters contain patient data, so they are hidden.
    if url.get_backend_name() == "postgresql":
        return create_engine(url, hide_parameters=True, pool_pre_ping=True, connect_args=_POSTGRESQL_TIMEOUTS)
    engine = create_engine(url, hide_parameters=True)
    event.listen(engine, "connect", _configure_sqlite)
    event.listen(engine, "begin", _begin_sqlite)
    return engine


@contextmanager
def _lock_exclusively(thread_lock: threading.Lock, directory: Path) -> Iterator[None]:
    """Hold an exclusive file lock on `directory`. `thread_lock` allows one waiter per process, for fairness."""
    with thread_lock:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Explicit, because a forked child may share the descriptor.
            os.close(descriptor)


def load_job(session: Session, job_id: int) -> Job:
    """Return job `job_id`. Raise `NotFoundError` if it does not exist."""
    if (job := session.get(Job, job_id)) is None:
        raise NotFoundError(f"Job {job_id} does not exist.")
    return job


class Database:
    """Connections and transactions, with the time base of the rows: the clock `now` and `lease_duration`.

    With SQLite, the writers of all processes serialize on a file lock on `lock_directory`.
    """

    def __init__(self, settings: Settings, lock_directory: Path, clock: Callable[[], datetime]) -> None:
        self.now = clock
        self.lease_duration = timedelta(seconds=settings.lease_seconds)
        self._lock_directory = lock_directory
        self.engine = _create_engine(_get_database_url(settings))
        self._write_engine = self.engine.execution_options(writes=True)
        self._is_sqlite = self.engine.dialect.name == "sqlite"
        self._thread_lock = threading.Lock()
        self._group_commit = GroupCommit(self._begin_core_transaction)

    def _acquire_write_lock(self) -> AbstractContextManager[None]:
        """Return the lock that serializes SQLite writers, or a no-op for PostgreSQL.

        SQLite's own busy handler sleeps and polls, so a busy listener would starve the other writers.
        """
        return _lock_exclusively(self._thread_lock, self._lock_directory) if self._is_sqlite else nullcontext()

    def begin_read(self) -> Session:
        """Return a session for reading. It takes no write lock and never commits."""
        return Session(self.engine)

    @contextmanager
    def begin_write(self, lock_key: str | None = None) -> Iterator[Session]:
        """Yield a session in a transaction that commits on exit.

        Transactions with the same `lock_key`, usually a Study Instance UID, are serialized. SQLite serializes all of
        them.
        """
        with (
            self._acquire_write_lock(),
            Session(self._write_engine, expire_on_commit=False) as session,
            session.begin(),
        ):
            if lock_key is not None and not self._is_sqlite:
                # The timeout releases the advisory lock if this host hangs.
                idle_timeout = func.set_config("idle_in_transaction_session_timeout", "2min", True)
                session.execute(select(idle_timeout, func.pg_advisory_xact_lock(zlib.crc32(lock_key.encode()))))
            yield session

    def write_in_group[T](self, lock_key: str, operation: Callable[[Connection], T]) -> T:
        """Run `operation` in a transaction, as `begin_write` does, and return its result after the commit.

        With SQLite, concurrent operations share one transaction, so `operation` must fail only on disk or database
        errors.
        """
        if self._is_sqlite:
            return self._group_commit.run_operation(operation)
        with self.begin_write(lock_key) as session:
            return operation(session.connection())

    @contextmanager
    def _begin_core_transaction(self) -> Iterator[Connection]:
        with self._acquire_write_lock(), self._write_engine.begin() as connection:
            yield connection

    @contextmanager
    def lock_job(self, job_id: int) -> Iterator[tuple[Session, Job]]:
        """Yield a write session and job `job_id`, with its study locked. Raise `NotFoundError` for an unknown job."""
        with self.begin_read() as session:
            study_uid = session.scalar(select(StoredStudy.uid).join(Job).where(Job.id == job_id))
        if study_uid is None:
            raise NotFoundError(f"Job {job_id} does not exist.")
        with self.begin_write(study_uid) as session:
            yield session, session.get_one(Job, job_id)

    def truncate_wal(self) -> None:
        """Truncate SQLite's write-ahead log, which still contains deleted rows after `secure_delete` overwrites
        them.
        """
        if self._is_sqlite:
            with self._acquire_write_lock(), closing(self.engine.raw_connection()) as connection:
                connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
