"""Evidence for the papers' baselines: attention weights, reduced layer by layer, and the model's own verdict."""

import numpy as np

from kenroute.errors import SignalError
from kenroute.measures.case import Measured, Spend
from kenroute.measures.inside.second_pass import SecondPass, second_pass
from kenroute.messages.queries import Message
from kenroute.models.chat.chat_format import ChatFormat
from kenroute.models.engine.reading import Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job
from kenroute.policies.prompts import BLANK, fill
from kenroute.records import Usage
from kenroute.signals.evidence import AnswerAttention, QueryAttention, TrueFalseLogits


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
