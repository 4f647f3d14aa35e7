"""What an adapter needs before any run: its framework, and a way to declare its capabilities."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from steerq._views.session import Capabilities

Handler = TypeVar("Handler", bound=Callable[..., object])


@contextmanager
def needs(package: str, *, extra: str) -> Iterator[None]:
    """Turns a failure to import a framework into advice."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This adapter needs a recent {package}. Install steerq with its extra [{extra}], "
            f"or run: pip install --upgrade {package}",
            name=error.name,
        ) from error


def declare(handler: Handler, capabilities: Capabilities) -> Handler:
    vars(handler)["steerq_capabilities"] = capabilities
    return handler
