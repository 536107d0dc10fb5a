"""`kneemetry users`, `tokens` and `audit`."""

import sys
from typing import Annotated

import typer

from kneemetry.cli.common import open_context, print_table
from kneemetry.config.roles import UserRole

users_app = typer.Typer(no_args_is_help=True, help="Manage the user accounts of the dashboard and the API.")
tokens_app = typer.Typer(no_args_is_help=True, help="Manage API tokens.")

PasswordOption = Annotated[bool, typer.Option(help="Ask for a password, or read it from standard input.")]
_MAX_ID = 2**63 - 1


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")


@users_app.command("list")
def list_users() -> None:
    """List the users."""
    from kneemetry.accounts import users

    with open_context() as (context, _):
        rows = [
            (user.name, user.role, user.can_sign_in, user.disabled, user.full_name)
            for user in users.list_users(context.database)
        ]
        print_table(("NAME", "ROLE", "SIGNS-IN", "DISABLED", "FULL-NAME"), rows)


@users_app.command("add")
def add_user(
    name: str, role: Annotated[UserRole, typer.Option()], full_name: str = "", password: PasswordOption = True
) -> None:
    """Add a user. For a program that uses only API tokens, give --no-password."""
    from kneemetry.accounts import users

    with open_context() as (context, actor):
        fields = {
            "name": name,
            "role": role,
            "full_name": full_name,
            "password": _read_password() if password else None,
        }
        users.add_user(context.database, actor, users.NewUser.model_validate(fields))


@users_app.command("set")
def change_user(
    name: str,
    role: UserRole | None = None,
    full_name: str | None = None,
    password: PasswordOption = False,
    disabled: Annotated[
        bool | None, typer.Option("--disable/--enable", help="This also applies to the user's tokens and sessions.")
    ] = None,
) -> None:
    """Change the role, full name, password or status of a user."""
    from kneemetry.accounts.users import UserChange, update_user

    with open_context() as (context, actor):
        new_password = _read_password() if password else None
        fields = {"role": role, "full_name": full_name, "disabled": disabled, "password": new_password}
        update_user(context.database, actor, name, UserChange.model_validate(fields))


@tokens_app.command("list")
def list_tokens() -> None:
    """List the tokens, without their secrets."""
    from kneemetry.accounts.tokens import list_api_tokens

    with open_context() as (context, _):
        rows = [
            (token.id, token.user.name, token.used_at, token.expires_at, token.revoked_at, token.label)
            for token in list_api_tokens(context.database)
        ]
        print_table(("ID", "USER", "USED", "EXPIRES", "REVOKED", "LABEL"), rows)


@tokens_app.command("create")
def create_token(
    user: str,
    label: str = "",
    days: Annotated[
        int | None, typer.Option(help="Days until the token expires. By default it does not expire.")
    ] = None,
) -> None:
    """Create an API token for USER and print it. The token cannot be shown again."""
    from kneemetry.accounts import tokens

    with open_context() as (context, actor):
        typer.echo(tokens.create_token(context.database, actor, tokens.NewToken(user=user, label=label, days=days))[1])


@tokens_app.command("revoke")
def revoke_token(token_id: Annotated[int, typer.Argument(metavar="ID", min=1, max=_MAX_ID)]) -> None:
    """Revoke a token."""
    from kneemetry.accounts import tokens

    with open_context() as (context, actor):
        tokens.revoke_token(context.database, actor, token_id)


def show_audit_trail(
    actor: str | None = None,
    action: str | None = None,
    job: Annotated[int | None, typer.Option(min=1, max=_MAX_ID)] = None,
    patient_id: str | None = None,
    limit: Annotated[int, typer.Option(min=1, max=_MAX_ID)] = 50,
) -> None:
    """Show the audit trail, newest entry first."""
    from kneemetry.accounts.audit import AuditLogger, select_entries
    from kneemetry.config.url_secrets import mask_urls
    from kneemetry.db.site_tables import AuditEntry

    with open_context() as (context, shell_actor):
        with context.database.begin_read() as session:
            audit_entries = session.scalars(
                select_entries(actor, action, job, patient_id).order_by(AuditEntry.id.desc()).limit(limit)
            )
            rows = [
                (entry.at, entry.actor, entry.address, entry.action, mask_urls(entry.detail), entry.job_ids)
                for entry in audit_entries
            ]
        AuditLogger(context.database).record_event(shell_actor, "read-audit")
        print_table(("TIME", "ACTOR", "FROM", "ACTION", "DETAIL", "JOBS"), rows)
