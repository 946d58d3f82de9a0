"""What the rest of a recording will cost, the bound that the user sets on it, and how many rows that allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from kenroute.cascades.costs import price, unpriced
from kenroute.cascades.spending.budget import Budget
from kenroute.errors import InputError
from kenroute.evaluation.runs.recorder import BATCH, Recorder
from kenroute.evaluation.runs.run import RunRow
from kenroute.measures.answers import prompt_for, refusal
from kenroute.measures.case import Case, Spend
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Prompt
from kenroute.models.remote.tokens import BYTES_PER_TOKEN, measure
from kenroute.policies.schema import Policy, Route
from kenroute.records import Usage
from kenroute.telling import Note

Confirm = Callable[[float], bool]
MARGIN = 0.5  # of an accepted estimate, which may be spent on top of it
_SAMPLE = 32  # rows from which the spend is estimated
USUAL_ANSWER = 1000  # tokens, where neither the policy nor the log says
_VERDICT_TOKENS = 200
_PASSAGE_TOKENS = 256  # the most that the default embedder's chunks hold
_SPARE_TOKENS = 1024  # for a provider's own preamble, and for an answer
_INSTRUCTION_TOKENS = 200  # of a judge's or a probe's prompt


@dataclass
class Estimate:
    cost: float = 0.0  # in the policy's unit
    one_call: float = 0.0  # what the dearest call may have to reserve
    models: set[str] = field(default_factory=set)  # those that are still to be called
    line: str = ""  # says what the cost is made of


def check_budget(budget: float | None) -> None:
    if budget is not None and not 0 <= budget < math.inf:
        raise InputError(f"budget is {budget:g}; give an amount of 0 or more")


def allowed(
    policy: Policy, needed: Estimate, budget: float | None, confirm: Confirm | None, note: Note, within: Budget | None
) -> Budget:
    """Paid work is capped by what the user gave or accepted, and by the policy's own limits or else `within`."""
    unit = policy.cost_unit
    for model in sorted(needed.models):
        if unpriced(policy, model):
            raise InputError(
                f"model '{model}' has no price, so no budget could hold; give it one, with zeros if it is free"
            )
    if not any(policy.models[model].billed for model in needed.models):
        return Budget(per_period=budget, period=None, unit=unit)
    cost = f"about {needed.cost:.3g} {unit}"
    if budget is None and confirm is None:
        raise InputError(f"nothing was spent. This would cost {cost}; say the most that it may spend, with --budget")
    if budget is None:
        # A call is sent only if its worst case fits, so the margin of a small job must hold one.
        budget = needed.cost + max(MARGIN * needed.cost, needed.one_call)
        note(f"it will stop at {budget:.3g} {unit}: the estimate, and {MARGIN:.0%} more or else room for one call")
    if confirm and not confirm(needed.cost):
        raise InputError("nothing was spent. To spend less, give --budget or --limit")
    return Budget(per_period=budget, period=None, unit=unit, within=within or Budget.of(policy))


def estimate(recorder: Recorder, rows: Sequence[RunRow]) -> Estimate:
    """An answer counts as long as the policy's limit, or with none as the answers that the run holds."""
    run, bench, policy = recorder.run, recorder.bench, recorder.run.policy
    found, counts, is_bounded = Estimate(), {}, True
    lengths = _usual_lengths(recorder, rows)
    length = max(lengths.values(), default=USUAL_ANSWER)
    for name in recorder.routes:
        route, todo = policy.route(name), recorder.unanswered(rows, name)
        # Every row is tested for a billed model, since a sample could miss the only ones that it takes.
        tested = todo if not policy.in_process(route.model) else _sample(todo)
        taken = [row for row in tested if not refusal(bench, route, Case(row.parsed()))]
        if taken:
            counts[name] = len(todo) * len(taken) // len(tested)
            usual = lengths.get(name, length)
            costs = [answer_cost(bench, route, row, usual, _cached_share(row)) for row in _sample(taken)]
            found.cost += float(np.mean(costs)) * counts[name]
            found.models.add(route.model)
            is_bounded &= policy.generation_of(route).max_tokens is not None
    work = ["answers to generate: " + ", ".join(f"{n:,} by {route}" for route, n in counts.items())] if counts else []
    others = (
        ("the gate", policy.gate_model, _probes(recorder, rows)),
        ("the judge", run.grading.judge, _judgements(recorder, rows, length)),
    )
    for who, model, calls in others:
        if model and calls:
            found.cost += sum(price(policy, Spend(model, call), bench) for call in calls)
            found.models.add(model)
            work.append(f"up to {len(calls):,} calls to {who}")
    if billed := [model for model in found.models if not policy.in_process(model)]:
        longest = max(rows, key=lambda row: len(str(row.messages)))
        worst = Usage(BYTES_PER_TOKEN * _prompt_tokens(longest) + _SPARE_TOKENS, _SPARE_TOKENS)
        found.one_call = max(price(policy, Spend(model, worst), bench) for model in billed)
    amount = f"about {found.cost:.3g} {policy.cost_unit}"
    amount = f"up to {amount}" if is_bounded else f"{amount}, at up to {length:,} tokens an answer"
    found.line = "; ".join([f"{len(rows):,} rows", *([*work, amount] if work else ["no answer is left to generate"])])
    return found


def answer_cost(bench: Workbench, route: Route, row: RunRow, length: int, cached_share: float = 0.0) -> float:
    """A generous guess: full passages, and the longest answer, or `length` tokens where the policy sets no limit."""
    prompt = prompt_for(bench, route, Case(row.parsed()))
    tokens = measure(prompt).tokens
    if route.retriever:
        retriever = bench.policy.retrievers[route.retriever]
        tokens += max(retriever.top_k * _PASSAGE_TOKENS, retriever.read_tokens or 0)
    limit = prompt.settings.max_tokens or length
    written = min(limit, length) if "max_tokens" in row.settings else limit  # an application's limit is seldom reached
    usage = Usage(tokens, written, cached_tokens=int(cached_share * tokens))
    return price(bench.policy, Spend(route.model, usage), bench)


def _cached_share(row: RunRow) -> float:
    logged = [one for one in row.outcomes.values() if one.get("input_tokens")]
    return max(((one.get("cached_tokens") or 0) / one["input_tokens"] for one in logged), default=0.0)


def batch_size(left: float, spent: float, bought: int) -> int:
    """In conversations: about half as many as the money left will finish, so that little goes to half-done ones."""
    if not bought:
        return 1
    return int(np.clip(left / (spent / bought) / 2, 1, min(BATCH, 4 * bought))) if spent else BATCH


def _usual_lengths(recorder: Recorder, rows: Sequence[RunRow]) -> dict[str, int]:
    """By route, since one that reasons writes many times what the others do."""
    run, lengths = recorder.run, {}
    for route in run.policy.all_routes:
        drafts = filter(None, (run.draft(row, route.name) for row in rows))
        if counts := list(islice(filter(None, (draft.usage.output_tokens for draft in drafts)), 1000)):
            lengths[route.name] = round(float(np.mean(counts)))
    return lengths


def _sample(rows: Sequence[RunRow]) -> Sequence[RunRow]:
    return rows[:: max(1, len(rows) // _SAMPLE)]


def _prompt_tokens(row: RunRow) -> int:
    query = row.parsed()
    return measure(Prompt(query.messages, query.settings)).tokens + _INSTRUCTION_TOKENS


def _probes(recorder: Recorder, rows: Sequence[RunRow]) -> list[Usage]:
    """The calls to a billed gate that are still to make."""
    policy = recorder.run.policy
    if policy.in_process(policy.gate_model):
        return []
    distinct = {row.query: row for row in rows}.values()
    return [Usage(_prompt_tokens(row), 1) for row in distinct for _ in recorder.unprobed(row)]


def _judgements(recorder: Recorder, rows: Sequence[RunRow], length: int) -> list[Usage]:
    """The judge's calls that are still to make. It also grades the answers to the run's earlier files."""
    run, calls = recorder.run, []
    if not run.grading.judge:
        return []
    shown = 2 if run.grading.grader == "pairwise" else 1  # answers
    orders = 1 if run.grading.counts_wins else shown
    routes = [route.name for route in run.policy.all_routes if route.name != run.grading.reference]
    asked = {row.key for row in rows}
    for row in run.rows:
        for route in routes:
            draft = run.draft(row, route)
            has_answer = not draft.error if draft else row.key in asked and route in recorder.routes
            if has_answer and row.has_text(route) and run.grade(row, route) is None:
                calls += [Usage(_prompt_tokens(row) + shown * length, _VERDICT_TOKENS)] * orders
    return calls
