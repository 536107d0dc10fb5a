"""The Jinja environment, page rendering and static file serving."""

from typing import Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader, StrictUndefined

from kneemetry import __version__
from kneemetry.config.roles import UserRole
from kneemetry.measurements import MEASUREMENT_SETS
from kneemetry.web.dashboard import template_filters

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_ERROR_TITLES = {403: "Not allowed", 404: "Not found", 503: "The service is not ready"}

_environment = Environment(
    loader=PackageLoader("kneemetry.web.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.policies["json.dumps_kwargs"] = {"sort_keys": False}
_environment.filters |= template_filters.FILTERS
_environment.globals |= {"version": __version__, "measurement_sets": MEASUREMENT_SETS}


def render_fragment(template: str, /, **context: Any) -> str:
    """Render `template` with `context` and return the HTML."""
    return _environment.get_template(template).render(context)


def render_page(request: Request, template: str, status: int = 200, /, **context: Any) -> Response:
    """Render `template` as a response with the Content Security Policy.

    The template receives `request`, `current_caller` and `has_role` in addition to `context`.
    """
    caller = getattr(request.state, "caller", None)

    def has_role(role: str) -> bool:
        return caller is not None and caller.role.includes(UserRole(role))

    html = render_fragment(template, **context, request=request, current_caller=caller, has_role=has_role)
    return HTMLResponse(html, status, {"Content-Security-Policy": _CONTENT_SECURITY_POLICY})


def render_error_page(request: Request, status: int, message: str) -> Response:
    """Render the error page for the HTTP `status` with `message`."""
    title = _ERROR_TITLES.get(status, "This cannot be shown")
    message = message.replace("Not Found", "No such page.")
    return render_page(request, "error.html", status, title=title, message=message)


class RevalidatedStaticFiles(StaticFiles):
    """Static files that browsers cache but revalidate on each use, so that an upgrade takes effect immediately."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        return response
