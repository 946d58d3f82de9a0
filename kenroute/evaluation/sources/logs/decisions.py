"""kenroute's own decision log, with the feedback that it holds."""

from collections.abc import Iterator
from dataclasses import replace

from kenroute.evaluation.sources.logs.entries import LoggedCall, Origin, Score
from kenroute.evaluation.sources.logs.questions import row_calls
from kenroute.evaluation.sources.questions.outcomes import COUNTS
from kenroute.evaluation.sources.questions.rows import parse_row
from kenroute.records import Json, filled

FEEDBACK = "feedback"  # the score's name


def is_decision(record: Json) -> bool:
    return "kenroute_log" in record


def decision(record: Json, origin: Origin) -> Iterator[LoggedCall | Score]:
    if record.get("kind") == FEEDBACK:
        yield Score(record["id"], FEEDBACK, record["score"])
    if record.get("kind") in (FEEDBACK, "bill"):
        return
    calls = list(row_calls(parse_row(str(origin.place), origin.number, record)))
    if not (record.get("route") and "reply" in record):
        yield from calls
        return
    yield from (call for call in calls if call.model != record["route"])
    # Feedback grades the served answer. One that a recording could not reuse is kept only if some comes.
    served = next((call for call in calls if call.model == record["route"]), None)
    if served and served.outcome:
        served.outcome["if_rated"] = False
    else:
        served = replace(calls[0], model=record["route"], outcome=_served(record) | {"if_rated": True})
    served.targets = (str(record.get("id")),)
    if (grade := record.get("score", record.get("correct"))) is not None:  # added to the line afterwards
        served.scores = {FEEDBACK: grade}
    yield served


def _served(record: Json) -> Json:
    used, parts = record.get("answer_usage") or {}, (record.get("cost") or {}).get("parts") or {}
    known = {name: used.get(name) for name in COUNTS}
    known |= {"tool_calls": record.get("reply_calls"), "finish_reason": record.get("finish_reason")}
    known |= {"model": record.get("model"), "cost": parts.get(f"answer:{record['route']}")}
    return filled(known) | {"answer": record["reply"].removesuffix(record.get("caveat", ""))}


def served_answer(entry: Json) -> str:
    """Of a line, or of its comparison, for a person to read."""
    calls = (f"{call['name']}({call['arguments']})" for call in entry.get("reply_calls", ()))
    return "\n".join([entry.get("reply", ""), *calls]).strip()
