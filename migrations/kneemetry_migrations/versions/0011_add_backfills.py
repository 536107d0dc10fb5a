"""Add the tables for back-fills and catch-ups. Studies that are already erased have no UID, and so get no marker."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "backfills",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("created_by", sa.Text(), nullable=False),
        sa.Column("is_scheduled", sa.Boolean(), nullable=False),
        sa.Column("start_date", sa.Date(), nullable=False),
        sa.Column("end_date", sa.Date(), nullable=False),
        sa.Column("modalities", sa.JSON(), nullable=False),
        sa.Column("descriptions", sa.JSON(), nullable=False),
        sa.Column("send_results", sa.Boolean(), nullable=False),
        sa.Column("state", sa.String(20), nullable=False, index=True),
        sa.Column("reason", sa.Text()),
        sa.Column("listed_day_count", INTEGER, nullable=False),
        sa.Column("incomplete_dates", sa.JSON(), nullable=False),
        sa.Column("failure_count", INTEGER, nullable=False),
        sa.Column("due_at", sa.DateTime(), nullable=False),
        sa.Column("step_started_at", sa.DateTime(), index=True),
        sa.Column("lease", sa.Text()),
        sa.Column("lease_expires_at", sa.DateTime(), index=True),
    )
    op.create_table(
        "backfill_items",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("backfill_id", INTEGER, sa.ForeignKey("backfills.id", ondelete="CASCADE"), nullable=False),
        sa.Column("study_uid", sa.Text(), index=True),
        sa.Column("study_date", sa.Date(), nullable=False),
        sa.Column("description", sa.Text(), nullable=False),
        sa.Column("instance_count", INTEGER, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("attempt_count", INTEGER, nullable=False),
        sa.Column("due_at", sa.DateTime(), nullable=False),
        sa.Index("ix_backfill_items_backfill_id_state_id", "backfill_id", "state", "id"),
        sa.Index("ix_backfill_items_state_study_uid", "state", "study_uid"),
    )
    op.create_table(
        "study_markers",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("uid_digest", sa.Text(), nullable=False, unique=True),
        sa.Column("is_erased", sa.Boolean(), nullable=False),
        sa.Column("is_unsent", sa.Boolean(), nullable=False),
        sa.Column("listed_count", INTEGER),
        sa.Column("checked_count", INTEGER),
        sa.Column("series_counts", sa.JSON(), nullable=False),
    )
