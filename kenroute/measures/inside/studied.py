"""Evidence for the studied signals: attention weights, the model's own verdict, and each layer's beliefs."""

from functools import partial

import numpy as np

from kenroute.errors import SignalError
from kenroute.measures.case import Measured, Spend
from kenroute.measures.inside.second_pass import SecondPass, second_pass
from kenroute.messages.queries import Message
from kenroute.models.chat.chat_format import ChatFormat
from kenroute.models.engine.reading import Text
from kenroute.models.engine.runner import Lens, Span
from kenroute.models.engine.scheduler import Job
from kenroute.policies.prompts import BLANK, fill
from kenroute.records import Usage
from kenroute.signals.evidence import (
    AnswerAttention,
    AnswerBeliefProfile,
    AnswerBeliefs,
    Beliefs,
    QueryAttention,
    QueryBeliefProfile,
    QueryBeliefs,
    TrueFalseLogits,
)
from kenroute.signals.studied.bte import window

_LOGITS_AT_ONCE = 2**22


def _to_previous(weights: np.ndarray, first: int) -> np.ndarray:
    """[heads, positions, keys] -> [positions, heads]: each token's attention to the one before it."""
    return weights.diagonal(first - 1, 1, 2).T.copy()


@second_pass
def answer_attention(again: SecondPass) -> Job[Measured]:
    text = Text(again.prompt + again.tokens)
    start, stop = len(again.prompt), len(text.ids)
    logprobs = text.scoring(start, stop)
    previous = text.watch(Span(start, stop, reduce=_to_previous, reads="attention"))
    # The first token's predecessor is the prompt.
    return again.job("rauq", text, lambda: AnswerAttention(logprobs.value, previous.value[1:].transpose(1, 2, 0)))


@second_pass
def query_attention(again: SecondPass) -> Job[Measured]:
    text = Text(again.prompt + again.tokens)
    length = len(text.ids)

    def by_key(weights: np.ndarray, _: int) -> np.ndarray:
        """[heads, positions, keys so far] -> [1, all keys]"""
        return np.pad(weights.mean(0).sum(0), (0, length - weights.shape[2]))[None]

    logprobs = text.scoring(2, length)
    received = text.watch(Span(1, length, reduce=by_key, reads="attention"))

    def evidence() -> QueryAttention:
        viewers = np.arange(length, 0, -1, dtype=np.float32)
        mean = received.value.mean(1).sum(0) / viewers
        return QueryAttention(logprobs.value, mean[2:])

    return again.job("query_attention", text, evidence)


def spellings(chat: ChatFormat, word: str) -> list[int]:
    """The token that starts the word, and those that are the whole word in another case or after a space."""
    variants = [chat.encode_text(space + form) for form in (word, word.lower(), word.upper()) for space in ("", " ")]
    return list(dict.fromkeys([chat.first_token(word), *(ids[0] for ids in variants if len(ids) == 1)]))


@second_pass
def true_false_logits(again: SecondPass) -> Job[Measured]:
    engine, case, options = again.engine, again.case, again.policy.options("p_true")
    true, false = (spellings(engine.chat, word) for word in options.words)
    if set(true) & set(false):
        raise SignalError(f"{options.words} start with the same token; choose other p_true.words")
    system = [Message("system", options.prompt.system)] if options.prompt.system else []

    def asking(question: str, answer: str) -> Message:
        return Message("user", fill(options.prompt.user, query=question, answer=answer))

    answer = case.answered[again.route or ""].generation.text
    ids = engine.chat.fit((*system, *case.query.history, asking(case.query.question, answer)))
    text = Text(ids, engine.prefix((*system, asking(BLANK, BLANK))))
    last = text.last(1, (engine.lens.depth,))
    case.reserve(Spend(again.model, Usage(len(ids), 0)))

    def finish() -> Measured:
        logits = engine.lens.logits_of(last.value[0, 0], true + false)
        work = {f"p_true:{again.route}": Spend(again.model, Usage(len(ids) - text.reused, 0))}
        return Measured(TrueFalseLogits(*np.split(logits, [len(true)])), work)

    return engine.reading([text], case.call, finish)


def js_steps(logits: np.ndarray) -> np.ndarray:
    """[..., states, vocabulary] -> [..., states - 1]: the Jensen-Shannon divergence of each from the next, in nats."""

    def entropy(p: np.ndarray) -> np.ndarray:
        return -(p * np.log(p)).sum(-1)

    # The floor keeps the logarithm finite, and the arithmetic clear of slow subnormal numbers.
    p = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -60))
    p /= p.sum(-1, keepdims=True)
    own = entropy(p)
    mixed = entropy((p[..., 1:, :] + p[..., :-1, :]) / 2)
    return np.clip(mixed - (own[..., 1:] + own[..., :-1]) / 2, 0, float(np.log(2)))


def energy_span(lens: Lens, start: int, stop: int, transitions: range, max_tokens: int) -> Span:
    """[tokens, transitions], at up to `max_tokens` evenly spaced positions."""
    positions = np.linspace(start, stop - 1, min(max_tokens, stop - start)).round().astype(int)
    layers = (*transitions, transitions.stop)
    norm = lens.normed if transitions.stop == lens.depth else lens.norm
    at_once = max(1, _LOGITS_AT_ONCE // (len(layers) * lens.vocabulary))

    def reduce(states: np.ndarray, first: int) -> np.ndarray:
        rows = positions[(positions >= first) & (positions < first + len(states))] - first
        found = np.empty((len(rows), len(transitions)), np.float32)
        for at in range(0, len(rows), at_once):
            some = slice(at, at + at_once)
            found[some] = js_steps(lens.logits(norm(states[rows[some]])))
        return found

    return Span(start, stop, layers, reduce)


def _beliefs(name: str, kind: type[Beliefs], again: SecondPass) -> Job[Measured]:
    lens, options, tokens = again.engine.lens, again.policy.options(name), again.tokens
    if again.route and tokens[-1] in again.engine.ends:
        tokens = tokens[:-1]
    text = Text(again.prompt + tokens)
    stop, count = len(text.ids), len(tokens) or 1  # an empty answer has only the position that ended it
    transitions = window(lens.depth, options.window) if hasattr(options, "window") else range(lens.depth)
    energies = text.watch(energy_span(lens, stop - count, stop, transitions, options.max_tokens))
    heads = (len(transitions) + 1) * min(count, options.max_tokens)
    return again.job(name, text, lambda: kind(energies.value), 2 * lens.hidden * lens.vocabulary * heads / 1e12)


answer_beliefs = second_pass(partial(_beliefs, "bte", AnswerBeliefs))
answer_profile = second_pass(partial(_beliefs, "bte_profile", AnswerBeliefProfile))
query_beliefs = second_pass(partial(_beliefs, "query_bte", QueryBeliefs))
query_profile = second_pass(partial(_beliefs, "query_bte_profile", QueryBeliefProfile))
