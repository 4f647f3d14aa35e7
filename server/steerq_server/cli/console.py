"""Opens the console in a browser, signed in."""

import html
import os
import socket
import tempfile
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

import click

from steerq import profile
from steerq_server.cli.terminal import line, show
from steerq_server.config import Listener

_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0;url={link}">
<title>steerq</title>
<a href="{link}">Open the steerq console</a>
"""


@contextmanager
def sign_in_page(url: str, token: str, session: str | None) -> Iterator[str]:
    """Yields the URI of a private file that leads to the console.

    The browser is given that, because any user of a machine can read its command line. The token
    is in the link's fragment, which a browser never sends.
    """
    fragment = {"token": token} | ({"session": session} if session else {})
    link = f"{url.rstrip('/')}/#{urlencode(fragment, quote_via=quote, errors='replace')}"
    with tempfile.NamedTemporaryFile(prefix="steerq-console-", suffix=".html") as page:
        page.write(_PAGE.format(link=html.escape(link)).encode(errors="replace"))
        page.flush()
        yield Path(page.name).as_uri()


@click.command()
@click.argument("session", required=False)
@click.option("--url", metavar="URL", help="Where the console is. Else the profile's.")
@click.option("--plaintext", is_flag=True, help="Allow an http:// URL off loopback.")
@click.option(
    "--wait",
    type=click.FloatRange(0, 3600),
    default=10,
    metavar="SECONDS",
    help="How long the browser has to read the sign-in page; 10 by default.",
)
def console(session: str | None, url: str | None, plaintext: bool, wait: float) -> None:
    """Open the console in a browser, signed in.

    It signs in with STEERQ_TOKEN, or else with the profile's token if the URL is the profile's.
    """
    url, token = _credentials(url)
    _check(url, plaintext)
    with sign_in_page(url, token, session) as page:
        if not webbrowser.open(page):
            raise click.ClickException(f"No browser was found. Open {url} and sign in there.")
        show([line(f"Opening {url}")])
        time.sleep(wait)


def _credentials(url: str | None) -> tuple[str, str]:
    saved = profile.load()
    address = os.environ.get("STEERQ_ADDRESS", "").strip()
    if url is None and saved and address in ("", saved.address):
        url = saved.http_url
    if url is None:
        raise click.ClickException(
            "There is no console to open. Start `steerq serve` on this machine, or give --url."
        )
    url = url.strip().rstrip("/")
    if token := os.environ.get("STEERQ_TOKEN", "").strip():
        return url, token
    if saved and saved.http_url and url == saved.http_url.rstrip("/"):
        return url, saved.token
    raise click.ClickException(
        "No token for that URL. Set STEERQ_TOKEN to a token from `steerq token create`."
    )


def _check(url: str, plaintext: bool) -> None:
    try:
        parts = urlsplit(url)
        server = Listener(parts.hostname or "", parts.port or {"https": 443}.get(parts.scheme, 80))
        usable = parts.scheme in ("http", "https") and server.host and not {*"@?#"} & {*url}
    except ValueError:
        usable = False
    if not usable:
        raise click.ClickException("The URL must be like https://HOST or http://HOST:PORT.")
    if server.is_loopback:
        # Only here, since the browser may reach other hosts through a proxy.
        try:
            socket.create_connection(server, timeout=2).close()
        except OSError:
            raise click.ClickException(
                f"Nothing answers at {url}. Is `steerq serve` running there?"
            ) from None
    elif parts.scheme == "http" and not plaintext:
        raise click.ClickException(
            f"{url} would get the token in the clear. Use https, or give --plaintext."
        )
