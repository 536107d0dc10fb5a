"""Process roles and user roles."""

import os
from enum import StrEnum


class Role(StrEnum):
    """The function of one service process."""

    LISTENER = "listener"
    WORKER = "worker"
    SENDER = "sender"
    SWEEPER = "sweeper"
    WEB = "web"


def get_default_roles() -> list[Role]:
    """Return one of each role, and a second listener if there are several cores.

    One listener process can use only about one core, regardless of its number of associations.
    """
    return [Role.LISTENER, *Role] if (os.cpu_count() or 1) > 1 else [*Role]


class UserRole(StrEnum):
    """The permissions of a user. Each role includes the permissions of the roles defined before it."""

    MONITOR = "monitor"
    """May read metrics and status, but no patient data."""
    VIEWER = "viewer"
    REVIEWER = "reviewer"
    ADMIN = "admin"

    def includes(self, other: UserRole) -> bool:
        """Return whether this role has all permissions of `other`."""
        order = list(UserRole)
        return order.index(self) >= order.index(other)
