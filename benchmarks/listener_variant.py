"""`kneemetry` with one optimisation of the listener disabled. The variable `LISTENER_VARIANT` selects it.

Each role's process imports this file again.
"""

import multiprocessing
import os

VARIANT_VARIABLE = "LISTENER_VARIANT"
UNMODIFIED, WITHOUT_FAST_PATH, WITHOUT_BLOCKING = "kneemetry", "data PDUs via the state machine", "polling for messages"


def _receive_primitive(provider, primitive) -> None:
    for context_id, fragment in primitive.presentation_data_value_list:
        provider._receive_fragment(context_id, memoryview(fragment))


def _disable_optimisation(variant: str) -> None:
    from pynetdicom.dimse import DIMSEServiceProvider

    from kneemetry.adapters.pynetdicom_internals import BlockingDimseProvider
    from kneemetry.scp.dimse_provider import StreamingDimseProvider
    from kneemetry.scp.server import BufferedAssociationSocket

    if variant == WITHOUT_FAST_PATH:
        BufferedAssociationSocket._read_data_pdu = lambda _: None
        StreamingDimseProvider.receive_primitive = _receive_primitive
    elif variant == WITHOUT_BLOCKING:
        BlockingDimseProvider.get_msg = DIMSEServiceProvider.get_msg


if multiprocessing.current_process().name == "listener":
    _disable_optimisation(os.environ[VARIANT_VARIABLE])

if __name__ == "__main__":
    from kneemetry.cli import app

    app()
