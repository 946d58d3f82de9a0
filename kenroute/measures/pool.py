"""Evidence for choosing among hosted models: the prompt's size, its embedding, and other models' answers."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import islice, takewhile
from typing import TYPE_CHECKING

import numpy as np

from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.messages.conversation import frame_of, prompt_bytes
from kenroute.messages.queries import Query
from kenroute.policies.schema import Policy
from kenroute.recent import Recent
from kenroute.signals.evidence import Context, Opinions, PromptSize, QueryEmbedding

if TYPE_CHECKING:
    from kenroute.models.encoders.embedder import Embedder

_embedded, _lock = Recent[Measured](16 * 2**20), threading.Lock()
_waiting: dict["Embedder", list[tuple[list[str], "Future[Sequence[np.ndarray]]"]]] = {}
_embedding = threading.Lock()
_LAST_CALLS = 3
_CHARACTERS_A_TOKEN = 8  # more than any ordinary text has, so that a long prompt need not be tokenised whole


def prompt_size(bench: Workbench, _: str, case: Case) -> PromptSize:
    return PromptSize(prompt_bytes(case.query))


def context_of(query: Query) -> Context:
    results = takewhile(lambda message: message.role == "tool", reversed(query.messages))
    called = [call.name for message in query.messages[query.turn :] for call in message.tool_calls]
    history = [*(turn.text for turn in query.history), *called[-_LAST_CALLS:]]
    return Context(frame_of(query), "\n".join(message.text for message in results), "\n".join(history))


def query_embedder(policy: Policy) -> "Embedder":
    from kenroute.models.encoders.embedder import DEFAULT_EMBEDDER, load_embedder

    options = policy.options("query_embedding")
    return load_embedder(options.embedder or DEFAULT_EMBEDDER, options.revision)


def query_embedding(bench: Workbench, _: str | None, cases: Sequence[Case]) -> list[Measured]:
    embedder = query_embedder(bench.policy)
    # Each step of an agent's turn has the same question.
    names = [(embedder.folder, hashlib.sha256(case.query.question.encode()).digest()) for case in cases]
    with _lock:
        found = {name: known for name in names if (known := _embedded.get(name))}
    texts = {name: case.query.question for name, case in zip(names, cases, strict=True) if name not in found}
    texts = {name: _ends(embedder, text) for name, text in texts.items()}
    for (name, text), vector in zip(texts.items(), _with_others(embedder, list(texts.values())), strict=True):
        work = {"embedding": Spend(tflop=embedder.tflop_of([text], "query"))}
        found[name] = Measured(QueryEmbedding(vector.copy()), work)
        with _lock:
            _embedded.put(name, found[name], 2 * vector.nbytes)
    return [found[name] for name in names]


def _with_others(embedder: "Embedder", texts: list[str]) -> Sequence[np.ndarray]:
    """The texts of all requests that came during one call go into the next, so a busy server does not fall behind."""
    if not texts:
        return []
    mine: Future[Sequence[np.ndarray]] = Future()
    with _lock:
        _waiting.setdefault(embedder, []).append((texts, mine))
    with _embedding:
        if not mine.done():
            with _lock:
                group = _waiting.pop(embedder)
            try:
                vectors = iter(embedder.embed([text for some, _ in group for text in some], "query"))
                for some, future in group:
                    future.set_result(list(islice(vectors, len(some))))
            except Exception as error:
                for _, future in group:
                    future.set_exception(error)
    return mine.result()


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
