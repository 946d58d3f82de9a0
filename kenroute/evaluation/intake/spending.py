"""What the rest of a recording will cost, and how much of it a budget allows."""

from collections.abc import Sequence

import numpy as np

from kenroute.evaluation.runs.filling import BATCH, Recorder
from kenroute.evaluation.runs.run import RunRow
from kenroute.measures.case import Case
from kenroute.records import Usage

_SAMPLE = 32  # rows from which the spend is estimated
_USUAL_ANSWER = 1000  # tokens, where neither the policy nor the log says
_VERDICT_TOKENS = 200


def estimate(recorder: Recorder, rows: Sequence[RunRow]) -> tuple[float, str]:
    """The cost, and a line that explains it.

    An answer counts as long as the policy's limit, or with none as the answers that the run holds.
    """
    run, supplier = recorder.run, recorder.supplier
    counts, cost, is_bounded = {}, 0.0, True
    length = _usual_length(recorder, rows)
    for route in recorder.routes:
        todo = recorder.unanswered(rows, route)
        sample = [Case(row.parsed()) for row in todo[:: max(1, len(todo) // _SAMPLE)]]
        refusals = supplier.admit(route, sample) if sample else []
        if taken := [case for case, refusal in zip(sample, refusals, strict=True) if refusal is None]:
            counts[route] = len(todo)
            cost += sum(supplier.estimate(route, case, length) for case in taken) * len(todo) / len(sample)
            is_bounded &= run.policy.generation_of(run.policy.route(route)).max_tokens is not None
    work = ["answers to generate: " + ", ".join(f"{n:,} by {route}" for route, n in counts.items())] if counts else []
    if judge := run.grading.judge:
        calls, tokens = _judgements(recorder, rows, length)
        cost += supplier.price(judge, Usage(tokens // calls, _VERDICT_TOKENS)) * calls if calls else 0.0
        work += [f"up to {calls:,} calls to the judge"] if calls else []
    if not work:
        return 0.0, f"{len(rows):,} rows; no answer is left to generate"
    amount = f"about {cost:.3g} {run.policy.cost_unit}"
    amount = f"up to {amount}" if is_bounded else f"{amount}, at {length:,} tokens an answer"
    return cost, "; ".join([f"{len(rows):,} rows", *work, amount])


def batch_size(left: float, spent: float, rows_bought: int) -> int:
    """Under a budget: about half as many rows as the money left will finish, so that little goes to half-done rows."""
    if not rows_bought:
        return 1
    return int(np.clip(left / (spent / rows_bought) / 2, 1, min(BATCH, 4 * rows_bought))) if spent else BATCH


def _usual_length(recorder: Recorder, rows: Sequence[RunRow]) -> int:
    run, some = recorder.run, rows[:: max(1, len(rows) // 1000)]
    drafts = (run.draft(row, route.name) for row in some for route in run.policy.all_routes)
    lengths = [draft.usage.output_tokens for draft in drafts if draft and draft.usage.output_tokens]
    return round(float(np.mean(lengths))) if lengths else _USUAL_ANSWER


def _judgements(recorder: Recorder, rows: Sequence[RunRow], length: int) -> tuple[int, int]:
    """The judge's calls that are still to make, and the tokens that they read in all."""
    run, calls, tokens = recorder.run, 0, 0
    orders = 2 if run.grading.grader == "pairwise" else 1
    routes = [route.name for route in run.policy.all_routes if route.name != run.grading.reference]
    for row in rows:
        ungraded = orders * sum(run.grade(row, route) is None for route in routes)
        calls += ungraded
        tokens += ungraded * (len(str(row.messages)) // 4 + orders * length + 200)
    return calls, tokens
