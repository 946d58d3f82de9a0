"""How an answer or a decision is shown: the answer on standard output, and how it came about on standard error."""

import json
from collections.abc import Iterable

from kenroute.cli.terminal.console import aside, clear_status, note
from kenroute.errors import KenrouteError
from kenroute.records import Decision, Passage, Result, Step


def show_stream(events: Iterable[object], *, every_step: bool) -> None:
    """One question's answer, as it is written."""
    last = ""
    try:
        for event in events:
            clear_status()
            if isinstance(event, str):
                print(event, end="", flush=True)
                last = event
    finally:
        if last and not last.endswith("\n"):
            print(flush=True)
    assert isinstance(event, Decision)
    for line in _details(event):
        print(line, flush=True)
    if every_step:
        for step in event.steps:
            aside(f"{step.route}: {step.outcome}, {step.reason}")
    aside(summary(event))
    for warning in event.warnings:
        note(f"warning: {warning}")


def show_row(row_id: str | None, outcome: Decision | KenrouteError, as_json: bool) -> None:
    clear_status()
    if as_json:
        body = {"error": str(outcome)} if isinstance(outcome, KenrouteError) else outcome.to_dict()
        print(json.dumps(body if row_id is None else {"id": row_id, **body}))
    elif isinstance(outcome, KenrouteError):
        print(f"{row_id}\terror\t{outcome}")
    else:
        last = " ".join(outcome.answer.split()) if isinstance(outcome, Result) else outcome.route or ""
        print(f"{row_id}\t{outcome.action}\t{last}")


def summary(outcome: Decision) -> str:
    """The route, the reason and the cost, in one line."""
    parts = [f"route {outcome.route}" if outcome.route else "abstained"]
    if isinstance(outcome, Result) and outcome.route:
        parts[0] += ", verified" if outcome.verified else ", not verified"
    if step := _deciding_step(outcome):
        parts.append(step.reason if step.route == outcome.route else f"{step.route} {step.outcome}: {step.reason}")
    cost = outcome.cost
    return "; ".join([*parts, f"{cost.total:.3g} {cost.unit}, {cost.seconds:.1f} s"])


def _deciding_step(outcome: Decision) -> Step | None:
    """The last route that was tried in vain; else the one whose conditions got furthest."""
    if isinstance(outcome, Result) and outcome.verified is False:
        return outcome.steps[-1]
    if tried := [step for step in outcome.steps if step.outcome in ("rejected", "failed")]:
        return tried[-1]
    judged = [step for step in outcome.steps if step.signals] or outcome.steps
    return max(reversed(judged), key=lambda step: len(step.signals), default=None)


def _details(outcome: Decision) -> list[str]:
    if isinstance(outcome, Result):
        return _cited(outcome) or [f"  source: {place}" for place in dict.fromkeys(map(_place, outcome.sources))]
    action = f"{outcome.action} (route {outcome.route})" if outcome.route else outcome.action
    return [action, *(f"  {name} {value:.4g}" for name, value in outcome.signals.items())]


def _cited(result: Result) -> list[str]:
    """Each sentence's place, with the passage's own words. A sentence is repeated only where there are several."""
    lines = []
    for citation in result.citations:
        said = f' for "{_brief(citation.text, 50)}"' if len(result.citations) > 1 else ""
        if citation.passage is None:
            lines.append(f'  not supported: "{_brief(citation.text, 200)}"')
        else:
            lines.append(f"  source{said}: {_place(result.sources[citation.passage])}")
            lines.append(f'    "{_brief(citation.quote, 200)}"')
    return lines


def _brief(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 1] + "…"


def _place(passage: Passage) -> str:
    return f"{passage.place}: {passage.title}" if passage.title else passage.place
