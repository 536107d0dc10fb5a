"""The first phase of a back-fill: it lists the studies of each date, oldest first, so that priors come first."""

from datetime import date, timedelta

from pydicom import Dataset

from kneemetry.clients import date_search
from kneemetry.clients.study_search import get_instance_count, may_have_modality
from kneemetry.config.endpoints import Destination
from kneemetry.context import AppContext
from kneemetry.db.backfill_tables import Backfill, BackfillItem, BackfillState, ItemState
from kneemetry.db.database import Database
from kneemetry.imaging import tags
from kneemetry.repositories import backfill_queue, backfills, study_markers
from kneemetry.repositories.backfill_queue import Step


def list_next_date(context: AppContext, source: Destination, step: Step) -> None:
    """Add an item for each matching study of the first unlisted date, and advance the date in the same transaction."""
    database = context.database
    study_date = step.backfill.start_date + timedelta(days=step.backfill.listed_day_count)
    listing = date_search.list_studies(context.settings.ae_title, source, study_date)
    studies = {uid: response for uid, response in listing.studies.items() if _is_requested(step.backfill, response)}
    if step.backfill.is_scheduled:
        studies = _select_changed_studies(database, studies, study_date)
    with backfill_queue.lock_step(database, step) as (session, backfill):
        if backfill.state is BackfillState.CANCELLED:
            return
        backfill.listed_day_count += 1
        if not listing.is_complete:
            backfill.incomplete_dates = [*backfill.incomplete_dates, study_date.isoformat()]
        session.add_all(
            BackfillItem(
                backfill_id=backfill.id,
                study_uid=uid,
                study_date=study_date,
                description=tags.get_text(response, "StudyDescription"),
                instance_count=get_instance_count(response),
                state=ItemState.PENDING,
                due_at=database.now(),
            )
            for uid, response in studies.items()
        )


def _is_requested(backfill: Backfill, response: Dataset) -> bool:
    description = tags.get_text(response, "StudyDescription").casefold()
    has_description = not backfill.descriptions or any(text.casefold() in description for text in backfill.descriptions)
    return has_description and may_have_modality(response, backfill.modalities)


def _select_changed_studies(database: Database, studies: dict[str, Dataset], study_date: date) -> dict[str, Dataset]:
    """Return the `studies` whose number of instances has changed since a catch-up last checked them.

    A study of today or yesterday may still be arriving in the PACS, so it is selected only when two consecutive
    catch-ups have listed the same number.
    """
    is_recent = study_date >= backfills.get_today(database) - timedelta(days=1)
    with database.begin_read() as session:
        markers = study_markers.find_markers(session, studies)
    selected = {}
    for uid, response in studies.items():
        marker, count = markers.get(uid), get_instance_count(response)
        if count and marker and marker.checked_count == count:
            continue
        if is_recent and not (marker and marker.listed_count == count):
            with database.begin_write(uid) as session:
                study_markers.get_or_create_marker(session, uid).listed_count = count
        else:
            selected[uid] = response
    return selected
