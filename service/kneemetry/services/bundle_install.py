"""Installation of a model bundle from a directory or a ZIP archive."""

import tempfile
from pathlib import Path
from typing import IO

from kneemetry.accounts.audit import Actor
from kneemetry.concurrency.isolated_process import IsolatedProcess
from kneemetry.context import AppContext
from kneemetry.evaluation import bundle_validation
from kneemetry.inference.bundle_copy import copy_bundle
from kneemetry.repositories import bundles
from kneemetry.repositories.bundles import BundleInfo


def install_bundle(context: AppContext, actor: Actor, source: Path | IO[bytes]) -> BundleInfo:
    """Copy the bundle `source`, validate the copy and register it.

    Raise `ModelError` and leave no files if the bundle is corrupt or incompatible.
    """
    with tempfile.TemporaryDirectory(dir=context.file_store.incoming_directory) as temporary_directory:
        (staging_directory := Path(temporary_directory, "bundle")).mkdir()
        copy_bundle(source, staging_directory)
        manifest = bundle_validation.validate_bundle(staging_directory)
        with IsolatedProcess(idle_priority=False) as process:
            process.call_function(bundle_validation.run_smoke_test, staging_directory)
        return bundles.add_bundle(context.database, context.file_store, actor, staging_directory, manifest)
