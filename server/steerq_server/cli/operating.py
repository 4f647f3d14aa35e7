"""The commands that work on the database itself, and so need no token.

They import the store only when they run, since `steerq --help` loads this module.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from steerq_server.cli.config_options import config_options
from steerq_server.cli.terminal import json_option, report, table
from steerq_server.config import Config
from steerq_server.failures import StartupError
from steerq_server.rules.callers import DEFAULT_TENANT, Role
from steerq_server.rules.errors import Refusal
from steerq_server.rules.validation import check_id, check_user_id

if TYPE_CHECKING:
    from steerq_server.store.database import Database

_T = TypeVar("_T")

DATABASE = ("database_url", "data_dir", "run_as")


@click.command(params=config_options())
def serve(**options: Any) -> None:
    """Run the server, on its embedded Postgres by default.

    Each option is also an environment variable: --data-dir is STEERQ_DATA_DIR.
    """
    config = Config.load(**options)
    from steerq_server.cli import serving

    serving.serve(config)


@click.command(params=config_options(*DATABASE))
@json_option
def migrate(**database: Any) -> None:
    """Bring the database's schema up to date, as `serve` does."""
    from steerq_server.store.schema import LATEST

    _use_database(database, lambda _: asyncio.sleep(0))
    report({"revision": LATEST}, f"The schema is up to date, at revision {LATEST}.")


@click.command(params=config_options("data_dir", "run_as"))
def dump(**options: Any) -> None:
    """Print the embedded database as SQL, to back it up or move it to another Postgres."""
    from steerq_server.store import embedded
    from steerq_server.store.embedded.dumping import dump

    config = Config.load(**options, plaintext=True)
    folder = config.data_dir or embedded.default_data_dir()
    if config.database_url:
        raise StartupError("STEERQ_DATABASE_URL is set. Dump that database with its own pg_dump.")
    if not folder.expanduser().is_dir():
        raise StartupError(f"There is no embedded database in {folder}. Name it with --data-dir.")
    if sys.stdout.isatty():
        raise StartupError("The dump would fill the terminal. Run: steerq dump > steerq.sql")
    with embedded.shared(folder, run_as=config.run_as) as address:
        dump(address, sys.stdout.buffer)


@click.group()
def token() -> None:
    """Create, list and revoke tokens."""


@token.command(params=config_options(*DATABASE))
@click.argument("subject")
@click.option(
    "--role",
    type=click.Choice([role.value for role in Role]),
    required=True,
    help="What its bearer may do.",
)
@click.option(
    "--tenant",
    default=DEFAULT_TENANT,
    metavar="NAME",
    help=f'Whose sessions it reaches; "{DEFAULT_TENANT}" unless given.',
)
@json_option
def create(subject: str, role: str, tenant: str, **database: Any) -> None:
    """Print a new token, which can never be shown again."""
    from steerq_server.store.tokens import create_token

    try:
        # Before the database is opened, so that a mistake creates none.
        check_user_id("subject", subject)
        check_id("tenant", tenant)
    except Refusal as refusal:
        raise click.ClickException(refusal.message) from None
    secret = _use_database(database, lambda db: create_token(db, subject, Role(role), tenant))
    report({"token": secret, "token_id": _public_id(secret)}, secret)


@token.command("list", params=config_options(*DATABASE))
@json_option
def list_(**database: Any) -> None:
    """List the tokens, revoked ones included."""
    from steerq_server.store.tokens import list_tokens

    known = [
        each._asdict() | {"created_at": _iso(each.created_at), "revoked_at": _iso(each.revoked_at)}
        for each in _use_database(database, list_tokens)
    ]
    columns = ["token_id", "subject", "role", "tenant", "created_at", "revoked_at"]
    rows = [[each[name] or "-" for name in columns] for each in known]
    header = ["ID", "SUBJECT", "ROLE", "TENANT", "CREATED", "REVOKED"]
    report(known, table(header, rows) if known else "No tokens.")


@token.command(params=config_options(*DATABASE))
@click.argument("token_id")
@json_option
def revoke(token_id: str, **database: Any) -> None:
    """Revoke a token, given its id or the token itself."""
    from steerq_server.store.tokens import revoke_token

    token_id = _public_id(token_id.strip())
    if not (token_id.isalnum() and _use_database(database, lambda db: revoke_token(db, token_id))):
        raise click.ClickException("No token has that id. `steerq token list` shows them.")
    report({"token_id": token_id}, f"Revoked {token_id}.")


def _public_id(token: str) -> str:
    return token.removeprefix("sq_").partition("_")[0]


def _iso(microseconds: int | None) -> str | None:
    if microseconds is None:
        return None
    return datetime.fromtimestamp(microseconds // 1_000_000, UTC).isoformat()


def _use_database(options: dict[str, Any], action: Callable[["Database"], Awaitable[_T]]) -> _T:
    """Runs `action` on the database that `serve` would use, migrated."""
    from steerq_server.store import database, embedded, schema
    from steerq_server.store.address import DatabaseAddress

    async def run(address: DatabaseAddress) -> _T:
        try:
            async with database.Database(await schema.prepare(address), size=1) as opened:
                return await action(opened)
        except (database.DatabaseLost, database.StatementFailed, database.Conflict) as error:
            raise StartupError(f"The database at {address} failed: {error}") from None

    # Nothing listens here, so a STEERQ_LISTEN that is meant for `serve` needs no TLS.
    config = Config.load(**options, plaintext=True)
    source: AbstractContextManager[DatabaseAddress]
    if config.database_url:
        source = nullcontext(DatabaseAddress.parse(config.database_url.get_secret_value()))
    else:
        folder = config.data_dir or embedded.default_data_dir()
        source = embedded.shared(folder, run_as=config.run_as)
    with source as address:
        return asyncio.run(run(address))
