"""SSL contexts for TLS 1.2 or later, with Python's default forward-secret ciphers (BCP 195)."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kneemetry.config.endpoints import ClientTls
from kneemetry.config.settings import Settings, SettingsError


def create_dicom_server_context(settings: Settings) -> ssl.SSLContext | None:
    """Return the context of the DICOM port, or None if `settings` has no certificate for it."""
    if settings.dicom_tls_certificate is None:
        return None
    context = _create_context(ssl.PROTOCOL_TLS_SERVER, settings.dicom_tls_certificate, settings.dicom_tls_key)
    if settings.dicom_tls_trusted:
        _load_trusted_certificates(context, settings.dicom_tls_trusted)
    return context


def create_https_context(settings: Settings) -> ssl.SSLContext | None:
    """Return the context of the HTTP port, or None if `settings` has no certificate for it."""
    if settings.https_certificate is None:
        return None
    return _create_context(ssl.PROTOCOL_TLS_SERVER, settings.https_certificate, settings.https_key)


def create_client_context(tls: ClientTls) -> ssl.SSLContext:
    """Return a context that verifies the server against `tls.trusted`, or else the system's certificates."""
    context = _create_context(ssl.PROTOCOL_TLS_CLIENT, tls.certificate, tls.key)
    if tls.trusted:
        _load_trusted_certificates(context, tls.trusted)
    else:
        context.load_default_certs()
    return context


def describe_error(error: ssl.SSLError) -> str:
    """Return a short lower-case description of `error`."""
    return getattr(error, "verify_message", None) or (error.reason or "not TLS").lower().replace("_", " ")


def _create_context(protocol: int, certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if certificate:
        with _translate_load_errors(
            f"the certificate {certificate} with its key", "Both must be PEM, and the key unencrypted."
        ):
            context.load_cert_chain(certificate, key, password="")  # Prevents OpenSSL's password prompt.
    return context


def _load_trusted_certificates(context: ssl.SSLContext, certificates: Path) -> None:
    """Require a peer certificate that is in the file `certificates` or is signed by one in that file."""
    with _translate_load_errors(f"the trusted certificates in {certificates}", "They must be PEM."):
        context.load_verify_locations(certificates)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


@contextmanager
def _translate_load_errors(description: str, advice: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise SettingsError(f"Cannot use {description} ({error.reason or 'unreadable'}). {advice}") from None
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {description}: {getattr(error, 'strerror', error)}.") from None
