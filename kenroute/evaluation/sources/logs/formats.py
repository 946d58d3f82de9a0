"""The formats that are read, each known by the fields of its records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kenroute.evaluation.sources.logs import decisions, evals, gateways, questions, traces
from kenroute.evaluation.sources.logs.entries import LoggedCall, Origin, Score
from kenroute.evaluation.sources.reading.fields import QUESTION_KEYS, names_question
from kenroute.records import Json

READ = (
    "decision logs, LiteLLM logging payloads and spend logs, OpenAI Batch input and output, Langfuse exports, "
    "LangSmith runs, OpenTelemetry GenAI spans, promptfoo results, lm-eval samples, Inspect logs, chat fine-tuning "
    "files and question files"
)


@dataclass(frozen=True)
class Format:
    name: str
    knows: Callable[[Json], bool]
    read: Callable[[Json, Origin], Iterator[LoggedCall | Score]]
    is_graded: bool = False  # it says itself which of its scores is the grade


QUESTIONS = Format("questions or chat fine-tuning", names_question, questions.question)
DECISIONS = Format("kenroute decision log", decisions.is_decision, decisions.decision)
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
    if DECISIONS.knows(record):
        return DECISIONS
    if "outcomes" in record:  # whatever else it has
        return QUESTIONS
    if any(isinstance(record.get(key), str) for key in QUESTION_KEYS):
        return QUESTIONS
    return next((one for one in FORMATS if one.knows(record)), None)


def is_logged(record: Json) -> bool:
    """Whether it is a log's, and so is read by `import`."""
    return format_of(record) not in (None, QUESTIONS)
