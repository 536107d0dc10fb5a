"""`kneemetry destinations` and `senders`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kneemetry.cli.common import open_context, print_table
from kneemetry.errors import KneemetryError

if TYPE_CHECKING:
    from kneemetry.config.endpoints import Destination

destinations_app = typer.Typer(no_args_is_help=True, help="Manage result destinations. Changes need no restart.")
senders_app = typer.Typer(no_args_is_help=True, help="Manage allowed DICOM senders. Changes need no restart.")

RepeatableOption = Annotated[list[str] | None, typer.Option(help="Repeat for several values. The default is all.")]
PemFileOption = Annotated[Path | None, typer.Option(resolve_path=True, help="A PEM file; implies --tls.")]
Hl7NameOption = Annotated[str | None, typer.Option(help="The value for the MSH segment of HL7 messages.")]
SenderArgument = Annotated[str, typer.Argument(metavar="AET@HOST")]


@destinations_app.command("list")
def list_destinations() -> None:
    """List the destinations, including those defined in the settings."""
    from kneemetry.repositories import endpoints

    rule_headings = ("CALLING-AES", "ANALYSES", "AFTER-REVIEW", "OUTPUTS", "COMMITMENT", "NOTES", "TLS")
    headings = ("NAME", "ADDRESS", *rule_headings, "IN-SETTINGS")
    with open_context() as (context, _):
        configured = context.settings.all_destinations
        rows = [
            (name, destination.address, *_get_rule_cells(destination))
            for name, destination in endpoints.get_destinations(context.database, context.settings).items()
        ]
        print_table(headings, [(*row, row[0] in configured) for row in rows])


def _get_rule_cells(destination: Destination) -> tuple[object, ...]:
    outputs = destination.outputs if destination.kind.is_pacs else destination.kind
    return (
        destination.calling_aes,
        destination.analyses,
        destination.after_review,
        outputs,
        destination.commitment,
        destination.rejection_notes,
        destination.is_encrypted,
    )


@destinations_app.command("set")
def set_destination(
    name: str,
    address: Annotated[
        str, typer.Argument(help="AET@host:port, dicomweb+https://host/path, mllp://host:port or a webhook's URL.")
    ],
    calling_ae: RepeatableOption = None,
    analysis: RepeatableOption = None,
    output: Annotated[list[str] | None, typer.Option(help="sr, gsps or key-image. The default is all.")] = None,
    after_review: Annotated[bool, typer.Option("--after-review", help="Send only approved results.")] = False,
    commitment: Annotated[bool, typer.Option("--commitment", help="Request storage commitment.")] = False,
    rejection_notes: Annotated[bool, typer.Option("--rejection-notes", help="Send IHE IOCM notes.")] = False,
    sending_facility: Hl7NameOption = None,
    receiving_application: Hl7NameOption = None,
    receiving_facility: Hl7NameOption = None,
    secret_file: Annotated[
        typer.FileText | None,
        typer.Option(help="A file with the webhook secret or bearer token, or - for standard input."),
    ] = None,
    tls: Annotated[bool, typer.Option("--tls")] = False,
    trusted: PemFileOption = None,
    certificate: PemFileOption = None,
    key: PemFileOption = None,
    server_name: Annotated[str | None, typer.Option(help="The name in the server certificate; implies --tls.")] = None,
) -> None:
    """Add a destination, or replace one."""
    from pydantic import TypeAdapter

    from kneemetry.config.endpoints import Destination, DestinationName
    from kneemetry.repositories import endpoints

    tls_fields = {"trusted": trusted, "certificate": certificate, "key": key, "server_name": server_name}
    filters = {"calling_aes": calling_ae, "analyses": analysis, "outputs": output}
    definition: dict[str, object] = {"address": address, "commitment": commitment, "rejection_notes": rejection_notes}
    definition |= {"tls": tls_fields if tls or any(tls_fields.values()) else None}
    definition |= {field: value for field, value in filters.items() if value}
    hl7_fields = {
        "sending_facility": sending_facility,
        "receiving_application": receiving_application,
        "receiving_facility": receiving_facility,
    }
    definition |= {
        "hl7": {field: value for field, value in hl7_fields.items() if value} or None,
        "after_review": after_review,
    }
    definition |= {"secret": secret_file.read().strip() if secret_file else None}
    with open_context() as (context, actor):
        validated_name = TypeAdapter(DestinationName).validate_python(name)
        endpoints.set_destination(
            context.database, context.settings, actor, validated_name, Destination.model_validate(definition)
        )


@destinations_app.command("remove")
def remove_destination(name: str) -> None:
    """Remove a destination. Its pending deliveries are parked."""
    from kneemetry.repositories import endpoints

    with open_context() as (context, actor):
        endpoints.remove_destination(context.database, context.settings, actor, name)


@destinations_app.command("echo")
def echo_destination(name: str) -> None:
    """Test a destination: send a C-ECHO to a PACS, send a ping to a webhook, or connect to an HL7 receiver."""
    from kneemetry.repositories import endpoints
    from kneemetry.services.message_delivery import format_probe_success, probe_destination

    with open_context() as (context, _):
        destination = endpoints.get_destination(context.database, context.settings, name)
        if reason := probe_destination(context.settings.ae_title, destination):
            raise KneemetryError(reason)
        typer.echo(format_probe_success(destination))


@senders_app.command("list")
def list_senders() -> None:
    """List the allowed senders, including those defined in the settings."""
    from kneemetry.repositories import endpoints

    with open_context() as (context, _):
        configured = context.settings.allowed_senders
        print_table(
            ("SENDER", "IN-SETTINGS"),
            [(sender, sender in configured) for sender in endpoints.list_senders(context.database, context.settings)],
        )


@senders_app.command("add")
def add_sender(sender: SenderArgument) -> None:
    """Allow a calling AE title from a host name, address or network."""
    from kneemetry.config.addresses import Sender
    from kneemetry.repositories import endpoints

    with open_context() as (context, actor):
        endpoints.add_sender(context.database, context.settings, actor, Sender.model_validate(sender))


@senders_app.command("remove")
def remove_sender(sender: SenderArgument) -> None:
    """Remove an allowed sender."""
    from kneemetry.config.addresses import Sender
    from kneemetry.repositories import endpoints

    with open_context() as (context, actor):
        endpoints.remove_sender(context.database, context.settings, actor, Sender.model_validate(sender))
