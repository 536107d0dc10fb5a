"""The listening sockets of the DICOM and HTTP ports.

The supervisor opens them, so that several processes can share a port and connections are queued during a restart.
"""

import os
import socket

from kneemetry.config.addresses import format_endpoint
from kneemetry.config.roles import Role
from kneemetry.config.settings import Settings, SettingsError

LISTENING_ROLES = (Role.LISTENER, Role.WEB)
_BACKLOG = 512


def open_listening_socket(settings: Settings, role: Role) -> socket.socket:
    """Return a socket that listens on the port of `role`. Raises `SettingsError` if the port cannot be bound."""
    dicom, http = ("DICOM", settings.bind, settings.dicom_port), ("HTTP", settings.http_address, settings.http_port)
    protocol, address, port = dicom if role is Role.LISTENER else http
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    is_dual_stack = address.version == 6 and address.is_unspecified
    try:
        listening_socket = socket.create_server(
            (str(address), port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SettingsError(f"Cannot listen for {protocol} on {format_endpoint(address, port)}: {cause}.") from None
    listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
    return listening_socket
