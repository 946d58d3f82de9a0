"""What `tune` hands to `record`: the candidates as a policy, the baseline, and how answers are graded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kenroute.cascades.costs import unpriced
from kenroute.errors import InputError
from kenroute.evaluation.runs.grades import PAIRWISE
from kenroute.evaluation.runs.prices import no_price
from kenroute.evaluation.sources.questions.outcomes import UNNAMED
from kenroute.evaluation.tuning.pools import NO_URL, Pool
from kenroute.models.prices import Price
from kenroute.models.providers import is_same_model, label_of
from kenroute.policies.schema import Policy
from kenroute.records import Json, without
from kenroute.telling import Note

_NUMBER = re.compile(r"-?[\d,]*\.?\d+")


@dataclass
class Setup:
    policy: Json
    names: dict[str, set[str]]  # by route: the names under which a log may hold its answers
    baseline: str | None
    judge: str | None
    prices: dict[str, Price]  # those that overrule the log's costs

    def outcome(self, row: Json, route: str) -> Json | None:
        """A route keeps its name when it is given another model, so the model must match too."""
        key = next(one["model"] for one in self.policy["routes"] if one["name"] == route)
        entry = self.policy["models"][key]
        model = entry.get("name") or entry.get("hf") or entry.get("gguf") or key
        for name, found in row.get("outcomes", {}).items():
            if name in self.names[route] and is_same_model(found.get("model") or model, model):
                return found
        return None


def from_models(
    pool: Pool,
    models: Sequence[str],
    left_out: Sequence[str],
    url: str | None,
    api_key_env: str | None,
    prices: Mapping[str, Price],
    baseline: str | None,
    judge: str | None,
) -> Setup:
    pool.add_logged(left_out)
    base = pool.candidates[0] if len(pool.candidates) == 1 else None
    for name in models:
        pool.add(name)
    if baseline:
        base = pool.add(baseline)
    if len(pool.candidates) < 2:
        held = f"only {pool.candidates[0]}" if pool.candidates else "no model"
        raise InputError(f"the rows name {held}; add models to compare with --model, such as --model gpt-5.6-luna")
    judge = judge and pool.add(judge, as_candidate=False)
    if url:
        pool.use_gateway(url, api_key_env)
    pool.drop_shut_down(prices, [base, judge])
    pool.check_servers(judge)
    taken = pool.set_prices(prices)
    policy = pool.policy()
    names = {label_of(name): {name} for name in pool.candidates}
    names = {route["name"]: names[route["name"]] for route in policy["routes"]}  # cheapest first
    return Setup(policy, names, base and label_of(base), judge and label_of(judge), taken)


def from_policy(
    pool: Pool, given: Policy, prices: Mapping[str, Price], baseline: str | None, judge: str | None
) -> Setup:
    policy = without(given.to_dict(), ["certificate"])
    spellings = {key: {key, spec.model_name or key} for key, spec in given.models.items()}
    names = {route.name: {route.name} | spellings[route.model] for route in given.answering}
    logged = [route for route in names if names[route] & pool.logged.keys()]
    base = logged[0] if len(logged) == 1 else None
    if baseline:
        spelt = pool.known(baseline, set().union(*names.values()), "baseline")
        base = spelt if spelt in names else next(route for route in names if spelt in names[route])
    if judge:
        judge = next((key for key in spellings if judge in spellings[key]), judge)
    if judge and judge not in spellings:
        judge = pool.add(judge, as_candidate=False)
        pool.check_servers(judge)
        pool.set_prices(prices)
        policy["models"][label_of(judge)], judge = pool.models[judge], label_of(judge)
    taken = {key: prices[name] for key in spellings for name in sorted(spellings[key]) if name in prices}
    for key, price in taken.items():
        policy["models"][key]["price"] = price.model_dump(exclude_none=True)
    return Setup(policy, names, base, judge, taken)


def check_prices(rows: Sequence[Json], setup: Setup, policy: Policy) -> None:
    """The sweep would refuse such a model, but only after the others' answers were paid for."""
    for route in policy.answering:
        logged = (setup.outcome(row, route.name) or {} for row in rows)
        if unpriced(policy, route.model) and not all(outcome.get("cost") for outcome in logged):
            raise no_price(route.model)


def grading_for(rows: Sequence[Json], setup: Setup, grader: str | None, note: Note) -> Json:
    """By logged grades and gold answers if most rows have them, and otherwise against the baseline's answers."""
    if grader and setup.judge:
        raise InputError("a judge takes the place of the grader; give one of the two")
    waiting = [row for row in rows if not all("correct" in (setup.outcome(row, r) or ()) for r in setup.names)]
    golds = [row["answers"] for row in waiting if row["answers"]]
    if len(waiting) - len(golds) > len(rows) / 2:
        held = {route: sum(setup.outcome(row, route) is not None for row in rows) for route in setup.names}
        reference = setup.baseline or max(reversed(held), key=lambda route: held[route])
        how = f"{setup.judge} judges each answer beside" if setup.judge else "each answer's words are matched with"
        note(f"grading: there are no gold answers, so {how} that of {reference}")
        return {
            "reference": reference,
            "judge": setup.judge,
            "grader": PAIRWISE if setup.judge else grader or "contains",
        }
    if setup.judge:
        grader = PAIRWISE if any(UNNAMED in row["outcomes"] for row in rows) else "judge"
    elif not grader:  # a worked sum holds many numbers, and `contains` would take any of them
        grader = "number" if golds and all(_NUMBER.fullmatch(one) for gold in golds for one in gold) else "contains"
    ways = []
    if any("correct" in outcome for row in rows for outcome in row["outcomes"].values()):
        ways.append("by the log's own grades")
    if golds:
        ways.append(f"against the gold answers, by {setup.judge or repr(grader)}")
    note(f"grading: {', and where it has none '.join(ways)}")
    return {"reference": False, "judge": setup.judge, "grader": grader}


def describe(rows: Sequence[Json], setup: Setup, note: Note) -> None:
    """Say where prompts will go before any is sent."""
    routes = {route["name"]: route["model"] for route in setup.policy["routes"] if route["name"] in setup.names}
    for name, model in (routes | ({f"the judge, {setup.judge}": setup.judge} if setup.judge else {})).items():
        held = sum(setup.outcome(row, name) is not None for row in rows) if name in routes else 0
        entry = setup.policy["models"][model]
        if held < len(rows) and entry.get("url") != NO_URL:
            logged = f"{held:,} of {len(rows):,} answers are in the log; the rest come" if held else "answers come"
            note(f"{name}: {logged} from {entry.get('url', 'this machine')}")
