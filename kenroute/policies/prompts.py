"""The messages that a route's model and the gate's probes are given."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kenroute.messages.queries import Message, Query, Settings, Turns, leading_system
from kenroute.policies.schema import Caveat, GenerationSpec
from kenroute.records import Passage, distinct, without
from kenroute.signals.templates import Example, ProbePrompt

# Stands for the question where a prompt's fixed opening, or the question's place in it, is to be found.
BLANK = "\ue000"


def fill(template: str, **texts: str) -> str:
    """Substitute in one pass, so that braces in the texts stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: texts.get(match[1], match[0]), template)


def answer_messages(
    spec: GenerationSpec, query: Query, passages: Sequence[Passage] = (), *, verbatim: bool = False
) -> Turns:
    """The policy's system prompt and the caller's, the examples, then the conversation.

    Unless `verbatim`, the turns take the plain form that every chat template accepts, with one system prompt.
    """
    turns = list(query.messages) if verbatim else [_plain(turn) for turn in query.messages]
    if passages:
        texts = "\n\n".join(passage.shown for passage in passages)
        turns[query.turn] = replace(
            turns[query.turn], text=fill(spec.with_passages, passages=texts, query=query.question)
        )
    leading = len(leading_system(turns))
    system = [spec.system or "", *(turn.text for turn in turns[:leading])]
    examples = [
        (fill(spec.with_passages, passages=e.passage, query=e.query) if passages and e.passage else e.query, e.answer)
        for e in spec.examples
    ]
    if leading and (verbatim or any(turn.parts for turn in turns[:leading])):
        first = replace(turns[0], text="\n\n".join(filter(None, system[:2])))
        return (first, *turns[1:leading], *_opening("", examples), *turns[leading:])
    return (*_opening("\n\n".join(filter(None, system)), examples), *turns[leading:])


def _plain(turn: Message) -> Message:
    """Parts stay only where they say more than their text, as an image or `cache_control` does."""
    if turn.parts and all(part.keys() == {"type", "text"} for part in turn.parts):
        turn = replace(turn, parts=())
    if turn.extra.get("role") == "developer":
        turn = replace(turn, extra=without(turn.extra, {"role"}))
    return turn


def without_caveats(query: Query, caveat: Caveat | None) -> Query:
    """A model that saw them in its earlier answers would write them itself."""
    endings = tuple(filter(None, caveat.endings.values())) if caveat else ()
    turns = [
        replace(turn, text=turn.text.rpartition("\n\n(")[0], parts=())
        if turn.role == "assistant" and turn.text.endswith(endings)
        else turn
        for turn in (query.messages if endings else ())
    ]
    return replace(query, messages=tuple(turns)) if turns else query


def fixed_messages(spec: GenerationSpec, grounded: bool) -> Turns:
    """The prompt of a blank question. What it shares with a real prompt is the same for every query."""
    passages = [Passage(BLANK)] if grounded else []
    return answer_messages(spec, Query((Message("user", BLANK),)), passages)


def probe_messages(
    prompt: ProbePrompt, examples: Sequence[Example], history: Sequence[Message], question: str
) -> Turns:
    """A probe's own prompt. The caller's system prompt stays out of it, so that it is routed on the question."""
    shots = [(fill(prompt.user, query=example.query), example.answer) for example in examples]
    return (*_opening(prompt.system, shots), *history, Message("user", fill(prompt.user, query=question)))


def branch_messages(trunk: Sequence[Message], prompt: ProbePrompt) -> Turns:
    """A probe that follows the question inside the answer's own prompt."""
    after = prompt.user.partition("{query}")[2]
    instruction = f"\n\n{prompt.system}" if prompt.system else ""
    return (*trunk[:-1], Message("user", trunk[-1].text + after + instruction))


def answer_settings(spec: GenerationSpec, given: Settings) -> Settings:
    return replace(
        given,
        max_tokens=given.max_tokens or spec.max_tokens,
        temperature=spec.temperature if given.temperature is None else given.temperature,
        stop=distinct(given.stop + spec.stop),
    )


def unchosen(spec: GenerationSpec, given: Settings) -> frozenset[str]:
    """The settings that may give way: a token limit that nobody chose, and a temperature that is not the caller's."""
    names = {"temperature"} if "max_tokens" in spec.model_fields_set else {"temperature", "max_tokens"}
    return frozenset(name for name in names if getattr(given, name) is None)


def _opening(system: str, examples: Iterable[tuple[str, str]]) -> list[Message]:
    turns = [Message("system", system)] if system else []
    for question, answer in examples:
        turns += [Message("user", question), Message("assistant", answer)]
    return turns
