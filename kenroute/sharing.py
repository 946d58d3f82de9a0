"""The Redis or Valkey server through which replicas on several machines share their state."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from kenroute.errors import InputError, KenrouteError

_PATIENCE = 2.0  # seconds for one command
_REST = 1.0  # seconds after a failure, in which no request waits for the server again
_log = logging.getLogger(__name__)


class StateDown(KenrouteError):
    """The shared server does not answer."""


class SharedState:
    """Every method waits for the network, so none may run on the event loop."""

    def __init__(self, url: str) -> None:
        try:
            import redis
        except ImportError:
            raise KenrouteError(
                "redis is not installed; install kenroute's extra: pip install 'kenroute[serve]'"
            ) from None
        try:
            self._client = redis.Redis.from_url(
                url, socket_timeout=_PATIENCE, socket_connect_timeout=_PATIENCE, retry=None
            )
        except ValueError:
            raise InputError("--state takes an address such as redis://HOST:6379/0, or rediss:// for TLS") from None
        self.url, self._failure = url, redis.RedisError
        self.place = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path  # without the password
        self._trouble, self._resting_until = "", 0.0

    @contextmanager
    def reached(self) -> Iterator[Any]:
        """The client, whose errors become StateDown."""
        if time.monotonic() < self._resting_until:
            raise StateDown(self._trouble, retryable=True, retry_after=_REST)
        try:
            yield self._client
        except self._failure as error:
            trouble = f"the state server at {self.place} cannot be used ({str(error).rstrip('.')})"
            if not self._trouble and self._resting_until:
                _log.warning("%s", trouble)
            self._trouble, self._resting_until = trouble, time.monotonic() + _REST
            raise StateDown(trouble, retryable=True, retry_after=_REST) from None
        self._trouble, self._resting_until = "", -1.0

    def check(self) -> None:
        try:
            with self.reached() as client:
                client.ping()
        except StateDown as error:
            raise KenrouteError(f"{error}; start it, or correct --state") from None

    def first_of(self, kind: str, names: Sequence[bytes]) -> bytes | None:
        with self.reached() as client:
            return next(filter(None, client.mget([key_of(kind, name) for name in names])), None)

    def put(self, kind: str, entries: Mapping[bytes, bytes], seconds: float) -> None:
        with self.reached() as client, client.pipeline(transaction=False) as batch:
            for name, value in entries.items():
                batch.set(key_of(kind, name), value, ex=max(int(seconds), 1))
            batch.execute()

    def close(self) -> None:
        self._client.close()


def key_of(kind: str, name: bytes = b"") -> bytes:
    return f"kenroute:1:{kind}:".encode() + name  # 1 is the version of what is stored
