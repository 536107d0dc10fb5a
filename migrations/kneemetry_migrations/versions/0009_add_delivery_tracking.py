"""Add the columns for destination health, bulk actions and the recipients of erased studies.

A `done` job whose current result was cancelled for every destination gets a `reason`, which marks it as not sent.
"""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

MARK_UNSENT_JOBS = """
UPDATE jobs SET reason = 'No destination takes these results.'
WHERE state = 'done' AND reason IS NULL
AND id IN (SELECT job_id FROM deliveries WHERE state = 'cancelled')
AND EXISTS (
    SELECT 1 FROM revisions WHERE revisions.job_id = jobs.id AND revisions.state = 'current' AND NOT EXISTS (
        SELECT 1 FROM results JOIN deliveries ON deliveries.result_id = results.id
        WHERE results.revision_id = revisions.id AND deliveries.sent_at IS NOT NULL
    )
)
"""


def upgrade() -> None:
    op.add_column("jobs", sa.Column("erased_recipients", sa.JSON()))
    op.add_column("deliveries", sa.Column("previous_reason", sa.Text()))
    op.add_column("deliveries", sa.Column("retry_requested_at", sa.DateTime()))
    op.add_column("deliveries", sa.Column("request_id", sa.Text()))
    op.add_column(
        "deliveries", sa.Column("is_identity_withdrawal", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.execute(MARK_UNSENT_JOBS)
