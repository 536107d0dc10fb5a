"""Decoding of C-STORE requests and encoding of C-STORE responses (PS3.7 9.3.1).

pynetdicom's codec takes more time than storing the image.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import Self, cast

from pydicom.filereader import data_element_generator
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, PYNETDICOM_IMPLEMENTATION_VERSION

from kneemetry.imaging.element_encoding import encode_element

COMMAND_FLAG, LAST_FRAGMENT_FLAG = 1, 2
"""The bits of the message control header (PS3.8 E.2)."""

# Element numbers in the command group 0000.
_AFFECTED_SOP_CLASS_UID = 0x0002
_COMMAND_FIELD = 0x0100
_MESSAGE_ID = 0x0110
_MESSAGE_ID_RESPONDED_TO = 0x0120
_COMMAND_DATA_SET_TYPE = 0x0800
_STATUS = 0x0900
_ERROR_COMMENT = 0x0902
_AFFECTED_SOP_INSTANCE_UID = 0x1000

_STORE_REQUEST, _STORE_RESPONSE, _NO_DATA_SET = b"\x01\x00", b"\x01\x80", b"\x01\x01"
_PDV_HEADER, _PDU_HEADER = struct.Struct(">LB"), struct.Struct(">BxL")
_P_DATA_TF = 4


@dataclass(frozen=True)
class StoreResponse:
    """A C-STORE status (PS3.4 B.2.3), with up to 64 characters of comment."""

    status: int
    comment: str | None = None


@dataclass(frozen=True)
class StoreRequest:
    """The fields of a C-STORE-RQ command set, as encoded bytes."""

    context_id: int
    message_id: bytes
    sop_class: bytes
    sop_instance: bytes
    has_data_set: bool

    @classmethod
    def from_command(cls, context_id: int, command: bytes) -> Self | None:
        """Decode the command set `command`, or return None if it is not a C-STORE-RQ.

        Raises `KeyError` if a required element is absent.
        """
        elements = data_element_generator(BytesIO(command), is_implicit_VR=True, is_little_endian=True)
        fields = {int(raw_element.tag): cast("bytes", raw_element.value or b"") for raw_element in elements}
        if fields[_COMMAND_FIELD] != _STORE_REQUEST:
            return None
        sop_class = fields[_AFFECTED_SOP_CLASS_UID].strip(b"\0 ")
        sop_instance = fields[_AFFECTED_SOP_INSTANCE_UID].strip(b"\0 ")
        has_data_set = fields[_COMMAND_DATA_SET_TYPE] != _NO_DATA_SET
        return cls(context_id, fields[_MESSAGE_ID], sop_class, sop_instance, has_data_set)

    def encode_file_header(self, transfer_syntax: str) -> bytes:
        """Return the preamble, prefix and File Meta Information for the data set of this request (PS3.10 7.1)."""
        meta = (
            encode_element("FileMetaInformationVersion", b"\0\1")
            + encode_element("MediaStorageSOPClassUID", self.sop_class)
            + encode_element("MediaStorageSOPInstanceUID", self.sop_instance)
            + encode_element("TransferSyntaxUID", transfer_syntax.encode())
            + encode_element("ImplementationClassUID", PYNETDICOM_IMPLEMENTATION_UID.encode())
            + encode_element("ImplementationVersionName", PYNETDICOM_IMPLEMENTATION_VERSION.encode())
        )
        group_length = encode_element("FileMetaInformationGroupLength", struct.pack("<L", len(meta)))
        return bytes(128) + b"DICM" + group_length + meta

    def encode_response(self, response: StoreResponse, max_pdu_length: int) -> bytes:
        """Return `response` as P-DATA-TF PDUs of at most `max_pdu_length` bytes each, where 0 means unlimited."""
        fields = (
            _encode_command_element(_AFFECTED_SOP_CLASS_UID, self.sop_class)
            + _encode_command_element(_COMMAND_FIELD, _STORE_RESPONSE)
            + _encode_command_element(_MESSAGE_ID_RESPONDED_TO, self.message_id)
            + _encode_command_element(_COMMAND_DATA_SET_TYPE, _NO_DATA_SET)
            + _encode_command_element(_STATUS, struct.pack("<H", response.status))
            + (_encode_command_element(_ERROR_COMMENT, response.comment.encode(), b" ") if response.comment else b"")
            + _encode_command_element(_AFFECTED_SOP_INSTANCE_UID, self.sop_instance)
        )
        command = _encode_command_element(0, struct.pack("<L", len(fields))) + fields
        fragment_length = max(max_pdu_length - _PDV_HEADER.size - 1, 1) if max_pdu_length else len(command)
        return b"".join(
            self._encode_pdu(
                bytes([COMMAND_FLAG | LAST_FRAGMENT_FLAG * (offset + fragment_length >= len(command))])
                + command[offset : offset + fragment_length]
            )
            for offset in range(0, len(command), fragment_length)
        )

    def _encode_pdu(self, fragment: bytes) -> bytes:
        pdv = _PDV_HEADER.pack(1 + len(fragment), self.context_id) + fragment
        return _PDU_HEADER.pack(_P_DATA_TF, len(pdv)) + pdv


def iter_fragments(pdu: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the context ID and the fragment of each PDV item in `pdu`, the body of a P-DATA-TF (PS3.8 9.3.5).

    Each fragment starts with its message control header. Raises `ValueError` if an item has an invalid length.
    """
    while pdu:
        length, context_id = _PDV_HEADER.unpack_from(pdu)
        end = _PDV_HEADER.size - 1 + length
        if not _PDV_HEADER.size < end <= len(pdu):
            raise ValueError(f"The PDV item length {length} is invalid for the {len(pdu)} bytes left in the PDU.")
        yield context_id, pdu[_PDV_HEADER.size : end]
        pdu = pdu[end:]


def _encode_command_element(element_number: int, value: bytes, padding: bytes = b"\0") -> bytes:
    value += padding * (len(value) % 2)
    return struct.pack("<HHL", 0, element_number, len(value)) + value
