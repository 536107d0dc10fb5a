"""The table of refused senders. Every change to it needs a migration."""

from datetime import datetime

from sqlalchemy.orm import Mapped

from kneemetry.db.base import OrmBase


class Refusal(OrmBase):
    """The refused requests of one sender, for one reason, on one day. It contains no patient data."""

    __tablename__ = "refusals"

    calling_ae: Mapped[str]
    """Empty if the connection was refused before its association request."""
    address: Mapped[str]
    reason: Mapped[str]
    request_count: Mapped[int]
    first_at: Mapped[datetime]
    last_at: Mapped[datetime]
    is_resolved: Mapped[bool]
    """Whether an association of the sender has been accepted since `last_at`."""
