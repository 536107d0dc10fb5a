"""Helpers for tests of back-filled studies that need no PACS."""

from kneemetry.repositories import study_markers


def mark_unsent(harness, study_uid: str) -> None:
    """Mark `study_uid` as a back-fill without `send_results` does before its retrieval."""
    with harness.context.database.begin_write(study_uid) as session:
        study_markers.get_or_create_marker(session, study_uid).is_unsent = True
