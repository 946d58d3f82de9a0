"""Certifies a whole policy's error by Learn then Test (arXiv 2110.01052), with tests in a fixed sequence."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.stats import beta, binom

from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.picking import Picker
from kenroute.evaluation.search.search import Search
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.evaluation.search.targets import Target, Unmet
from kenroute.policies.certificate import Certificate
from kenroute.policies.schema import Policy
from kenroute.signals.profile import Profile

POWER = 0.8  # the chance of passing at which the rows needed are counted
COVERS = "distinct questions, not their repeats"
_TESTS = 12
_DOUBT = 2  # wrong answers added to each candidate's count, so that a few lucky answers do not put it first


def p_value(answered: int, wrong: int, max_error: float) -> float:
    """The chance of this few wrong answers, were the true error `max_error`."""
    return float(binom.cdf(wrong, answered, max_error)) if answered else 1.0


def upper_bound(answered: int, wrong: int, delta: float) -> float:
    return float(beta.isf(delta, wrong + 1, answered - wrong)) if wrong < answered else 1.0


def passing(counts: Iterable[tuple[int, int]], max_error: float, delta: float) -> int:
    """How many of these (answered, wrong) pass in a row. Going on after a failure would void the guarantee."""
    passed = 0
    for answered, wrong in counts:
        if p_value(answered, wrong, max_error) > delta:
            break
        passed += 1
    return passed


def answers_needed(true_error: float, max_error: float, delta: float) -> int | None:
    """The fewest answers with which a policy of this error passes four times in five. None past ten million."""
    counts = np.unique(np.r_[np.arange(1, 300), np.geomspace(300, 1e7, 600).astype(int)])
    allowed = binom.ppf(delta, counts, max_error)
    allowed -= binom.cdf(allowed, counts, max_error) > delta
    enough = counts[binom.cdf(allowed, counts, true_error) >= POWER]
    return int(enough[0]) if len(enough) else None


def sequence(search: Search, target: Target) -> list[int]:
    """Candidates in the order of testing: the likeliest to pass first, each later one better by the target."""
    assert target.max_error is not None
    allowed = np.flatnonzero((target.shortfall(search) == 0) & (search.checked > 0))
    if not len(allowed):
        return []
    answers = search.checked * len(search.table)
    error = (answers - search.checked_right * len(search.table) + _DOUBT) / (answers + _DOUBT)
    # The margin in standard errors, up to a constant.
    safety, preference = (target.max_error - error) * np.sqrt(search.checked), target.preference(search)
    if safety[allowed].max() <= 0:  # none looks safe, so try the one whose error has the lowest bound
        bound = error + 1 / np.sqrt(np.maximum(answers, 1))
        return [int(allowed[np.argmin(bound[allowed])])]
    order = allowed[np.lexsort((-preference[allowed], -safety[allowed]))]
    order = order[safety[order] > 0]
    chain = order[np.r_[True, preference[order][1:] > np.maximum.accumulate(preference[order])[:-1]]]
    # Many near-equal tests would only add chances to stop early.
    steps = np.linspace(safety[chain[0]], safety[chain[-1]], _TESTS)
    return list(dict.fromkeys(int(chain[safety[chain] >= step][-1]) for step in steps))


def certified(table: Table, given: Profile | None, target: Target, notes: list[str]) -> tuple[Policy, Picker, Table]:
    """Half of the questions fit the profile and order the candidates. The other half, returned too, only certify."""
    max_error, delta, half = target.max_error, target.delta, table.folds(2) == 0
    assert max_error is not None
    if given and np.isin(table.groups, given.questions).any():
        notes.append("the given profile has seen these rows, so the certified policy has one fitted on half of them")
        given = None
    picker, rows = Picker(table.take(half), given, keep_routes=target.keep_routes), table.take(~half)
    target.meeting(picker.search)
    policies = [picker.search.policy(candidate) for candidate in sequence(picker.search, target)]
    counts = [count(simulation.outcomes(), rows) for simulation in picker.simulate(policies, rows)]
    passed, questions = passing(counts, max_error, delta), len(np.unique(rows.groups))
    with_repeats = None
    if passed and len(np.unique(table.groups)) < len(table):
        # One common question can outweigh all the others, and it lies in only one of the halves.
        errors = [error_with_repeats(one.outcomes(), table) for one in picker.simulate(policies[:passed], table)]
        if min(errors) > max_error:
            raise Unmet(
                f"an error of at most {max_error:g} holds for distinct questions, but not for this traffic: "
                f"with repeats counted, {min(errors):.1%} of the safest policy's answers are wrong. Fix the common "
                "questions among the report's mistakes, or raise max_error"
            )
        passed = max(number for number, error in enumerate(errors, 1) if error <= max_error)
        with_repeats = round(errors[passed - 1], 4)
    if passed:  # the serving loop has the last word
        answered, wrong = count(picker.replay(policies[passed - 1], rows)[0], rows)
    else:
        answered, wrong = counts[0] if counts else (0, 0)
    if p_value(answered, wrong, max_error) > delta:
        raise Unmet(why_not(questions, answered, wrong, max_error, delta))
    grading = table.run.grading
    claims = {"max_error": max_error, "delta": delta, "grader": str(grading), "rows": questions}
    claims |= {"answered": answered, "wrong": wrong, "covers": COVERS, "error_with_repeats": with_repeats}
    if grading.reference:
        claims["excludes"] = grading.reference
    policy = policies[passed - 1]
    claims["versions"] = _versions(policy, table) or None
    return policy.changed(certificate=Certificate.model_validate(claims)), picker, rows


def _versions(policy: Policy, table: Table) -> dict[str, list[str]]:
    used = {route.model for route in policy.all_routes}
    found: dict[str, list[str]] = {}
    for route in table.run.policy.all_routes:
        versions = {draft.version for draft in table.run.drafts[route.name].values() if draft.version}
        if versions and route.model in used:
            found[route.model] = sorted(versions.union(found.get(route.model, ())))
    return found


def count(outcomes: Outcomes, table: Table) -> tuple[int, int]:
    """The checked answers and the wrong ones. Repeats of a question are not independent, so only the first counts."""
    first = np.unique(table.groups, return_index=True)[1]
    correct = outcomes.correct[first][outcomes.checked(table)[first]]
    return len(correct), int((~correct).sum())


def error_with_repeats(outcomes: Outcomes, table: Table) -> float:
    wrong = ~outcomes.correct[outcomes.checked(table)]
    return float(wrong.mean()) if len(wrong) else 0.0


def why_not(questions: int, answered: int, wrong: int, max_error: float, delta: float) -> str:
    """With the size of run that it would take; half of a run's questions certify."""
    fewest = math.ceil(math.log(delta) / math.log1p(-max_error))
    story = (
        f"an error of at most {max_error:g} cannot be certified at delta {delta:g}: on {questions:,} certifying "
        f"questions, the safest policy gave {answered:,} answers, {wrong:,} of them wrong. "
    )
    share = answered / questions
    needed = answers_needed(wrong / answered, max_error, delta) if answered else None
    if needed is None:
        return story + (
            f"At that rate no number of rows would do; even with no wrong answer it takes {fewest} answers, so a run "
            f"of at least {2 * math.ceil(fewest / (share or 1)):,} rows. Raise max_error, or add a better route"
        )
    rows = 2 * math.ceil(max(needed, answered + 1) / share)
    return story + f"At that rate it takes about {needed:,} answers, so record about {rows:,} rows in all"
