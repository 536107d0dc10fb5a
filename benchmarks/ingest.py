"""Durable C-STORE ingest, compared with a tuned Orthanc.

Each MTU is tested in its own network namespace. The namespace also isolates Orthanc, which listens on all interfaces.
"""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path

from pydicom import Dataset

import peers
from benchmarks import inputs
from benchmarks.harness import run_service, run_storescu, write_temporary_files
from benchmarks.runner import BenchmarkRunner
from kneemetry.config.roles import Role, get_default_roles

_NETWORK_MTUS = {"loopback": 65536, "MTU 1500": 1500}
_ORTHANC_TUNING = {"MaximumPduLength": 128 * 1024, "DicomThreadsCount": 8, "SyncStorageArea": True}


def run_benchmark(runner: BenchmarkRunner) -> None:
    unshare_command = ["unshare", "--map-root-user", "--net"]
    has_programs = all(map(shutil.which, ("Orthanc", "storescu", "unshare", "ip")))
    if not has_programs or subprocess.call([*unshare_command, "true"]):
        runner.print_skipped("ingest", "requires Orthanc, DCMTK and permission to create a network namespace")
        return
    for name, mtu in _NETWORK_MTUS.items():
        (directory := runner.directory / str(mtu)).mkdir()
        namespace_command = [sys.executable, "-m", __name__, name, directory, *["quick"] * runner.quick]
        script = f'ip link set lo up mtu {mtu} && exec "$@"'
        subprocess.run([*unshare_command, "sh", "-c", script, "sh", *namespace_command], check=True)


def _compare_ingest(runner: BenchmarkRunner, network: str) -> None:
    orthanc, series = peers.Orthanc(runner.directory, **_ORTHANC_TUNING), inputs.build_knee_series()
    study = [*series, *(image for _ in range(3) for image in inputs.regenerate_uids(deepcopy(series)))]
    cases = {
        "120 slices on one association": (study, 1, False, 2),
        "the same from a sender with TCP_NODELAY": (study, 1, True, 1.5),
        "30 slices on each of eight associations": (series, 8, False, 1.5),
        "a radiograph of 54 MB": (inputs.build_radiograph(), 1, False, 2),
    }
    (second_directory := runner.directory / "second").mkdir()
    listener_roles = [role for role in get_default_roles() if role is Role.LISTENER]
    with (
        orthanc.run_server(),
        run_service(runner.directory, *listener_roles) as default_harness,
        run_service(second_directory, Role.LISTENER) as single_listener_harness,
    ):
        for title, (images, association_count, no_delay, target) in cases.items():
            ports = {"kneemetry": default_harness.service.dicom_port, "Orthanc": orthanc.dicom_port}
            if association_count > 1:
                ports["kneemetry, one listener"] = single_listener_harness.service.dicom_port
            send = partial(_send_studies, runner.directory, images, association_count, no_delay)
            candidates = {name: partial(send, name.split(",")[0].upper(), port) for name, port in ports.items()}
            runner.compare_timings(f"{network}: {title}", candidates, target_speedup=target)


def _send_studies(
    directory: Path, images: Sequence[Dataset], association_count: int, no_delay: bool, ae_title: str, port: int
) -> float:
    """Send `images` as a new study on each of `association_count` concurrent associations, and return the seconds."""
    with ExitStack() as stack, ThreadPoolExecutor(association_count) as pool:
        studies = [
            stack.enter_context(write_temporary_files(inputs.regenerate_uids(images), directory))
            for _ in range(association_count)
        ]
        transfers = list(pool.map(partial(run_storescu, ae_title=ae_title, port=port, no_delay=no_delay), studies))
    return max(transfer.acknowledged_at for transfer in transfers) - min(transfer.started_at for transfer in transfers)


if __name__ == "__main__":
    _compare_ingest(BenchmarkRunner(Path(sys.argv[2]), quick="quick" in sys.argv[3:]), sys.argv[1])
