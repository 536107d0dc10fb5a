"""The sender allow list and the selection of presentation contexts."""

import socket
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from pydicom import uid
from pynetdicom import build_context
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import (
    NonPatientObjectStorageServiceClass,
    ServiceClass,
    StorageServiceClass,
    VerificationServiceClass,
)
from pynetdicom.sop_class import uid_to_service_class

from kneemetry.clients import commitment_scu
from kneemetry.config.addresses import Sender
from kneemetry.context import AppContext
from kneemetry.imaging import TRANSFER_SYNTAXES
from kneemetry.repositories import endpoints

_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


class AccessLevel(Enum):
    """The services that a calling application entity may use."""

    NONE = auto()
    COMMITMENT = auto()
    """A destination may send storage commitment reports, but no images."""
    STORE = auto()


def get_access_level(context: AppContext, ae_title: str, host: str) -> AccessLevel:
    """Return the access level of the calling `ae_title` at the IP address `host`.

    A sender that is listed in the settings needs no database query. Other senders are looked up in the database.
    """
    configured_senders = context.settings.allowed_senders
    if (configured_senders and is_allowed(configured_senders, ae_title, host)) or is_allowed(
        endpoints.list_senders(context.database, context.settings), ae_title, host
    ):
        return AccessLevel.STORE
    addresses = [
        destination.dicom_address
        for destination in endpoints.get_destinations(context.database, context.settings).values()
        if destination.commitment
    ]
    commitment_senders = [Sender(ae_title=address.ae_title, host=address.host) for address in addresses]
    if commitment_senders and is_allowed(commitment_senders, ae_title, host):
        return AccessLevel.COMMITMENT
    return AccessLevel.NONE


def is_allowed(senders: Sequence[Sender], ae_title: str, host: str) -> bool:
    """Return whether `senders` includes `ae_title` at the IP address `host`.

    If `senders` is empty, all loopback addresses are allowed.
    """
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if not senders:
        return address.is_loopback
    return any(
        address in network
        for sender in senders
        if sender.ae_title == ae_title
        for network in resolve_networks(sender.host)
    )


def resolve_networks(host: str) -> list[IPv4Network | IPv6Network]:
    """Return the networks of `host`, which is an IP address, a network or a host name.

    The result is empty if a host name does not resolve.
    """
    try:
        return [ip_network(host, strict=False)]
    except ValueError:
        return [ip_network(address) for address in _resolve_host(host)]


def _resolve_host(name: str) -> set[str]:
    try:
        return {str(address_info[4][0]) for address_info in socket.getaddrinfo(name, None)}
    except OSError, UnicodeError:
        return set()


def select_contexts(proposed: Iterable[PresentationContext], access_level: AccessLevel) -> list[PresentationContext]:
    """Return the presentation contexts to support for the `proposed` contexts at `access_level`.

    `AccessLevel.STORE` accepts every storage class, including private classes and objects that no analysis measures,
    because many senders abandon a study after one refusal.
    """
    # pynetdicom maps an unknown private or retired class to the base `ServiceClass`.
    storage_services = [StorageServiceClass, NonPatientObjectStorageServiceClass, ServiceClass]
    services = [VerificationServiceClass, *(storage_services if access_level is AccessLevel.STORE else [])]
    commitment_context = build_context(commitment_scu.SOP_CLASS)
    # Some archives propose the SCP role, and others do not.
    commitment_context.scu_role = commitment_context.scp_role = True
    syntaxes_by_class: dict[uid.UID, list[uid.UID]] = {}
    for context in proposed:
        sop_class = context.abstract_syntax
        if sop_class and uid_to_service_class(sop_class) in services:
            syntaxes_by_class.setdefault(sop_class, []).extend(context.transfer_syntax)
    return [
        commitment_context,
        *(build_context(class_uid, _select_syntaxes(syntaxes)) for class_uid, syntaxes in syntaxes_by_class.items()),
    ]


def _select_syntaxes(proposed: Sequence[uid.UID]) -> list[str]:
    """Return the acceptable transfer syntaxes of `proposed`, in order of preference.

    Decodable syntaxes keep the sender's order, with lossy ones last. They are followed by the video syntaxes, which a
    sender cannot transcode. If no syntax is decodable, all are accepted.
    """
    decodable = sorted(filter(TRANSFER_SYNTAXES.__contains__, proposed), key=_LOSSY_SYNTAXES.__contains__)
    return [*decodable, *(syntax for syntax in proposed if syntax in uid.MPEGTransferSyntaxes or not decodable)]
