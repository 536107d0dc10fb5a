"""Add the digest by which a repeated review request is recognised. Existing revisions have none."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("revisions", sa.Column("request_digest", sa.Text()))
