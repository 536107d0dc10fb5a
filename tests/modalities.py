"""Small simulated studies, and senders that retry until every image is acknowledged, as a PACS does."""

import random
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
from pydicom import Dataset, uid
from pynetdicom import AE, build_context, evt

from factories import build_mr_series, build_radiograph, set_attributes
from peers import wait_until
from stub_analyses import format_pixel_summary

SEND_PATTERNS = (
    "single batch",
    "one by one",
    "abort",
    "resend",
    "late image",
    "new content",
    "corrected",
    "shared accession",
)


@dataclass
class SimulatedStudy:
    """A study whose pixel values equal `number`, so that a result identifies its source images."""

    number: int
    send_pattern: str
    images: list[Dataset]
    """The final version of each image."""
    initial_images: list[Dataset]
    later_images: list[Dataset] = field(default_factory=list)

    @classmethod
    def generate_random(cls, number: int, rng: random.Random, send_pattern: str = "single batch") -> SimulatedStudy:
        accession = "SHARED" if send_pattern == "shared accession" else f"ACCESSION-{number}"
        identifiers = {
            "PatientID": f"PATIENT-{number}",
            "PatientName": f"Patient^No{number}",
            "AccessionNumber": accession,
        }
        pixels = np.full((11, 8, 8), number, np.uint16)
        is_knee = send_pattern in ("one by one", "abort", "late image") or rng.random() < 0.3
        images = build_mr_series(pixels, **identifiers) if is_knee else [build_radiograph(pixels[0], **identifiers)]
        initial_overrides = {
            "new content": {"PixelData": bytes(128)},
            "corrected": {"PatientID": f"WRONG-{number}"},
            "resend": {},
        }
        if send_pattern in initial_overrides:
            overrides = initial_overrides[send_pattern]
            initial_images = [set_attributes(deepcopy(image), **overrides) for image in images]
            return cls(number, send_pattern, images, initial_images, images)
        if send_pattern == "late image":
            return cls(number, send_pattern, images, images[:-1], images[-1:])
        return cls(number, send_pattern, images, images)

    @property
    def pixel_summary(self) -> str:
        return format_pixel_summary([self.number] * len(self.images))

    def send_initial_images(self, ports: Sequence[int]) -> None:
        if self.send_pattern == "abort":
            send_images(ports[0], self.initial_images[:4], abort=True)
        images = self.initial_images
        for batch in [[image] for image in images] if self.send_pattern == "one by one" else [images]:
            send_with_retry(ports, batch)


def send_with_retry(ports: Sequence[int], images: Sequence[Dataset]) -> None:
    """Send `images` to randomly chosen `ports` until all are acknowledged. Acknowledged images are not sent again."""
    pending = list(images)

    def send_pending() -> bool:
        del pending[: send_images(random.choice(ports), pending)]
        time.sleep(0.3 if pending else 0)
        return not pending

    wait_until(lambda: not pending or send_pending())


def send_images(port: int, images: Sequence[Dataset], *, abort: bool = False) -> int:
    """Send `images` on one association until the first failure, and return the number that were acknowledged."""
    classes = {image.SOPClassUID for image in images}
    contexts = [build_context(sop_class, uid.ExplicitVRLittleEndian) for sop_class in classes]
    association = AE("SCANNER").associate(
        "127.0.0.1", port, contexts, evt_handlers=[(evt.EVT_CONN_OPEN, _enable_tcp_nodelay)]
    )
    acknowledged_count = 0
    with suppress(RuntimeError):
        while (
            acknowledged_count < len(images) and association.send_c_store(images[acknowledged_count]).get("Status") == 0
        ):
            acknowledged_count += 1
    if association.is_established:
        association.abort() if abort else association.release()
    return acknowledged_count


def _enable_tcp_nodelay(event) -> None:
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
