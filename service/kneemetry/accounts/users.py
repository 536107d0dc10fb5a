"""Users and their passwords."""

import threading
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, StringConstraints
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config.roles import UserRole
from kneemetry.db.database import Database
from kneemetry.db.site_tables import Token, User
from kneemetry.errors import ConflictError, NotFoundError

MAX_NAME_LENGTH = 64
USER_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$"
UserName = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=USER_NAME_PATTERN)]
DisplayLabel = Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
_MIN_PASSWORD_LENGTH, _MAX_PASSWORD_LENGTH = 12, 256


def _validate_password_length(password: SecretStr) -> SecretStr:
    if not _MIN_PASSWORD_LENGTH <= len(password) <= _MAX_PASSWORD_LENGTH:
        raise ValueError(f"it must have {_MIN_PASSWORD_LENGTH} to {_MAX_PASSWORD_LENGTH} characters")
    return password


Password = Annotated[
    SecretStr,
    AfterValidator(_validate_password_length),
    Field(json_schema_extra={"minLength": _MIN_PASSWORD_LENGTH, "maxLength": _MAX_PASSWORD_LENGTH}),
]

_HASHER = PasswordHasher()
_HASH_SEMAPHORE = threading.BoundedSemaphore(2)  # Each Argon2 hash uses 64 MiB of memory.


class NewUser(BaseModel):
    """The parameters of a new user."""

    model_config = ConfigDict(extra="forbid")

    name: UserName
    role: UserRole
    full_name: DisplayLabel = ""
    password: Password | None = Field(
        None, description="A user without a password cannot sign in, but can use API tokens."
    )


class UserChange(BaseModel):
    """The fields of a user to change. Omitted fields keep their values."""

    model_config = ConfigDict(extra="forbid")

    role: UserRole | None = None
    full_name: DisplayLabel | None = None
    password: Password | None = None
    disabled: bool | None = None
    version: int | None = Field(
        None, ge=1, description="The `version` that was read. If the user has changed since, the request is refused."
    )


def list_users(database: Database) -> Sequence[User]:
    """Return all users, ordered by name."""
    with database.begin_read() as session:
        return session.scalars(select(User).order_by(User.name)).all()


def find_user(session: Session, name: str) -> User | None:
    """Return the user with the case-insensitive `name`, or None."""
    return session.scalar(select(User).filter_by(name=name.lower()))


def get_user(session: Session, name: str) -> User:
    """Return the user with the case-insensitive `name`. Raise `NotFoundError` if there is none."""
    if user := find_user(session, name):
        return user
    raise NotFoundError("There is no such user.")


def add_user(database: Database, actor: Actor, new_user: NewUser) -> User:
    """Create and return a local user. Raise `ConflictError` if the name is in use."""
    user = User(name=new_user.name, full_name=new_user.full_name, role=new_user.role)
    user.password_hash = _hash_password(new_user.password) if new_user.password else None
    with database.begin_write("users") as session:
        if existing_user := find_user(session, new_user.name):
            raise ConflictError(f"A user with this name already exists: {_describe_user(existing_user)}.")
        insert_user(session, database.now(), actor, user)
    return user


def insert_user(session: Session, now: datetime, actor: Actor, user: User) -> None:
    """Add `user` to `session`, with its audit entry."""
    user.created_at = now
    session.add(user)
    audit.record_event(session, now, actor, "add-user", f"{user.name}: role={user.role}")


def update_user(database: Database, actor: Actor, name: str, changes: UserChange) -> User:
    """Apply `changes` to user `name`.

    If `changes.version` is stale, raise `ConflictError`, unless the user already has every value in `changes`, as
    after a retry. Also raise it for a value that the identity provider controls.
    """
    with database.begin_read() as session:
        user = get_user(session, name)
    # Argon2 is slow, so it runs before the write transaction.
    password_hash = _hash_password(changes.password) if changes.password else None
    is_password_stored = changes.password and _is_stale(user, changes) and _matches_password(user, changes.password)
    matching_hash = user.password_hash if is_password_stored else None
    with database.begin_write("users") as session:
        user = get_user(session, name)
        if matching_hash and matching_hash == user.password_hash:
            changes = changes.model_copy(update={"password": None})
        if changed_values := _get_changed_values(user, changes):
            _check_conflicts(user, changes, changed_values)
            apply_changes(session, database.now(), actor, user, changes, password_hash)
    return user


def apply_changes(
    session: Session, now: datetime, actor: Actor, user: User, changes: UserChange, password_hash: str | None = None
) -> None:
    """Store and audit the values in `changes` that differ from `user`. `password_hash` is that of `changes.password`.

    Setting a password or disabling the user deletes the user's sessions.
    """
    if not (changed_values := _get_changed_values(user, changes)):
        return
    for field in changed_values.keys() - {"password"}:
        setattr(user, field, changed_values[field])
    if changes.password:
        user.password_hash = password_hash
    user.version += 1
    if changes.password or changes.disabled:
        delete_sessions(session, user)
    detail = ", ".join(f"{field}={value}" for field, value in changed_values.items())
    audit.record_event(session, now, actor, "change-user", f"{user.name}: {detail}")


def delete_sessions(session: Session, user: User) -> None:
    """End all sessions of `user`. API tokens are not affected."""
    session.execute(delete(Token).filter_by(user_id=user.id, is_session=True))


def _is_stale(user: User, changes: UserChange) -> bool:
    return changes.version not in (None, user.version)


def _get_changed_values(user: User, changes: UserChange) -> dict[str, Any]:
    """Return the fields of `changes` that differ from `user`. A password always counts as different."""
    values = changes.model_dump(exclude_none=True, exclude={"version"})
    return {field: value for field, value in values.items() if field == "password" or value != getattr(user, field)}


def _check_conflicts(user: User, changes: UserChange, changed_values: dict[str, Any]) -> None:
    if user.uses_single_sign_on and changed_values.keys() != {"disabled"}:
        raise ConflictError(f"{user.name} uses single sign-on: the provider sets the role, full name and password.")
    if _is_stale(user, changes):
        raise ConflictError(
            f"The user {user.name} has been changed since you read it, and is now: {_describe_user(user)}. "
            f"Not saved: {_describe_values(changed_values)}."
        )


def _describe_user(user: User) -> str:
    return _describe_values({"role": user.role, "full_name": user.full_name, "disabled": user.disabled})


def _describe_values(values: dict[str, Any]) -> str:
    descriptions = {
        "role": f"role {values.get('role')}",
        "full_name": f'full name "{values["full_name"]}"' if values.get("full_name") else "no full name",
        "password": "a new password",
        "disabled": "disabled" if values.get("disabled") else "enabled",
    }
    return ", ".join(descriptions[field] for field in values)


def verify_password(user: User | None, password: SecretStr) -> bool:
    """Return whether `user` may sign in with `password`. An unknown user takes as long, to prevent enumeration."""
    return _matches_password(user if user and user.can_sign_in else None, password)


def _matches_password(user: User | None, password: SecretStr) -> bool:
    if not (user and user.password_hash):
        _hash_password(password)
        return False
    with _HASH_SEMAPHORE, suppress(VerificationError):
        return _HASHER.verify(user.password_hash, _encode_password(password))
    return False


def _hash_password(password: SecretStr) -> str:
    with _HASH_SEMAPHORE:
        return _HASHER.hash(_encode_password(password))


def _encode_password(password: SecretStr) -> bytes:
    """Return `password` as NFKC-normalized UTF-8, so that composed and decomposed accents are equal."""
    return unicodedata.normalize("NFKC", password.get_secret_value()).encode(errors="surrogatepass")
