"""The addresses of remote systems: allowed senders, DICOM application entities and URLs."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    WithJsonSchema,
    model_validator,
)

# PS3.5 6.2: up to 16 printable ASCII characters, without the backslash.
AETitle = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=16, pattern=r"^[ -\[\]-~]+$")
]
Port = Annotated[int, Field(ge=1, le=65535)]
Host = Annotated[str, StringConstraints(max_length=253, pattern=r"^[\w.:/-]+$")]
DICOMWEB_PREFIX = "dicomweb+"
URL_MASK = "/***"


def _parse_fields(value: Any, pattern: str, expected_format: str) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(pattern, value.strip()):
        return match.groupdict()
    raise ValueError(f"write it as {expected_format}")


def format_endpoint(host: object, port: int) -> str:
    """Return `host:port`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


class EndpointModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Sender(EndpointModel):
    """A calling AE title and the host name, IP address or network from which it may connect."""

    ae_title: AETitle
    host: Host

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        return _parse_fields(value, r"(?P<ae_title>.+)@(?P<host>[\w.:/-]+)", "AET@host")

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.host}"


class Address(EndpointModel):
    """The AE title, host and port of a DICOM application entity, written as `AET@host:port`."""

    ae_title: AETitle
    host: Host
    port: Port

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        return _parse_fields(value, r"(?P<ae_title>.+)@\[?(?P<host>[\w.:-]+)\]?:(?P<port>\d+)", "AET@host:port")

    def __str__(self) -> str:
        return f"{self.ae_title}@{format_endpoint(self.host, self.port)}"


class Url(EndpointModel):
    """The URL of an HL7 receiver, a webhook or, with the prefix `dicomweb+`, a DICOMweb service."""

    text: str
    scheme: Literal["mllp", "http", "https"]
    host: Host
    port: Port

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`. Raises `ValueError` unless it is an mllp, http or https URL without credentials."""
        if text.startswith(DICOMWEB_PREFIX):
            if not re.fullmatch(r"dicomweb\+https?://[^/?#@]+(/(?!.*[?#])[!-~]*)?", text):
                raise ValueError("write it as dicomweb+https://host/path, without credentials or a query string")
        elif not re.fullmatch(r"(?i)mllp://[^/?#@]+:\d+/?|https?://[^/?#@]+([/?][!-~]*)?", text):
            raise ValueError(
                "write it as AET@host:port, mllp://host:port, https://host/path or dicomweb+https://host/path"
            )
        parts = urlsplit(text.removeprefix(DICOMWEB_PREFIX))
        port = parts.port if parts.port is not None else 443 if parts.scheme == "https" else 80
        return cls.model_validate({"text": text, "scheme": parts.scheme, "host": parts.hostname, "port": port})

    def __str__(self) -> str:
        """Return the URL, with `URL_MASK` for the path and query string of a webhook, which can contain a secret."""
        return re.sub(r"(?i)^(https?://[^/?]+)[/?].+", rf"\1{URL_MASK}", self.text)


def _parse_address(value: Any) -> Address | Url:
    if isinstance(value, str) and "://" in value:
        return Url.from_text(value.strip())
    return value if isinstance(value, Url) else Address.model_validate(value)


SenderText = Annotated[
    Sender, PlainSerializer(str), WithJsonSchema({"type": "string", "examples": ["MR1@192.0.2.0/24"]})
]
AddressText = Annotated[
    Address, PlainSerializer(str), WithJsonSchema({"type": "string", "examples": ["PACS@pacs.example.org:104"]})
]
AnyAddress = Annotated[
    Address | Url,
    BeforeValidator(_parse_address),
    PlainSerializer(lambda address: address.text if isinstance(address, Url) else str(address), str),
    WithJsonSchema({"type": "string", "examples": ["PACS@pacs.example.org:104", "mllp://ris.example.org:2575"]}),
]
