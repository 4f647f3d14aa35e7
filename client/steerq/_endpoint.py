"""Which server to call, with which token, and whether over TLS."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc

from steerq import profile
from steerq._errors import invalid, refusal

_DEFAULT_ADDRESS = "127.0.0.1:7477"
_DEFAULT_PORTS = {"": 7477, "http": 80, "https": 443}
_TRUE = {"1", "true", "yes", "on"}
_FALSE = {"", "0", "false", "no", "off"}


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)
    tls: bool
    loopback: bool
    root_certificates: bytes | None = field(repr=False)


class _Address(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def target(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified


def resolve(
    address: str | None,
    token: str | None,
    ca: str | os.PathLike[str] | None,
    plaintext: bool | None,
) -> Endpoint:
    """Takes each value from its argument, else the environment, else the profile."""
    if address is None:
        address = _environment("STEERQ_ADDRESS")
    if token is None:
        token = _environment("STEERQ_TOKEN")
    saved = profile.load() if address is None or token is None else None
    if address is None:
        address = saved.address if saved else _DEFAULT_ADDRESS
    where = _parse(address)
    if saved and _parse(saved.address).target != where.target:
        saved = None
    if token is None and saved:
        token = saved.token

    if ca is None and not plaintext:
        ca = _environment("STEERQ_CA") or (saved.ca if saved else None)
    if plaintext is None:
        plaintext = where.scheme == "http" or _flag("STEERQ_PLAINTEXT")
    tls = bool(ca) or where.scheme == "https" or not (plaintext or where.loopback)
    return Endpoint(
        where.target, _checked(token, where), tls, where.loopback, _read_ca(ca) if ca else None
    )


def _environment(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _flag(name: str) -> bool:
    value = (_environment(name) or "").lower()
    if value not in _TRUE | _FALSE:
        raise invalid(name, f"{name} must be 1 or 0, not {value!r}.")
    return value in _TRUE


def _parse(address: str) -> _Address:
    text = address.strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host = (parts.hostname or ("127.0.0.1" if parts.port else "")).encode("idna").decode()
        extra = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if re.fullmatch(r"[\w.:%-]+", host) and not extra:
            return _Address(parts.scheme, host, parts.port or _DEFAULT_PORTS[parts.scheme])
    except (ValueError, KeyError):
        pass
    # Not quoted: it may be a database URL or a token, pasted in the wrong place.
    raise invalid("address", "The address must be HOST:PORT, http://HOST:PORT or https://HOST.")


def _checked(token: str | None, where: _Address) -> str:
    token = (token or "").strip()
    if re.fullmatch(r"[!-~]+", token):
        return token
    raise refusal(
        "The token has a space or a character outside ASCII. Copy it again."
        if token
        else f"No token for {where.target}. Start `steerq serve` on this machine, or set "
        "STEERQ_TOKEN to a token from `steerq token create`.",
        "UNAUTHENTICATED",
        grpc.StatusCode.UNAUTHENTICATED,
    )


def _read_ca(file: str | os.PathLike[str]) -> bytes:
    try:
        certificates = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise invalid("ca", f"Cannot read the CA file {file}: {error.strerror}.") from None
    if b"-----BEGIN CERTIFICATE-----" not in certificates:
        raise invalid("ca", f"The CA file {file} has no PEM certificate.")
    return certificates
