"""A mock PACS for the demo and the tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydicom import Dataset
from pynetdicom import AE, AllStoragePresentationContexts, VerificationPresentationContexts, evt
from pynetdicom.events import Event

from kneemetry.config.addresses import Address


@dataclass
class MockPacs:
    """A Storage SCP that keeps the received instances in memory."""

    stored: list[Dataset] = field(default_factory=list)

    def on_store(self, event: Event) -> int:
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        self.stored.append(dataset)
        return 0x0000

    @contextmanager
    def run_server(self, port: int = 0) -> Iterator[Address]:
        """Listen on `port` of the loopback interface and yield the address. Port 0 selects a free port."""
        ae = AE("DEMO-PACS")
        ae.supported_contexts = AllStoragePresentationContexts + VerificationPresentationContexts
        server = ae.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, self.on_store)])
        assert server is not None
        try:
            yield Address(ae_title=ae.ae_title, host="127.0.0.1", port=server.server_address[1])
        finally:
            ae.shutdown()
