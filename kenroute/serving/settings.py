"""How the server is run, and who may call it."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass

from kenroute.errors import InputError

KEY_VARIABLE = "KENROUTE_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    key_digest: str | None = None  # the key itself is not kept, so that it never travels to a cluster
    max_body_bytes: int = 10 * 2**20
    max_queue: int = 256  # requests under way or waiting
    drain_seconds: int = 25  # within the 30 s that Kubernetes allows by default
    keep_alive_seconds: float = 5.0
    upload_seconds: float = 60.0

    def accepts(self, headers: Mapping[str, str]) -> bool:
        """OpenAI's clients send the key as a bearer token, and Anthropic's in x-api-key."""
        if self.key_digest is None:
            return True
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return any(hmac.compare_digest(digest_of(key.strip()), self.key_digest) for key in keys)


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def key_digest(host: str, *, on_cluster: bool = False) -> str | None:
    """The digest of the environment's key. Raises if there is none and other machines could call."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds a line break or a character that is not ASCII; set it to the key alone")
    if not key and on_cluster:
        raise InputError(f"a running Ray cluster may listen on any address, so it needs a key; set {KEY_VARIABLE}")
    if not key and not _is_loopback(host):
        raise InputError(f"other machines can reach '{host}', so it needs a key; set {KEY_VARIABLE}, or drop --host")
    return digest_of(key) if key else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
