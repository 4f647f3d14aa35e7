"""The local profile: where `steerq serve` leaves its address and a token for this user."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path

from steerq._errors import invalid

__all__ = ["Profile", "load", "path", "save"]


@dataclasses.dataclass(frozen=True)
class Profile:
    """A server and a token for it. The token is never sent to any other address."""

    address: str
    token: str = dataclasses.field(repr=False)
    http_url: str | None = None
    ca: str | None = None
    """A file with the certificate authority that signed the server's certificate."""


def path() -> Path:
    """STEERQ_PROFILE, else steerq/profile.json in the user's configuration folder."""
    if named := os.environ.get("STEERQ_PROFILE"):
        return Path(named).expanduser()
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(folder, "steerq", "profile.json")


def load() -> Profile | None:
    """Reads the profile, if there is one. Raises InvalidArgument if it cannot be read."""
    file = path()
    try:
        stored = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise invalid("profile", f"Cannot read the profile {file}: {error.strerror}.") from None
    except ValueError:
        stored = None
    match stored:
        case {"address": str(address), "token": str(token)}:
            http_url, ca = stored.get("http_url"), stored.get("ca")
            if isinstance(http_url, str | None) and isinstance(ca, str | None):
                return Profile(address, token, http_url, ca)
    raise invalid(
        "profile",
        f'The profile {file} is not a JSON object with an "address" and a "token". '
        "Mend it or delete it.",
    )


def save(profile: Profile) -> None:
    """Replaces the profile atomically, with a file that only this user can read."""
    file = path()
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=file.parent, prefix=f".{file.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as out:
            out.write(json.dumps(dataclasses.asdict(profile), indent=2) + "\n")
            out.flush()
            os.fsync(descriptor)
        Path(draft).replace(file)
    finally:
        Path(draft).unlink(missing_ok=True)
