"""An OpenID Connect relying party: the authorization code flow with PKCE, state and nonce, through Authlib."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client.errors import InvalidIDTokenError, MismatchingIssuerError
from authlib.integrations.starlette_client import StarletteIntegration, StarletteOAuth2App
from authlib.oidc.discovery import get_well_known_url
from joserfc.errors import ClaimError, JoseError
from joserfc.jwk import KeySet

from kneemetry.accounts.oidc_users import Identity
from kneemetry.config import tls
from kneemetry.config.endpoints import ClientTls
from kneemetry.config.oidc import OidcSettings, is_loopback_url, is_secure_url
from kneemetry.errors import PeerError

_TIMEOUT_SECONDS = 10
_CLOCK_SKEW_SECONDS = 60
_REQUIRED_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
_CLIENT_ERROR_CODES = ("invalid_client", "unauthorized_client")
_ID_TOKEN_FAULT_BY_CLAIM = {
    "iss": "has the wrong issuer",
    "aud": "has the wrong audience",
    "nonce": "has the wrong nonce",
    "exp": "has expired. Check the clocks of both servers",
    "iat": "was issued in the future. Check the clocks of both servers",
}


@dataclass(frozen=True)
class AuthorizationRequest:
    """The provider's URL for one sign-in, and the random values that its callback is verified with."""

    url: str
    state: str
    nonce: str
    code_verifier: str


class OidcClient:
    """A client for one operation. It caches nothing between sign-ins, so a key rotation applies immediately.

    Each method raises `PeerError`, whose message contains no secret and can be shown and logged.
    """

    def __init__(self, settings: OidcSettings) -> None:
        assert settings.oidc_issuer
        self._settings, secret = settings, settings.oidc_client_secret
        self._app = StarletteOAuth2App(
            StarletteIntegration("oidc"),
            client_id=settings.oidc_client_id,
            client_secret=secret.get_secret_value() if secret else None,
            server_metadata_url=get_well_known_url(settings.oidc_issuer, external=True),
            issuer=settings.oidc_issuer,
            client_kwargs={
                "scope": settings.oidc_scopes,
                "code_challenge_method": "S256",
                "verify": tls.create_client_context(ClientTls(trusted=settings.oidc_trusted)),
                "timeout": _TIMEOUT_SECONDS,
                "trust_env": not is_loopback_url(settings.oidc_issuer),
            },
        )

    async def create_authorization_request(self, *, force_login: bool) -> AuthorizationRequest:
        """Start a sign-in. With `force_login`, the provider asks for credentials even if it has a session."""
        with _translate_errors():
            await self._load_metadata()
            parameters = {"prompt": "login"} if force_login else {}
            return AuthorizationRequest(
                **await self._app.create_authorization_url(self._settings.oidc_redirect_url, **parameters)
            )

    async def fetch_identity(self, code: str, nonce: str, code_verifier: str) -> Identity:
        """Exchange `code` for an ID token, validate it, and return its identity.

        The UserInfo endpoint supplies the groups and the user name if the ID token omits them.
        """
        settings = self._settings
        with _translate_errors():
            metadata = await self._load_metadata()
            token = await self._exchange_code(code, code_verifier)
            claims: dict[str, Any] | None = await self._app.parse_id_token(
                token, nonce, {"sub": {"essential": True}}, leeway=_CLOCK_SKEW_SECONDS
            )
            if claims is None:
                raise PeerError("The identity provider returned no ID token.")
            claim_names = settings.oidc_groups_claim, settings.oidc_user_name_claim
            if metadata.get("userinfo_endpoint") and not all(_get_claim_values(claims, name) for name in claim_names):
                claims = await self._app.userinfo(token=token | {"userinfo": claims}) | claims
        return Identity(
            issuer=claims["iss"],
            subject=claims["sub"],
            user_name=next(iter(_get_claim_values(claims, settings.oidc_user_name_claim)), claims["sub"]),
            full_name=next(iter(_get_claim_values(claims, "name")), ""),
            groups=_get_claim_values(claims, settings.oidc_groups_claim),
        )

    async def check_provider(self) -> None:
        """Check the provider's metadata and keys, and that it does not refuse the client's credentials."""
        with _translate_errors():
            await self._load_metadata()
            KeySet.import_key_set(await self._app.fetch_jwk_set())
            try:
                await self._exchange_code("kneemetry-doctor", code_verifier="0" * 43)
            except AuthlibBaseError as error:  # With valid credentials, only the placeholder code is refused.
                if error.error in _CLIENT_ERROR_CODES:
                    raise

    async def _load_metadata(self) -> dict[str, Any]:
        metadata = await self._app.load_server_metadata()
        for name in (*_REQUIRED_ENDPOINTS, *metadata.keys() & {"userinfo_endpoint"}):
            if not is_secure_url(str(metadata.get(name))):
                raise PeerError(f"The metadata of the identity provider has no HTTPS {name}.")
        return metadata

    async def _exchange_code(self, code: str, code_verifier: str) -> dict[str, Any]:
        return await self._app.fetch_access_token(
            self._settings.oidc_redirect_url, grant_type="authorization_code", code=code, code_verifier=code_verifier
        )


def describe_oauth_error(code: object) -> str:
    """Return a message for the OAuth error `code`. Free text from the provider is omitted: it may echo a secret."""
    if code in _CLIENT_ERROR_CODES:
        return "The identity provider refused the client. Check oidc_client_id and oidc_client_secret."
    suffix = f" ({code})" if re.fullmatch(r"[a-z]+(_[a-z]+){1,4}", str(code)) else ""
    return f"The identity provider refused the sign-in{suffix}."


def _get_claim_values(claims: Mapping[str, Any], name: str) -> list[str]:
    """Return the non-empty strings in claim `name`. If no claim has that name, its dots select nested objects."""
    value: object = claims
    for key in [name] if name in claims else name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return [item for item in (value if isinstance(value, list) else [value]) if item and isinstance(item, str)]


def _describe_id_token_fault(cause: BaseException | None) -> str:
    if isinstance(cause, ClaimError):
        return _ID_TOKEN_FAULT_BY_CLAIM.get(cause.claim, f"has no valid claim {cause.claim}")
    return "has no valid signature"


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except InvalidIDTokenError as error:
        raise PeerError(f"The ID token {_describe_id_token_fault(error.__cause__)}.") from None
    except MismatchingIssuerError:
        message = "The identity provider states another issuer. oidc_issuer must equal it, including a final slash."
        raise PeerError(message) from None
    except AuthlibBaseError as error:
        raise PeerError(describe_oauth_error(error.error)) from None
    except httpx2.HTTPStatusError as error:
        status, path = error.response.status_code, error.request.url.path
        raise PeerError(f"The identity provider returned HTTP status {status} for {path}.") from None
    except (httpx2.ConnectError, httpx2.TimeoutException) as error:
        raise PeerError(f"The identity provider cannot be reached: {str(error) or 'timeout'}.") from None
    except httpx2.HTTPError, httpx2.InvalidURL, JoseError, ValueError, KeyError, TypeError, AttributeError:
        # Authlib does not validate the structure of the provider's JSON.
        raise PeerError("The identity provider sent a response that is not valid OpenID Connect.") from None
