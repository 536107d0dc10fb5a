"""The C-GET SCU in the Study Root model (PS3.4 C.4.3). The PACS needs no connection to the listener."""

from pydicom import Dataset, uid
from pynetdicom import build_context, build_role, evt
from pynetdicom.events import Event
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING

from kneemetry.clients import query_retrieve_scu
from kneemetry.clients.retrieval_types import RETRIEVE_TIMEOUT_SECONDS, ObjectSink, ObjectTooLargeError, RetrieveTarget
from kneemetry.config.endpoints import Destination
from kneemetry.config.settings import Settings
from kneemetry.imaging.limits import MB

_STORED, _OUT_OF_RESOURCES = 0x0000, 0xA700
_IMAGE_CLASSES = (
    uid.MRImageStorage,
    uid.EnhancedMRImageStorage,
    uid.LegacyConvertedEnhancedMRImageStorage,
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.XRayRadiofluoroscopicImageStorage,
    uid.XRayAngiographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.VLPhotographicImageStorage,
    uid.CTImageStorage,
)
_SYNTAX_GROUPS = (
    [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian],
    *([syntax] for syntax in (uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless)),
    *([syntax] for syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEG2000)),
    [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL],
)
"""One presentation context each, so that the PACS need not transcode. An association has at most 128 contexts."""


class _StoreHandler:
    """Passes the objects of C-STORE sub-operations to `sink`. pynetdicom would hide an error, so `error` keeps it."""

    def __init__(self, sink: ObjectSink, limit_mb: int) -> None:
        self._sink, self._limit_mb, self._received_bytes = sink, limit_mb, 0
        self.error: Exception | None = None

    def limit_size(self, event: Event) -> None:
        """Abort the association if an object exceeds the limit, because pynetdicom buffers it in memory."""
        self._received_bytes += len(event.data)
        if self._received_bytes > self._limit_mb * MB and not self.error:
            self.error = ObjectTooLargeError(self._limit_mb)
            event.assoc.abort(block=False)
            event.assoc.dimse.msg_queue.put((None, None))  # Ends the wait for a response.

    def store_object(self, event: Event) -> int:
        self._received_bytes = 0
        try:
            if not self.error:
                self._sink.write_chunk(event.encoded_dataset())
                return _STORED if self._sink.finish_object() else _OUT_OF_RESOURCES
        except Exception as error:  # noqa: BLE001  `retrieve_objects` raises it.
            self.error = error
        return _OUT_OF_RESOURCES


def retrieve_objects(settings: Settings, source: Destination, target: RetrieveTarget, sink: ObjectSink) -> bool:
    """Retrieve the instances of `target` with a C-GET, and pass them to `sink`.

    Return False if some sub-operations failed. Raises `PeerError` if the C-GET fails.
    """
    handler, sop_class = _StoreHandler(sink, settings.largest_object_mb), query_retrieve_scu.STUDY_ROOT_GET
    with query_retrieve_scu.open_association(
        settings.ae_title,
        source,
        sop_class,
        contexts=[
            build_context(image_class, list(group)) for image_class in _IMAGE_CLASSES for group in _SYNTAX_GROUPS
        ],
        handlers=[(evt.EVT_C_STORE, handler.store_object), (evt.EVT_DATA_RECV, handler.limit_size)],
        roles=[build_role(image_class, scp_role=True) for image_class in _IMAGE_CLASSES],
    ) as association:
        association.dimse_timeout = association.network_timeout = RETRIEVE_TIMEOUT_SECONDS
        responses = list(association.send_c_get(query_retrieve_scu.build_retrieve_identifier(target), sop_class))
    if handler.error:
        raise handler.error
    status = responses[-1][0] if responses else Dataset()
    if (category := query_retrieve_scu.get_category(status)) not in (STATUS_SUCCESS, STATUS_WARNING):
        raise query_retrieve_scu.build_peer_error(source, status, "C-GET")
    return category == STATUS_SUCCESS or status.get("NumberOfFailedSuboperations") == 0
