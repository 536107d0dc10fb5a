"""The service settings. `kneemetry.example.toml` describes each one."""

import os
import tomllib
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, IPvAnyAddress, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)
from pydantic_settings import SettingsError as SourceError

from kneemetry.config.addresses import Address, AddressText, AETitle, Port, Sender
from kneemetry.config.endpoints import (
    DEFAULT_DESTINATION,
    SECRET_REQUIRED_MESSAGE,
    Destination,
    DestinationKind,
    DestinationName,
)
from kneemetry.config.fetching import FetchingSettings
from kneemetry.config.oidc import OidcSettings
from kneemetry.config.roles import UserRole
from kneemetry.errors import KneemetryError
from kneemetry.measurements import Conventions

RetentionDays = Annotated[float, Field(gt=0, le=36_500)] | Literal["forever"]


class SettingsError(KneemetryError):
    """A setting is invalid, or refers to a resource that cannot be used."""


class Settings(BaseSettings, Conventions, FetchingSettings, OidcSettings):
    """The settings from the environment and the TOML file. The environment takes precedence."""

    model_config = SettingsConfigDict(env_prefix="KNEEMETRY_", env_ignore_empty=True, frozen=True)

    data_dir: Path = Path("kneemetry-data")
    ae_title: AETitle = "KNEEMETRY"
    bind: IPvAnyAddress = ip_address("127.0.0.1")
    http_bind: IPvAnyAddress | None = None
    dicom_port: Port = 11112
    http_port: Port = 8000
    allowed_senders: Annotated[tuple[Sender, ...], NoDecode] = ()
    destination: Annotated[Address | None, NoDecode] = None
    destinations: dict[DestinationName, Destination] = Field(default_factory=dict)
    fetch_from: DestinationName | AddressText | Destination = DEFAULT_DESTINATION
    fetch_priors: bool = False
    sr_class: Literal["enhanced", "comprehensive", "comprehensive-3d"] = "enhanced"
    organisation: Annotated[str, Field(max_length=64)] = ""
    api_token: Annotated[SecretStr, Field(min_length=1)] | None = None
    api_token_role: UserRole | Literal["none"] = UserRole.REVIEWER
    dicom_tls_certificate: Path | None = None
    dicom_tls_key: Path | None = None
    dicom_tls_trusted: Path | None = None
    https_certificate: Path | None = None
    https_key: Path | None = None
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[int, Field(ge=0, le=64)] = 0
    quiet_seconds: Annotated[float, Field(gt=0, le=86_400)] = 15
    association_timeout_seconds: Annotated[float, Field(ge=1, le=86_400)] = 900
    lease_seconds: Annotated[float, Field(ge=3, le=3_600)] = 30
    keep_images_days: RetentionDays | None = None
    keep_records_days: RetentionDays = "forever"
    keep_audit_days: RetentionDays = "forever"
    reserve_gb: Annotated[float, Field(ge=0)] = 1
    largest_object_mb: Annotated[int, Field(ge=1, le=2_000)] = 2_000
    largest_upload_mb: Annotated[int, Field(ge=1)] = 4_000
    most_associations: Annotated[int, Field(ge=1, le=200)] = 64
    requests_per_minute: Annotated[int, Field(ge=1)] = 6_000
    log_format: Literal["text", "json"] = "text"

    @property
    def all_destinations(self) -> dict[str, Destination]:
        """`destinations`, together with `destination` under the name `DEFAULT_DESTINATION`."""
        default = {DEFAULT_DESTINATION: Destination(address=self.destination)} if self.destination else {}
        return default | self.destinations

    def get_fetch_source(self, destinations: Mapping[str, Destination]) -> Destination | None:
        """Return the PACS that `fetch_from` specifies, or None if it names no PACS in `destinations`."""
        source = destinations.get(self.fetch_from) if isinstance(self.fetch_from, str) else self.fetch_from
        source = Destination(address=source) if isinstance(source, Address) else source
        return source if source and source.kind.is_pacs else None

    @property
    def http_address(self) -> IPv4Address | IPv6Address:
        """The IP address of the HTTP port."""
        return self.http_bind or self.bind

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, value: Path) -> Path:
        return value.expanduser().absolute()

    @field_validator("bind", "http_bind", mode="before")
    @classmethod
    def _resolve_localhost(cls, value: Any) -> Any:
        return "127.0.0.1" if value == "localhost" else value

    @field_validator("allowed_senders", mode="before")
    @classmethod
    def _split_senders(cls, value: Any) -> Any:
        return [item for item in value.split(",") if item.strip()] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_allow_list(self) -> Self:
        if not self.bind.is_loopback and not self.allowed_senders:
            raise ValueError(f"listening on {self.bind} needs KNEEMETRY_ALLOWED_SENDERS (AET@host, comma-separated)")
        return self

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.destination and DEFAULT_DESTINATION in self.destinations:
            raise ValueError(f"destination and destinations.{DEFAULT_DESTINATION} are equivalent: set only one")
        for name, destination in self.destinations.items():
            if destination.kind is DestinationKind.WEBHOOK and not destination.secret:
                raise ValueError(f"destinations: {name}: {SECRET_REQUIRED_MESSAGE}")
        if (self.dicom_tls_key or self.dicom_tls_trusted) and not self.dicom_tls_certificate:
            raise ValueError("DICOM TLS needs KNEEMETRY_DICOM_TLS_CERTIFICATE")
        if self.https_key and not self.https_certificate:
            raise ValueError("HTTPS needs KNEEMETRY_HTTPS_CERTIFICATE")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, TomlConfigSettingsSource(settings_cls, _get_settings_path())


def _get_settings_path() -> Path:
    configured_path = os.environ.get("KNEEMETRY_CONFIG")
    if configured_path and not Path(configured_path).is_file():
        raise SettingsError(f"KNEEMETRY_CONFIG names {configured_path}, which is not a file.")
    return Path(configured_path or "kneemetry.toml")


def load_settings() -> Settings:
    """Read and validate the settings.

    Raises `SettingsError`, which names each invalid setting but omits its value.
    """
    try:
        return Settings()
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise SettingsError(f"Cannot read {_get_settings_path()}: {error}") from None
    except SourceError as error:
        raise SettingsError(f"Check the settings: {error}: write it as JSON.") from None
    except ValidationError as error:
        raise SettingsError(f"Check the settings: {format_validation_errors(error)}.") from None


def format_validation_errors(error: ValidationError) -> str:
    """Return the location and message of each failure in `error`, without the input values."""
    return "; ".join(
        ": ".join(
            [
                *(part for part in map(str, detail["loc"]) if part.isidentifier()),
                detail["msg"].removeprefix("Value error, "),
            ]
        )
        for detail in error.errors()
    )
