"""The second phase of a back-fill: it retrieves the missing series of one study that an analysis could accept."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from pydicom import Dataset
from sqlalchemy import select

from kneemetry.accounts import audit
from kneemetry.accounts.audit import Actor
from kneemetry.analyses.base import Analysis
from kneemetry.clients import study_search
from kneemetry.clients.retrieval_types import PeerUnavailableError, RetrieveTarget
from kneemetry.config.endpoints import Destination
from kneemetry.context import AppContext
from kneemetry.db.backfill_tables import BackfillItem, ItemState
from kneemetry.db.study_tables import Job, JobState, StoredStudy
from kneemetry.errors import PeerError
from kneemetry.imaging import Series, is_own_result, tags
from kneemetry.imaging.series_filters import find_excluded_body_part
from kneemetry.repositories import backfill_queue, study_markers
from kneemetry.repositories.backfill_queue import Step
from kneemetry.services import retrieval


def may_be_accepted(response: Dataset, modalities: list[str]) -> bool:
    """Return whether an analysis could measure the series of the query `response`, or use it as a companion.

    A query states neither the orientation nor the size of the images. Every plane is therefore retrieved, and so is a
    radiograph of the spine, whose protocol is also used for legs.
    """
    series = Series.from_frames(response, [])
    if (series.modality and series.modality not in modalities) or is_own_result(response):
        return False
    body_part = find_excluded_body_part(series)
    return body_part is None or ("spine" in body_part and not series.is_slice_stack)


@dataclass(frozen=True)
class StudyFetch:
    """One attempt to fetch `item`, the study of `step`."""

    context: AppContext
    analyses: Mapping[str, Analysis]
    source: Destination
    step: Step
    item: BackfillItem

    @cached_property
    def _study_uid(self) -> str:
        assert self.item.study_uid
        return self.item.study_uid

    def fetch_study(self) -> list[int]:
        """Retrieve what is missing, and return the IDs of the study's queued jobs. Raises `PeerError`."""
        with self.context.database.begin_read() as session:
            holdings = study_markers.read_holdings(session, self._study_uid)
        is_resumed = self.item.state is ItemState.RETRIEVING
        if holdings.is_removed:
            self._finish_item(ItemState.REMOVED)
            return []
        # New series of a study that was received for reporting would cause revisions, which are always sent.
        if holdings.is_present and not (self.step.backfill.send_results or holdings.is_unsent):
            self._finish_item(ItemState.KNOWN)
            return []
        if holdings.is_in_progress and not is_resumed:
            with backfill_queue.lock_item(self.context.database, self.step) as (_, item):
                backfill_queue.postpone_item(item, self.context.database.now() + backfill_queue.RETRY_DELAY)
            return []
        candidates = self._find_candidates()
        missing = [
            target for target in candidates if holdings.lacks_series(str(target.series_uid), target.instance_count)
        ]
        if not (missing or is_resumed):
            self._finish_item(ItemState.KNOWN if candidates else ItemState.UNSUITABLE)
            return []
        try:
            self._retrieve_targets(missing)
        finally:
            jobs = self._audit_retrieval()
        self._finish_item(ItemState.MEASURING)
        return [job.id for job in jobs if job.state is JobState.QUEUED]

    def _find_candidates(self) -> list[RetrieveTarget]:
        responses = study_search.find_series(self.context.settings.ae_title, self.source, self._study_uid)
        for response in responses:
            response.StudyDescription = self.item.description
        return [
            RetrieveTarget(
                self._study_uid,
                tags.get_text(response, "SeriesInstanceUID"),
                study_search.get_instance_count(response, "Series"),
            )
            for response in responses
            if may_be_accepted(response, self.step.backfill.modalities)
        ]

    def _retrieve_targets(self, targets: list[RetrieveTarget]) -> None:
        """Retrieve `targets`. A failed series does not stop the others, and its error is raised after the last."""
        errors = []
        for target in targets:
            with backfill_queue.lock_item(self.context.database, self.step) as (_, item):
                item.state = ItemState.RETRIEVING
            self._record_series(target, None)
            try:
                self._retrieve_series(target)
            except PeerUnavailableError:
                raise
            except PeerError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _retrieve_series(self, target: RetrieveTarget) -> None:
        retrieved = retrieval.retrieve_target(self.context, self.analyses, self.source, target)
        if retrieved.failed or retrieved.sent < max(target.instance_count, 1):
            total = max(target.instance_count, retrieved.sent + retrieved.failed, 1)
            raise PeerError(f"{self.source.address} sent {retrieved.sent} of the {total} objects of a series.")
        self._record_series(target, target.instance_count)

    def _record_series(self, target: RetrieveTarget, count: int | None) -> None:
        """Record the start (`count` is None) or the success of a retrieval, and whether the results are sent."""
        with self.context.database.begin_write(self._study_uid) as session:
            holdings = study_markers.read_holdings(session, self._study_uid)
            if holdings.is_removed:
                return
            marker = study_markers.get_or_create_marker(session, self._study_uid)
            marker.series_counts = marker.series_counts | {str(target.series_uid): count}
            if not holdings.is_present:
                marker.is_unsent = not self.step.backfill.send_results

    def _audit_retrieval(self) -> list[Job]:
        backfill = self.step.backfill
        actor = Actor(backfill.created_by)
        with self.context.database.begin_write() as session:
            jobs = list(session.scalars(select(Job).join(StoredStudy).where(StoredStudy.uid == self._study_uid)))
            detail, job_ids = f"back-fill {backfill.id}", [job.id for job in jobs]
            audit.record_event(session, self.context.database.now(), actor, "fetch-study", detail, job_ids)
            return jobs

    def _finish_item(self, state: ItemState) -> None:
        if self.step.backfill.is_scheduled:
            with self.context.database.begin_write(self._study_uid) as session:
                study_markers.get_or_create_marker(session, self._study_uid).checked_count = self.item.instance_count
        with backfill_queue.lock_item(self.context.database, self.step) as (_, item):
            if state is ItemState.MEASURING:
                item.state = state
            else:
                item.finish(state)
