"""Tables for installed model bundles and shadow runs. Every change to them needs a migration."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from kneemetry.db.base import OrmBase
from kneemetry.db.study_tables import Job


class InstalledBundle(OrmBase):
    """A model bundle that the site has installed. Its files are in the data directory and are immutable."""

    __tablename__ = "bundles"
    __table_args__ = (UniqueConstraint("name", "version"),)

    name: Mapped[str]
    version: Mapped[str]
    manifest: Mapped[dict[str, Any]] = mapped_column(JSON)
    installed_at: Mapped[datetime]


class BundleActivation(OrmBase):
    """One activation of a bundle. A model's latest row is in effect, and a rollback deletes that row.

    A model without rows uses the shipped bundle.
    """

    __tablename__ = "activations"

    name: Mapped[str]
    version: Mapped[str | None]
    """None for the bundle that ships with the release."""
    at: Mapped[datetime]


class ShadowCandidate(OrmBase):
    """The bundle that runs in shadow mode for a model."""

    __tablename__ = "candidates"

    name: Mapped[str] = mapped_column(unique=True)
    version: Mapped[str]
    since: Mapped[datetime]
    """The candidate runs on the jobs whose images were received after this time."""


class ShadowRunState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


class ShadowRun(OrmBase):
    """The output of a candidate for one job's images. It is never encoded or sent."""

    __tablename__ = "shadow_runs"
    __table_args__ = (UniqueConstraint("job_id", "version"),)

    job_id: Mapped[int] = mapped_column(ForeignKey(Job.id))
    version: Mapped[str]
    state: Mapped[ShadowRunState]
    at: Mapped[datetime]
    """When `inputs` was last found to equal the job's inputs."""
    inputs: Mapped[dict[str, str]] = mapped_column(JSON)
    reports: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    reason: Mapped[str | None]
    """Why the run failed or produced no report."""
    is_training_patient: Mapped[bool] = mapped_column("learned")
    """Whether the candidate was trained on this patient."""
