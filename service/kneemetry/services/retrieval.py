"""Retrieval from the PACS with C-MOVE, C-GET or WADO-RS. All objects take the same path as those of a C-STORE."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

from pydicom import Dataset

from kneemetry.analyses.base import Analysis
from kneemetry.clients import get_scu, qido_wado, query_retrieve_scu
from kneemetry.clients.retrieval_types import ObjectTooLargeError, RetrievedStudy, RetrieveTarget
from kneemetry.concurrency.periodic import get_renewal_seconds, run_periodically
from kneemetry.config.endpoints import WADO_AE_TITLE, Destination, DestinationKind
from kneemetry.config.settings import Settings
from kneemetry.context import AppContext
from kneemetry.db.file_store import PendingFile
from kneemetry.errors import ConflictError, PeerError
from kneemetry.imaging.limits import MB
from kneemetry.repositories import endpoints, instances, series_completion
from kneemetry.services import ingest
from kneemetry.services.upload import DiskFullError

_MAX_OBJECT_COUNT = 100_000


def require_source(context: AppContext) -> Destination:
    """Return the PACS that studies are retrieved from. Raise `ConflictError` if there is none."""
    if source := endpoints.get_retrieval_source(context.database, context.settings):
        return source
    raise ConflictError("No PACS is configured for retrieval. Set KNEEMETRY_FETCH_FROM.")


def describe_services(settings: Settings, source: Destination) -> str:
    """Return the names of the services with which `source` is searched and retrieved from."""
    is_dicomweb = source.kind is DestinationKind.DICOMWEB
    return "QIDO-RS and WADO-RS" if is_dicomweb else f"C-FIND and {settings.fetch_method.upper()}"


def probe_source(settings: Settings, source: Destination) -> str | None:
    """Return why studies cannot be fetched from `source`, or None if it offers the services."""
    if source.kind is DestinationKind.DICOMWEB:
        return qido_wado.probe_server(source, requires_search=True)
    uses_get = settings.fetch_method == "c-get"
    retrieve_class = query_retrieve_scu.STUDY_ROOT_GET if uses_get else query_retrieve_scu.STUDY_ROOT_MOVE
    return query_retrieve_scu.probe_source(settings.ae_title, source, retrieve_class)


def retrieve_studies(
    context: AppContext, analyses: Mapping[str, Analysis], source: Destination, instance_counts: Mapping[str, int]
) -> list[RetrievedStudy]:
    """Retrieve each study in `instance_counts`, the result of `find_studies`.

    A failed study does not stop the others. The first `PeerError` is raised after the last study.
    """
    retrieved_studies, errors = [], []
    for study_uid, instance_count in instance_counts.items():
        try:
            target = RetrieveTarget(study_uid, instance_count=instance_count)
            retrieved_studies.append(retrieve_target(context, analyses, source, target))
        except PeerError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return retrieved_studies


def retrieve_target(
    context: AppContext, analyses: Mapping[str, Analysis], source: Destination, target: RetrieveTarget
) -> RetrievedStudy:
    """Retrieve and store `target`. Raises `PeerError` or `DiskFullError`. The objects that have arrived are kept."""
    is_dicomweb = source.kind is DestinationKind.DICOMWEB
    if not is_dicomweb and context.settings.fetch_method == "c-move":
        return query_retrieve_scu.move_objects(context, source, target)
    intake = _Intake(context, analyses, WADO_AE_TITLE if is_dicomweb else source.dicom_address.ae_title, target)
    with intake.open_association():
        if is_dicomweb:
            is_complete = qido_wado.retrieve_objects(source, target, intake)
        else:
            is_complete = get_scu.retrieve_objects(context.settings, source, target, intake)
        missing_count = 0 if is_complete else max(target.instance_count - intake.stored_count, 1)
        failed_count = max(intake.failed_count, missing_count)
        intake.is_released = not failed_count
    if not intake.stored_count:
        raise PeerError(f"{source.address} sent no object that could be stored.")
    return RetrievedStudy(target.study_uid, intake.stored_count, failed_count)


class _Intake:
    """An `ObjectSink` that ingests the objects of one retrieval, which counts as one association."""

    def __init__(
        self, context: AppContext, analyses: Mapping[str, Analysis], calling_ae: str, target: RetrieveTarget
    ) -> None:
        self._context, self._analyses, self._target = context, analyses, target
        self._source = instances.InstanceSource(uuid4().hex, calling_ae)
        self._file, self._size = PendingFile(context.file_store), 0
        self.stored_count = self.failed_count = 0
        self.is_released = False

    @contextmanager
    def open_association(self) -> Iterator[None]:
        """Keep the received series open until the block ends. The sweeper then enqueues their jobs."""
        database, association_id = self._context.database, self._source.association_id
        renew_transfers = partial(series_completion.renew_transfers, database, [association_id])
        try:
            with run_periodically(get_renewal_seconds(database), renew_transfers):
                yield
        except ObjectTooLargeError as error:
            header = Dataset()
            header.StudyInstanceUID = self._target.study_uid
            instances.record_discard(
                database, self._context.file_store, self._source, "", str(error), header, is_refused=True
            )
            raise
        finally:
            self._file.discard()
            series_completion.close_association(
                database, self._context.settings, association_id, released=self.is_released
            )

    def write_chunk(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > (limit_mb := self._context.settings.largest_object_mb) * MB:
            raise ObjectTooLargeError(limit_mb)
        if not self._context.file_store.has_free_space():
            raise DiskFullError
        self._file.write(chunk)

    def finish_object(self) -> bool:
        if self.stored_count + self.failed_count >= _MAX_OBJECT_COUNT:
            raise PeerError(f"The PACS sent more than {_MAX_OBJECT_COUNT:,} objects.")
        is_stored = False
        if self._size:
            self._file.finish_writing()
            is_stored = ingest.ingest_file(self._context, self._analyses, self._source, self._file, "").is_readable
        self._file.discard()
        self._file, self._size = PendingFile(self._context.file_store), 0
        self.stored_count += is_stored
        self.failed_count += not is_stored
        return is_stored
