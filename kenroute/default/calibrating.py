"""A local model fits the default policy's heads and thresholds for itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kenroute.default.observing import AFTER, BEFORE, KIND, ROUTE, SIGNALS, Observations
from kenroute.default.requests import Request
from kenroute.fitting.heads import FittedHead, Fitter
from kenroute.fitting.readings import Grades, Readings, SignalColumns
from kenroute.fitting.verifying import verified_threshold
from kenroute.grading.words import contains
from kenroute.measures.workbench import Workbench
from kenroute.policies.fingerprints import route_fingerprint, signal_fingerprint
from kenroute.records import without
from kenroute.signals.profile import LinearHead, Profile
from kenroute.signals.registry import KINDS
from kenroute.signals.signal import Key
from kenroute.telling import OnProgress

CONFIDENCE, ANSWER_CONFIDENCE = Key("confidence"), Key("answer_confidence", ROUTE)
_FEWEST_ANSWERS = 140


@dataclass(frozen=True)
class Thresholds:
    verified: float | None  # of answer_confidence. None for a model that is never right nine times in ten
    centre: tuple[int, int]  # Internal Confidence's position and layer


def observe(
    bench: Workbench, requests: Sequence[Request], folder: Path, on_progress: OnProgress, seconds: float = np.inf
) -> Observations:
    """Goes on from what the folder holds. A slow model stops short of the last requests once `seconds` are spent."""
    observations = Observations(folder)
    while todo := [request for request in requests if request.key not in observations.found]:
        found = observations.found.values()
        answering = [one.seconds for one in found if one.answer is not None]
        left = len(todo)
        if len(answering) >= _FEWEST_ANSWERS:
            left = int(min(left, (seconds - sum(one.seconds for one in found)) / np.mean(answering)))
        if left < 1:
            break
        on_progress(len(requests) - len(todo), len(requests) - len(todo) + left)
        observations.extend(bench, todo[:left])
    return observations


def tabled(bench: Workbench, requests: Sequence[Request], observations: Observations) -> Readings:
    """The answers' grades stand under the route's name, and each kind's labels under its signal's."""
    rows = [(request, observations.found[request.key]) for request in requests if request.key in observations.found]
    signals = {}
    for key in SIGNALS:
        blank = np.zeros_like(next(one.values[key] for _, one in rows if key in one.values))
        values = np.stack([one.values.get(key, blank).ravel() for _, one in rows])
        signals[key] = SignalColumns(np.array([key in one.values for _, one in rows]), values, blank.shape, {})
    marks = {kind.name: [request.labels.get(kind.name) for request, _ in rows] for kind in KINDS}
    marks[ROUTE] = [None if one.answer is None else contains(one.answer, r.answers or ()) for r, one in rows]
    routes = {name: Grades(np.array([m is not None for m in own]), np.array(own, bool)) for name, own in marks.items()}
    return Readings(bench.policy, np.array([int(request.key[:14], 16) for request, _ in rows]), routes, signals)


def fit(bench: Workbench, table: Readings) -> tuple[Profile, Thresholds, dict[Key, FittedHead]]:
    def fitter(name: str) -> Fitter:
        return Fitter(replace(table, routes={name: table.routes[name]}), table.routes[name].graded)

    answers = fitter(ROUTE)
    fitted = {kind: fitter(kind.name).linear(kind.name, KIND) for kind in KINDS}
    fitted[CONFIDENCE] = answers.linear(ROUTE, BEFORE)
    fitted[ANSWER_CONFIDENCE] = answers.linear(ROUTE, AFTER)

    graded = table.routes[ROUTE]
    thresholds = Thresholds(
        verified_threshold(fitted[ANSWER_CONFIDENCE].left_out[graded.graded], graded.correct[graded.graded]),
        answers.centres[ROUTE],
    )
    # `factual` has already said whether a request is of the fitted kind, so no head warns of an unfamiliar one.
    heads = {
        key: replace(one.head, limits=(None,) * len(one.head.inputs))
        for key, one in fitted.items()
        if isinstance(one.head, LinearHead)
    }
    policy = bench.policy
    profile = Profile(
        heads,
        dict.fromkeys(heads, ROUTE),
        {ROUTE: without(route_fingerprint(policy, policy.route(ROUTE), bench.identity), ["price"])},
        {key: signal_fingerprint(policy, key, bench.identity) for key in SIGNALS},
        grader="contains",
        traits=("system prompt", "history"),
    )
    return profile, thresholds, fitted
