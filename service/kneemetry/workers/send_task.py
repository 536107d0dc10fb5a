"""The `send` task, which delivers stored results and requests storage commitment."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from kneemetry.clients import store_scu, stow_rs
from kneemetry.clients.commitment_scu import request_commitment
from kneemetry.config.endpoints import Destination, DestinationKind
from kneemetry.context import AppContext
from kneemetry.db.study_tables import JobState
from kneemetry.repositories import commitment, endpoints, outbox
from kneemetry.repositories.delivery_rules import REMOVED_DESTINATION
from kneemetry.repositories.outbox import ClaimedDelivery, DeliveryResult, DeliveryStatus
from kneemetry.services import message_delivery

log = logging.getLogger(__name__)

_DAMAGED = DeliveryResult(DeliveryStatus.LIMITED_RETRY, "The stored result is missing or damaged.")
_MIN_BACKOFF, _BACKOFF_FACTOR = timedelta(seconds=1), 4
_MAX_RECONNECT_DELAY, _LOG_INTERVAL = timedelta(seconds=30), timedelta(hours=1)


@dataclass(frozen=True)
class _Backoff:
    """The last failure of a destination, which is not contacted again before `until`."""

    result: DeliveryResult
    failed_at: datetime
    until: datetime
    reconnect_delay: timedelta


class DeliveryWorker:
    """Delivers results with the current definition of each destination, so that a correction applies to retries."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._backoffs: dict[Destination, _Backoff] = {}
        """The failing destinations. They are skipped temporarily, so that their timeouts do not delay the others."""
        self._logged_at: dict[str, datetime] = {}

    def send_results(self, job_id: int) -> None:
        """Send the due deliveries and storage commitment requests of the job `job_id`."""
        destinations = endpoints.get_destinations(self._context.database, self._context.settings)
        for name in outbox.list_due_destinations(self._context.database, job_id):
            self._deliver_results(job_id, name, destinations.get(name))
            self._request_commitment(job_id, name, destinations.get(name))

    def _deliver_results(self, job_id: int, name: str, destination: Destination | None) -> None:
        deliveries = outbox.claim_deliveries(
            self._context.database, job_id, name, destination.address if destination else None
        )
        if not deliveries:
            return
        removed_result = DeliveryResult(DeliveryStatus.PERMANENT, REMOVED_DESTINATION.format(name))
        results = (
            self._attempt_deliveries(job_id, destination, deliveries)
            if destination
            else [removed_result] * len(deliveries)
        )
        uses_commitment = bool(destination and destination.commitment)
        state = outbox.record_results(
            self._context.database,
            self._context.metrics,
            job_id,
            list(zip(deliveries, results, strict=True)),
            commitment=uses_commitment,
        )
        stored_count = sum(result.status is DeliveryStatus.STORED for result in results)
        if stored_count or state is not JobState.SENDING or any(delivery.attempt_count == 1 for delivery in deliveries):
            message = "Job %d: destination %s stored %d of %d results; %s."
            log.info(message, job_id, name, stored_count, len(deliveries), state)
        self._log_reasons(job_id, results)

    def _log_reasons(self, job_id: int, results: Sequence[DeliveryResult]) -> None:
        """Log each distinct failure reason in `results` at most once per `_LOG_INTERVAL`, across all jobs."""
        now = self._context.database.now()
        self._logged_at = {
            reason: logged_at for reason, logged_at in self._logged_at.items() if now - logged_at < _LOG_INTERVAL
        }
        for result in results:
            if result.reason and result.status is not DeliveryStatus.POSTPONED and result.reason not in self._logged_at:
                self._logged_at[result.reason] = now
                log.warning("Job %d: %s", job_id, result.reason)

    def _attempt_deliveries(
        self, job_id: int, destination: Destination, deliveries: Sequence[ClaimedDelivery]
    ) -> list[DeliveryResult]:
        self._end_backoff_on_request(destination, deliveries)
        if backoff_result := self._get_backoff_result(destination):
            if backoff_result.status is DeliveryStatus.POSTPONED:
                reasons = (delivery.previous_reason or backoff_result.reason for delivery in deliveries)
                return [replace(backoff_result, reason=reason) for reason in reasons]
            return [backoff_result] * len(deliveries)
        started_at = self._context.database.now()
        with self._context.metrics.stage_seconds.labels("send").time():
            if destination.kind.is_pacs:
                results = self._store_files(destination, deliveries)
            else:
                results = message_delivery.deliver_messages(self._context, job_id, destination, deliveries)
        self._update_backoff(destination, [result for result in results if result is not _DAMAGED], started_at)
        return results

    def _store_files(self, destination: Destination, deliveries: Sequence[ClaimedDelivery]) -> list[DeliveryResult]:
        file_store = self._context.file_store
        intact = [delivery for delivery in deliveries if file_store.is_intact(delivery.file)]
        paths = [file_store.get_path(delivery.file) for delivery in intact]
        if destination.kind is DestinationKind.DICOMWEB:
            results = stow_rs.store_files(destination, paths)
        else:
            results = store_scu.store_files(self._context.settings.ae_title, destination, paths)
        results_by_delivery = dict(zip(intact, results, strict=True))
        return [results_by_delivery.get(delivery, _DAMAGED) for delivery in deliveries]

    def _request_commitment(self, job_id: int, name: str, destination: Destination | None) -> None:
        request = commitment.claim_request(
            self._context.database, job_id, name, is_enabled=bool(destination and destination.commitment)
        )
        if request and destination:
            if not (result := self._get_backoff_result(destination)):
                started_at = self._context.database.now()
                result = request_commitment(self._context, destination, request)
                self._update_backoff(destination, [result], started_at)
            commitment.record_response(self._context.database, request, result)
            self._log_reasons(job_id, [result])

    def _end_backoff_on_request(self, destination: Destination, deliveries: Sequence[ClaimedDelivery]) -> None:
        """End the backoff of `destination` if a user has requested one of `deliveries` since its last failure."""
        request_times = filter(None, (delivery.retry_requested_at for delivery in deliveries))
        if (backoff := self._backoffs.get(destination)) and any(time >= backoff.failed_at for time in request_times):
            self._backoffs[destination] = replace(backoff, until=backoff.failed_at)

    def _get_backoff_result(self, destination: Destination) -> DeliveryResult | None:
        """Return the result to record while `destination` is in backoff, or None if it may be contacted."""
        backoff, now = self._backoffs.get(destination), self._context.database.now()
        if backoff is None or now >= backoff.until:
            return None
        if backoff.result.status is DeliveryStatus.UNREACHABLE:
            return backoff.result
        # Omit `remote_message`, which can name the patient of another job.
        return DeliveryResult(DeliveryStatus.POSTPONED, backoff.result.reason, retry_after=backoff.until - now)

    def _update_backoff(
        self, destination: Destination, results: Sequence[DeliveryResult], started_at: datetime
    ) -> None:
        """Set or clear the backoff of `destination` after an attempt that began at `started_at` and gave `results`.

        The delay doubles while the destination is unreachable. A slow failure that follows another failure gives a
        delay of `_BACKOFF_FACTOR` times its duration. Any other failure gives only the delay that the destination
        requested.
        """
        failures = [
            result for result in results if result.status not in (DeliveryStatus.STORED, DeliveryStatus.POSTPONED)
        ]
        previous, now = self._backoffs.pop(destination, None), self._context.database.now()
        if not failures:
            return
        failure, elapsed, reconnect_delay = failures[-1], now - started_at, timedelta()
        if failure.status is DeliveryStatus.UNREACHABLE:
            doubled = 2 * previous.reconnect_delay if previous else timedelta()
            reconnect_delay = min(max(doubled, _MIN_BACKOFF), _MAX_RECONNECT_DELAY)
        is_slow = elapsed >= _MIN_BACKOFF and all(result.status is not DeliveryStatus.STORED for result in results)
        delay = max(
            _BACKOFF_FACTOR * elapsed if previous and is_slow else timedelta(), reconnect_delay, failure.retry_after
        )
        self._backoffs[destination] = _Backoff(failure, now, now + delay, reconnect_delay)
