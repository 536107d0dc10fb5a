"""Receipts for the objects of a study. The difference of two reads is the set of objects received between them."""

from dataclasses import dataclass

from sqlalchemy import select

from kneemetry.db.database import Database
from kneemetry.db.study_tables import DiscardedObject, Instance, StoredSeries, StoredStudy


@dataclass(frozen=True)
class InstanceReceipt:
    """Identifies one reception of one object."""

    instance_uid: str
    transfer_id: str | int
    """The latest association ID of an image, or the row ID of a discard.

    It changes when the object is received again.
    """


def read_receipts(database: Database, study_uid: str) -> set[InstanceReceipt]:
    """Return a receipt for each stored image and each discarded object of `study_uid`."""
    images = (
        select(Instance.uid, Instance.association)
        .join(StoredSeries)
        .join(StoredStudy)
        .where(StoredStudy.uid == study_uid)
    )
    discards = select(DiscardedObject.uid, DiscardedObject.id).filter_by(study_uid=study_uid, is_refused=False)
    with database.begin_read() as session:
        return {InstanceReceipt(*row) for row in (*session.execute(images), *session.execute(discards))}
