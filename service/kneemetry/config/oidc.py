"""The settings of single sign-on by OpenID Connect. `kneemetry.example.toml` describes each one."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, SecretStr, StringConstraints, model_validator

from kneemetry.config.roles import UserRole

START_PATH = "/sign-in/oidc"
CALLBACK_PATH = f"{START_PATH}/callback"
_REQUIRED_SETTINGS = ("oidc_issuer", "oidc_client_id", "oidc_redirect_url", "oidc_roles")


def is_loopback_url(url: str) -> bool:
    """Return whether the host of `url` is `localhost` or a loopback address."""
    return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", urlsplit(url).hostname or ""))


def is_secure_url(url: str) -> bool:
    """Return whether `url` uses HTTPS, or HTTP on loopback."""
    return url.startswith("https://") or (url.startswith("http://") and is_loopback_url(url))


def _validate_url(url: str) -> str:
    if not (re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", url) and is_secure_url(url)):
        raise ValueError("write it as https://host/path, without credentials or a query; http is only for loopback")
    return url


def _validate_callback_path(url: str) -> str:
    if urlsplit(url).path != CALLBACK_PATH:
        raise ValueError(f"write it as https://host{CALLBACK_PATH}")
    return url


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Url = Annotated[_Text, AfterValidator(_validate_url)]


class OidcSettings(BaseModel):
    """The identity provider, and the mapping from its claims to users. Single sign-on is on if `oidc_issuer` is set."""

    oidc_issuer: _Url | None = None
    oidc_client_id: _Text | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_redirect_url: Annotated[_Url, AfterValidator(_validate_callback_path)] | None = None
    oidc_roles: dict[str, UserRole] = Field(default_factory=dict)
    oidc_scopes: _Text = "openid profile"
    oidc_groups_claim: _Text = "groups"
    oidc_user_name_claim: _Text = "preferred_username"
    oidc_trusted: Path | None = None

    @property
    def oidc_start_url(self) -> str | None:
        """The URL that starts a sign-in. It has the host of the callback, which must receive the state cookie."""
        return self.oidc_redirect_url and self.oidc_redirect_url.removesuffix(CALLBACK_PATH) + START_PATH

    def get_oidc_role(self, groups: Iterable[str]) -> UserRole | None:
        """Return the highest role that `oidc_roles` maps any of `groups` to, or None if it maps none."""
        roles = [self.oidc_roles[group] for group in groups if group in self.oidc_roles]
        return max(roles, key=list(UserRole).index, default=None)

    @model_validator(mode="after")
    def _validate_oidc_settings(self) -> Self:
        missing_names = [name for name in _REQUIRED_SETTINGS if not getattr(self, name)]
        if 0 < len(missing_names) < len(_REQUIRED_SETTINGS):
            raise ValueError(f"single sign-on also needs {', '.join(missing_names)}")
        if "openid" not in self.oidc_scopes.split():
            raise ValueError("oidc_scopes must include openid; separate the scopes with spaces")
        return self
