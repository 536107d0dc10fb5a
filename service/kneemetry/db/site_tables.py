"""Tables for users, the audit log, endpoints, processes and metrics. Every change to them needs a migration."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, Double, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from kneemetry.config.roles import UserRole
from kneemetry.db.base import OrmBase
from kneemetry.db.study_tables import Job


class ProcessHeartbeat(OrmBase):
    """The latest heartbeat of a running process."""

    __tablename__ = "processes"

    role: Mapped[str]
    host: Mapped[str]
    pid: Mapped[int]
    device: Mapped[str | None]
    seen_at: Mapped[datetime]


class User(OrmBase):
    """A person or a program. Users are never deleted, so a name in the audit log always identifies the same user."""

    __tablename__ = "users"
    __table_args__ = (Index(None, "oidc_issuer", "oidc_subject", unique=True),)

    name: Mapped[str] = mapped_column(unique=True)
    full_name: Mapped[str]
    role: Mapped[UserRole]
    password_hash: Mapped[str | None]
    """None for a user who uses only API tokens, or single sign-on."""
    disabled: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime]
    version: Mapped[int] = mapped_column(default=1)
    """Incremented by each change."""
    oidc_issuer: Mapped[str | None]
    oidc_subject: Mapped[str | None]
    """With `oidc_issuer`, the identity at the identity provider. Both are None for a local user."""

    @property
    def uses_single_sign_on(self) -> bool:
        return self.oidc_subject is not None

    @property
    def can_sign_in(self) -> bool:
        return (self.password_hash is not None or self.uses_single_sign_on) and not self.disabled


class Token(OrmBase):
    """An API token or a session. It has the current role of its user."""

    __tablename__ = "tokens"

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    digest: Mapped[str] = mapped_column(unique=True)
    is_session: Mapped[bool]
    label: Mapped[str]
    created_at: Mapped[datetime]
    expires_at: Mapped[datetime | None]
    used_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]

    user: Mapped[User] = relationship(lazy="joined")


class AuditEntry(OrmBase):
    """A record of who read or changed what. It references jobs by ID and contains no patient data."""

    __tablename__ = "audit"

    at: Mapped[datetime] = mapped_column(index=True)
    actor: Mapped[str] = mapped_column(index=True)
    address: Mapped[str]
    action: Mapped[str]
    detail: Mapped[str]

    jobs: Mapped[list[AuditedJob]] = relationship(lazy="selectin", order_by="AuditedJob.id")

    @property
    def job_ids(self) -> list[int]:
        return [audited_job.job_id for audited_job in self.jobs]


class AuditedJob(OrmBase):
    """Links an audit log entry to a job."""

    __tablename__ = "audited_jobs"

    entry_id: Mapped[int] = mapped_column(ForeignKey("audit.id", ondelete="CASCADE"), index=True)
    job_id: Mapped[int] = mapped_column(ForeignKey(Job.id), index=True)


class StoredDestination(OrmBase):
    """A destination that was added at run time."""

    __tablename__ = "destinations"

    name: Mapped[str] = mapped_column(unique=True)
    definition: Mapped[dict[str, Any]] = mapped_column(JSON)


class StoredSender(OrmBase):
    """An allowed sender that was added at run time."""

    __tablename__ = "senders"

    sender: Mapped[str] = mapped_column(unique=True)


class MetricSample(OrmBase):
    """One sample of a Prometheus counter or histogram, summed over all past and current processes."""

    __tablename__ = "tallies"
    __table_args__ = (UniqueConstraint("name", "labels"),)

    name: Mapped[str]
    labels: Mapped[str]
    value: Mapped[float] = mapped_column(Double)


class SchemaFlag(OrmBase):
    """A named flag that a migration has set for this database."""

    __tablename__ = "facts"

    name: Mapped[str] = mapped_column(unique=True)
