"""Process heartbeats, which record the role, host and device of each running process."""

import socket
from collections.abc import Collection, Sequence
from datetime import timedelta

from sqlalchemy import delete, or_, select

from kneemetry.db.database import Database
from kneemetry.db.file_store import FileStore
from kneemetry.db.metrics import Metrics, add_increments
from kneemetry.db.site_tables import ProcessHeartbeat

_STALE_HEARTBEAT_AGE = timedelta(hours=1)


def send_heartbeat(database: Database, metrics: Metrics, role: str, pid: int, device: str | None = None) -> None:
    """Record that process `pid` on this host is running, and store the increments of its `metrics`."""
    key = {"role": role, "host": socket.gethostname(), "pid": pid}
    with metrics.collect_increments() as increments, database.begin_write("processes") as session:
        add_increments(session, increments)
        process = session.scalar(select(ProcessHeartbeat).filter_by(**key)) or ProcessHeartbeat(**key)
        process.device, process.seen_at = device, database.now()
        session.add(process)


def remove_heartbeat(database: Database, pid: int) -> None:
    """Delete the heartbeat of process `pid` on this host, and all heartbeats older than `_STALE_HEARTBEAT_AGE`."""
    is_this_process = (ProcessHeartbeat.host == socket.gethostname()) & (ProcessHeartbeat.pid == pid)
    with database.begin_write("processes") as session:
        is_stale = ProcessHeartbeat.seen_at < database.now() - _STALE_HEARTBEAT_AGE
        session.execute(delete(ProcessHeartbeat).where(or_(is_this_process, is_stale)))


def list_live_processes(database: Database) -> Sequence[ProcessHeartbeat]:
    """Return the processes that have sent a heartbeat within one lease duration."""
    recent = select(ProcessHeartbeat).where(ProcessHeartbeat.seen_at > database.now() - database.lease_duration)
    with database.begin_read() as session:
        return session.scalars(recent.order_by(ProcessHeartbeat.id)).all()


def get_unready_reason(
    database: Database, file_store: FileStore, roles: Collection[str], host: str | None = None
) -> str | None:
    """Return why `roles` are not ready on `host`, or None if they are. If `host` is None, any host counts."""
    # The disk is checked first, because a full disk also stops the heartbeats.
    if "listener" in roles and not file_store.has_free_space():
        return "The disk is nearly full, so images are refused."
    running = {process.role for process in list_live_processes(database) if host in (None, process.host)}
    if missing := [role for role in dict.fromkeys(roles) if role not in running]:
        return f"No {' or '.join(missing)} is running."
    return None
