"""Add users, tokens, the audit log, named destinations, storage commitment, retention and metrics."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _add_access()
    _add_routing()
    _add_retention()
    op.create_table(
        "tallies",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_tallies"),
        sa.UniqueConstraint("name", "labels", name="uq_tallies_name_labels"),
    )


def _add_access() -> None:
    op.create_table(
        "users",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("full_name", sa.Text(), nullable=False),
        sa.Column("role", sa.String(20), nullable=False),
        sa.Column("password_hash", sa.Text()),
        sa.Column("disabled", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_users"),
        sa.UniqueConstraint("name", name="uq_users_name"),
    )
    op.create_table(
        "tokens",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("user_id", INTEGER, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("is_session", sa.Boolean(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime()),
        sa.Column("used_at", sa.DateTime()),
        sa.Column("revoked_at", sa.DateTime()),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_tokens_user_id"),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("digest", name="uq_tokens_digest"),
    )
    op.create_index("ix_tokens_user_id", "tokens", ["user_id"])

    op.create_table(
        "audit",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_audit"),
    )
    op.create_index("ix_audit_actor", "audit", ["actor"])
    op.create_index("ix_audit_at", "audit", ["at"])

    op.create_table(
        "audited_jobs",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("entry_id", INTEGER, nullable=False),
        sa.Column("job_id", INTEGER, nullable=False),
        sa.ForeignKeyConstraint(["entry_id"], ["audit.id"], name="fk_audited_jobs_entry_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_audited_jobs_job_id"),
        sa.PrimaryKeyConstraint("id", name="pk_audited_jobs"),
    )
    op.create_index("ix_audited_jobs_entry_id", "audited_jobs", ["entry_id"])
    op.create_index("ix_audited_jobs_job_id", "audited_jobs", ["job_id"])


def _add_routing() -> None:
    op.create_table(
        "destinations",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("definition", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_destinations"),
        sa.UniqueConstraint("name", name="uq_destinations_name"),
    )
    op.create_table(
        "senders",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("sender", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_senders"),
        sa.UniqueConstraint("sender", name="uq_senders_sender"),
    )
    op.add_column("deliveries", sa.Column("destination_name", sa.Text(), nullable=False, server_default="default"))
    op.add_column("deliveries", sa.Column("transaction_uid", sa.Text()))
    op.add_column("deliveries", sa.Column("inquiries", INTEGER, nullable=False, server_default="0"))
    op.create_index("ix_deliveries_transaction_uid", "deliveries", ["transaction_uid"])


def _add_retention() -> None:
    op.add_column("instances", sa.Column("removed", sa.Boolean(), nullable=False, server_default=sa.false()))
    for column in ("images_since", "details_since"):
        op.add_column("studies", sa.Column(column, sa.DateTime()))
        op.execute(f"UPDATE studies SET {column} = received_at")
        op.create_index(f"ix_studies_{column}", "studies", [column])
    op.create_index("ix_discards_received_at", "discards", ["received_at"])

    op.create_table(
        "facts",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_facts"),
        sa.UniqueConstraint("name", name="uq_facts_name"),
    )
    # Release 0.1 never deleted data. This flag disables the default retention period for an existing database.
    op.execute(
        "INSERT INTO facts (name) SELECT 'older-than-retention' "
        "WHERE EXISTS (SELECT 1 FROM studies) OR EXISTS (SELECT 1 FROM discards)"
    )
