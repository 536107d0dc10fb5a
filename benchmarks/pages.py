"""Dashboard response times with 100,000 jobs, and the display time of a 3000 x 9000 radiograph in Chromium."""

import io
import json
import random
import shutil
import statistics
from functools import partial

from playwright.sync_api import Page, sync_playwright
from pydicom import Dataset, uid
from sqlalchemy import text

import factories
from benchmarks import inputs, rest_api
from benchmarks.harness import BenchmarkHarness, run_service
from benchmarks.runner import BenchmarkRunner
from kneemetry.imaging import Series
from kneemetry.measurements import MEASUREMENT_SETS

_USER = {"name": "reader", "password": "correct horse battery"}
_RECEIVED_AT_SQL = "datetime('now', '-' || (15 * (:studies - id)) || ' minutes')"
_POPULATE_STATEMENTS = [
    f"""UPDATE studies SET received_at = {_RECEIVED_AT_SQL}, date_key = strftime('%Y%m%d', {_RECEIVED_AT_SQL}),
    name_key = ' family' || (id / 3) || ' given',
    images_since = CASE WHEN id > :studies - 2500 THEN {_RECEIVED_AT_SQL} END""",
    """UPDATE jobs SET turnaround_seconds = 2,
    review = CASE WHEN id % 500 = 0 THEN 'due' WHEN id % 3 = 0 THEN 'approved' ELSE 'unreviewed' END""",
    """INSERT INTO revisions (id, job_id, number, state, report, created_at)
    SELECT id, id, 1, 'current', :report, created_at FROM jobs""",
    # Each value is the sum of three uniform variables around that of the report. One scanner drifts and withholds more.
    """INSERT INTO report_values (job_id, revision_id, side, scanner, week, measurement, value, finding, borderline)
    WITH draws AS MATERIALIZED (
        SELECT jobs.id, study_id % 5 AS scanner, key, atom, date(received_at, '-6 days', 'weekday 1') AS week,
        study_id % 5 = 0 AND study_id > 0.8 * :studies AS has_drifted, abs(random() % 100) AS percentile,
        (random() % 1000 + random() % 1000 + random() % 1000) / 1000.0 AS z
        FROM jobs JOIN studies ON studies.id = study_id CROSS JOIN json_each(:values) ORDER BY jobs.id
    )
    SELECT id, id, CASE WHEN id % 4 < 2 THEN 'right' ELSE 'left' END, 'Vendor Model 3T MR' || scanner, week, key,
    CASE WHEN percentile >= 5 + 15 * has_drifted THEN round(atom * (1 + 0.04 * (z + has_drifted)), 1) END,
    CASE WHEN percentile >= 5 + 15 * has_drifted THEN CASE WHEN z > 2 THEN 'shallow' ELSE 'normal' END END, z > 1.5
    FROM draws""",
    """INSERT INTO findings (job_id, side, measurement, finding, borderline)
    SELECT job_id, side, measurement, finding, borderline FROM report_values WHERE finding IS NOT NULL ORDER BY id""",
    """INSERT INTO discards (study_uid, uid, accession, patient_id, patient_name, name_key, calling_ae, reason,
    received_at) SELECT studies.uid, studies.uid || '.' || jobs.id, accession, patient_id, patient_name, name_key,
    'PACS', 'Not an image: Basic Text SR Storage.', received_at
    FROM jobs JOIN studies ON studies.id = study_id ORDER BY jobs.id""",
    """INSERT INTO refusals (calling_ae, address, reason, request_count, first_at, last_at, is_resolved)
    SELECT 'CT' || (id % 50), '192.0.2.' || (id % 50), 'It is not an allowed sender.', 20, received_at, received_at,
    FALSE FROM studies WHERE id > :studies - 1000""",
    """INSERT INTO results (revision_id, uid, sop_class_uid, file)
    SELECT jobs.id, jobs.id || '.' || key, value, '' FROM jobs, json_each(:classes) ORDER BY jobs.id""",
    """INSERT INTO deliveries (job_id, result_id, destination_name, destination, state, attempts, refusals, inquiries,
    sent_at) SELECT revision_id, id, 'default', 'PACS', 'sent', 1, 0, 0, CURRENT_TIMESTAMP FROM results""",
    # The last 2% of the jobs have parked deliveries to a removed destination.
    """INSERT INTO deliveries (job_id, result_id, destination_name, destination, state, reason, attempts, refusals,
    inquiries) SELECT revision_id, id, 'offline', 'PACS', 'parked', 'Unreachable.', 1, 0, 0 FROM results
    WHERE revision_id > 1.96 * :studies""",
    """INSERT INTO audit (id, at, actor, address, action, detail)
    SELECT id, CURRENT_TIMESTAMP, 'ris', '', 'read-job', '' FROM results""",
    "INSERT INTO audited_jobs (entry_id, job_id) SELECT id, revision_id FROM results",
]
_TROCHLEA_KEYS = [quantity.key for quantity in MEASUREMENT_SETS["trochlea"].quantities]
_RESULT_SOP_CLASSES = [
    uid.EnhancedSRStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.SecondaryCaptureImageStorage,
]
_PAGES = [
    *("/", "/jobs", "/jobs?q=A{n}", "/jobs?q=family{n}", "/jobs?q=nobody", "/jobs?state=failed"),
    *("/jobs?finding=shallow", "/jobs?finding=varus", "/jobs?date_from=2000-01-01&date_to=2000-12-31"),
    *("/jobs?before={n}", "/jobs/{knee}", "/jobs/{knee}/viewer", "/worklist", "/worklist?review=unreviewed"),
    *("/jobs?measurement=SA", "/jobs?measurement=SA&value_from=150&side=left", "/jobs?measurement=SA&finding=shallow"),
    *("/jobs?measurement=SA&review=approved&date_from=2000-01-01", "/jobs?measurement=SA&patient_id=P{n}"),
    *("/jobs?side=left", "/jobs?finding=normal", "/jobs?q=family1", "/jobs?received_from=2000-01-01"),
    *("/jobs/trends", "/jobs/trends?measurement=TGD&side=left&date_from=2000-01-01"),
    *("/jobs/discards", "/jobs/discards?q=nobody", "/jobs/discards?accession=A{n}"),
    *("/upload", "/labelling", "/labelling?analysis=long-leg", "/models", "/models/knee-mri"),
    *("/admin/destinations", "/admin/senders", "/admin/users", "/admin/discards", "/admin/audit"),
    *("/admin/audit?patient_id=P{n}", "/admin/audit?action=erase-study"),
]
_WAIT_FOR_RENDER_JS = """() => new Promise((resolve) => {
    const isRendered = () => document.querySelector("#image[aria-busy=false][data-error=''] [data-mark]");
    let firstImageTime;
    const pollViewer = () => {
        const [rendered, now] = [isRendered(), performance.now() / 1000];
        if (rendered || document.querySelector("#placeholder img")?.naturalWidth) firstImageTime ??= now;
        if (rendered) resolve([firstImageTime, now]);
        else setTimeout(pollViewer, 10);
    };
    pollViewer();
})"""
_RENDER_TIMING_LABELS = ("image or key image", "image with lines", "second opening")
_CODECS = {"uncompressed": None, "JPEG-LS": uid.JPEGLSLossless, "JPEG 2000": uid.JPEG2000Lossless}


def run_benchmark(runner: BenchmarkRunner) -> None:
    study_count = 1000 if runner.quick else 50_000
    _populate_database(runner, study_count)
    with run_service(runner.directory) as harness:
        http = harness.service.http
        token = harness.service.create_first_user(**_USER)
        http.headers["Authorization"] = f"Bearer {token}"
        knee_job = _upload_and_measure(harness, inputs.build_knee_series())
        medians = [
            runner.compare_timings(
                path, {f"{2 * study_count:,} jobs": partial(_request_page, harness, path, study_count, knee_job["id"])}
            )
            for path in _PAGES
        ]
        runner.print_metric(
            "slowest page (target 200)", 1000 * max(max(page_medians.values()) for page_medians in medians), "ms"
        )
        runner.compare_timings(
            "values and lines after a drag", {"30 slices": partial(_move_landmark, harness, knee_job)}, round_count=30
        )
        _time_radiograph_display(runner, harness)


def _populate_database(runner: BenchmarkRunner, study_count: int) -> None:
    """Insert one study per 15 minutes, and for each job a report with its values and findings, a discarded object,
    three deliveries and three audit entries.
    """
    report = factories.build_trochlea_report(Series.from_datasets(*factories.build_mr_series()))
    values = {key: report.measurements[key].value if key in report.measurements else 10 for key in _TROCHLEA_KEYS}
    parameters = {
        "studies": study_count,
        "report": report.model_dump_json(),
        "values": json.dumps(values),
        "classes": json.dumps(_RESULT_SOP_CLASSES),
    }
    database = rest_api.populate_database(runner.directory / "data", study_count).database
    with database.begin_write() as session:
        for statement in _POPULATE_STATEMENTS:
            session.execute(text(statement), parameters)
    database.engine.dispose()


def _upload_and_measure(harness: BenchmarkHarness, images: list[Dataset]) -> dict:
    files = [("file", ("image", _encode_image(image))) for image in images]
    harness.service.http.post("/api/v1/uploads", files=files).raise_for_status()
    return harness.wait_for_jobs(images)[0]


def _encode_image(image: Dataset) -> bytes:
    image.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def _request_page(harness: BenchmarkHarness, path: str, study_count: int, knee_job_id: int) -> None:
    """Request `path` for a random study.

    The client address varies, because the audit trail merges repeated requests.
    """
    url, address = path.format(n=random.randrange(100, study_count // 3), knee=knee_job_id), random.getrandbits(16)
    harness.service.http.get(
        url, headers={"X-Forwarded-For": f"2001:db8::{address:x}"}, follow_redirects=True
    ).raise_for_status()


def _move_landmark(harness: BenchmarkHarness, job: dict) -> None:
    landmark = job["reports"][0]["landmarks"]["T4"]
    edit = {"landmarks": {"T4": landmark | {"y": landmark["y"] + random.random()}}}
    harness.service.http.post(f"/revisions/{job['revisions'][0]['id']}/reading", json=edit).raise_for_status()


def _time_radiograph_display(runner: BenchmarkRunner, harness: BenchmarkHarness) -> None:
    title = "3000 x 9000 radiograph"
    if not (chromium := shutil.which("chromium")):
        return runner.print_skipped(title, "chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(base_url=harness.url)
        page.set_viewport_size({"width": 1920, "height": 1080})
        page.request.post("/api/v1/session", data=_USER)
        print(f"  {title}, from the click to image and lines (target 500 ms)")
        for name, syntax in _CODECS.items():
            images = inputs.compress_images(inputs.build_radiograph(), syntax) if syntax else inputs.build_radiograph()
            timings = [
                _time_cold_and_warm_display(page, harness, images) for _ in range(1 if runner.quick or syntax else 3)
            ]
            for label, seconds in zip(_RENDER_TIMING_LABELS, zip(*timings, strict=True), strict=True):
                runner.print_metric(f"  {name}, {label}", 1000 * statistics.median(seconds), "ms")
    return None


def _time_cold_and_warm_display(page: Page, harness: BenchmarkHarness, images: list[Dataset]) -> list[float]:
    """Upload `images` as a new, uncached study, and return the seconds for each of `_RENDER_TIMING_LABELS`."""
    job, timings = _upload_and_measure(harness, inputs.regenerate_uids(images)), []
    for _ in range(2):
        page.goto("/worklist")
        page.goto(f"/jobs/{job['id']}/viewer", wait_until="commit")
        timings.append(page.evaluate(_WAIT_FOR_RENDER_JS))
    return [*timings[0], timings[1][1]]
