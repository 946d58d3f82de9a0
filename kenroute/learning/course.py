"""What a server learns over: the candidates, the baseline, the judge and the target."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from kenroute.cascades.costs import unpriced
from kenroute.default.escalating import LARGE, large_entry
from kenroute.errors import InputError
from kenroute.evaluation.edits import Edits
from kenroute.evaluation.runs.prices import no_price
from kenroute.evaluation.tuning.pools import NO_URL, Pool
from kenroute.evaluation.tuning.setups import Setup, from_models, from_policy
from kenroute.measures.workbench import Stock, Workbench
from kenroute.models.prices import Price
from kenroute.models.providers import FORMS
from kenroute.policies.loading import load_policy, parse_policy
from kenroute.policies.schema import Policy
from kenroute.records import Json, without
from kenroute.storage import digest
from kenroute.telling import Note

LEARNT_KEYS = ("gate", "signals", "routes", "caveat")  # the rest of a policy stays the user's to say


@dataclass(frozen=True)
class Course:
    candidates: Policy
    baseline: str  # a route
    judge: str | None  # a model
    budget: float  # dollars a day
    target: Json  # `tune`'s options
    is_pool: bool  # the routes are plain models, of which a hopeless one may be dropped

    @property
    def baseline_model(self) -> str:
        return self.candidates.model_of(self.baseline)

    def serving(self, learnt: Json | None, folder: Path) -> Policy:
        """The baseline alone, or these routes on today's models and limits."""
        if learnt is None:
            route = self.candidates.route(self.baseline)
            kept = route.model_dump(
                mode="json", include={"name", "model", "retriever", "generation"}, exclude_unset=True
            )
            learnt = {"routes": [kept]}
        plain = without(self.candidates.to_dict(), LEARNT_KEYS) | {k: learnt[k] for k in LEARNT_KEYS if k in learnt}
        return parse_policy(plain, folder, "the learnt policy")

    def teaching(self) -> Policy:
        """The policy whose audits compare an answer with the baseline's."""
        plain = self.serving(None, Path.cwd()).to_dict()
        plain["operations"] = {"audit": {"share": 0}, "judge": self.judge, "grader": self.candidates.operations.grader}
        return parse_policy(plain, Path.cwd(), "the baseline")

    def fingerprints(self) -> dict[str, str]:
        """By route: what decides its answers."""
        policy, found = self.candidates, {}
        for route in policy.all_routes:
            spec = policy.models[route.model].model_dump(mode="json", include={"name", "hf", "gguf", "extra_body"})
            found[route.name] = digest([route.model, spec, route.retriever, policy.generation_of(route).model_dump()])
        return found

    def has_changed(self, before: Mapping[str, str]) -> bool:
        """Whether a route that is still here had another fingerprint."""
        prints = self.fingerprints()
        return any(prints.get(name, old) != old for name, old in before.items())

    def receivers(self) -> dict[str, list[str]]:
        """By host: the models there that get prompts."""
        policy, hosts = self.candidates, dict[str, list[str]]()
        for model in dict.fromkeys([*(route.model for route in policy.all_routes), self.judge or self.baseline_model]):
            url = getattr(policy.models[model], "url", None)
            host = urlsplit(url).netloc.rpartition("@")[2] if url else "this machine"
            hosts.setdefault(host, []).append(policy.models[model].model_name or model)
        return hosts


def of_models(
    baseline: str,
    models: Sequence[str],
    judge: str | None,
    url: str | None,
    api_key_env: str | None,
    prices: Mapping[str, Price],
    note: Note,
) -> Setup:
    return from_models(Pool([], note, Edits()), models, (), url, api_key_env, prices, baseline, judge)


def of_policy(
    policy: Policy, baseline: str | None, judge: str | None, prices: Mapping[str, Price], note: Note
) -> Setup:
    baseline = baseline or policy.answering[-1].name
    return from_policy(Pool([], note, Edits()), policy, prices, baseline, judge or policy.operations.judge)


def local_then_large(local: str | None, large: str, prices: Mapping[str, Price]) -> Policy:
    """The default's model and prompt, on one route. Its heads and thresholds are what will be learnt."""
    plain = without(load_policy(None).to_dict(), ["retrievers"])
    [small] = plain["models"]
    del plain["gate"]["profile"]
    if local is not None:
        from kenroute.default.local import local_entry

        plain["models"][small] = local_entry(local)
        del plain["signals"]["internal_confidence"]["centre"]
    plain["models"][LARGE] = large_entry(large, prices)
    plain["routes"] = [
        {"name": "local", "model": small, "verify": {"answer_confidence": {"at_least": 0.8}}},
        {"name": LARGE, "model": LARGE, "generation": {"system": None, "max_tokens": None, "temperature": None}},
    ]
    plain |= {"caveat": {}, "cost_unit": "usd"}
    return parse_policy(plain, Path.cwd(), "the models", needs_profile=False)


def checked_course(setup: Setup, budget: float, target: Json, *, is_pool: bool) -> Course:
    """A mistake is said now, and not at the first tuning."""
    policy = parse_policy(setup.policy, Path.cwd(), "the models", needs_profile=False)
    if policy.cost_unit != "usd":
        raise InputError("learning counts in dollars; set `cost_unit: usd` in the policy")
    if policy.operations.shadow or policy.operations.audit:
        raise InputError("--learn compares with the baseline itself; remove operations.shadow and operations.audit")
    if len(policy.answering) < 2:
        raise InputError("there is only one route, and so nothing to choose; add a cheaper one")
    assert setup.baseline
    with closing(Stock()) as stock:
        for model in {route.model for route in policy.all_routes} | {setup.judge or policy.gate_model}:
            if unpriced(policy, model):
                raise no_price(model)
            if getattr(policy.models[model], "url", None) == NO_URL:
                raise InputError(f"the provider of {model} is not known. {FORMS}. For a gateway, give --url")
            if not policy.in_process(model):
                Workbench(policy, stock).backend(model).load()  # checks its key, and sends nothing
    return Course(policy, setup.baseline, setup.judge, budget, target, is_pool)
