"""The rows that a sweep may use, and the checks that a run, a test run and a profile belong together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kenroute.errors import InputError
from kenroute.evaluation.fitting.selection import COVERAGE
from kenroute.evaluation.runs.columns import Table
from kenroute.policies.fingerprints import differences, is_decisive
from kenroute.signals.profile import Profile

MIN_QUESTIONS = 10


def complete_rows(table: Table, notes: list[str]) -> Table:
    folder, complete = table.run.folder, table.complete
    if left_out := len(table.run.rows) - int(complete.sum()):
        notes.append(f"{left_out:,} rows of {folder.name} lack a route's graded answer and are left out; record again")
    if ignored := [route.name for route in table.run.policy.answering if route.name not in table.routes]:
        notes.append(f"{folder.name} has no graded answer from {', '.join(ignored)}, so no policy here uses it")
    if any(logged["estimated"] for row in table.rows for logged in row.outcomes.values()):
        notes.append(
            f"logged outcomes in {folder.name} give no cost or tokens, so their cost is an upper estimate "
            "that leaves out any hidden thinking"
        )
    if any(row.documents for row in table.rows):
        notes.append(
            f"rows of {folder.name} bring documents, and serving tries such a query's retrieving routes first; "
            "the figures hold for a policy that starts with them and tests retrieval_score"
        )
    if (questions := len(np.unique(table.groups[complete]))) < MIN_QUESTIONS:
        raise InputError(
            f"{folder} has {questions} distinct questions with every route graded, and a sweep takes "
            f"{MIN_QUESTIONS} at least; record more"
        )
    return table.take(complete)


def paired(table: Table, test: Table, profile: Profile | None, notes: list[str]) -> tuple[Table, Table]:
    """Both tables with the same routes and signals, and the test without any question that was fitted on."""
    name = str(test.run.folder)
    if str(test.run.grading) != str(table.run.grading) or test.policy.cost_unit != table.policy.cost_unit:
        raise InputError(f"{name} has another grader or cost unit than {table.run.folder}; record both alike")
    if missing := [route for route in table.routes if route not in test.routes]:
        raise InputError(f"{name} has no graded answer from route '{missing[0]}'; record it")
    _compare(name, {r: table.run.routes[r] for r in table.routes}, test.run.routes, notes)
    _compare(name, table.run.signals, test.run.signals, notes)
    routes = {route: test.routes[route] for route in table.routes}
    test = complete_rows(replace(test, policy=table.policy, routes=routes, large=table.large, small=table.small), notes)
    seen = np.isin(test.groups, np.r_[table.groups, profile.questions if profile else table.groups[:0]])
    if (~seen).sum() < MIN_QUESTIONS:
        raise InputError(f"{name} has under {MIN_QUESTIONS} questions that were not fitted on; record other ones")
    if seen.any():
        notes.append(f"{int(seen.sum()):,} test rows repeat a fitted question and are left out")
    test = test.take(~seen)
    absent = [
        key
        for key in table.signals
        if key not in test.signals or test.signals[key].present.mean() < COVERAGE * table.signals[key].present.mean()
    ]
    if absent:
        notes.append(f"the test run lacks {', '.join(map(str, absent))}, so no policy here reads it")
    return replace(table, signals={key: s for key, s in table.signals.items() if key not in absent}), test


def check_profile(profile: Profile, name: str, table: Table, notes: list[str]) -> None:
    if profile.reference != table.reference:
        raise InputError(
            f"{name} was fitted with the grader '{profile.grader}', not '{table.run.grading}'; calibrate again"
        )
    read = dict.fromkeys(key for head in profile.heads.values() for key in head.inputs)
    _compare(name, {route: table.run.routes[route] for route in table.routes}, profile.routes, notes)
    _compare(name, {key: parts for key, parts in table.run.signals.items() if key in read}, profile.signals, notes)
    if lacking := [str(key) for key in read if key not in table.signals]:
        notes.append(f"{name} reads {', '.join(lacking)}, which the run lacks; the heads that do so are not used")


def _compare(
    name: str, ours: Mapping[Any, Mapping[str, str]], theirs: Mapping[Any, Mapping[str, str]], notes: list[str]
) -> None:
    for item, parts in ours.items():
        for part, phrase in differences(theirs.get(item, {}), parts).items():
            if is_decisive(part):
                raise InputError(f"{name} has {phrase} for {item}; use a run and a profile made with the same policy")
            if (line := f"{name} was made with {phrase}") not in notes:
                notes.append(line)
