"""The passages that a prompt brings with it: text that a chain has pasted in, and tool results."""

import re
from collections.abc import Iterator

from kenroute.messages.queries import Message, Query
from kenroute.records import Passage, parsed
from kenroute.retrievers.documents.data import as_words
from kenroute.retrievers.documents.sentences import asking_part, sentences

_NAMES = r"context|documents?|docs|sources?|passages?|excerpts?|extracts?|search[ _]results|text|notes?|information"
_MARK = re.compile(rf"</?(?:{_NAMES})\b[^<>\n]{{0,200}}>|\b(?:{_NAMES})\s?:|^#+ (?:{_NAMES})$", re.I | re.M)
_INSTRUCTION = re.compile(
    r"\W*(?:your?|i|please|if|when|answer|reply|respond|use|be|keep|do|don't|never|always|only|given|based|act|avoid"
    r"|write|give|explain|speak|help|make|try|stay|say|hi|hello|thanks)\b",
    re.I,
)
_OPTION = re.compile(
    r"^[ \t]*(?:[-*] )?\(?[A-Ha-h][.):] .*", re.M
)  # of a multiple-choice question, which states nothing
_FEWEST_WORDS = 6
_FEWEST_IN_PASSING = 30  # in the question's own line or an earlier turn, where a sentence or two is only talk


def pasted_passages(query: Query) -> tuple[Passage, ...]:
    calls = {call.id: call for message in query.messages for call in message.tool_calls}
    passages = []
    for number, message in enumerate(query.messages):
        if message.role == "tool":
            call = calls.get(message.tool_call_id or "")
            # "21" says nothing without the call that asked for it.
            about = f"{call.name}: {as_words(parsed(call.arguments) or '')}".replace("_", " ") if call else ""
            value = parsed(message.text)
            text = as_words(value) if isinstance(value, dict | list) else message.text
            passages.append(Passage(text, call.name if call else "tool result", message.tool_call_id or "", about))
        elif message.role != "assistant":
            is_question = number == query.turn
            passages += [Passage(text, "prompt") for text in _paragraphs(message, is_question=is_question)]
    return tuple(passage for passage in passages if passage.text.strip())


def _paragraphs(message: Message, *, is_question: bool) -> Iterator[str]:
    """None for a message that only instructs or talks. In any other, all but the question is evidence."""
    text, fewest = message.text, _FEWEST_WORDS if message.role == "system" else _FEWEST_IN_PASSING
    if is_question:
        start, stop = asking_part(text)
        fewest = _FEWEST_WORDS if "\n" in text.strip() else fewest
        text = f"{text[:start]}\n\n{text[stop:]}"
        text = _OPTION.sub("", text) if len(_OPTION.findall(text)) > 1 else text
    text = text.replace("\\n", "\n")  # as in a list of documents that a template has printed
    stated = sum(len(one.split()) for one in sentences(text) if not _INSTRUCTION.match(one))
    marked = _MARK.split(text, maxsplit=1)[1:]
    if stated >= fewest or (marked and len(marked[0].split()) > 2):
        yield from (paragraph.strip() for paragraph in re.split(r"\n\s*\n", _MARK.sub("\n\n", text)))
