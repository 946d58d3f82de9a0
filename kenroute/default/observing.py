"""Putting requests to a local model, and keeping its signals and answers batch by batch, so that it can resume."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from kenroute.calls import Call
from kenroute.cascades.drafting import Drafting
from kenroute.cascades.live import read
from kenroute.cascades.ticket import Batch, Ticket
from kenroute.concurrency import blocking, gathered
from kenroute.default.requests import Request
from kenroute.errors import KenrouteError
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import parse_query
from kenroute.signals.signal import Key, Keys
from kenroute.storage import digest, replacing

ROUTE = "fact"
KIND = (Key("prompt_state"),)  # tells what kind of request it is
BEFORE = tuple(
    map(Key, ("p_yes_map", "assessment_state", "first_token_entropy", "first_token_shape", "first_token_state"))
)
_AFTER = (
    "glu",
    "mean_logprob",
    "new_word_shape",
    "question_overlap",
    "answer_tokens",
    "answer_state",
    "answer_end_state",
)
AFTER = tuple(Key(name, ROUTE) for name in _AFTER)
SIGNALS = (*KIND, *BEFORE, *AFTER)
ANSWER_TOKENS = 40  # no longer answer is `verified`
_BATCH = 48


@dataclass(frozen=True)
class Observation:
    values: dict[Key, np.ndarray]
    answer: str | None
    seconds: float


class Observations:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.found: dict[str, Observation] = {}  # by `Request.key`
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "numpy") as file:
                for key, (names, answer, seconds) in json.loads(file.metadata()["requests"]).items():
                    values = {Key.parse(name): file.get_tensor(f"{key}/{name}") for name in names}
                    self.found[key] = Observation(values, answer, seconds)

    def extend(self, bench: Workbench, requests: Sequence[Request]) -> None:
        """Observe one batch: the first of these requests."""
        start, requests = time.perf_counter(), requests[:_BATCH]
        batch: Batch = {}
        found = blocking(gathered(_observe(bench, request, batch) for request in requests))
        seconds = (time.perf_counter() - start) / len(requests)
        new = {request.key: Observation(*one, seconds) for request, one in zip(requests, found, strict=True)}
        arrays = {f"{key}/{name}": value for key, one in new.items() for name, value in one.values.items()}
        listed = {key: [list(map(str, one.values)), one.answer, one.seconds] for key, one in new.items()}
        with replacing(self._folder / f"{digest(list(new))}.safetensors") as file:
            file.write(save(arrays, metadata={"requests": json.dumps(listed)}))
        self.found |= new


async def _observe(bench: Workbench, request: Request, batch: Batch) -> tuple[dict[Key, np.ndarray], str | None]:
    query, will_answer = parse_query(request.messages, max_tokens=ANSWER_TOKENS), request.answers is not None
    ticket = Ticket(query, Call(in_batch=True), will_answer, bench=bench, batch=batch)
    if not will_answer:
        return await _values(KIND, ticket), None
    before = await _values((*KIND, *BEFORE), ticket)
    draft = await Drafting(ticket, ROUTE, AFTER).recorded()
    if draft.error:
        raise draft.error
    return before | await _values(AFTER, ticket), draft.text


async def _values(keys: Keys, ticket: Ticket) -> dict[Key, np.ndarray]:
    values = {}
    for key, reading in (await read(keys, ticket)).items():
        if isinstance(reading.value, KenrouteError):
            raise reading.value
        values[key] = np.ascontiguousarray(reading.value, np.float32)
    return values
