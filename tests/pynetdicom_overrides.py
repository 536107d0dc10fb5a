"""Overrides of pynetdicom's private names for test SCUs. Each raises `AttributeError` for a missing name."""

from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext


def _override_attribute(target: object, name: str, value: object) -> None:
    getattr(target, name)
    setattr(target, name, value)


def reduce_polling(association: Association) -> Association:
    """Disable the timeouts of `association` and slow its threads, so that 50 SCUs do not starve the listener."""
    association.dimse_timeout = association.acse_timeout = association.network_timeout = None
    _override_attribute(association.dul, "_run_loop_delay", 0.05)
    association._reactor_checkpoint.clear()
    return association


def force_context(association: Association, context: PresentationContext) -> None:
    """Make `association` send every request on `context`, regardless of its SOP class."""
    _override_attribute(association, "_get_valid_context", lambda *_, **__: context)


def skip_responses(association: Association) -> None:
    """Make the requests of `association` return without a response, and without aborting the association."""
    _override_attribute(association.dimse, "get_msg", lambda block=False: (None, None))
    _override_attribute(association, "_handle_no_response", lambda: None)
