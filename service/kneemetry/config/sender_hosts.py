"""Validation of the host of an allowed sender. It is separate from `Sender`, so that stored entries always load."""

import re
from ipaddress import ip_network

_HOST_NAME = re.compile(r"(?:\w[\w-]{0,62}\.)*(?!\d+\.?$)\w[\w-]{0,62}\.?")  # The last label is not numeric.


def get_host_error(host: str) -> str | None:
    """Return why `host` is not a host name, an IP address or a network, or None if it is one."""
    try:
        ip_network(host, strict=False)
    except ValueError:
        if re.fullmatch(r"[^:]+:\d+", host):
            return f"{host} has a port, but a sender may connect from any port. Write it as AET@host."
        if "/" in host:
            return f"{host} is not a valid network. Write it like 192.0.2.0/24."
        if not _HOST_NAME.fullmatch(host):
            return f"{host} is not a valid IP address or host name."
    return None
