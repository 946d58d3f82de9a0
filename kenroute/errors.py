"""The error family. Every message names the cause and the fix."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class KenrouteError(Exception):
    """Anything that went wrong. `retryable` says whether the same call may succeed later."""

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after  # seconds


class InputError(KenrouteError, ValueError):
    """The caller's query, policy, file or argument is at fault."""


class PolicyError(InputError):
    """A policy, or the profile that it names, cannot be used."""


class Unsupported(InputError):
    """A route cannot take this query (an image, tools, no documents). The loop skips the route."""


class TooLong(Unsupported):
    """The prompt does not fit a model's context."""


class NotCarried(Unsupported):
    """The request holds something that only a model of its own API can take."""


class ModelError(KenrouteError):
    """A local model cannot be fetched, loaded or run."""


class NoMemory(ModelError):
    """A model does not fit this machine's memory. The loop skips its routes, with a warning."""


class RemoteError(KenrouteError):
    """A remote model failed."""


class SignalError(KenrouteError):
    """A signal cannot be computed."""


class BudgetError(KenrouteError):
    """The work would pass a spend cap."""


class DeadlineError(KenrouteError):
    """The request's deadline passed."""


class Cancelled(KenrouteError):
    """The caller left."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    names = sorted(valid)
    if near := get_close_matches(name, names, n=1, cutoff=0.5):
        return f"did you mean '{near[0]}'?"
    return f"choose from: {', '.join(names)}" if names else "none is defined"


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    return f"unknown {what} '{name}'; {suggest(name, valid)}"


def known(name: str, what: str, valid: Collection[str]) -> str:
    """The name, if it is valid."""
    if name not in valid:
        raise InputError(unknown(what, name, valid))
    return name
