"""OpenID Connect providers on loopback: Debian's Glewlwyd, and a mock that can issue invalid tokens."""

import json
import shutil
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import httpx2
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, RSAKey

import peers
from kneemetry.demo.scenario import find_free_ports

CLIENT_ID, CLIENT_SECRET = "kneemetry", "client-secret-7c1e9a"
PROVIDER_PASSWORD = "password at the provider"
ROLE_BY_GROUP = {"pacs-admins": "admin", "radiologists": "reviewer", "orthopaedics": "viewer"}

_GLEWLWYD_CONFIG = """
port={port}
bind_address="127.0.0.1"
external_url="http://localhost:{port}"
login_url="login.html"
api_prefix="api"
static_files_path="{directory}/webapp/"
static_files_mime_types=(
  {{extension=".html" mime_type="text/html"}}, {{extension=".css" mime_type="text/css"}},
  {{extension=".js" mime_type="application/javascript"}}, {{extension=".json" mime_type="application/json"}}
)
log_mode="console"
cookie_secure=0
admin_scope="g_admin"
profile_scope="g_profile"
user_module_path="/usr/lib/glewlwyd/user"
client_module_path="/usr/lib/glewlwyd/client"
user_auth_scheme_module_path="/usr/lib/glewlwyd/scheme"
plugin_module_path="/usr/lib/glewlwyd/plugin"
hash_algorithm="SHA512"
database={{type="sqlite3" path="{directory}/glewlwyd.sqlite"}}
"""


def build_oidc_settings(issuer: str, server_url: str) -> dict:
    return {
        "oidc_issuer": issuer,
        "oidc_client_id": CLIENT_ID,
        "oidc_client_secret": CLIENT_SECRET,
        "oidc_redirect_url": f"{server_url}/sign-in/oidc/callback",
        "oidc_roles": ROLE_BY_GROUP,
    }


@dataclass
class Glewlwyd:
    """A running Glewlwyd. Its host is `localhost`, so it is cross-site for a service at 127.0.0.1."""

    issuer: str
    admin_client: httpx2.Client

    def send_admin_request(self, method: str, path: str, body: dict) -> None:
        response = self.admin_client.request(method, f"/api/{path}", json=body)
        assert response.is_success, (path, response.status_code, response.text)

    def register_client(self, redirect_url: str) -> None:
        self.admin_client.delete(f"/api/client/{CLIENT_ID}")
        client = {
            "client_id": CLIENT_ID,
            "name": CLIENT_ID,
            "confidential": True,
            "client_secret": CLIENT_SECRET,
            "redirect_uri": [redirect_url],
            "authorization_type": ["code"],
            "token_endpoint_auth_method": ["client_secret_basic"],
            "scope": [],
        }
        self.send_admin_request("POST", "client/", client)

    def set_user(self, name: str, groups: list[str]) -> None:
        """Create or update the user `name`, who has consented to the scopes of the client."""
        user = {"username": name, "name": f"Dr {name.capitalize()}", "scope": ["openid", "profile"], "groups": groups}
        exists = self.admin_client.get(f"/api/user/{name}").is_success
        method, path = ("PUT", f"user/{name}") if exists else ("POST", "user/")
        self.send_admin_request(method, path, user | {"password": PROVIDER_PASSWORD, "enabled": True})
        with peers.create_http_client(self.admin_client.base_url.port) as user_client:
            user_client.post("/api/auth/", json={"username": name, "password": PROVIDER_PASSWORD}).raise_for_status()
            user_client.put(f"/api/auth/grant/{CLIENT_ID}", json={"scope": "openid profile"}).raise_for_status()


@contextmanager
def run_glewlwyd(directory: Path):
    """Run Glewlwyd with its login pages. It requires PKCE and sends the claims `groups` and `preferred_username`."""
    (port,) = find_free_ports(1)
    # Glewlwyd does not serve symbolic links, and Debian's link for config.json points to a directory.
    ignore = shutil.ignore_patterns("config.json")
    shutil.copytree("/usr/share/glewlwyd/webapp", directory / "webapp", ignore=ignore)
    shutil.copy("/usr/share/glewlwyd/templates/config.json", directory / "webapp")
    schema = Path("/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3").read_text()
    groups_format = '"groups":{"multiple":true,"read":true,"write":true},'
    with closing(sqlite3.connect(directory / "glewlwyd.sqlite")) as connection:
        connection.executescript(f"BEGIN; {schema.replace('"picture":', f'{groups_format}"picture":')}; COMMIT")
    (config := directory / "glewlwyd.conf").write_text(_GLEWLWYD_CONFIG.format(port=port, directory=directory))
    with (
        peers.run_process(["glewlwyd", f"--config-file={config}"], directory / "log", lambda: peers.is_port_open(port)),
        peers.create_http_client(port) as admin_client,
    ):
        provider = Glewlwyd(f"http://localhost:{port}/api/oidc", admin_client)
        provider.send_admin_request("POST", "auth/", {"username": "admin", "password": "password"})
        provider.send_admin_request("POST", "scope/", {"name": "profile", "password_required": True, "scheme": {}})
        provider.send_admin_request("POST", "mod/plugin/", _build_oidc_plugin(provider.issuer))
        yield provider


def _build_oidc_plugin(issuer: str) -> dict:
    key = RSAKey.generate_key(2048)
    parameters = {
        "iss": issuer,
        "jwt-type": "rsa",
        "jwt-key-size": "256",
        "key": key.as_pem(private=True).decode(),
        "cert": key.as_pem(private=False).decode(),
        **dict.fromkeys(("access-token-duration", "refresh-token-duration", "code-duration"), 600),
        **dict.fromkeys(("auth-type-code-enabled", "jwks-show", "pkce-allowed", "pkce-required"), True),
        "allowed-scope": ["openid", "profile"],
        "subject-type": "public",
        "name-claim": "mandatory",
        "claims": [
            {"name": claim, "user-property": user_property, "type": "string", "mandatory": True}
            for claim, user_property in (("groups", "groups"), ("preferred_username", "username"))
        ],
    }
    return {"module": "oidc", "name": "oidc", "display_name": "OIDC", "enabled": True, "parameters": parameters}


class MockProvider(HTTPServer):
    """A provider whose ID token has `claims` and is signed with `signing_key`. `responses` overrides a path."""

    def __init__(self, tls_context=None) -> None:
        super().__init__(("127.0.0.1", 0), _MockProviderHandler)
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.issuer = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.server_port}"
        self.signing_key = self.published_key = self.generate_key()
        self.claims, self.responses, self.token_requests = {}, {}, []
        self.metadata = {
            "issuer": self.issuer,
            "id_token_signing_alg_values_supported": ["ES256", "HS256", "none"],
            **{f"{name}_endpoint": f"{self.issuer}/{name}" for name in ("authorization", "token", "userinfo")},
            "jwks_uri": f"{self.issuer}/keys",
        }

    @staticmethod
    def generate_key() -> ECKey:
        return ECKey.generate_key("P-256", {"kid": "1"})

    def encode_id_token(self, claims: dict) -> str:
        return jwt.encode({"alg": "ES256", "kid": "1"}, claims, self.signing_key)

    def build_response(self, path: str) -> tuple[int, object]:
        now = int(time.time())
        claims = {"iss": self.issuer, "aud": CLIENT_ID, "iat": now, "exp": now + 300} | self.claims
        claims = {name: value for name, value in claims.items() if value is not None}
        bodies = {
            "/.well-known/openid-configuration": self.metadata,
            "/keys": KeySet([self.published_key]).as_dict(private=False),
            "/token": {"access_token": "access", "token_type": "Bearer", "id_token": self.encode_id_token(claims)},
            "/userinfo": {"sub": claims.get("sub")},
        }
        return self.responses.get(path, (200, bodies[path]))


class _MockProviderHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        status, body = self.server.build_response(self.path)
        content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self) -> None:
        self.server.token_requests.append(
            dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        )
        self.do_GET()

    def log_message(self, *_) -> None:
        pass


@contextmanager
def run_mock_provider(tls_context=None):
    with MockProvider(tls_context) as provider:
        threading.Thread(target=provider.serve_forever, args=(0.01,)).start()
        try:
            yield provider
        finally:
            provider.shutdown()
