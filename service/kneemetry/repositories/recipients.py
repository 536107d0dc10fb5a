"""The destinations that have received results of a job. This record contains no patient data and outlives erasure."""

from datetime import datetime

from pydantic import BaseModel, Field

from kneemetry.config.url_secrets import mask_urls
from kneemetry.db.study_tables import Delivery, Job


class Recipient(BaseModel):
    """An address that has received results of a job, or may have."""

    destination_name: str
    destination: str
    sent_count: int = Field(description="The number of results that it has acknowledged.")
    unconfirmed_count: int = Field(description="The number of other results that it may have stored.")
    last_sent_at: datetime | None


def list_recipients(job: Job) -> list[Recipient] | None:
    """Return the recipients of `job`, or None if a release that did not record them has erased its study."""
    if job.study.is_erased:
        return None if job.erased_recipients is None else [*map(Recipient.model_validate, job.erased_recipients)]
    groups: dict[tuple[str, str], list[Delivery]] = {}
    for delivery in job.deliveries:
        if delivery.sent_at or delivery.unanswered_count or (delivery.attempts and delivery.reason is None):
            groups.setdefault((delivery.destination_name, mask_urls(delivery.destination)), []).append(delivery)
    return [_build_recipient(*key, deliveries) for key, deliveries in groups.items()]


def _build_recipient(name: str, address: str, deliveries: list[Delivery]) -> Recipient:
    sent_times = {delivery.result_id: delivery.sent_at for delivery in deliveries if delivery.sent_at}
    return Recipient(
        destination_name=name,
        destination=address,
        sent_count=len(sent_times),
        unconfirmed_count=len({delivery.result_id for delivery in deliveries} - sent_times.keys()),
        last_sent_at=max(sent_times.values(), default=None),
    )
