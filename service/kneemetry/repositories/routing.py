"""Routing: creates the deliveries of a revision's results according to the rules of each destination."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime

from sqlalchemy.orm import Session

from kneemetry.config.endpoints import ANONYMOUS_PHOTO_AE_TITLE, PHOTO_AE_TITLE, Destination, OutputType
from kneemetry.db.study_tables import Delivery, DeliveryState, ResultObject, Revision, RevisionState
from kneemetry.repositories.outbox import is_refused


def create_missing_deliveries(
    session: Session, revision: Revision, destinations: Mapping[str, Destination], now: datetime
) -> None:
    """Create the deliveries of `revision` for those `destinations` that have none yet."""
    routed_names = {delivery.destination_name for delivery in revision.deliveries}
    missing = {name: destination for name, destination in destinations.items() if name not in routed_names}
    create_deliveries(session, revision, missing, now)


def create_deliveries(
    session: Session, revision: Revision, destinations: Mapping[str, Destination], now: datetime
) -> None:
    """Create the deliveries of `revision` for the `destinations` that match it or received a previous revision.

    A withdrawal is sent only to the destinations that received a previous revision.
    """
    job, senders = revision.job, revision.job.senders
    is_photo = PHOTO_AE_TITLE in senders
    previous_recipients = {
        delivery.destination_name
        for predecessor in get_revision_chain(session, revision)[1:]
        for delivery in iter_possibly_stored(predecessor)
    }
    is_routable = revision.state is RevisionState.CURRENT and ANONYMOUS_PHOTO_AE_TITLE not in senders
    for name, destination in destinations.items():
        if name in previous_recipients or (is_routable and destination.accepts_result(job.analysis, senders)):
            # The patient identity of a photo is entered manually, so it always needs a review.
            is_gated = (destination.after_review or is_photo) and name not in previous_recipients
            needs_review = is_gated and not revision.verdict
            # A GSPS would reference the photo, which no PACS stores.
            outputs = destination.delivered_outputs - ({OutputType.GSPS} if is_photo else set())
            for result in revision.results:
                if result.output in outputs:
                    add_delivery(result, name, destination, None if needs_review else now)


def add_delivery(
    result: ResultObject, destination_name: str, destination: Destination, due_at: datetime | None
) -> None:
    """Add a delivery of `result` that is due at `due_at`, or is held for review if `due_at` is None."""
    delivery = Delivery(
        result=result, destination_name=destination_name, destination=str(destination.address), due_at=due_at
    )
    delivery.state = DeliveryState.PENDING if due_at else DeliveryState.HELD
    result.revision.job.deliveries.append(delivery)


def list_unrejected_files(session: Session, revision: Revision) -> dict[str, list[str]]:
    """Return, by destination, the delivered files of `revision` and its predecessors that no rejection note lists."""
    files: dict[str, list[str]] = defaultdict(list)
    covered_names: set[str] = set()
    for chain_revision in get_revision_chain(session, revision):
        stored = iter_possibly_stored(chain_revision)
        uncovered = [delivery for delivery in stored if delivery.destination_name not in covered_names]
        for delivery in uncovered:
            if delivery.result.output:
                files[delivery.destination_name].append(delivery.result.file)
            else:
                covered_names.add(delivery.destination_name)
    return dict(files)


def get_revision_chain(session: Session, revision: Revision) -> list[Revision]:
    """Return `revision` and its predecessors, newest first."""
    chain = [revision]
    while predecessor_id := chain[-1].predecessor_id:
        chain.append(session.get_one(Revision, predecessor_id))
    return chain


def iter_possibly_stored(revision: Revision) -> Iterator[Delivery]:
    """Yield the deliveries of `revision` that have arrived, are expected to, or were cancelled during an attempt."""
    for delivery in revision.deliveries:
        will_arrive = delivery.state is DeliveryState.PENDING and not is_refused(delivery)
        if delivery.sent_at or will_arrive or (delivery.attempts and delivery.reason is None):
            yield delivery
