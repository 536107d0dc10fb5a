"""The model of a result destination, with its options and rules."""

import base64
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    StringConstraints,
    model_validator,
)

from kneemetry.config.addresses import DICOMWEB_PREFIX, Address, AETitle, AnyAddress, EndpointModel, Host, Url
from kneemetry.measurements import MEASUREMENT_SETS

DestinationName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]
DEFAULT_DESTINATION = "default"
SECRET_REQUIRED_MESSAGE = "a webhook needs a secret of 24 to 64 bytes in base64, as from `openssl rand -base64 32`"
UPLOAD_AE_TITLE, PHOTO_AE_TITLE, ANONYMOUS_PHOTO_AE_TITLE = "WEB-UPLOAD", "WEB-PHOTO", "WEB-PHOTO-NO-ID"
"""The calling AE titles that are recorded for uploads."""
WADO_AE_TITLE = "WADO-RS"
"""The calling AE title that is recorded for images that were retrieved with DICOMweb."""


class DestinationKind(StrEnum):
    """The protocol of a destination."""

    DICOM = "dicom"
    DICOMWEB = "dicomweb"
    HL7 = "hl7"
    WEBHOOK = "webhook"

    @property
    def is_pacs(self) -> bool:
        """Whether the destination stores DICOM objects."""
        return self in (DestinationKind.DICOM, DestinationKind.DICOMWEB)


class OutputType(StrEnum):
    """A type of DICOM result object."""

    SR = "sr"
    GSPS = "gsps"
    KEY_IMAGE = "key-image"
    PDF = "pdf"


DEFAULT_OUTPUTS = (OutputType.SR, OutputType.GSPS, OutputType.KEY_IMAGE)


def _validate_printable(path: Path) -> Path:
    if not str(path).isprintable():
        raise ValueError("the path contains a non-printable character")
    return path


PemPath = Annotated[Path, AfterValidator(_validate_printable)]


class ClientTls(EndpointModel):
    """The TLS options for connections to a destination."""

    trusted: PemPath | None = Field(None, description="A PEM file of trusted certificates. Default: the system's.")
    certificate: PemPath | None = Field(None, description="The PEM file of the client certificate.")
    key: PemPath | None = Field(None, description="The private key, if it is not in the certificate file.")
    server_name: Host | None = Field(None, description="The name in the server certificate. Default: the host.")

    @model_validator(mode="after")
    def _validate_key(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("key requires certificate")
        return self


def _validate_analysis_name(name: str) -> str:
    if name not in MEASUREMENT_SETS:
        raise ValueError(f"{name!r} is not one of {', '.join(MEASUREMENT_SETS)}")
    return name


_Hl7Name = Annotated[str, StringConstraints(max_length=20, pattern=r"^[ -~]*$")]


class Hl7Names(EndpointModel):
    """The facility and application names in the MSH segment of HL7 messages."""

    sending_facility: _Hl7Name = Field("", description="MSH-4.")
    receiving_application: _Hl7Name = Field("", description="MSH-5.")
    receiving_facility: _Hl7Name = Field("", description="MSH-6.")


def decode_signing_key(secret: SecretStr) -> bytes:
    """Return the key in the webhook `secret`. Raises `ValueError` unless it is 24 to 64 bytes in base64."""
    text = secret.get_secret_value().removeprefix("whsec_").rstrip("=")
    if not re.fullmatch(r"[A-Za-z0-9+/]{32,86}", text) or len(text) % 4 == 1:
        raise ValueError(SECRET_REQUIRED_MESSAGE)
    return base64.b64decode(f"{text}==")


class Destination(EndpointModel):
    """A PACS, HL7 receiver or webhook, with the rules that select its results."""

    address: AnyAddress = Field(
        description="AET@host:port or dicomweb+https://host/path for a PACS, mllp://host:port, or a webhook's URL."
    )
    calling_aes: tuple[AETitle, ...] = Field(
        (), title="Senders", description="Send only results of images from these AE titles. Default: all."
    )
    analyses: tuple[Annotated[str, AfterValidator(_validate_analysis_name)], ...] = Field(
        (), description="Send only results of these analyses. Default: all."
    )
    after_review: bool = Field(False, title="Only after review", description="Send only approved results.")
    outputs: tuple[OutputType, ...] = Field(
        DEFAULT_OUTPUTS, min_length=1, description="For a PACS: the result objects. Default: all except `pdf`."
    )
    commitment: bool = Field(False, title="Storage commitment", description="Request storage commitment from a PACS.")
    rejection_notes: bool = Field(False, description="Send a PACS an IHE IOCM note for each result that is replaced.")
    hl7: Hl7Names | None = Field(None, title="HL7 names")
    secret: SecretStr | None = Field(
        None,
        exclude=True,
        description="The signing key of a webhook: 24 to 64 bytes in base64. "
        "For DICOMweb, the bearer token, or an empty string for none.",
    )
    tls: ClientTls | None = Field(None, title="TLS")

    @property
    def kind(self) -> DestinationKind:
        if isinstance(self.address, Address):
            return DestinationKind.DICOM
        if self.address.text.startswith(DICOMWEB_PREFIX):
            return DestinationKind.DICOMWEB
        return DestinationKind.HL7 if self.address.scheme == "mllp" else DestinationKind.WEBHOOK

    @property
    def dicom_address(self) -> Address:
        """The address of a DICOM destination."""
        assert isinstance(self.address, Address)
        return self.address

    @property
    def dicomweb_url(self) -> str:
        """The base URL of a DICOMweb destination, without a trailing slash."""
        return str(self.address).removeprefix(DICOMWEB_PREFIX).rstrip("/")

    @property
    def delivered_outputs(self) -> set[OutputType]:
        """The output types that create a delivery. An HL7 or webhook message is delivered for the SR."""
        return set(self.outputs) if self.kind.is_pacs else {OutputType.SR}

    @property
    def is_encrypted(self) -> bool:
        return self.tls is not None or (isinstance(self.address, Url) and self.address.scheme == "https")

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if not self.kind.is_pacs and (
            self.commitment or self.rejection_notes or set(self.outputs) != set(DEFAULT_OUTPUTS)
        ):
            raise ValueError("outputs, commitment and rejection_notes require a DICOM address")
        if self.commitment and self.kind is DestinationKind.DICOMWEB:
            raise ValueError("commitment requires an AET@host:port address")
        if self.hl7 and self.kind is not DestinationKind.HL7:
            raise ValueError("hl7 requires an mllp:// address")
        if self.tls and isinstance(self.address, Url) and self.address.scheme == "http":
            raise ValueError("tls requires an https:// address")
        if self.secret is not None and self.kind is DestinationKind.DICOMWEB:
            if not re.fullmatch(r"[!-~]{0,8192}", self.secret.get_secret_value()):
                raise ValueError('secret must be the bearer token alone, without "Bearer", spaces or line breaks')
        elif self.secret is not None:
            if self.kind is not DestinationKind.WEBHOOK:
                raise ValueError("secret requires an http:// or https:// address")
            decode_signing_key(self.secret)
        return self

    def resolve_secret(self, previous: Destination | None) -> str | None:
        """Return `secret` or, if it is not set, the secret of the `previous` definition of this destination.

        A secret is not kept for another kind of destination, nor a bearer token for another scheme, host or port.
        """
        is_inherited = self.secret is None and previous is not None and previous._secret_scope == self._secret_scope
        secret = previous.secret if previous and is_inherited else self.secret
        return secret.get_secret_value() if secret else None

    @property
    def _secret_scope(self) -> object:
        is_dicomweb = self.kind is DestinationKind.DICOMWEB
        return (urlsplit(self.dicomweb_url).scheme, self.address.host, self.address.port) if is_dicomweb else self.kind

    def accepts_result(self, analysis: str, calling_aes: set[str]) -> bool:
        """Return whether the filters accept a result of `analysis` on images that were sent by `calling_aes`."""
        matches_sender = not self.calling_aes or not calling_aes.isdisjoint(self.calling_aes)
        return matches_sender and (not self.analyses or analysis in self.analyses)
