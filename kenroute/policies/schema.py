"""The policy: its keys, and what follows from them."""

import operator
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from kenroute.capabilities import Capability
from kenroute.errors import suggest
from kenroute.models.registry import SPECS
from kenroute.models.specs import ModelSpec
from kenroute.options import Options, PolicyPath
from kenroute.policies.certificate import Certificate
from kenroute.policies.conditions import Condition
from kenroute.policies.operations import Operations
from kenroute.records import Action, Json
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Calibrated, Key
from kenroute.signals.templates import Example, QueryTemplate, holding
from kenroute.storage import digest

FORMAT_VERSION = 2
_FILES = {"gate": "profile", "limits": "ledger", "operations": "log"}


def _kind(spec: Any) -> str:
    keys = spec if isinstance(spec, dict) else getattr(spec, "__dict__", {})
    return next((f"<{kind.key}>" for kind in SPECS if kind.key in keys), "<>")


Name = Annotated[str, Field(pattern=r"^[^@\s]([^@\n]{0,78}[^@\s])?$")]
if TYPE_CHECKING:
    AnySpec = ModelSpec
else:
    _TAGGED = [Annotated[kind, Tag(f"<{kind.key}>")] for kind in (*SPECS, ModelSpec)]
    AnySpec = Annotated[reduce(operator.or_, _TAGGED), Discriminator(_kind)]


class RetrieverSpec(Options):
    index: PolicyPath | None = None  # None: the documents come at run time
    top_k: int = Field(default=3, ge=1, le=1000)
    read_tokens: int | None = Field(default=None, ge=1, le=1_000_000)  # the hits grow into their surroundings


class Gate(Options):
    model: str | None = None  # the first route's, if left out
    layout: Literal["paper", "shared"] = "paper"
    profile: PolicyPath | None = None
    cost_weight: float = Field(default=0.0, ge=0)
    may_abstain: bool = True  # whether abstaining, which scores 0, is among the rivals of an `advantage`


class AnswerExample(Example):
    passage: str | None = None  # shown with the example on routes that retrieve


class GenerationSpec(Options):
    system: str | None = None
    examples: tuple[AnswerExample, ...] = ()
    with_passages: Annotated[QueryTemplate, holding("{passages}")] = "{passages}\n\nQuestion: {query}"
    max_tokens: int | None = Field(default=256, ge=1, le=1_000_000)  # None leaves these two to the model
    temperature: float | None = Field(default=0.0, ge=0, le=100)
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ()


class Route(Options):
    name: Name
    model: str = ""  # none where it abstains
    abstain: bool = False  # where its `when` holds, the walk ends with no answer
    retriever: str | None = None
    second_opinions: tuple[str, ...] = Field(default=(), max_length=8)  # models, asked at the same time
    when: Condition = Condition()
    verify: Condition = Condition()
    verify_after: int | None = Field(default=None, ge=1, le=1_000_000)  # tokens
    verified_if: Condition = Condition()  # stricter than `verify`: an answer that misses it is served, unverified
    never_verified: bool = False  # for a check that is worth having, but does not make an answer safe
    if_rejected: Literal["next", "verified", "abstain"] = (
        "next"  # verified: this model may then give only such an answer
    )
    stream: bool = False  # even a tool call or JSON goes out as it is written, and so cannot give way if it is broken
    generation: GenerationSpec | None = None  # the keys given here replace the policy's

    @property
    def conditions(self) -> dict[str, Condition]:
        return {"when": self.when, "verify": self.verify, "verified_if": self.verified_if}

    @property
    def can_verify(self) -> bool:
        return bool(self.verify or self.verified_if) and not self.never_verified

    @property
    def signal_names(self) -> list[str]:
        return [name for condition in self.conditions.values() for name in condition.names()]


class Abstain(Options):
    message: str = Field(default="I don't know.", min_length=1)


class Caveat(Options):
    """Lines that are added to a local model's text, since a chain reads nothing else."""

    when: Condition = Condition()  # a reply that its route does not check gets `unverified` only where this holds
    unverified: str = "I could not verify this, so it may be wrong or out of date."
    from_memory: str = "This is from memory, and not from your documents."

    @property
    def endings(self) -> dict[str, str]:
        return {name: f"\n\n({text})" if text else "" for name, text in self if isinstance(text, str)}


class Limits(Options):
    deadline_seconds: float | None = Field(default=None, gt=0)
    max_cost_per_request: float | None = Field(default=None, ge=0)
    max_cost_per_period: float | None = Field(default=None, ge=0)
    period: Literal["hour", "day", "month"] = "day"
    ledger: PolicyPath | None = None


class Policy(Options):
    version: int = FORMAT_VERSION
    cost_unit: Literal["tflop", "usd"] = "tflop"
    models: dict[Name, AnySpec] = Field(min_length=1)
    retrievers: dict[Name, RetrieverSpec] = {}
    gate: Gate = Gate()
    signals: dict[str, Json] = {}
    generation: GenerationSpec = GenerationSpec()
    routes: tuple[Route, ...] = Field(min_length=1, max_length=64)
    abstain: Abstain = Abstain()
    caveat: Caveat | None = None
    limits: Limits = Limits()
    operations: Operations = Operations()
    certificate: Certificate | None = None

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError("this release reads policy version 1 and 2; for a newer one, upgrade kenroute")
        return version

    @model_validator(mode="before")
    @classmethod
    def _dollars_by_default(cls, given: Any) -> Any:
        """Where some model is paid for. A file with no version that gives such a model's size counts in TFLOP."""
        if not isinstance(given, dict) or str(given.get("version")) == "1" or not isinstance(given.get("models"), dict):
            return given
        free = [f"<{kind.key}>" for kind in SPECS if kind.in_process]
        paid = [spec for spec in given["models"].values() if _kind(spec) not in free]
        if not paid:
            return given
        is_sized = "version" not in given and any(isinstance(spec, dict) and "parameters" in spec for spec in paid)
        return {"cost_unit": "tflop" if is_sized else "usd", **given}

    @property
    def gate_model(self) -> str:
        return self.gate.model or self.answering[0].model

    @property
    def gate_gives_states(self) -> bool:
        return self.gives(self.gate_model, Capability.STATES)

    def route(self, name: str | None) -> Route:
        return next(route for route in self.all_routes if route.name == name)

    def model_of(self, route: str | None) -> str:
        return self.route(route).model

    @cached_property
    def answering(self) -> tuple[Route, ...]:
        """The routes that have a model."""
        return tuple(route for route in self.routes if not route.abstain)

    def is_final(self, route: Route) -> bool:
        """Whether no other route steps in for a broken draft of this one."""
        return route.stream or route.name == self.answering[-1].name

    def why_not_answering(self, name: str) -> str:
        """The complaint about a name that is none of `answering`."""
        hint = suggest(name, [route.name for route in self.answering])
        if any(route.name == name for route in self.routes):
            return f"route '{name}' abstains, so it has no answer to give; {hint}"
        return f"unknown route '{name}'; {hint}"

    @cached_property
    def all_routes(self) -> tuple[Route, ...]:
        """The answering routes, and then one for each second opinion that none of them gives."""
        routes = list(self.answering)
        for route in self.routes:
            for model in route.second_opinions:
                if self.twin(route, model, routes) is None:
                    name = model if all(other.name != model for other in routes) else f"{model} for {route.name}"
                    keys = route.model_dump(include={"retriever", "generation"}, exclude_unset=True)
                    routes.append(Route.model_validate({"name": name[:80].strip(), "model": model, **keys}))
        return tuple(routes)

    def twin(self, route: Route, model: str, among: Sequence[Route]) -> Route | None:
        """The first of these routes on which `model` gets this route's prompt and gives a whole answer."""
        prompt = self.generation_of(route.changed(model=model)).model_dump()
        alike = (r for r in among if r.model == model and r.retriever == route.retriever and not r.verify_after)
        return next((other for other in alike if self.generation_of(other).model_dump() == prompt), None)

    def opinions(self, route: Route) -> tuple[Route, ...]:
        """The routes whose answers are this route's second opinions. With no `verify`, nothing would read them."""
        if not (route.second_opinions and route.verify):
            return ()
        if route.name not in self._opinions:
            twins = (self.twin(route, model, self.all_routes) for model in route.second_opinions)
            self._opinions[route.name] = tuple(twin for twin in twins if twin)
        return self._opinions[route.name]

    @cached_property
    def _opinions(self) -> dict[str, tuple[Route, ...]]:
        return {}

    def in_process(self, model: str) -> bool:
        return self.models[model].in_process

    def gives(self, model: str, capability: Capability) -> bool:
        return capability in self.models[model].gives

    def action(self, route: Route) -> Action:
        if route.abstain:
            return "abstain"
        if route.retriever:
            return "retrieve"
        return "answer" if route.model == self.gate_model else "escalate"

    def generation_of(self, route: Route | None) -> GenerationSpec:
        if route is None:
            return self.generation
        update: Json = {}
        if not self.in_process(route.model):  # it gets no defaults of ours
            update = dict.fromkeys({"max_tokens", "temperature"} - self.generation.model_fields_set)
        if route.generation:
            update |= {key: getattr(route.generation, key) for key in route.generation.model_fields_set}
        return self.generation.changed(**update) if update else self.generation

    def options(self, signal: str) -> Any:
        """A signal's options, typed by its own class."""
        if signal not in self._options:
            self._options[signal] = REGISTRY[signal].options.model_validate(self.signals.get(signal, {}))
        return self._options[signal]

    @cached_property
    def _options(self) -> dict[str, Options]:
        return {}

    def key(self, name: str, route: Route) -> Key:
        """Which reading a route means by a signal's name."""
        signal = REGISTRY[name]
        if isinstance(signal, Calibrated):
            return Key(name, route.name if signal.per_route else None)
        if signal.needs.source == "retrieval":
            return Key(name, route.retriever or next(iter(self.retrievers)))
        return Key(name, route.name if signal.stage == "verify" else None)

    def changed(self, **keys: Any) -> "Policy":
        """Made anew, since a copy would keep what was worked out from the old keys."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return Policy.model_construct(**(given | keys))

    def to_dict(self) -> Json:
        """The keys that were set, as plain values that load again. Paths are absolute."""
        plain = self.model_dump(mode="json", exclude_unset=True)
        plain["version"] = self.version
        return {name: plain[name] for name in Policy.model_fields if name in plain}

    @cached_property
    def hash(self) -> str:
        """Identifies what decides a result. Where the index and profile lie, and how it is operated, do not count."""
        plain = self.to_dict()
        for name in ("operations", "certificate"):
            plain.pop(name, None)
        for block, name in paths_in(plain):
            del block[name]
        return digest(plain)


def paths_in(plain: Json) -> list[tuple[Json, str]]:
    """The (block, key) of each file that a policy's plain form names."""
    places = [(plain.get(block, {}), key) for block, key in _FILES.items()]
    places += [(retriever, "index") for retriever in plain.get("retrievers", {}).values()]
    return [(block, key) for block, key in places if block.get(key)]
