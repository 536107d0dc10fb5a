"""Add the searchable values of reports, the scanner of a series, the patient of a discard, and refused senders."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_PATIENT_COLUMNS = ("accession", "patient_id", "patient_name", "name_key")
# The headers are not available here, so an existing series is attributed to its sender.
_SELECT_REVISIONS = sa.text(
    """SELECT revisions.id, job_id, report, date_key, studies.received_at,
    (SELECT min(scanner) FROM routes JOIN series ON series.id = series_id WHERE routes.job_id = jobs.id) AS scanner
    FROM revisions JOIN jobs ON jobs.id = job_id JOIN studies ON studies.id = jobs.study_id
    WHERE revisions.id > :last_id AND revisions.state = 'current' ORDER BY revisions.id LIMIT 1000"""
).columns(report=sa.JSON(), received_at=sa.DateTime())


def upgrade() -> None:
    op.add_column("series", sa.Column("scanner", sa.Text(), nullable=False, server_default=""))
    op.execute("UPDATE series SET scanner = 'Sender ' || calling_ae")
    op.add_column("discards", sa.Column("is_refused", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute("UPDATE discards SET is_refused = TRUE WHERE reason LIKE 'The object is larger than the limit%'")
    _add_discard_patients()
    _add_refusals()
    _add_values()


def _add_discard_patients() -> None:
    for name in _PATIENT_COLUMNS:
        op.add_column("discards", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    columns = ", ".join(_PATIENT_COLUMNS)
    op.execute(
        f"""UPDATE discards SET ({columns}) =
        (SELECT {columns} FROM studies WHERE studies.uid = study_uid ORDER BY studies.id DESC LIMIT 1)
        WHERE study_uid IN (SELECT uid FROM studies)"""
    )


def _add_refusals() -> None:
    op.create_table(
        "refusals",
        sa.Column("id", INTEGER, primary_key=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("calling_ae", "address", "reason")),
        sa.Column("request_count", INTEGER, nullable=False),
        *(sa.Column(name, sa.DateTime(), nullable=False) for name in ("first_at", "last_at")),
        sa.Column("is_resolved", sa.Boolean(), nullable=False),
    )


def _add_values() -> None:
    table = op.create_table(
        "report_values",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("job_id", INTEGER, sa.ForeignKey("jobs.id"), nullable=False),
        sa.Column("revision_id", INTEGER, sa.ForeignKey("revisions.id"), nullable=False),
        sa.Column("side", sa.Text()),
        sa.Column("scanner", sa.Text(), nullable=False),
        sa.Column("week", sa.Date(), nullable=False),
        sa.Column("measurement", sa.Text(), nullable=False),
        sa.Column("value", sa.Double()),
        sa.Column("type_name", sa.Text()),
        sa.Column("finding", sa.Text()),
        sa.Column("borderline", sa.Boolean(), nullable=False),
    )
    last_id = 0
    while revisions := op.get_bind().execute(_SELECT_REVISIONS, {"last_id": last_id}).all():
        op.bulk_insert(table, [value_row for row in revisions for value_row in _build_value_rows(row)])
        last_id = revisions[-1].id
    for name, columns in {
        "job_id_side": ["job_id", "side"],
        "revision_id": ["revision_id"],
        "cohort": ["measurement", "job_id", "side", "value", "type_name", "finding", "borderline"],
        "trend": ["measurement", "week", "scanner", "side", "value", "type_name"],
    }.items():
        op.create_index(f"ix_report_values_{name}", "report_values", columns)


def _build_value_rows(row: Any) -> Iterator[dict[str, Any]]:
    try:
        day = date.fromisoformat(row.date_key)
    except ValueError:
        day = row.received_at.date()
    for key, measurement in ({key: {} for key in row.report["withheld"]} | row.report["measurements"]).items():
        value, finding = measurement.get("value"), measurement.get("finding")
        yield {
            "job_id": row.job_id,
            "revision_id": row.id,
            "side": row.report["side"],
            "scanner": row.scanner or "Unknown",
            "week": day - timedelta(days=day.weekday()),
            "measurement": key,
            "value": None if isinstance(value, str) else value,
            "type_name": value if isinstance(value, str) else None,
            "finding": finding and finding.lower(),
            "borderline": measurement.get("borderline", False) or finding == "borderline",
        }
