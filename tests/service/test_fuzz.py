"""Seeded fuzz tests of DICOM ingest and the REST API. FUZZ_CASES sets the number of cases."""

import io
import logging
import os
import random
import struct
import traceback

import imagecodecs
import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from hypothesis.strategies import one_of
from pydicom import uid
from pydicom.encaps import encapsulate
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from factories import build_dataset, build_enhanced_mr, build_mr_series, build_radiograph, build_texture
from kneemetry.analyses import ANALYSES
from kneemetry.inference import Models
from kneemetry.repositories import endpoints, series_completion
from kneemetry.repositories.instances import InstanceSource
from kneemetry.services import ingest, message_delivery
from kneemetry.workers.measure_task import MeasurementWorker

pytestmark = pytest.mark.filterwarnings("ignore")

CASE_COUNT = int(os.environ.get("FUZZ_CASES", 60))
VALUES = [b"", b"0", b"-1", b"nan", b"1e308", b"1e-308", b"99999999", b"\\", b"1\\2\\3", b"\0", b"\xff\xfe", b"\x1b$B"]
LENGTHS = [0, 1, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF]


def encode_file(dataset, syntax=None, stream=None) -> bytes:
    if stream:
        dataset.PixelData = encapsulate([bytes(stream)])
        dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def build_valid_files() -> list[bytes]:
    """Return encoded DICOM files. Their UIDs are fixed, so that a seed always gives the same mutation."""
    uids = {"StudyInstanceUID": "1.2.11111111", "SeriesInstanceUID": "1.2.2", "SOPInstanceUID": "1.2.3"}
    pixels, volume = build_texture(96, 32), build_texture(384, 32).reshape(12, 32, 32)
    knee = build_mr_series(volume, spacing=(5, 5), FrameOfReferenceUID="1.2.4", **uids)
    extras = {
        "WindowCenter": 900,
        "WindowWidth": 2000,
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
        "PixelSpacing": [9, 9],
    }
    extras |= {
        "SpecificCharacterSet": "ISO_IR 192",
        "OtherPatientIDsSequence": [build_dataset(PatientID="X")],
        "PatientAge": "040Y",
    }
    streams = {
        None: None,
        uid.ImplicitVRLittleEndian: None,
        uid.DeflatedExplicitVRLittleEndian: None,
        uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16),
        uid.JPEGLSLossless: imagecodecs.jpegls_encode(pixels),
        uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(pixels, level=0, codecformat="J2K"),
    }
    radiographs = [
        encode_file(build_radiograph(pixels, ImagerPixelSpacing=[10, 10], **uids, **extras), syntax, stream)
        for syntax, stream in streams.items()
    ]
    return [*radiographs, encode_file(knee[0]), *[encode_file(build_enhanced_mr(knee, SOPInstanceUID="1.2.3"))] * 3]


def mutate_file(content: bytes, rng: random.Random) -> bytes:
    corrupted = bytearray(content)
    header_end = max(content.find(b"\xe0\x7f\x10\x00"), 500) + 200
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset, mutation = rng.randrange(132, header_end), rng.randrange(10)
        vr = rng.choice([b"DS", b"DS", b"DS", b"IS", b"CS", b"US", b"PN", b"LO", b"DA", b"UI"])
        if mutation < 5 and 0 < (vr_offset := corrupted.find(vr, offset, header_end)) < len(corrupted) - 4:
            # Insert an unusual value, and keep the element well-formed.
            (length,) = struct.unpack_from("<H", corrupted, vr_offset + 2)
            values = bytes(corrupted[vr_offset + 4 : vr_offset + 4 + length]).split(b"\\")
            values[rng.randrange(len(values))] = rng.randbytes(2) if vr == b"US" else rng.choice(VALUES)
            new_value = b"\\".join(values)
            corrupted[vr_offset + 2 : vr_offset + 4 + length] = struct.pack("<H", len(new_value)) + new_value
        elif mutation < 7:
            corrupted[offset : offset + 1] = rng.randbytes(1)
        elif mutation == 7:
            corrupted[offset : offset + 4] = struct.pack("<I", rng.choice(LENGTHS))
        else:
            del corrupted[offset : offset + rng.choice([1, 4, 64, len(corrupted)])]
    return bytes(corrupted)


@pytest.mark.slow
def test_corrupted_file_produces_result_or_skip_reason(harness, database_url, caplog):
    """On SQLite, fuzz the real analyses. Otherwise fuzz the encoders, with scripted analyses that always report."""
    case_count, files = CASE_COUNT, build_valid_files()
    if database_url is None:
        harness.analyses = ANALYSES
        harness.measurement_worker = MeasurementWorker(harness.context, ANALYSES, Models("cpu"))
    else:
        case_count //= 4
    for case in range(case_count):
        rng = random.Random(f"{harness.context.database.engine.dialect.name} {case}")
        content = rng.choice(files).replace(b"1.2.11111111", b"1.2.%08d" % (case + 10**7))
        (path := harness.context.file_store.incoming_directory / "damaged").write_bytes(mutate_file(content, rng))
        ingest.ingest_file(harness.context, harness.analyses, InstanceSource(str(case), "SCANNER"), path, "1.2.3")
        series_completion.close_association(
            harness.context.database, harness.context.settings, str(case), released=True
        )
        harness.process_images([])
    jobs = harness.list_jobs(limit=500)
    errors = [
        record for record in caplog.records if record.name.startswith("kneemetry") and record.levelno >= logging.ERROR
    ]
    assert not errors, "\n".join(
        {"".join(traceback.format_exception(record.exc_info[1], limit=-6)) for record in errors}
    )
    assert {job["state"] for job in jobs} <= {"done", "skipped"}
    assert all(job["reports"] or job["reason"] for job in jobs)
    assert len(jobs) > case_count / 4 or len(jobs) == 500


@schemathesis.serializer("multipart/related", "application/zip")
def serialize_value(_, value) -> bytes:
    return ascii(value).encode()


@pytest.mark.slow
def test_api_responses_conform_to_schema_for_generated_requests(make_harness, database_url, monkeypatch):
    harness = make_harness(database_url=database_url, api_token_role="admin", requests_per_minute=10**6)
    harness.process_images([build_radiograph()])
    # The generated destinations must not be contacted.
    monkeypatch.setattr(message_delivery, "probe_destination", lambda *_: None)
    monkeypatch.setattr(endpoints, "get_retrieval_source", lambda *_: None)
    schema = schemathesis.openapi.from_dict(harness.http.get("/openapi.json").json())
    schema.app = harness.http.app
    checks, statuses = [not_a_server_error, status_code_conformance, response_schema_conformance], set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @seed(0)
        @settings(max_examples=CASE_COUNT // 10, deadline=None, database=None, suppress_health_check=list(HealthCheck))
        @given(one_of(modes))
        def check_case(case):
            response = case.call(headers=dict(harness.http.headers))
            if (case.path, response.status_code) != ("/healthz", 503):
                case.validate_response(response, checks=checks)
            statuses.add(response.status_code)

        check_case()
    assert {200, 404, 422} <= statuses
