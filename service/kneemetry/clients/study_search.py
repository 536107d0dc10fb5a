"""Searches of a PACS, with C-FIND or QIDO-RS."""

from collections.abc import Collection, Mapping, Sequence
from datetime import date

from pydicom import Dataset

from kneemetry.clients import qido_wado, query_retrieve_scu
from kneemetry.clients.retrieval_types import Matches, QueryFailedError
from kneemetry.config.endpoints import Destination, DestinationKind
from kneemetry.errors import ConflictError, NotFoundError, PeerError
from kneemetry.imaging import tags
from kneemetry.imaging.identity import IDENTITY_KEYWORDS, PatientIdentity, is_same_patient
from kneemetry.repositories.patients import SHARED_ACCESSION

_MAX_STUDIES_PER_ACCESSION = 50
_OPTIONAL_KEYS = dict.fromkeys((*IDENTITY_KEYWORDS, "NumberOfStudyRelatedInstances"), "")
_OPTIONAL_SERIES_KEYS = dict.fromkeys(
    (
        "NumberOfSeriesRelatedInstances",
        "BodyPartExamined",
        "SeriesDescription",
        "ProtocolName",
        "ManufacturerModelName",
    ),
    "",
)


def send_query(
    ae_title: str,
    source: Destination,
    keys: Mapping[str, str],
    optional_keys: Mapping[str, str],
    study_uid: str | None = None,
) -> Matches:
    """Search `source` for studies, or for the series of `study_uid`. Raises `PeerError` if the query fails.

    Some archives refuse a query with an optional key instead of ignoring the key, so a refused query is repeated
    without `optional_keys`.
    """

    def query_source(query_keys: Mapping[str, str]) -> Matches:
        if source.kind is DestinationKind.DICOMWEB:
            return qido_wado.send_query(source, query_keys, study_uid)
        return query_retrieve_scu.send_query(ae_title, source, query_keys, study_uid)

    try:
        return query_source({**optional_keys, **keys})
    except QueryFailedError:
        return query_source(keys)


def _require_all(matches: Matches) -> list[Dataset]:
    if matches.truncation_reason:
        raise PeerError(matches.truncation_reason)
    return matches.responses


def get_instance_count(response: Dataset, level: str = "Study") -> int:
    """Return the number of instances that `response` states for its "Study" or "Series", or 0."""
    return int(min(max(tags.get_number(response, f"NumberOf{level}RelatedInstances") or 0, 0), 2**31 - 1))


def may_have_modality(response: Dataset, modalities: Collection[str]) -> bool:
    """Return whether the study of `response` has one of `modalities`, or does not state its modalities."""
    stated = set(tags.get_terms(response, "ModalitiesInStudy")) - {""}
    return not stated or not stated.isdisjoint(modalities)


def find_studies(
    ae_title: str,
    source: Destination,
    accession: str,
    patient_id: str | None,
    issuer: str | None,
    study_uid: str | None,
) -> dict[str, int]:
    """Return the number of instances of each study that matches `accession`, by Study Instance UID.

    The number is 0 if the PACS does not state it. `patient_id`, `issuer` and `study_uid` restrict the matches unless
    they are None. Each response is checked, because some archives match loosely, ignore a key or repeat a study.

    Raises `NotFoundError` if no study matches, `ConflictError` if the studies belong to several patients, and
    `PeerError` if the query fails.
    """
    keys = {"AccessionNumber": accession, "PatientID": patient_id or "", "PatientName": "", "StudyInstanceUID": ""}
    responses = _require_all(send_query(ae_title, source, keys, _OPTIONAL_KEYS))
    required = [keyword for keyword, value in keys.items() if value or keyword == "StudyInstanceUID"]
    matches = {
        tags.get_text(response, "StudyInstanceUID"): response
        for response in responses
        if tags.get_text(response, "StudyInstanceUID")
        and tags.get_text(response, "AccessionNumber").casefold() == accession.casefold()
        and patient_id in (None, tags.get_text(response, "PatientID"))
        and (issuer is None or PatientIdentity.from_header(response).has_issuer(issuer))
        and study_uid in (None, tags.get_text(response, "StudyInstanceUID"))
    }
    if not matches:
        if missing := [keyword for keyword in required if any(keyword not in response for response in responses)]:
            raise PeerError(f"{source.address} answered the query without {', '.join(missing)}.")
        raise NotFoundError(f"{source.address} has no such study.")
    if len(matches) > _MAX_STUDIES_PER_ACCESSION:
        raise PeerError(
            f"{source.address} has more than {_MAX_STUDIES_PER_ACCESSION} studies for this accession number."
        )
    if not is_same_patient([PatientIdentity.from_header(response) for response in matches.values()]):
        raise ConflictError(SHARED_ACCESSION)
    return {uid: get_instance_count(response) for uid, response in matches.items()}


def find_patient_studies(
    ae_title: str, source: Destination, patient_id: str, modalities: Sequence[str], latest_date: date
) -> list[Dataset]:
    """Return the responses for the studies of `patient_id` up to `latest_date` that may have `modalities`.

    The caller must check the patient and the date of each response. Raises `PeerError` if the query fails.
    """
    keys = {"PatientID": patient_id, "PatientName": "", "StudyInstanceUID": "", "StudyDate": f"-{latest_date:%Y%m%d}"}
    # Matching several values of Modalities in Study is optional, so the responses are filtered instead.
    modality_key = {"ModalitiesInStudy": modalities[0] if len(modalities) == 1 else ""}
    optional_keys = _OPTIONAL_KEYS | modality_key | {"PatientSex": "", "StudyDescription": ""}
    return [
        response
        for response in _require_all(send_query(ae_title, source, keys, optional_keys))
        if may_have_modality(response, modalities)
    ]


def find_series(ae_title: str, source: Destination, study_uid: str) -> list[Dataset]:
    """Return one response for each series of `study_uid`. Raises `PeerError` if the query fails."""
    keys = {"SeriesInstanceUID": "", "Modality": ""}
    responses = _require_all(send_query(ae_title, source, keys, _OPTIONAL_SERIES_KEYS, study_uid))
    by_uid = {
        uid: response
        for response in responses
        if (uid := tags.get_text(response, "SeriesInstanceUID"))
        and tags.get_text(response, "StudyInstanceUID") in ("", study_uid)
    }
    if not by_uid:
        raise PeerError(f"{source.address} lists no series for this study.")
    return list(by_uid.values())
