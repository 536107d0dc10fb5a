"""The Query/Retrieve SCU: C-FIND and C-MOVE in the Study Root model (PS3.4 C)."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import STATUS_PENDING, STATUS_SUCCESS, STATUS_WARNING, code_to_category

from kneemetry.clients import store_scu
from kneemetry.clients.retrieval_types import (
    MAX_MATCHES,
    RETRIEVE_TIMEOUT_SECONDS,
    Matches,
    PeerUnavailableError,
    QueryFailedError,
    RetrievedStudy,
    RetrieveTarget,
)
from kneemetry.config.endpoints import Destination
from kneemetry.context import AppContext
from kneemetry.errors import PeerError
from kneemetry.imaging import tags
from kneemetry.repositories import receipts

STUDY_ROOT_FIND, STUDY_ROOT_MOVE, STUDY_ROOT_GET = (UID(f"1.2.840.10008.5.1.4.1.2.2.{index}") for index in (1, 2, 3))
_UNKNOWN_DESTINATION = 0xA801
_TRUNCATION_STATUSES = (0xA700, 0xFE00)  # Out of resources, and matching terminated.


@dataclass(frozen=True)
class _SuboperationCounts:
    """The numbers of sub-operations in a C-MOVE response. Each is None if it is absent or has zero length."""

    remaining: int | None
    completed: int | None
    warning: int | None
    failed: int | None

    @classmethod
    def from_status(cls, status: Dataset) -> _SuboperationCounts:
        names = ("Remaining", "Completed", "Warning", "Failed")
        return cls(*(status.get(f"NumberOf{name}Suboperations") for name in names))

    @property
    def sent(self) -> int:
        return (self.completed or 0) + (self.warning or 0)

    @property
    def total(self) -> int:
        return self.sent + (self.failed or 0) + (self.remaining or 0)


def probe_source(ae_title: str, source: Destination, retrieve_class: UID) -> str | None:
    """Return why `source` does not offer C-FIND and `retrieve_class`, or None if it does.

    This does not test whether `source` can connect to the listener. Only a C-MOVE tests that.
    """
    try:
        for sop_class in (STUDY_ROOT_FIND, retrieve_class):
            with open_association(ae_title, source, sop_class):
                pass
    except PeerError as error:
        return str(error)
    return None


def send_query(ae_title: str, source: Destination, keys: Mapping[str, str], study_uid: str | None = None) -> Matches:
    """Send a C-FIND with `keys` for studies, or for the series of `study_uid`.

    An identifier that is absent or cannot be decoded is returned as an empty data set.
    """
    query = (
        _build_identifier("SERIES", {**keys, "StudyInstanceUID": study_uid})
        if study_uid
        else _build_identifier("STUDY", keys)
    )
    with open_association(ae_title, source, STUDY_ROOT_FIND) as association:
        *pending, (status, _) = islice(association.send_c_find(query, STUDY_ROOT_FIND), MAX_MATCHES)
        identifiers = [identifier or Dataset() for _, identifier in pending]
        if get_category(status) == STATUS_PENDING:
            association.abort()
            return Matches(identifiers, f"{source.address} sent {MAX_MATCHES} C-FIND responses for this query.")
    if get_category(status) in (STATUS_SUCCESS, STATUS_WARNING):
        return Matches(identifiers)
    error = build_peer_error(source, status, "C-FIND")
    if "Status" not in status:
        raise error
    if identifiers or status.Status in _TRUNCATION_STATUSES:
        return Matches(identifiers, str(error))
    raise QueryFailedError(str(error))


def move_objects(context: AppContext, source: Destination, target: RetrieveTarget) -> RetrievedStudy:
    """Retrieve `target` with a C-MOVE to the listener.

    The counts in the final response are optional (PS3.4 C.4.2.1), so the receipts in the database supplement them.
    """
    ae_title, study_uid = context.settings.ae_title, target.study_uid
    previous_receipts = receipts.read_receipts(context.database, study_uid)
    with open_association(ae_title, source, STUDY_ROOT_MOVE) as association:
        # Pending responses are optional, so the PACS may send nothing until the last object is stored.
        association.dimse_timeout = association.network_timeout = RETRIEVE_TIMEOUT_SECONDS
        query = build_retrieve_identifier(target)
        *pending, (status, identifier) = association.send_c_move(query, ae_title, STUDY_ROOT_MOVE)
    new_receipts = receipts.read_receipts(context.database, study_uid) - previous_receipts
    received_uids = {receipt.instance_uid for receipt in new_receipts}
    progress = [_SuboperationCounts.from_status(pending_status) for pending_status, _ in pending]
    final = _SuboperationCounts.from_status(status)
    sent_count = max(len(received_uids), *(counts.sent for counts in (*progress, final)))
    reported_total = max((counts.total for counts in progress if counts.remaining is not None), default=0)
    expected_count = reported_total or target.instance_count
    category = get_category(status)
    if category == STATUS_SUCCESS:
        return RetrievedStudy(study_uid, sent_count, final.failed or 0)
    if category == STATUS_WARNING and sent_count:
        failed_uids = set(tags.get_texts(identifier or Dataset(), "FailedSOPInstanceUIDList")) - {""}
        failed_count = _count_failed(final, progress, failed_uids - received_uids, sent_count, expected_count)
        return RetrievedStudy(study_uid, sent_count, failed_count)
    if expected_count and len(received_uids) >= max(expected_count, final.total):
        # The C-MOVE failed or was cancelled after the last object.
        return RetrievedStudy(study_uid, len(received_uids), 0)
    if received_uids:
        detail = f"Objects that arrived: {len(received_uids)}" + (f" of {expected_count}" if expected_count else "")
    else:
        detail = f"The PACS must have the host and port of {ae_title} configured"
        if status.get("Status") != _UNKNOWN_DESTINATION:
            detail += ", and must be an allowed sender"
    error_class = PeerUnavailableError if status.get("Status") == _UNKNOWN_DESTINATION else PeerError
    raise error_class(f"{build_peer_error(source, status, 'C-MOVE')} {detail}.")


def _count_failed(
    final: _SuboperationCounts,
    progress: Sequence[_SuboperationCounts],
    missing_uids: set[str],
    sent_count: int,
    expected_count: int,
) -> int:
    """Return the number of failed sub-operations of a C-MOVE that ended with a warning status.

    That status is used both for failed sub-operations and for objects that were stored with a warning.
    """
    if final.completed is not None and final.failed is not None and final.total:
        return max(final.total - sent_count, 0)
    reported_count = max(counts.failed or 0 for counts in (*progress, final))
    return max(expected_count - sent_count if expected_count else reported_count, len(missing_uids))


def get_category(status: Dataset) -> str | None:
    """Return the category of `status`, or None if the association ended without a response."""
    return code_to_category(status.Status) if "Status" in status else None


def build_retrieve_identifier(target: RetrieveTarget) -> Dataset:
    """Return the identifier of a C-MOVE or C-GET of `target`."""
    if target.series_uid:
        return _build_identifier(
            "SERIES", {"StudyInstanceUID": target.study_uid, "SeriesInstanceUID": target.series_uid}
        )
    return _build_identifier("STUDY", {"StudyInstanceUID": target.study_uid})


def _build_identifier(level: str, keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    identifier.QueryRetrieveLevel = level
    for keyword, value in keys.items():
        setattr(identifier, keyword, value)
    return identifier


def build_peer_error(source: Destination, status: Dataset, service: str) -> PeerError:
    """Return the error for the final `status` of a failed request of `service`, such as "C-FIND"."""
    if "Status" not in status:
        return PeerError(store_scu.build_interrupted_result(source).reason)
    return PeerError(f"{source.address} answered {status.Status:04X} to the {service}.")


@contextmanager
def open_association(
    ae_title: str,
    source: Destination,
    sop_class: UID,
    contexts: Sequence[PresentationContext] = (),
    handlers: Sequence[Any] = (),
    roles: Sequence[SCP_SCU_RoleSelectionNegotiation] = (),
) -> Iterator[Association]:
    """Open an association for `sop_class` that also proposes `contexts`. Raises `PeerError` for any failure."""
    try:
        with store_scu.open_association(
            ae_title, source, [build_context(sop_class), *contexts], handlers, roles
        ) as association:
            if all(context.abstract_syntax != sop_class for context in association.accepted_contexts):
                raise PeerUnavailableError(f"{source.address} does not accept {sop_class.name}.")
            yield association
    except store_scu.AssociationError as error:
        raise PeerUnavailableError(str(error)) from None
    except RuntimeError:
        raise PeerError(store_scu.build_interrupted_result(source).reason) from None
