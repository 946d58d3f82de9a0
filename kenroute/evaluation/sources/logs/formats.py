"""The formats that are read, each known by the fields of its records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kenroute.evaluation.sources.logs import evals, gateways, traces
from kenroute.evaluation.sources.logs.entries import LeftOut, LoggedCall, Origin, Score
from kenroute.evaluation.sources.logs.messages import prompt_of
from kenroute.evaluation.sources.questions.outcomes import UNNAMED
from kenroute.evaluation.sources.questions.rows import Row, parse_row
from kenroute.evaluation.sources.reading.fields import QUESTION_KEYS, names_question
from kenroute.records import Json, not_null

READ = (
    "LiteLLM logging payloads and spend logs, OpenAI Batch input and output, Langfuse exports, LangSmith runs, "
    "OpenTelemetry GenAI spans, promptfoo results, lm-eval samples, Inspect logs, chat fine-tuning files and "
    "question files"
)


@dataclass(frozen=True)
class Format:
    name: str
    knows: Callable[[Json], bool]
    read: Callable[[Json, Origin], Iterator[LoggedCall | Score]]
    is_graded: bool = False  # it says itself which of its scores is the grade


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


def _question(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    return row_calls(parse_row(str(origin.place), origin.number, record))


QUESTIONS = Format("questions or chat fine-tuning", names_question, _question)
# In the order of testing: a spend log has LiteLLM's fields too, and several have `messages`.
FORMATS = (
    Format("LiteLLM spend log", gateways.is_spend_log, gateways.spend_log),
    Format("LiteLLM logging payload", gateways.is_litellm, gateways.litellm),
    Format("OpenAI Batch input", gateways.is_batch_input, gateways.batch_input),
    Format("OpenAI Batch output", gateways.is_batch_output, gateways.batch_output),
    Format("LangSmith", traces.is_langsmith, traces.langsmith),
    Format("Langfuse scores", traces.is_langfuse_score, traces.langfuse_score),
    Format("Langfuse", traces.is_langfuse, traces.langfuse),
    Format("promptfoo", evals.is_promptfoo, evals.promptfoo, is_graded=True),
    Format("lm-eval", evals.is_lm_eval, evals.lm_eval, is_graded=True),
    Format("Inspect", evals.is_inspect, evals.inspect, is_graded=True),
    Format("OpenTelemetry", traces.is_span, traces.span),
    QUESTIONS,
)


def format_of(record: Json) -> Format | None:
    if "outcomes" in record or "kenroute_log" in record:  # whatever else it has
        return QUESTIONS
    if any(isinstance(record.get(key), str) for key in QUESTION_KEYS):
        return QUESTIONS
    return next((one for one in FORMATS if one.knows(record)), None)


def is_logged(record: Json) -> bool:
    """Whether another tool wrote it."""
    return format_of(record) not in (None, QUESTIONS)
