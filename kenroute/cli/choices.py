"""The options of `serve` that say what is served. They are read at the start, and again at each reload."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kenroute.cli import answering
from kenroute.cli.sweep import NO_TARGET
from kenroute.cli.terminal.console import note
from kenroute.errors import InputError
from kenroute.records import Json

if TYPE_CHECKING:
    from kenroute.learning.course import Course
    from kenroute.policies.schema import Policy

_EXAMPLE = "--baseline STRONG --model CHEAP --learn DIR --budget USD"


@dataclass(frozen=True)
class Choices:
    policy: str | None
    docs: list[Path] | None
    local: str | None
    escalate_to: str | None
    prices: Path | None
    baseline: str | None
    model: list[str] | None
    judge: str | None
    url: str | None
    api_key_env: str | None
    budget: float | None
    target: Json

    def check(self, *, learns: bool) -> None:
        if not learns:
            given = [name for name in ("baseline", "model", "judge", "url", "api_key_env") if getattr(self, name)]
            given += ["budget"] * (self.budget is not None)
            given += [name for name, value in self.target.items() if value != NO_TARGET[name]]
            if given:
                raise InputError(f"--{given[0].replace('_', '-')} is for learning; give {_EXAMPLE}")
            return
        if self.budget is None or not 0 <= self.budget < math.inf:
            raise InputError("learning makes paid calls of its own; give the most for a day in dollars, as --budget 5")
        if self.docs:
            raise InputError("--learn does not take --docs; give it a --policy whose retriever has an `index`")
        if sum(map(bool, (self.policy, self.model, self.escalate_to))) != 1:
            raise InputError(f"--learn chooses among one of --model, --policy and --escalate-to, as in {_EXAMPLE}")
        if self.model and not self.baseline:
            raise InputError("name the model that you use today, with --baseline. Callers get it until more is known")
        if self.escalate_to and self.baseline:
            raise InputError("the --escalate-to model is the baseline; leave out --baseline")
        if self.local and not self.escalate_to:
            raise InputError("with --learn, --local needs --escalate-to, whose answers teach it")
        if (self.url and not self.model) or (self.api_key_env and not self.url):
            raise InputError("--url is the gateway for --model, and --api-key-env names its key; leave out the rest")

    def read_policy(self, shares_cap: bool) -> "Policy":
        from kenroute.policies.loading import load_policy

        chosen = answering.chosen_policy(self.policy, self.local, [self.escalate_to], self.prices)
        if shares_cap and isinstance(chosen, str):
            chosen = load_policy(chosen, shares_cap=True)
        with answering.open_router(chosen, self.docs) as router:
            return router.policy

    def read_course(self, shares_cap: bool) -> "Course":
        from kenroute.evaluation.runs.prices import read_prices
        from kenroute.evaluation.search.targets import Target
        from kenroute.learning.course import checked_course, local_then_large, of_models, of_policy
        from kenroute.policies.loading import load_policy

        target = self.target
        bounds = (target[name] for name in ("min_accuracy", "max_cost", "escalate_share", "max_abstain", "max_error"))
        Target.parse(*bounds, target["delta"], target["keep_routes"], True, target["max_loss"])
        prices = read_prices(self.prices) if self.prices else {}
        if self.model and self.baseline:
            setup = of_models(self.baseline, self.model, self.judge, self.url, self.api_key_env, prices, note)
        elif self.escalate_to:
            policy = local_then_large(self.local, self.escalate_to, prices)
            judge = policy.answering[-1].model if self.judge == self.escalate_to else self.judge
            setup = of_policy(policy, None, judge, prices, note)
        else:
            policy = load_policy(self.policy, needs_profile=False, shares_cap=shares_cap)
            setup = of_policy(policy, self.baseline, self.judge, prices, note)
        return checked_course(setup, self.budget or 0.0, target, is_pool=bool(self.model))
