"""Add the version of a user, and the identity of a user who signs in by OpenID Connect. Existing users are local."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("users", sa.Column("version", INTEGER, nullable=False, server_default="1"))
    op.add_column("users", sa.Column("oidc_issuer", sa.Text()))
    op.add_column("users", sa.Column("oidc_subject", sa.Text()))
    op.create_index("ix_users_oidc_issuer_oidc_subject", "users", ["oidc_issuer", "oidc_subject"], unique=True)
