"""Queries that search for discarded objects and refused senders."""

from datetime import datetime, timedelta

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Select, false, func, or_, select
from sqlalchemy.orm import Session

from kneemetry.db.refusal_tables import Refusal
from kneemetry.db.study_tables import DiscardedObject
from kneemetry.repositories import job_search
from kneemetry.repositories.job_search import StudyFilter

_ALERT_DURATION, _MAX_ALERT_COUNT = timedelta(hours=24), 5


class RefusalView(BaseModel):
    """The refused requests of one sender, for one reason, on one day."""

    model_config = ConfigDict(from_attributes=True)

    id: int
    calling_ae: str = Field(description="Empty if the connection was refused before its association request.")
    address: str
    reason: str
    request_count: int
    first_at: datetime
    last_at: datetime
    is_resolved: bool = Field(description="Whether an association of the sender has been accepted since.")


def select_discards(study_filter: StudyFilter) -> Select[DiscardedObject]:
    """Build a query for the discarded objects that match `study_filter`."""
    return select(DiscardedObject).where(
        *job_search.build_identifier_conditions(DiscardedObject, DiscardedObject.study_uid, study_filter),
        *job_search.build_text_conditions(DiscardedObject, study_filter),
        *job_search.build_receipt_conditions(DiscardedObject.received_at, DiscardedObject.received_at, study_filter),
    )


def select_refusals(study_filter: StudyFilter) -> Select[Refusal]:
    """Build a query for the refusals that match `study_filter`, whose `q` is an AE title or an IP address.

    A refused association has no patient, so a criterion for one matches nothing.
    """
    conditions = [*job_search.build_receipt_conditions(Refusal.first_at, Refusal.last_at, study_filter)]
    if text := (study_filter.q or "").strip():
        conditions.append(or_(func.upper(Refusal.calling_ae) == text.upper(), Refusal.address == text))
    if study_filter.accession or study_filter.patient_id or study_filter.patient_name or study_filter.study_uid:
        conditions.append(false())
    return select(Refusal).where(*conditions)


def list_unresolved_refusals(session: Session, now: datetime) -> list[RefusalView]:
    """Return the latest refusals of the last 24 hours whose sender has not been accepted since, one for each cause."""
    latest_ids = select(func.max(Refusal.id)).group_by(Refusal.calling_ae, Refusal.address, Refusal.reason)
    statement = select(Refusal).where(
        Refusal.id.in_(latest_ids), ~Refusal.is_resolved, Refusal.last_at > now - _ALERT_DURATION
    )
    rows = session.scalars(statement.order_by(Refusal.last_at.desc()).limit(_MAX_ALERT_COUNT))
    return [RefusalView.model_validate(row) for row in rows]
