"""The gate on a model behind a URL: one token for each probe, and the likeliest alternatives to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kenroute.errors import SignalError
from kenroute.measures.case import Case
from kenroute.messages.queries import Query, Settings, Turns
from kenroute.models.backend import Capture, Generation, Prompt
from kenroute.policies import prompts
from kenroute.policies.schema import Policy
from kenroute.signals.evidence import Assessment, Evidence, Kind, QuickAnswer
from kenroute.signals.methods.quick_answer import TOP_K

_NO_THINKING = "turn its thinking off, as with extra_body: {reasoning_effort: none}"


def _assessment(policy: Policy, query: Query, top: Sequence[tuple[str, float]]) -> Assessment:
    words = policy.options("internal_confidence").words
    yes, no = (next((logprob for token, logprob in top if token.strip() == word), None) for word in words)
    if yes is None and no is None:
        raise SignalError(
            f"neither {words[0]} nor {words[1]} is among the model's likeliest replies, which start with {top[0][0]!r}"
        )
    floor = top[-1][1]  # a word that is not listed is at most this likely
    margin = (floor if yes is None else yes) - (floor if no is None else no)
    return Assessment(np.array([[margin]]))  # the last cell of a local model's map


def _quick_answer(policy: Policy, query: Query, top: Sequence[tuple[str, float]]) -> QuickAnswer:
    if len(top) < TOP_K:
        raise SignalError(f"the server lists {len(top)} likely tokens, and {TOP_K} are needed; raise its limit")
    tokens, logprobs = zip(*top[:TOP_K], strict=True)
    unseen = np.empty(0)
    return QuickAnswer(np.nan, unseen, np.array(logprobs), tokens, unseen, query.question)


@dataclass(frozen=True)
class Probe:
    unit: str  # of work
    owner: str  # the signal whose options word it
    interpret: Callable[[Policy, Query, Sequence[tuple[str, float]]], Evidence]

    def prompt(self, policy: Policy, case: Case) -> Prompt:
        messages, settings = _messages(policy, self.owner, case.query), Settings(max_tokens=1, temperature=0.0)
        return Prompt(messages, settings, case.call, capture=Capture(logprobs=True, top_k=TOP_K))

    def evidence(self, policy: Policy, case: Case, reply: Generation) -> Evidence:
        return self.interpret(policy, case.query, _likeliest(reply, policy.gate_model))


PROBES: Mapping[Kind, Probe] = {
    Assessment: Probe("gate:assessment", "internal_confidence", _assessment),
    QuickAnswer: Probe("gate:quick", "first_token_entropy", _quick_answer),
}


def _messages(policy: Policy, owner: str, query: Query) -> Turns:
    options = policy.options(owner)
    if policy.gate.layout == "paper":
        return prompts.probe_messages(options.prompt, options.examples, query.history, query.question)
    # The server's own prompt cache then reads the question once, for the probes and the answer.
    trunk = prompts.answer_messages(policy.generation, Query(query.messages[: query.turn + 1]))
    return prompts.branch_messages(trunk, options.prompt)


def _likeliest(reply: Generation, model: str) -> list[tuple[str, float]]:
    top = sorted(reply.alternatives, key=lambda pair: -pair[1])
    if reply.thinking or (top and "think>" in top[0][0]):
        raise SignalError(f"model '{model}' starts by thinking, so its first token tells nothing; {_NO_THINKING}")
    if not top:
        raise SignalError(f"model '{model}' gave no top_logprobs; use a server that does, or {_NO_THINKING}")
    return top
