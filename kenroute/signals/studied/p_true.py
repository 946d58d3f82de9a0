"""P(True): the model is shown its own answer and asked whether it is right."""

import numpy as np

from kenroute.options import Options
from kenroute.signals.evidence import TrueFalseLogits
from kenroute.signals.signal import PROBABILITY, Signal
from kenroute.signals.templates import QueryAndAnswerTemplate


class TrueFalsePrompt(Options):
    system: str = "Judge whether the proposed answer is correct. Reply with one word: True or False."
    user: QueryAndAnswerTemplate = "Question: {query}\nProposed answer: {answer}\nTrue or False?"


class PTrueOptions(Options):
    prompt: TrueFalsePrompt = TrueFalsePrompt()
    words: tuple[str, str] = ("True", "False")


def p_true(logits: TrueFalseLogits, _: Options) -> float:
    """Renormalised over the two words, since a small model often starts its reply with neither."""
    margin = np.logaddexp.reduce(logits.true) - np.logaddexp.reduce(logits.false)
    return float(0.5 * (1 + np.tanh(margin / 2)))


SIGNALS = (Signal("p_true", TrueFalseLogits, p_true, 1, PROBABILITY, PTrueOptions),)
