"""Destinations and allowed senders, from the settings and from the database."""

import hashlib
import json
from collections.abc import Mapping

from sqlalchemy import select

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.config import url_secrets
from kneemetry.config.addresses import Sender
from kneemetry.config.endpoints import SECRET_REQUIRED_MESSAGE, Destination, DestinationKind
from kneemetry.config.sender_hosts import get_host_error
from kneemetry.config.settings import Settings
from kneemetry.db.database import Database
from kneemetry.db.site_tables import StoredDestination, StoredSender
from kneemetry.errors import ConflictError, NotFoundError, UnsuitableError
from kneemetry.repositories import delivery_rules

ABSENT_VERSION = "none"
_LOCK_KEY = "directory"
_MAX_RECONCILED_JOBS = 100  # This bounds the duration of a request. The sweeper handles the remaining jobs.
_DEFINED_IN_SETTINGS = "This entry is defined in the settings, and can be changed only there."


def get_destinations(database: Database, settings: Settings) -> dict[str, Destination]:
    """Return all destinations by name. The settings override a stored destination with the same name."""
    with database.begin_read() as session:
        rows = session.scalars(select(StoredDestination).order_by(StoredDestination.id))
        stored = {row.name: Destination.model_validate(row.definition) for row in rows}
    return stored | settings.all_destinations


def get_destination(database: Database, settings: Settings, name: str) -> Destination:
    """Return destination `name`. Raise `NotFoundError` if it does not exist."""
    if destination := get_destinations(database, settings).get(name):
        return destination
    raise NotFoundError("There is no such destination.")


def get_retrieval_source(database: Database, settings: Settings) -> Destination | None:
    """Return the PACS that studies are retrieved from, or None."""
    return select_retrieval_source(settings, get_destinations(database, settings))


def select_retrieval_source(settings: Settings, destinations: Mapping[str, Destination]) -> Destination | None:
    """Return the PACS that `fetch_from` specifies. If it is not set, fall back to the first PACS in `destinations`."""
    source = settings.get_fetch_source(destinations)
    if source or "fetch_from" in settings.model_fields_set:
        return source
    return next((destination for destination in destinations.values() if destination.kind.is_pacs), None)


def compute_version(destination: Destination | None) -> str:
    """Return a digest of every field of `destination`, or `ABSENT_VERSION` for None."""
    if destination is None:
        return ABSENT_VERSION
    secret = destination.secret.get_secret_value() if destination.secret else ""
    return hashlib.sha256(f"{destination.model_dump_json()}{secret}".encode()).hexdigest()[:16]


def set_destination(
    database: Database, settings: Settings, actor: Actor, name: str, definition: Destination, version: str | None = None
) -> Destination:
    """Add or replace stored destination `name`, apply it to its unsent results, and return the stored definition.

    Raise `ConflictError` if the settings define it, or if `version` is given and is not its current version. A request
    that changes nothing succeeds with any `version`.
    """
    if name in settings.all_destinations:
        raise ConflictError(_DEFINED_IN_SETTINGS)
    with database.begin_write(_LOCK_KEY) as session:
        row = session.scalar(select(StoredDestination).filter_by(name=name)) or StoredDestination(name=name)
        stored = Destination.model_validate(row.definition) if row.definition else None
        if stored is None:
            _check_version(name, version, None, definition)
        definition = url_secrets.unmask_address(definition, stored)
        secret = _resolve_secret(definition, stored)
        fields = definition.model_dump(mode="json") | {"secret": secret}
        if (definition := Destination.model_validate(fields)) == stored:
            return definition
        _check_version(name, version, stored, definition)
        row.definition = fields
        session.add(row)
        delivery_rules.end_backoff(session, name, database.now())
        detail = url_secrets.mask_address(definition).model_dump_json(exclude_defaults=True)
        audit.record_event(session, database.now(), actor, "set-destination", f"{name}: {detail}")
    reconcile_deliveries(database, settings, _MAX_RECONCILED_JOBS)
    return definition


def reconcile_deliveries(database: Database, settings: Settings, limit: int | None = None) -> None:
    """Apply the current destinations to the unsent results of up to `limit` jobs."""
    delivery_rules.reconcile_deliveries(database, lambda: get_destinations(database, settings), limit)


def _check_version(name: str, version: str | None, stored: Destination | None, requested: Destination | None) -> None:
    """Raise `ConflictError` if `version` is not that of `stored`. The message lists what `requested` would replace."""
    if version in (None, compute_version(stored)):
        return
    if stored is None:
        raise ConflictError(f"The destination {name} has been removed since it was read. Nothing was changed.")
    current_fields = url_secrets.mask_address(stored).model_dump(mode="json")
    lost_values = "; ".join(
        f"{field} = {json.dumps(current_fields[field]) if field in current_fields else '(hidden)'}"
        for field, value in stored
        if (value != getattr(requested, field) if requested else field == "address")
    )
    cause = "already exists" if version == ABSENT_VERSION else "has been changed since it was read"
    raise ConflictError(f"The destination {name} {cause}. Nothing was changed, as this would be lost: {lost_values}.")


def _resolve_secret(definition: Destination, stored: Destination | None) -> str | None:
    """Return the secret to store. The API never returns it, so a definition without one keeps the old one."""
    secret = definition.resolve_secret(stored)
    if secret or definition.kind is not DestinationKind.WEBHOOK:
        return secret
    raise UnsuitableError(f"{SECRET_REQUIRED_MESSAGE.capitalize()}.")


def remove_destination(
    database: Database, settings: Settings, actor: Actor, name: str, version: str | None = None
) -> None:
    """Remove stored destination `name`, and park its unsent results.

    Raise `ConflictError` if only the settings define it, or if `version` is given and is not its current version. With
    `version`, the removal of a destination that does not exist succeeds, so that a request can be repeated.
    """
    with database.begin_write(_LOCK_KEY) as session:
        row = session.scalar(select(StoredDestination).filter_by(name=name))
        if row is None:
            if version and name not in settings.all_destinations:
                return
            raise _create_removal_error(name in settings.all_destinations, "destination")
        _check_version(name, version, Destination.model_validate(row.definition), None)
        session.delete(row)
        audit.record_event(session, database.now(), actor, "remove-destination", name)
    reconcile_deliveries(database, settings, _MAX_RECONCILED_JOBS)


def list_senders(database: Database, settings: Settings) -> list[Sender]:
    """Return the allowed senders from the settings and from the database, without duplicates."""
    with database.begin_read() as session:
        stored = session.scalars(select(StoredSender.sender).order_by(StoredSender.id))
        return list(dict.fromkeys([*settings.allowed_senders, *map(Sender.model_validate, stored)]))


def add_sender(database: Database, settings: Settings, actor: Actor, sender: Sender) -> None:
    """Store `sender` as allowed. Raise `ConflictError` if it already is, or `UnsuitableError` for an invalid host."""
    if error_message := get_host_error(sender.host):
        raise UnsuitableError(error_message)
    with database.begin_write(_LOCK_KEY) as session:
        if sender in list_senders(database, settings):
            raise ConflictError("This sender is already allowed.")
        session.add(StoredSender(sender=str(sender)))
        audit.record_event(session, database.now(), actor, "add-sender", str(sender))


def remove_sender(database: Database, settings: Settings, actor: Actor, sender: Sender) -> None:
    """Remove stored `sender`. Raise `ConflictError` if only the settings define it."""
    with database.begin_write(_LOCK_KEY) as session:
        row = session.scalar(select(StoredSender).filter_by(sender=str(sender)))
        if row is None:
            raise _create_removal_error(sender in settings.allowed_senders, "sender")
        session.delete(row)
        audit.record_event(session, database.now(), actor, "remove-sender", str(sender))


def _create_removal_error(is_in_settings: bool, kind: str) -> Exception:
    return ConflictError(_DEFINED_IN_SETTINGS) if is_in_settings else NotFoundError(f"There is no such {kind}.")
