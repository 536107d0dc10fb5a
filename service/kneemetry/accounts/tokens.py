"""API tokens and sessions. Only a secret's SHA-256 digest is stored; 256 random bits need no slow hash function."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import BaseModel, ConfigDict, Field, SecretStr
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from kneemetry.accounts import audit, users
from kneemetry.accounts.audit import Actor
from kneemetry.db.database import Database
from kneemetry.db.site_tables import Token, User
from kneemetry.errors import ConflictError, NotFoundError

_SESSION_LIFETIME, _SESSION_IDLE_TIMEOUT = timedelta(hours=12), timedelta(hours=1)
_USAGE_UPDATE_INTERVAL = timedelta(minutes=1)


class NewToken(BaseModel):
    """The parameters of a new API token."""

    model_config = ConfigDict(extra="forbid")

    user: users.UserName
    label: users.DisplayLabel = ""
    days: int | None = Field(
        None, ge=1, le=3650, description="The lifetime in days. By default, the token is valid until it is revoked."
    )


def list_api_tokens(database: Database) -> Sequence[Token]:
    """Return all API tokens, including revoked and expired ones, but no sessions."""
    with database.begin_read() as session:
        return session.scalars(select(Token).filter_by(is_session=False).order_by(Token.id)).all()


def create_token(database: Database, actor: Actor, new_token: NewToken) -> tuple[Token, str]:
    """Create an API token, and return it with its secret. The secret is not stored and cannot be retrieved later."""
    with database.begin_write("users") as session:
        now = database.now()
        token = Token(user=users.get_user(session, new_token.user), is_session=False, label=new_token.label)
        if token.user.uses_single_sign_on:  # The token would stay valid after the provider has removed the user.
            raise ConflictError(f"{token.user.name} uses single sign-on. Only a local user can have an API token.")
        secret = _issue_token(session, token, now, timedelta(days=new_token.days) if new_token.days else None)
        audit.record_event(session, now, actor, "create-token", f"{token.id} for {token.user.name}")
    return token, secret


def revoke_token(database: Database, actor: Actor, token_id: int) -> Token:
    """Revoke and return API token `token_id`. Raise `NotFoundError` if it does not exist."""
    with database.begin_write("users") as session:
        token = session.scalar(select(Token).filter_by(id=token_id, is_session=False))
        if token is None:
            raise NotFoundError("There is no such token.")
        token.revoked_at = token.revoked_at or database.now()
        audit.record_event(session, database.now(), actor, "revoke-token", f"{token.id} of {token.user.name}")
    return token


def sign_in(database: Database, name: str, password: SecretStr, address: str) -> tuple[Token, str] | None:
    """Return a new session and its secret, or None if `name` and `password` are not valid. Audit both outcomes."""
    with database.begin_read() as session:
        user = users.find_user(session, name)
    is_verified = users.verify_password(user, password)
    with database.begin_write("users") as session:
        # An unknown name is not recorded: it may be a password that was typed into the name field.
        now, actor = database.now(), Actor(user.name if user else "unknown:", address)
        current_user = user and session.get_one(User, user.id)
        if not (is_verified and user and current_user and current_user.password_hash == user.password_hash):
            audit.record_event(session, now, actor, "refused", "sign-in")
            return None
        return create_session(session, now, current_user, address)


def create_session(session: Session, now: datetime, user: User, address: str) -> tuple[Token, str]:
    """Return a new session for the authenticated `user`, and its secret. Audit the sign-in."""
    session.execute(delete(Token).where(Token.is_session, Token.expires_at <= now))
    audit.record_event(session, now, Actor(user.name, address), "sign-in")
    token = Token(user=user, is_session=True, label="")
    return token, _issue_token(session, token, now, _SESSION_LIFETIME)


def sign_out(database: Database, actor: Actor, token: Token) -> None:
    """Delete `token` if it is a session, and record the sign-out."""
    with database.begin_write("users") as session:
        session.execute(delete(Token).filter_by(digest=token.digest, is_session=True))
        audit.record_event(session, database.now(), actor, "sign-out")


def authenticate_token(database: Database, secret: str, *, record_usage: bool = True) -> Token | None:
    """Return the valid token or session for `secret`, or None.

    Pass `record_usage=False` for automatic page refreshes, which must not reset the session's idle timeout.
    """
    with database.begin_read() as session:
        token = session.scalar(select(Token).filter_by(digest=_hash_secret(secret)))
    now = database.now()
    if token is None or not _is_valid(token, now):
        return None
    if record_usage and (token.used_at is None or now - token.used_at >= _USAGE_UPDATE_INTERVAL):
        with database.begin_write() as session:
            session.execute(update(Token).filter_by(digest=token.digest).values(used_at=now))
    return token


def _is_valid(token: Token, now: datetime) -> bool:
    is_idle = token.is_session and now - (token.used_at or token.created_at) > _SESSION_IDLE_TIMEOUT
    return not (token.revoked_at or token.user.disabled or is_idle or (token.expires_at and token.expires_at <= now))


def _issue_token(session: Session, token: Token, now: datetime, lifetime: timedelta | None) -> str:
    secret = f"km_{secrets.token_urlsafe(32)}"
    token.digest, token.created_at, token.expires_at = _hash_secret(secret), now, now + lifetime if lifetime else None
    session.add(token)
    session.flush()
    return secret


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
