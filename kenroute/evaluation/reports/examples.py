"""Single rows for a report: what a policy gets wrong, and what it makes worse."""

import numpy as np

from kenroute.evaluation.reports.figures import Changes
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.runs.run import RunRow, links_of
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.records import Json
from kenroute.signals.signal import Key

_SHOWN = 20
_TEXT = 600  # characters of a text; a cut is marked


def mistakes(table: Table, outcomes: Outcomes, scores: dict[Key, np.ndarray]) -> list[Json]:
    """The wrong answers that were returned with the most confidence."""
    confidence, names = np.full(len(table), -1.0), list(table.routes)
    for number, route in enumerate(names):
        for key in (Key("route_confidence", route), Key("answer_confidence", route)):
            if key in scores:
                confidence = np.where((outcomes.route == number) & ~np.isnan(scores[key]), scores[key], confidence)
    wrong, found = np.flatnonzero((outcomes.route >= 0) & ~outcomes.correct), []
    for i in wrong[np.argsort(-confidence[wrong], kind="stable")][:_SHOWN]:
        row, route = table.rows[i], names[outcomes.route[i]]
        found.append(
            {
                "id": row.id,
                "question": _cut(row.question),
                "answer": _answer(table, row, route),
                "expected": _cut(next(iter(table.run.golds(row) or []), "")),
                "route": route,
                "confidence": float(confidence[i]) if confidence[i] >= 0 else None,
                "right_routes": [name for name in names if table.routes[name].correct[i]],
            }
        )
    return found


def changes(table: Table, outcomes: Outcomes) -> Changes:
    """The examples go by the hash of their question, so they are a fair sample and hold no repeats."""
    before, names = table.routes[table.large].correct, list(table.routes)
    worse = np.flatnonzero(before & ~outcomes.correct)
    examples = []
    for i in worse[np.unique(table.groups[worse], return_index=True)[1]][:_SHOWN]:
        row, route = table.rows[i], names[outcomes.route[i]] if outcomes.route[i] >= 0 else None
        examples.append(
            {
                "id": row.id,
                "question": _cut(row.question),
                "route": route,
                "answer": _answer(table, row, route) if route else "",
                "baseline_answer": _answer(table, row, table.large),
            }
        )
    better = int((outcomes.score(table) > before).sum())
    conversations = np.array(links_of(table.rows).firsts)
    counts = [len(np.unique(some)) for some in (conversations, conversations[worse])]
    return Changes(len(table), len(worse), better, counts[0], counts[1], examples)


def _answer(table: Table, row: RunRow, route: str) -> str:
    if not (draft := table.run.draft(row, route)):
        return ""
    return _cut("\n".join([draft.text, *(f"{call.name}({call.arguments})" for call in draft.tool_calls)]).strip())


def _cut(text: str) -> str:
    """A long reply's answer is at its start or at its end."""
    return text if len(text) <= _TEXT else f"{text[: _TEXT // 2]} [...] {text[-_TEXT // 2 :]}"
