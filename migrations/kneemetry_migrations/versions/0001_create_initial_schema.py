"""Create the initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "discards",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("study_uid", sa.Text()),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("calling_ae", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("file", sa.Text()),
        sa.Column("received_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_discards"),
    )
    op.create_index("ix_discards_study_uid", "discards", ["study_uid"])

    op.create_table(
        "processes",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", INTEGER, nullable=False),
        sa.Column("device", sa.Text()),
        sa.Column("seen_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_processes"),
    )
    op.create_table(
        "studies",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("patient_name", sa.Text(), nullable=False),
        sa.Column("accession", sa.Text(), nullable=False),
        sa.Column("date", sa.Text(), nullable=False),
        sa.Column("received_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_studies"),
        sa.UniqueConstraint("uid", "identity", name="uq_studies_uid_identity"),
    )
    op.create_index("ix_studies_accession", "studies", ["accession"])
    op.create_index("ix_studies_patient_id", "studies", ["patient_id"])
    op.create_index("ix_studies_received_at", "studies", ["received_at"])

    op.create_table(
        "jobs",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("study_id", INTEGER, nullable=False),
        sa.Column("analysis", sa.Text(), nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("attempts", INTEGER, nullable=False),
        sa.Column("reassigned", sa.Boolean(), nullable=False),
        sa.Column("lease", sa.Text()),
        sa.Column("due_at", sa.DateTime()),
        sa.Column("device", sa.Text()),
        sa.Column("inputs", sa.JSON(), nullable=False),
        sa.Column("skipped", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_jobs_study_id"),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.UniqueConstraint("study_id", "analysis", name="uq_jobs_study_id_analysis"),
    )
    op.create_index("ix_jobs_state_id", "jobs", ["state", "id"])

    op.create_table(
        "series",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("study_id", INTEGER, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("modality", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("calling_ae", sa.Text(), nullable=False),
        sa.Column("objection", sa.Text()),
        sa.Column("complete_at", sa.DateTime()),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_series_study_id"),
        sa.PrimaryKeyConstraint("id", name="pk_series"),
        sa.UniqueConstraint("study_id", "uid", name="uq_series_study_id_uid"),
    )
    op.create_index("ix_series_complete_at", "series", ["complete_at"])

    op.create_table(
        "events",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("job_id", INTEGER, nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_events_job_id"),
        sa.PrimaryKeyConstraint("id", name="pk_events"),
    )
    op.create_index("ix_events_job_id", "events", ["job_id"])

    op.create_table(
        "instances",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("series_id", INTEGER, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("first_file", sa.Text(), nullable=False),
        sa.Column("association", sa.Text(), nullable=False),
        sa.Column("positions_mm", sa.JSON(), nullable=False),
        sa.Column("stated_count", INTEGER),
        sa.Column("received_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name="fk_instances_series_id"),
        sa.PrimaryKeyConstraint("id", name="pk_instances"),
    )
    op.create_index("ix_instances_series_id", "instances", ["series_id"])
    op.create_index("ix_instances_uid", "instances", ["uid"])

    op.create_table(
        "revisions",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("job_id", INTEGER, nullable=False),
        sa.Column("predecessor_id", INTEGER),
        sa.Column("number", INTEGER, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("report", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_revisions_job_id"),
        sa.ForeignKeyConstraint(["predecessor_id"], ["revisions.id"], name="fk_revisions_predecessor_id"),
        sa.PrimaryKeyConstraint("id", name="pk_revisions"),
        sa.UniqueConstraint("predecessor_id", name="uq_revisions_predecessor_id"),
    )
    op.create_index("ix_revisions_job_id", "revisions", ["job_id"])

    op.create_table(
        "routes",
        sa.Column("job_id", INTEGER, nullable=False),
        sa.Column("series_id", INTEGER, nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_routes_job_id"),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name="fk_routes_series_id"),
        sa.PrimaryKeyConstraint("job_id", "series_id", name="pk_routes"),
    )
    op.create_index("ix_routes_series_id", "routes", ["series_id"])

    op.create_table(
        "transfers",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("association", sa.Text(), nullable=False),
        sa.Column("series_id", INTEGER, nullable=False),
        sa.Column("open_until", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name="fk_transfers_series_id"),
        sa.PrimaryKeyConstraint("id", name="pk_transfers"),
        sa.UniqueConstraint("association", "series_id", name="uq_transfers_association_series_id"),
    )
    op.create_table(
        "results",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("revision_id", INTEGER, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("sop_class_uid", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["revision_id"], ["revisions.id"], name="fk_results_revision_id"),
        sa.PrimaryKeyConstraint("id", name="pk_results"),
        sa.UniqueConstraint("uid", name="uq_results_uid"),
    )
    op.create_index("ix_results_revision_id", "results", ["revision_id"])

    op.create_table(
        "deliveries",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("job_id", INTEGER, nullable=False),
        sa.Column("result_id", INTEGER, nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("attempts", INTEGER, nullable=False),
        sa.Column("refusals", INTEGER, nullable=False),
        sa.Column("due_at", sa.DateTime()),
        sa.Column("sent_at", sa.DateTime()),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_deliveries_job_id"),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name="fk_deliveries_result_id"),
        sa.PrimaryKeyConstraint("id", name="pk_deliveries"),
    )
    op.create_index("ix_deliveries_job_id", "deliveries", ["job_id"])
    op.create_index("ix_deliveries_result_id", "deliveries", ["result_id"])
    op.create_index("ix_deliveries_state_due_at", "deliveries", ["state", "due_at"])
