"""The contents of a job's ZIP download."""

from pathlib import Path

from kneemetry.context import AppContext
from kneemetry.db.study_tables import Job


def list_archive_files(context: AppContext, job_id: int, *, include_images: bool) -> dict[str, Path]:
    """Map archive member names to the paths of a job's latest results and, with `include_images`, its study's images.

    The names are built from database IDs, so they never contain text from a sender.
    """
    with context.database.begin_read() as session:
        job = session.get_one(Job, job_id)
        files = {
            f"revision-{revision.id}/{result.output}-{result.id}.dcm": result.file
            for revision in job.revisions
            for result in revision.results
            if revision.is_latest and result.output
        }
        for series in job.study.series if include_images else ():
            instances = (instance for instance in series.present_instances if not instance.removed)
            files |= {f"series-{series.id}/{instance.id}.dcm": instance.file for instance in instances}
    return {name: context.file_store.get_path(file) for name, file in files.items()}
