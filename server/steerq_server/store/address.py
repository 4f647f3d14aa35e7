"""Where the database is: reads a URL as hosts print it, connects, and explains a failure to."""

from __future__ import annotations

import re
import socket
import ssl
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote, urlencode

import asyncpg

from steerq_server.failures import StartupError

# The credentials end at the first "@" that a valid rest follows, so a password needs no escaping.
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d+)?"
_URL = re.compile(
    rf"""postgres(?:ql)?(?:\+\w+)?://
    (?:(?P<user>[^:/?]*)(?::(?P<password>.*?))?@)??
    (?P<hosts>{_HOST}(?:,{_HOST})*)
    (?:/(?P<database>[^/?@]*))?
    (?:\?(?P<query>(?:\w+=[^&]*(?:&|$))*))?""",
    re.VERBOSE | re.IGNORECASE,
)
# Consoles offer the URL quoted, inside a psql command, or as a line of a .env file.
_PASTED = re.compile(r"""(?:psql\s+|(?:export\s+)?\w+=)?(['"]?)(?P<url>.*)\1""", re.DOTALL)

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_MODE_ALIASES = {"true": "require", "no-verify": "require", "false": "disable"}
_SUPPORTED = re.compile(
    r"host|port|options|application_name|passfile|service|target_session_attrs|krbsrvname"
    r"|ssl(mode|rootcert|cert|key|password|crl|negotiation|_(min|max)_protocol_version)"
)
# These tune other drivers. asyncpg would send them to the server, which would refuse them.
_IGNORED = re.compile(
    r"connection_limit|(pool|socket|tcp_user)_timeout|(prepared_)?statement_cache_size|keepalives.*"
    r"|client_encoding|gssencmode|sslcompression|sslsni|supa|uselibpqcompat|workaround"
)


@dataclass(frozen=True, repr=False)
class DatabaseAddress:
    """A Postgres database and how to log in to it. Printing it never shows a password."""

    user: str
    password: str
    hosts: str
    database: str
    parameters: tuple[tuple[str, str], ...] = ()
    connect_timeout: float = field(default=5.0, kw_only=True)
    pooled: bool = field(default=False, kw_only=True)
    """The URL says `pgbouncer=true`, so prepared statements may not outlive a transaction."""

    @classmethod
    def parse(cls, url: str) -> DatabaseAddress:
        """Read a URL, or raise a StartupError that does not repeat it."""
        pasted = _PASTED.fullmatch(url.strip())
        parts = pasted and _URL.fullmatch(pasted["url"].strip())
        if not parts:
            raise StartupError(
                "The database URL is not of the form "
                "postgresql://USER:PASSWORD@HOST:PORT/DATABASE?sslmode=require."
            )
        query = _read_query(parts["query"] or "")
        hosts = _settle_hosts(parts["hosts"], query)
        _settle_tls(query)
        if query.get("schema") == "public":
            del query["schema"]
        return cls(
            user=query.pop("user", _decode(parts["user"] or "")),
            password=query.pop("password", _decode(parts["password"] or "")),
            hosts=hosts,
            database=query.pop("dbname", _decode(parts["database"] or "")),
            connect_timeout=_seconds(query.pop("connect_timeout", "0")) or cls.connect_timeout,
            pooled=query.pop("pgbouncer", "") == "true",
            parameters=_supported(query),
        )

    @property
    def url(self) -> str:
        """The URL in libpq's form, password included."""
        return self._format(quote(self.password, safe=""), dict(self.parameters))

    def with_database(self, database: str) -> DatabaseAddress:
        """Another database on the same server."""
        return replace(self, database=database)

    async def connect(self, **options: Any) -> asyncpg.Connection[asyncpg.Record]:
        """Open a connection. `options` are those of `asyncpg.connect`."""
        parameters = dict(self.parameters)
        options.setdefault("timeout", self.connect_timeout)
        options["server_settings"] = {
            "application_name": parameters.get("application_name", "steerq"),
            **options.get("server_settings", {}),
        }
        if self.pooled:
            options.setdefault("statement_cache_size", 0)
        if parameters.get("sslrootcert") == "system":  # asyncpg would look for a file so named.
            options["ssl"] = context = ssl.create_default_context()
            context.set_alpn_protocols(["postgresql"])
            if "sslcert" in parameters:
                context.load_cert_chain(
                    parameters["sslcert"], parameters.get("sslkey"), parameters.get("sslpassword")
                )
        connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(self.url, **options)
        return connection

    def __str__(self) -> str:
        shown = {name: "***" if name == "sslpassword" else value for name, value in self.parameters}
        return self._format("***" if self.password else "", shown)

    def __repr__(self) -> str:
        return f"DatabaseAddress({str(self)!r})"

    def _format(self, password: str, parameters: dict[str, str]) -> str:
        login = quote(self.user, safe="") + (password and f":{password}")
        query = urlencode(parameters, safe="/*", quote_via=quote)
        path = quote(self.database, safe="")
        return f"postgresql://{login and f'{login}@'}{self.hosts}/{path}{query and f'?{query}'}"


def explain(address: DatabaseAddress, error: BaseException) -> StartupError:
    """Turn a failure to connect into a message that names the cause and what to do."""
    return StartupError(f"Cannot connect to the database at {address}: {_cause(address, error)}")


def _cause(address: DatabaseAddress, error: BaseException) -> str:
    parameters = dict(address.parameters)
    match error:
        case socket.gaierror():
            return "the host name was not found. Check its spelling, and this machine's DNS."
        case TimeoutError():
            return "it did not answer in time. Check the host, the port and any firewall between."
        case ssl.SSLCertVerificationError():
            return (
                f"its TLS certificate is not trusted ({error.verify_message}). "
                "Check the host name, or name its authority's certificate with sslrootcert=FILE."
            )
        case ssl.SSLError():
            return f"TLS failed ({error.reason}). Check sslmode and the certificate files."
        case FileNotFoundError() if "%2F" in address.hosts.upper() or "host" in parameters:
            return "there is no socket there. Check the folder, and that Postgres is running."
        case FileNotFoundError():
            return "a file named by sslrootcert, sslcert, sslkey or sslcrl does not exist."
        case ConnectionError() if "rejected SSL" in str(error):
            return "it does not offer TLS. Turn TLS on there, or use sslmode=disable."
        case ConnectionRefusedError():
            return "the connection was refused. Check the port, and that Postgres is running."
        case OSError():
            return f"{error}. Check the host and port, and that Postgres is running."
        case asyncpg.InvalidPasswordError():
            return "the user name or the password is wrong."
        case asyncpg.InvalidCatalogNameError():
            return f"{error}. Create it with `createdb`, or correct the URL."
        case _:
            return str(error) or type(error).__name__


def _decode(text: str) -> str:
    try:
        text.encode()
        return unquote(text, errors="strict")
    except UnicodeError:
        raise StartupError("The database URL is not valid UTF-8. Write a % in it as %25.") from None


def _read_query(query: str) -> dict[str, str]:
    pairs = (pair.split("=", 1) for pair in query.split("&") if pair)
    return {
        # To libpq "+" is a plus, but URL builders write it for the spaces in `options`.
        name: _decode(value.replace("+", " ") if name == "options" else value)
        for name, value in pairs
        if value
    }


def _settle_hosts(hosts: str, query: dict[str, str]) -> str:
    """Check the ports, and let `?host=` win over the URL's own host, as libpq does."""
    ports = re.findall(r":(\d+)(?:,|$)", hosts)
    for port in ports + (query["port"].split(",") if "port" in query else []):
        if not (re.fullmatch(r"\d{1,5}", port) and 0 < int(port) < 65536):
            raise StartupError("The port in the database URL must be a number from 1 to 65535.")
    if "host" not in query and not hosts.startswith(":"):
        return hosts
    if ports:
        query.setdefault("port", ports[0])
    return ""


def _settle_tls(query: dict[str, str]) -> None:
    mode = query.pop("ssl", "")
    mode = query.pop("sslmode", mode).lower()
    mode = _SSL_MODE_ALIASES.get(mode, mode)
    if mode and mode not in _SSL_MODES:
        raise StartupError(f"sslmode in the database URL must be one of {', '.join(_SSL_MODES)}.")
    # Channel binding defeats an impostor. asyncpg lacks it, so the certificate is checked instead.
    if query.pop("channel_binding", "") == "require" and mode != "disable":
        query.setdefault("sslrootcert", "system")
        mode = mode if mode.startswith("verify") else "verify-ca"
    if query.get("sslrootcert") == "system":
        mode = "verify-full"
    if mode:
        query["sslmode"] = mode


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text):
        raise StartupError("connect_timeout in the database URL must be a number of seconds.")
    return float(text)


def _supported(query: dict[str, str]) -> tuple[tuple[str, str], ...]:
    kept = sorted((name, value) for name, value in query.items() if not _IGNORED.fullmatch(name))
    for name, _ in kept:
        if not _SUPPORTED.fullmatch(name):
            raise StartupError(
                f"The database URL has a parameter that steerq does not know, {name!r}. "
                "Remove it, or give a server setting as options=-cNAME%3DVALUE."
            )
    return tuple(kept)
