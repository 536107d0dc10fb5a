"""Add reviews, the keys and findings that jobs are searched by, and the messages of HL7 and webhook deliveries."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

from kneemetry.db import search_keys

revision = "0003"
down_revision = "0002"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _add_reviews()
    _add_search_keys()
    _add_findings()
    op.add_column("deliveries", sa.Column("messages", sa.JSON()))
    op.create_index("ix_deliveries_destination_name_sent_at", "deliveries", ["destination_name", "sent_at"])


def _add_reviews() -> None:
    for name in ("reason", "reviewer", "reviewer_name"):
        op.add_column("revisions", sa.Column(name, sa.Text()))
    op.add_column("revisions", sa.Column("verdict", sa.String(20)))
    op.add_column("revisions", sa.Column("reviewed_at", sa.DateTime()))
    for name in ("automatic", "proposal"):
        op.add_column("revisions", sa.Column(name, sa.JSON()))
    for table, name in (*(("revisions", flag) for flag in ("withdraws", "blind", "outdated")), ("jobs", "rerun")):
        op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute("UPDATE revisions SET withdraws = TRUE WHERE state = 'withdrawal'")
    op.add_column("jobs", sa.Column("turnaround_seconds", sa.Double()))
    op.add_column("jobs", sa.Column("review", sa.String(20)))
    op.execute(
        "UPDATE jobs SET review = 'unreviewed' WHERE id IN (SELECT job_id FROM revisions WHERE state = 'current')"
    )
    op.create_index("ix_jobs_review_id", "jobs", ["review", "id"])
    op.create_index("ix_jobs_search", "jobs", ["id", "study_id", "analysis", "state", "review"])


def _add_search_keys() -> None:
    for name in ("name_key", "date_key"):
        op.add_column("studies", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    update_keys = sa.text("UPDATE studies SET name_key = :name, date_key = :date WHERE id = :id")
    for rows in _iter_batches("studies", sa.column("patient_name"), sa.column("date")):
        values = [
            {"id": id_, "name": search_keys.build_name_key(name), "date": search_keys.build_date_key(date)}
            for id_, name, date in rows
        ]
        op.get_bind().execute(update_keys, values)


def _add_findings() -> None:
    findings = op.create_table(
        "findings",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("job_id", INTEGER, nullable=False),
        sa.Column("side", sa.Text()),
        sa.Column("measurement", sa.Text(), nullable=False),
        sa.Column("finding", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_findings_job_id"),
        sa.PrimaryKeyConstraint("id", name="pk_findings"),
    )
    for rows in _iter_batches("revisions", sa.column("job_id"), sa.column("state"), sa.column("report", sa.JSON())):
        finding_rows = [
            {"job_id": job_id, "side": report["side"], "measurement": key, "finding": value["finding"].lower()}
            for _, job_id, state, report in rows
            for key, value in report["measurements"].items()
            if state == "current" and value["finding"]
        ]
        op.bulk_insert(findings, finding_rows)
    op.create_index("ix_findings_job_id_finding_measurement", "findings", ["job_id", "finding", "measurement"])


def _iter_batches(table: str, *columns: sa.ColumnClause[Any]) -> Iterator[Sequence[Any]]:
    source, last_id = sa.table(table, sa.column("id", INTEGER), *columns), 0
    while (
        rows := op.get_bind().execute(sa.select(source).where(source.c.id > last_id).order_by("id").limit(1000)).all()
    ):
        yield rows
        last_id = rows[-1][0]
