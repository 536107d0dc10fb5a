"""Masking of the path and query string of a webhook's URL, which can contain a key."""

import re

from kneemetry.config.addresses import URL_MASK, Url
from kneemetry.config.endpoints import Destination
from kneemetry.errors import UnsuitableError

# In JSON text, a URL ends at an unescaped quotation mark.
_WEBHOOK_URL = re.compile(r'(?i)(?<!dicomweb\+)(https?://[^\s"\\/?]+)[/?](?:[^\s"\\]|\\.)+')


def mask_urls(text: str) -> str:
    """Return `text`, which may contain JSON, with each webhook URL masked. Releases up to 0.7 stored such URLs."""
    return _WEBHOOK_URL.sub(rf"\1{URL_MASK}", text)


def mask_address(destination: Destination) -> Destination:
    """Return `destination` with the masked form of its address."""
    if isinstance(destination.address, Url):
        return destination.model_copy(update={"address": Url.from_text(str(destination.address))})
    return destination


def unmask_address(destination: Destination, stored: Destination | None) -> Destination:
    """Return `destination` with the address of `stored` if its own is the masked form of that address.

    Raise `UnsuitableError` for any other masked address, so that a key never reaches another host.
    """
    if not (isinstance(destination.address, Url) and URL_MASK in destination.address.text):
        return destination
    if stored and destination.address.text == str(stored.address):
        return destination.model_copy(update={"address": stored.address})
    raise UnsuitableError(
        f"{URL_MASK} keeps the stored path and query string only if the address is unchanged. Enter the whole URL."
    )
