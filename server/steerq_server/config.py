"""The server's options. Each is also the environment variable STEERQ_<NAME>."""

import re
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from steerq_server.failures import StartupError

_UNIT_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Listener(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _listener(value: object) -> object:
    if not isinstance(value, str):
        return value
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", value.strip())
    if not parts or int(parts[3]) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:7477 or 0.0.0.0:7477")
    return Listener(parts[1] or parts[2], int(parts[3]))


def _duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h|d|)", value.strip().lower())
    if not parts:
        raise ValueError("must be a duration such as 500ms, 60s, 10m, 12h or 7d")
    return timedelta(seconds=float(parts[1]) * _UNIT_SECONDS[parts[2]])


_Listener = Annotated[Listener, NoDecode, BeforeValidator(_listener)]
_Duration = Annotated[timedelta, BeforeValidator(_duration), Field(le=timedelta(days=36500))]


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STEERQ_", env_ignore_empty=True, frozen=True)

    listen: _Listener = Field(Listener("127.0.0.1", 7477), description="Where gRPC listens.")
    http_listen: _Listener = Field(
        Listener("127.0.0.1", 7478), description="Where HTTP, the console and the metrics listen."
    )
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for both listeners.")
    tls_key: Path | None = Field(None, description="The certificate's PEM private key.")
    plaintext: bool = Field(False, description="Allow a listener off loopback without TLS.")

    database_url: SecretStr | None = Field(
        None, description="A Postgres 15 to 18. Without it, an embedded Postgres is run."
    )
    database_listen_url: SecretStr | None = Field(
        None, description="A direct URL for LISTEN, if the database URL is a pooler's."
    )
    data_dir: Path | None = Field(None, description="The embedded Postgres's folder.")
    run_as: str = Field("nobody", description="The embedded Postgres's account, when run as root.")

    lease: _Duration = Field(
        timedelta(seconds=60),
        ge=timedelta(seconds=1),
        description="How long a run outlives its runtime's stream.",
    )
    retention: _Duration = Field(
        timedelta(days=7),
        ge=timedelta(seconds=1),
        description="How long final messages, events and request ids are kept.",
    )
    poll_interval: _Duration = Field(
        timedelta(seconds=1),
        ge=timedelta(milliseconds=10),
        description="How often deadlines, and changes whose notice was lost, are looked for.",
    )
    max_per_session: int | None = Field(
        None, ge=0, lt=2**31, description="Overrides and locks the capacity setting; 0 is no limit."
    )
    max_backlog: int = Field(
        20_000, ge=1, description="Requests that may wait for the database before more are refused."
    )
    max_streams_per_token: int = Field(
        2000, ge=1, description="Open streams, watches and transfers of one token on one replica."
    )
    cache_mib: int = Field(128, ge=0, description="Memory for recently used sessions.")

    moderation_url: HttpUrl | None = Field(
        None, description="An OpenAI-compatible moderation endpoint. Without it, none is done."
    )
    moderation_key: SecretStr | None = Field(None, description="The moderator's bearer token.")
    moderation_model: str | None = Field(None, description="The model to ask the moderator for.")

    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe entry to log."
    )
    log_format: Literal["auto", "text", "json"] = Field(
        "auto", description="Auto is text on a terminal, and JSON lines elsewhere."
    )

    @classmethod
    def load(cls, **options: Any) -> Self:
        """Options that are None come from the environment, or take their defaults."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as failure:
            raise StartupError(" ".join(map(_explain, failure.errors()))) from None

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        for listener in (self.listen, self.http_listen):
            if not (listener.is_loopback or self.tls_cert or self.plaintext):
                raise ValueError(
                    f"Listening on {listener} would send tokens over the network in the clear. "
                    "Give --tls-cert and --tls-key, or --plaintext if the network is trusted"
                )
        return self


def _explain(error: Any) -> str:
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        return f"{problem}."
    name = error["loc"][0]
    return f"--{name.replace('_', '-')} (STEERQ_{name.upper()}) {problem}."
