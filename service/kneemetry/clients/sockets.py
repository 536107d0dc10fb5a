"""Timeouts and socket options shared by all outgoing connections and the SCP."""

import socket
from contextlib import suppress

CONNECT_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS = 5, 20


def enable_quickack(connection: socket.socket | None) -> None:
    """Set TCP_QUICKACK on `connection`, if it is open.

    A peer without TCP_NODELAY stalls on delayed ACKs, and Linux clears the option after every send.
    """
    if connection and hasattr(socket, "TCP_QUICKACK"):
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
