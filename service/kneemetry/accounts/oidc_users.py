"""Users who sign in through the identity provider. An issuer and a subject identify one; a name never does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count

from anyascii import anyascii
from sqlalchemy import select
from sqlalchemy.orm import Session

from kneemetry.accounts import audit, tokens, users
from kneemetry.accounts.audit import Actor
from kneemetry.config.roles import UserRole
from kneemetry.db.database import Database
from kneemetry.db.site_tables import User
from kneemetry.errors import KneemetryError

_SYSTEM_NAME = "single-sign-on:"


class AccessDeniedError(KneemetryError):
    """The provider has authenticated a user who may not use the service."""


@dataclass(frozen=True)
class Identity:
    """The validated claims of one sign-in."""

    issuer: str
    subject: str
    user_name: str
    full_name: str
    groups: Sequence[str]


def sign_in(database: Database, identity: Identity, role: UserRole | None, address: str) -> str:
    """Create or update the user of `identity` with `role`, and return the secret of a new session.

    If `role` is None or the user is disabled, end the user's sessions and raise `AccessDeniedError`.
    """
    with database.begin_write("users") as session:
        now, system_actor = database.now(), Actor(_SYSTEM_NAME, address)
        user = session.scalar(select(User).filter_by(oidc_issuer=identity.issuer, oidc_subject=identity.subject))
        if role and not (user and user.disabled):
            full_name = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", identity.full_name).split())
            fields = {"role": role, "full_name": full_name[: users.MAX_NAME_LENGTH]}
            if user:
                users.apply_changes(session, now, system_actor, user, users.UserChange.model_validate(fields))
            else:
                name = _find_unused_name(session, identity.user_name)
                user = User(name=name, oidc_issuer=identity.issuer, oidc_subject=identity.subject, **fields)
                users.insert_user(session, now, system_actor, user)
            return tokens.create_session(session, now, user, address)[1]
        reason = _get_denial_reason(identity, user)
        if user:
            users.delete_sessions(session, user)
        detail = f"sign-in of {user.name if user else _normalize_name(identity.user_name)}: {reason}"
        audit.record_event(session, now, Actor(user.name, address) if user else system_actor, "refused", detail)
    raise AccessDeniedError(f"You have no access to kneemetry: {reason}. Ask your administrator.")


def _get_denial_reason(identity: Identity, user: User | None) -> str:
    if user and user.disabled:
        return "the account is disabled"
    return "no group of the account has a role" if identity.groups else "the identity provider sent no groups"


def _normalize_name(claim: str) -> str:
    """Return `claim` as a valid `users.UserName`."""
    name = re.sub(r"[^a-z0-9_.@-]+", "-", anyascii(claim).lower()).strip("_.@-")
    return name[: users.MAX_NAME_LENGTH] or "user"


def _find_unused_name(session: Session, claim: str) -> str:
    """Return the normalized `claim`, with the suffix `-2`, `-3` and so on if another user has that name."""
    base_name, suffixes = _normalize_name(claim), chain([""], (f"-{number}" for number in count(2)))
    names = (base_name[: users.MAX_NAME_LENGTH - len(suffix)] + suffix for suffix in suffixes)
    return next(name for name in names if not users.find_user(session, name))
