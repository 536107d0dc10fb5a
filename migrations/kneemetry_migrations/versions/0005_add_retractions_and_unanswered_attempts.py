"""Add the retraction of moved or rejected images, and the count of a delivery's unanswered attempts."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("instances", sa.Column("retraction", sa.String(20)))
    op.add_column("deliveries", sa.Column("unanswered_count", INTEGER, nullable=False, server_default="0"))
