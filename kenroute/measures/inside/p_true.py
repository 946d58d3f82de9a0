"""Asking the model that answered whether its answer is true."""

from collections.abc import Sequence

from kenroute.errors import SignalError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.inside.second_pass import answering_engine, run_each
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Message
from kenroute.models.chat.chat_format import ChatFormat
from kenroute.models.engine.reading import Hook, Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job, Steps
from kenroute.policies.prompts import BLANK, fill
from kenroute.records import Usage
from kenroute.signals.evidence import TrueFalseLogits


def spellings(chat: ChatFormat, word: str) -> list[int]:
    """The token that starts the word, and those that are the whole word in another case or after a space."""
    variants = [chat.encode_text(space + form) for form in (word, word.lower(), word.upper()) for space in ("", " ")]
    return list(dict.fromkeys([chat.first_token(word), *(ids[0] for ids in variants if len(ids) == 1)]))


def true_false_logits(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    engine, options = answering_engine(bench, route), bench.policy.options("p_true")
    true, false = (spellings(engine.chat, word) for word in options.words)
    if set(true) & set(false):
        raise SignalError(f"{options.words} start with the same token; choose other p_true.words")

    def messages(history: Sequence[Message], question: str, answer: str) -> tuple[Message, ...]:
        system = [Message("system", options.prompt.system)] if options.prompt.system else []
        return (*system, *history, Message("user", fill(options.prompt.user, query=question, answer=answer)))

    prefix = engine.prefix(messages((), BLANK, BLANK))

    def job(case: Case) -> Job[Measured]:
        ids = engine.chat.fit(messages(case.query.history, case.query.question, case.answered[route].generation.text))
        model = bench.policy.route(route).model
        case.reserve(Spend(model, Usage(len(ids), 0)))
        last = Span(len(ids) - 1, len(ids), (engine.lens.depth,))
        hook = Hook(last, lambda states, _: engine.lens.logits_of(states[0, 0], true + false))

        def steps() -> Steps[Measured]:
            (readout,) = yield from engine.read([Text(ids, prefix, hooks=[hook])])
            logits, spend = readout.hooked[0][0], Spend(model, Usage(len(ids) - readout.reused, 0))
            return Measured(TrueFalseLogits(logits[: len(true)], logits[len(true) :]), {f"p_true:{route}": spend})

        return engine.job(steps(), case.call, len(ids))

    return run_each(engine, cases, job)
