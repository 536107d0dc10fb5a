"""The installed, active and shadow versions of each model bundle. All hosts read them from the database."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.choices import BUNDLE_NAMES
from kneemetry.db.database import Database
from kneemetry.db.file_store import FileStore, StagedFile
from kneemetry.db.model_tables import BundleActivation, InstalledBundle, ShadowCandidate, ShadowRun, ShadowRunState
from kneemetry.db.study_tables import Job
from kneemetry.errors import ConflictError, ModelError, NotFoundError
from kneemetry.evaluation.bundle_validation import list_bundle_analyses, validate_bundle
from kneemetry.inference import Manifest
from kneemetry.inference.models import SHIPPED_DIRECTORY as SHIPPED_DIRECTORY

SHIPPED, ACTIVE = "shipped", "active"
"""Aliases that are accepted as a version."""
_VERSION_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9.+_-]{0,63}")
_LOCK_KEY = "models"


@dataclass(frozen=True)
class BundleInfo:
    """One version of a model bundle, with its status at this site."""

    manifest: Manifest
    directory: Path
    installed_at: datetime | None
    """None for the bundle that ships with the release."""
    active: bool
    previous: bool
    """Whether a rollback activates this version."""
    shadow_since: datetime | None

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def label(self) -> str:
        return f"{self.manifest.name} {self.version}"


def list_bundles(database: Database, file_store: FileStore) -> list[BundleInfo]:
    """Return every version of every model, each model's shipped version first."""
    with database.begin_read() as session:
        return [bundle for name in BUNDLE_NAMES for bundle in _list_versions(file_store, session, name)]


def get_bundle(database: Database, file_store: FileStore, name: str, version: str = ACTIVE) -> BundleInfo:
    """Return `version` of model `name`. Raise `NotFoundError` if either is unknown."""
    with database.begin_read() as session:
        return _get_version(file_store, session, name, version)


def get_active_directories(database: Database, file_store: FileStore) -> dict[str, Path]:
    """Return the bundle directory by model name, for the models whose active version is not the shipped one."""
    with database.begin_read() as session:
        activations = session.scalars(select(BundleActivation).order_by(BundleActivation.id))
        active_versions = {row.name: row.version for row in activations}
    return {name: _get_directory(file_store, name, version) for name, version in active_versions.items() if version}


def add_bundle(
    database: Database, file_store: FileStore, actor: Actor, staging_directory: Path, manifest: Manifest
) -> BundleInfo:
    """Move a validated bundle from `staging_directory` into the file store, and register it.

    Adding the same bundle again replaces its files, which repairs them. Raise `ModelError` for an invalid version, and
    `ConflictError` if another bundle has the version.
    """
    name, version = manifest.name, manifest.version
    if not _VERSION_PATTERN.fullmatch(version) or version in (SHIPPED, ACTIVE):
        raise ModelError(f"{version!r} is not a valid bundle version. Use up to 64 letters, digits and . + _ -")
    with database.begin_write(_LOCK_KEY) as session:
        installed = _list_versions(file_store, session, name)
        existing = next((bundle for bundle in installed if bundle.version.lower() == version.lower()), None)
        if existing and (
            existing.installed_at is None or _get_content_key(existing.manifest) != _get_content_key(manifest)
        ):
            raise ConflictError(f"The bundle {existing.label} already exists. Give the new bundle another version.")
        for file in staging_directory.iterdir():
            relative_path = _get_directory(file_store, name, version).relative_to(file_store.root) / file.name
            file_store.commit_file(StagedFile(file, str(relative_path)))
        session.execute(delete(InstalledBundle).filter_by(name=name, version=version))
        installed_at = existing.installed_at if existing else database.now()
        session.add(
            InstalledBundle(name=name, version=version, manifest=manifest.model_dump(), installed_at=installed_at)
        )
        audit.record_event(session, database.now(), actor, "install-model", f"{name} {version}")
    return get_bundle(database, file_store, name, version)


def activate_bundle(database: Database, file_store: FileStore, actor: Actor, name: str, version: str) -> BundleInfo:
    """Activate `version` of model `name`. Workers load it before their next job; running jobs keep their model."""
    bundle = _validate_files(get_bundle(database, file_store, name, version))
    with database.begin_write(_LOCK_KEY) as session:
        if not _get_version(file_store, session, name, bundle.version).active:
            session.add(
                BundleActivation(name=name, version=bundle.version if bundle.installed_at else None, at=database.now())
            )
            session.execute(delete(ShadowCandidate).filter_by(name=name, version=bundle.version))
            audit.record_event(session, database.now(), actor, "activate-model", bundle.label)
    return get_bundle(database, file_store, name, bundle.version)


def roll_back_activation(database: Database, file_store: FileStore, actor: Actor, name: str) -> BundleInfo:
    """Undo the last activation of model `name`, and return the version that is now active. Results are unchanged."""
    with database.begin_write(_LOCK_KEY) as session:
        previous = next((bundle for bundle in _list_versions(file_store, session, name) if bundle.previous), None)
        if previous is None:
            raise ConflictError(f"The model {name} has no activation to roll back.")
        session.delete(_list_activations(session, name)[-1])
        session.execute(delete(ShadowCandidate).filter_by(name=name, version=previous.version))
        audit.record_event(session, database.now(), actor, "roll-back-model", _validate_files(previous).label)
    return get_bundle(database, file_store, name, previous.version)


def start_shadow(
    database: Database, file_store: FileStore, actor: Actor, name: str, version: str, days: float = 0
) -> BundleInfo:
    """Make `version` the only shadow candidate of model `name`.

    It also runs on the jobs of the last `days` days, and its failed runs are repeated.
    """
    bundle = _validate_files(get_bundle(database, file_store, name, version))
    with database.begin_write(_LOCK_KEY) as session:
        if _get_version(file_store, session, name, bundle.version).active:
            raise ConflictError(f"{bundle.label} is the active model, so it cannot be a shadow candidate.")
        session.execute(delete(ShadowCandidate).filter_by(name=name))
        job_ids = select(Job.id).where(Job.analysis.in_([analysis.name for analysis in list_bundle_analyses(name)]))
        delete_failed_runs = delete(ShadowRun).filter_by(version=bundle.version, state=ShadowRunState.FAILED)
        session.execute(delete_failed_runs.where(ShadowRun.job_id.in_(job_ids)))
        session.add(ShadowCandidate(name=name, version=bundle.version, since=database.now() - timedelta(days=days)))
        audit.record_event(session, database.now(), actor, "start-shadow", bundle.label)
    return get_bundle(database, file_store, name, bundle.version)


def stop_shadow(database: Database, actor: Actor, name: str) -> None:
    """Remove the shadow candidate of model `name`, and keep its runs. Raise `ConflictError` if there is none."""
    with database.begin_write(_LOCK_KEY) as session:
        if (candidate := session.scalar(select(ShadowCandidate).filter_by(name=_validate_name(name)))) is None:
            raise ConflictError(f"The model {name} has no shadow candidate.")
        session.delete(candidate)
        audit.record_event(session, database.now(), actor, "stop-shadow", f"{name} {candidate.version}")


def list_candidates(database: Database, file_store: FileStore) -> list[BundleInfo]:
    """Return the shadow candidate of each model that has one."""
    with database.begin_read() as session:
        names = session.scalars(select(ShadowCandidate.name).where(ShadowCandidate.name.in_(BUNDLE_NAMES))).all()
        return [bundle for name in names for bundle in _list_versions(file_store, session, name) if bundle.shadow_since]


def _validate_name(name: str) -> str:
    if name not in BUNDLE_NAMES:
        raise NotFoundError(f"There is no such model: the names are {', '.join(BUNDLE_NAMES)}.")
    return name


def _get_directory(file_store: FileStore, name: str, version: str) -> Path:
    return file_store.root / "models" / name / version


def _list_activations(session: Session, name: str) -> list[BundleActivation]:
    return list(session.scalars(select(BundleActivation).filter_by(name=name).order_by(BundleActivation.id)))


def _list_versions(file_store: FileStore, session: Session, name: str) -> list[BundleInfo]:
    """Return the shipped version of model `name`, then the installed versions, oldest first."""
    shipped = Manifest.from_directory(SHIPPED_DIRECTORY / _validate_name(name))
    *previous_versions, active_version = [None, *(row.version for row in _list_activations(session, name))]
    candidate = session.scalar(select(ShadowCandidate).filter_by(name=name))

    def build_info(manifest: Manifest, installed_at: datetime | None) -> BundleInfo:
        version = manifest.version if installed_at else None
        directory = _get_directory(file_store, name, version) if version else SHIPPED_DIRECTORY / name
        shadow_since = candidate.since if candidate and candidate.version == manifest.version else None
        is_previous = previous_versions[-1:] == [version]
        return BundleInfo(manifest, directory, installed_at, version == active_version, is_previous, shadow_since)

    rows = session.scalars(select(InstalledBundle).filter_by(name=name).order_by(InstalledBundle.installed_at))
    return [build_info(shipped, None), *(build_info(Manifest(**row.manifest), row.installed_at) for row in rows)]


def _get_version(file_store: FileStore, session: Session, name: str, version: str) -> BundleInfo:
    bundles = _list_versions(file_store, session, name)
    aliases = {SHIPPED: bundles[0], ACTIVE: next(bundle for bundle in bundles if bundle.active)}
    by_version = {bundle.version: bundle for bundle in bundles} | aliases
    if version not in by_version:
        raise NotFoundError(f"{name} has no such version: it has {', '.join(bundle.version for bundle in bundles)}.")
    return by_version[version]


def _get_content_key(manifest: Manifest) -> object:
    return manifest.version, manifest.networks


def _validate_files(bundle: BundleInfo) -> BundleInfo:
    """Validate and return `bundle`. Its files may have been damaged, or the service upgraded, since installation."""
    validate_bundle(bundle.directory)
    return bundle
