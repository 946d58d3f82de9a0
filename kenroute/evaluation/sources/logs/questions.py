"""A question file's rows, as calls."""

from collections.abc import Iterator

from kenroute.evaluation.sources.logs.entries import LeftOut, LoggedCall, Origin
from kenroute.evaluation.sources.logs.messages import prompt_of
from kenroute.evaluation.sources.questions.outcomes import UNNAMED
from kenroute.evaluation.sources.questions.rows import Row, parse_row
from kenroute.records import Json, not_null


def row_calls(row: Row) -> Iterator[LoggedCall]:
    if row.error:
        raise LeftOut(f"rows that cannot be used ({row.error.partition(': ')[2]})")
    messages = [{"role": "user", "content": row.query}] if isinstance(row.query, str) else prompt_of(row.query)
    shared: Json = {"answers": list(row.answers), "documents": row.documents, "set": row.set, "label": row.id}
    shared |= {"conversation": row.conversation, "time": row.time}
    if not row.outcomes:
        yield LoggedCall(messages, settings=dict(row.settings), **shared)
    for model, logged in row.outcomes.items():
        outcome = not_null(vars(logged))
        if model == UNNAMED and row.answers == ((logged.answer or "").strip(),):
            shared["answers"] = []  # the reply stands in for a gold answer only if no model is named for it
        yield LoggedCall(messages, "" if model == UNNAMED else model, outcome, dict(row.settings), **shared)


def question(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    return row_calls(parse_row(str(origin.place), origin.number, record))
