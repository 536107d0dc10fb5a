"""Memory use of each role with 50 concurrent associations, while a backlog grows tenfold and is processed."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from pydicom import uid
from pynetdicom import AE, build_context
from pynetdicom.sop_class import Verification

import peers
from benchmarks.harness import run_service
from benchmarks.runner import BenchmarkRunner
from factories import build_radiograph, build_texture
from kneemetry.clients.store_scu import open_association
from kneemetry.config.endpoints import Destination
from stub_analyses import PROGRAM

CONCURRENT_ASSOCIATIONS, BATCH_COUNT = 50, 10


def send_concurrent_batch(port: int) -> None:
    """Send one radiograph on each of `CONCURRENT_ASSOCIATIONS` associations, all of which are open at the same time."""
    listener = Destination(address=f"KNEEMETRY@127.0.0.1:{port}")
    barrier = threading.Barrier(CONCURRENT_ASSOCIATIONS, timeout=50)

    def send_image(_) -> None:
        image = build_radiograph(build_texture(1000, 250, random.getrandbits(16)))
        contexts = [build_context(image.SOPClassUID, uid.ExplicitVRLittleEndian)]
        with open_association("SCANNER", listener, contexts) as association:
            barrier.wait()
            status = association.send_c_store(image).get("Status")
            barrier.wait()
        assert status == 0, status

    with ThreadPoolExecutor(CONCURRENT_ASSOCIATIONS) as pool:
        list(pool.map(send_image, range(CONCURRENT_ASSOCIATIONS)))


def print_memory_usage(service: peers.ServiceProcess, label: str) -> None:
    """Print the resident set size of each role's process."""
    sizes_mb = {
        role: psutil.Process(process["pid"]).memory_info().rss / 1e6
        for role, process in service.get_processes().items()
    }
    print(f"  {label:14}", *(f"{role} {size_mb:.0f} MB " for role, size_mb in sorted(sizes_mb.items())), flush=True)


def measure_idle_cpu(service: peers.ServiceProcess) -> None:
    """Print the CPU use of the listener with ten idle associations."""
    listener = psutil.Process(service.get_processes()["listener"]["pid"])
    associations = [AE().associate("127.0.0.1", service.dicom_port, [build_context(Verification)]) for _ in range(10)]
    time.sleep(3)
    listener.cpu_percent()
    time.sleep(10)
    print(f"  With ten idle associations the listener uses {listener.cpu_percent()}% of a core.")
    for association in associations:
        association.release()


def run_benchmark(runner: BenchmarkRunner) -> None:
    batch_count = 2 if runner.quick else BATCH_COUNT
    with run_service(runner.directory, "listener", "sender", "sweeper", "web") as harness:
        measure_idle_cpu(harness.service)
        for batch_number in range(1, batch_count + 1):
            send_concurrent_batch(harness.service.dicom_port)
            if batch_number in (1, batch_count):
                print_memory_usage(harness.service, f"{harness.count_unfinished_jobs()} waiting")
        with harness.service.run_server("worker", program=PROGRAM):
            for completed_count in (CONCURRENT_ASSOCIATIONS, CONCURRENT_ASSOCIATIONS * batch_count):
                while harness.count_unfinished_jobs() > CONCURRENT_ASSOCIATIONS * batch_count - completed_count:
                    time.sleep(2)
                print_memory_usage(harness.service, f"{completed_count} done")
