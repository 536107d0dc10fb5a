"""Routes for destinations and allowed senders."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, status
from pydantic import BaseModel, ConfigDict, Field

from kneemetry.config import url_secrets
from kneemetry.config.addresses import SenderText
from kneemetry.config.endpoints import Destination, DestinationName
from kneemetry.config.sender_hosts import get_host_error
from kneemetry.config.settings import Settings
from kneemetry.repositories import delivery_rules, endpoints
from kneemetry.services import message_delivery
from kneemetry.web.api.schemas import describe_errors
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, ContextDependency

router = APIRouter(tags=["administration"])

DestinationNameParameter = Annotated[DestinationName, Path()]
FixedFlag = Annotated[bool, Field(description="True if it is defined in the settings and cannot be changed here.")]


class DestinationRequest(Destination):
    """A destination, with the version that it replaces."""

    version: str | None = Field(
        None, description="The `version` that was read, or `none` to add a destination. Default: replace any version."
    )


class DestinationView(Destination):
    """A destination with its name. The path and query string of a webhook are masked as `/***`."""

    name: str
    version: str = Field(description="It changes whenever the destination changes.")
    fixed: FixedFlag


class DestinationList(BaseModel):
    destinations: list[DestinationView]


class EchoResponse(BaseModel):
    """The result of a connection test. `reason` describes a failure."""

    answered: bool
    reason: str | None


class SenderRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sender: SenderText


class SenderView(SenderRequest):
    """An allowed sender."""

    fixed: FixedFlag
    error: str | None = Field(None, description="Why the host of this entry is invalid.")


class SenderList(BaseModel):
    senders: list[SenderView]


def _build_destination_view(settings: Settings, name: str, destination: Destination) -> DestinationView:
    fields, version = dict(url_secrets.mask_address(destination)), endpoints.compute_version(destination)
    return DestinationView(**fields, name=name, version=version, fixed=name in settings.all_destinations)


@router.get("/destinations")
def list_destinations(_: AdminCaller, context: ContextDependency) -> DestinationList:
    """List the destinations defined in the settings and in the database."""
    destinations = endpoints.get_destinations(context.database, context.settings)
    views = [_build_destination_view(context.settings, name, destination) for name, destination in destinations.items()]
    return DestinationList(destinations=views)


@router.put("/destinations/{name}", responses=describe_errors(400, 409))
def set_destination(
    name: DestinationNameParameter, body: DestinationRequest, caller: AdminCaller, context: ContextDependency
) -> DestinationView:
    """Add or replace a destination. Its pending results are sent to the new address immediately."""
    definition = Destination(**{field: value for field, value in body if field != "version"})
    stored = endpoints.set_destination(context.database, context.settings, caller.actor, name, definition, body.version)
    return _build_destination_view(context.settings, name, stored)


@router.delete("/destinations/{name}", status_code=status.HTTP_204_NO_CONTENT, responses=describe_errors(404, 409))
def remove_destination(
    name: DestinationNameParameter, caller: AdminCaller, context: ContextDependency, version: str | None = None
) -> None:
    """Remove a destination, if `version` is absent or current. Its pending and held results are parked."""
    endpoints.remove_destination(context.database, context.settings, caller.actor, name, version)


@router.post("/destinations/{name}/echo", responses=describe_errors(404))
def echo_destination(
    name: DestinationNameParameter, caller: AdminCaller, context: ContextDependency, audit_logger: AuditLoggerDependency
) -> EchoResponse:
    """Test a destination with a C-ECHO, a connection to an HL7 receiver, or a webhook `ping`.

    The test runs on the host that serves this request. If it succeeds, delayed deliveries are attempted immediately.
    """
    destination = endpoints.get_destination(context.database, context.settings, name)
    audit_logger.record_event(caller.actor, "echo-destination", name)
    reason = message_delivery.probe_destination(context.settings.ae_title, destination)
    if reason is None:
        with context.database.begin_write() as session:
            delivery_rules.end_backoff(session, name, context.database.now())
    return EchoResponse(answered=reason is None, reason=reason)


@router.get("/senders")
def list_senders(_: AdminCaller, context: ContextDependency) -> SenderList:
    """List the allowed senders defined in the settings and in the database."""
    fixed_senders = context.settings.allowed_senders
    senders = endpoints.list_senders(context.database, context.settings)
    views = [
        SenderView(sender=sender, fixed=sender in fixed_senders, error=get_host_error(sender.host))
        for sender in senders
    ]
    return SenderList(senders=views)


@router.post("/senders", status_code=status.HTTP_201_CREATED, responses=describe_errors(400, 409))
def add_sender(body: SenderRequest, caller: AdminCaller, context: ContextDependency) -> SenderView:
    """Add an allowed sender."""
    endpoints.add_sender(context.database, context.settings, caller.actor, body.sender)
    return SenderView(sender=body.sender, fixed=False)


@router.delete("/senders", status_code=status.HTTP_204_NO_CONTENT, responses=describe_errors(404, 409))
def remove_sender(query: Annotated[SenderRequest, Query()], caller: AdminCaller, context: ContextDependency) -> None:
    """Remove an allowed sender."""
    endpoints.remove_sender(context.database, context.settings, caller.actor, query.sender)
