"""How a policy describes a model behind a URL."""

import re
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from kenroute.capabilities import Capability
from kenroute.messages.queries import RESERVED_FIELDS
from kenroute.models.prices import Price, listed_price
from kenroute.models.specs import ModelSpec
from kenroute.options import FreeForm
from kenroute.records import Json

_SECRET = re.compile(r"(.*[-_])?((api|access|auth)?key|token|secret|password|authorization|auth|sig|code)", re.I)
_KEY_FIELDS = {"key", "apikey", "api_key", "api-key", "token", "authorization", "password", "secret"}
_USE_ENV = "put the key in an environment variable and give that variable's name as api_key_env"


class RemoteSpec(ModelSpec):
    model_config = ConfigDict(hide_input_in_errors=True)  # a refused value may be a key
    key = "url"

    url: str
    name: str = Field(min_length=1)
    api_key_env: str | None = None
    api: Literal["chat", "responses", "messages"] | None = (
        None  # None: by the host, or chat until the server says otherwise
    )
    headers: dict[str, str] = {}
    timeout_seconds: float | None = Field(None, gt=0)  # of silence
    retries: int = Field(2, ge=0, le=10)
    cooldown_seconds: float = Field(30, ge=0)
    concurrency: int = Field(32, ge=1, le=1024)
    tools: bool = True
    images: bool = True  # and any other content that is not text
    context_tokens: int | None = Field(None, gt=0)
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    thinking_tokens: int = Field(0, ge=0, le=1_000_000)  # added to a token limit, since thinking counts against it
    omit: tuple[str, ...] = ()
    extra_body: FreeForm = {}

    @property
    def gives(self) -> frozenset[Capability]:
        gives = {Capability.LOGPROBS, Capability.TOP_K}
        if self.tools:
            gives.add(Capability.TOOLS)
        if self.images:
            gives.add(Capability.IMAGES)
        return frozenset(gives)

    @property
    def model_name(self) -> str:
        return self.name

    @property
    def rates(self) -> Price | None:
        return self.price or listed_price(self.name, self.url)

    @model_validator(mode="before")
    @classmethod
    def _no_key(cls, given: Any) -> Any:
        if isinstance(given, dict) and (found := [key for key in given if str(key).lower() in _KEY_FIELDS]):
            raise ValueError(f"'{found[0]}' would keep a key in the policy; {_USE_ENV}")
        return given

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        url = url.strip()
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"[\x00-\x20\x7f]", url):
            raise ValueError("give the server's base URL, such as http://localhost:11434/v1")
        if "@" in parts.netloc or any(_SECRET.fullmatch(name) for name, _ in parse_qsl(parts.query)):
            raise ValueError(f"the URL holds credentials; {_USE_ENV}")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is None:
            return None
        # Some keys are valid identifiers. Unlike names, they hold a long run that mixes in digits or both cases.
        runs = re.findall(r"[A-Za-z0-9]{20,}", name)
        random = any(not run.isalpha() or not (run.isupper() or run.islower()) for run in runs)
        if random or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"this is not the name of a variable, such as LARGE_KEY; {_USE_ENV}")
        return name

    @field_validator("headers")
    @classmethod
    def _plain_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        if secret := next(filter(_SECRET.fullmatch, headers), None):
            raise ValueError(f"'{secret}' would keep a key in the policy; {_USE_ENV}")
        if not all(re.fullmatch(r"[\w-]+: [ -~]*", f"{name}: {value}", re.A) for name, value in headers.items()):
            raise ValueError("give each header a name and one line of ASCII")
        return {name.lower(): value for name, value in headers.items()}

    @field_validator("omit")
    @classmethod
    def _omittable(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if needed := [name for name in names if name in RESERVED_FIELDS]:
            raise ValueError(f"'{needed[0]}' cannot be left out, since the reply or the spend caps rest on it")
        return names

    @field_validator("extra_body")
    @classmethod
    def _extra_fields(cls, body: Json) -> Json:
        cls._no_key(body)  # type: ignore[operator]
        if taken := sorted(body.keys() & RESERVED_FIELDS):
            raise ValueError(f"kenroute sets '{taken[0]}' itself; remove it from extra_body")
        return body
