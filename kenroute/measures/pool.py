"""Evidence for choosing among hosted models: the prompt's size, its embedding, and other models' answers."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.policies.schema import Policy
from kenroute.signals.evidence import Opinions, PromptSize, QueryEmbedding

if TYPE_CHECKING:
    from kenroute.models.encoders.embedder import Embedder

_CHARACTERS_A_TOKEN = 8  # more than any ordinary text has, so that a long prompt need not be tokenised whole


def prompt_size(bench: Workbench, _: str, case: Case) -> PromptSize:
    messages, settings = case.query.messages, case.query.settings
    texts = [message.text for message in messages]
    texts += [call.arguments for message in messages for call in message.tool_calls]
    texts += [json.dumps(schema, default=str) for schema in (*settings.tools, settings.response_format) if schema]
    return PromptSize(len("".join(texts).encode(errors="replace")))


def query_embedder(policy: Policy) -> "Embedder":
    from kenroute.models.encoders.embedder import DEFAULT_EMBEDDER, load_embedder

    options = policy.options("query_embedding")
    return load_embedder(options.embedder or DEFAULT_EMBEDDER, options.revision)


def query_embedding(bench: Workbench, _: str | None, cases: Sequence[Case]) -> list[Measured]:
    embedder = query_embedder(bench.policy)
    texts = [_ends(embedder, case.query.question) for case in cases]
    return [
        Measured(QueryEmbedding(vector), {"embedding": Spend(tflop=embedder.tflop_of([text], "query"))})
        for text, vector in zip(texts, embedder.embed(texts, "query"), strict=True)
    ]


def opinions(bench: Workbench, route: str, case: Case) -> Opinions:
    own = bench.policy.route(route)
    answers = [case.answered[one.name].generation for one in (own, *bench.policy.opinions(own))]
    return Opinions(case.query.question, tuple((one.text, one.tool_calls) for one in answers))


def _ends(embedder: "Embedder", text: str) -> str:
    """As much of the opening and the close as the embedder reads. A long request says what it wants at one of them."""
    keep = embedder.room * _CHARACTERS_A_TOKEN // 2
    if len(text) > 2 * keep:
        text = f"{text[:keep]} {text[-keep:]}"
    while (tokens := embedder.count([text])[0]) > embedder.room:
        keep = int(len(text) * embedder.room / tokens * 0.48)
        text = f"{text[:keep]} {text[len(text) - keep :]}"
    return text
