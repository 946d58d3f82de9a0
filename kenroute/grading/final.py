"""Finds the final answer in a reply, so that two models' replies are compared by that and not by their prose."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

from kenroute.grading.words import GRADERS, NEGATIONS, is_denied, too_long_to_match, words_of
from kenroute.records import ToolCall, is_json, parsed

Form = Literal["call", "data", "value", "words", "prose"]
MAX_WORDS = 40  # past this, a sentence is an explanation
_BRIEF_WORDS = 120
_ENDS = 2000  # characters at each end of a reply in which a final answer is looked for
_FIELD = re.compile(r"""["'](?:final[_ ]?)?(?:answer|result)["']\s*:\s*""", re.I)
_RESULT = re.compile(r"(?:final[_ ]?)?(?:answer|result)", re.I)
_JSON_BLOCK = re.compile(r"```(?:json)?\s*+([\[{].*?)```", re.S | re.I)
_EXPLANATIONS = {"reasoning", "reason", "rationale", "explanation", "thought", "thoughts", "steps", "confidence"}
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.I | re.S)
_STATED = re.compile(r"(?:\banswer(?:\s+is\b[\s*]*:?|[\s*]*:)|^####(?=\s*[-$]?[\d.,/]+\s*$))[\s*]*(.+)", re.I | re.M)
_OPTION = re.compile(r"(?:[Oo]ption )?(?:\(([A-Ja-j])\)|([A-J])(?:\)|[.:](?![ ]?[A-Z]\.)|$))(?:[\s*].*|\.)?", re.S)
_YES_OR_NO = re.compile(r"(yes|no|true|false)[*]*(?:[.,!:;]|\s*$|\s*\n)", re.I)
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d{1,40}|(?=\.\d))(?:\.\d{1,40})?(?:/\d{1,40})?"
_QUANTITY = re.compile(rf"(?:[a-z] ?= ?)?[$€£]?({_NUMBER})(?: ?[%°]|(?: [a-z]{{2,}}){{1,3}})?", re.I)
_SCALES = re.compile(r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|pi|bce?|[ap]m)\b", re.I)
_MARKUP = re.compile(r"\\(?:left|right|[,;! ()\[\]])|\^\{?\\circ\}?|\*\*|`|\\?\$(?!\d)")
_BOLD = re.compile(r"(?<!\S)\*\*([^*\n]*[^*\n:])\*\*(?!:)")
_CODE = re.compile(r"[\[\]{}\\^=<>_|~@#]|\w\(|^[(,.;:/-]|[,;/-]$")  # or a formula: every character counts
_DECLINES = re.compile(
    r"(?:(?:I'm |I am )?sorry,? (?:but )?)?I (?:don.t|do not|can.t|cannot) (?:know|answer|help)", re.I
)
_FILLER = set(words_of("is are was were be been it its that this of in on at to by for as and s so with"))
_RIVALS = NEGATIONS | set(words_of("or nor neither rather instead wrong incorrect"))


@dataclass(frozen=True)
class Final:
    reply: str
    said: str  # what the reply marks as its answer, or else all of it
    kind: Form
    text: str  # in one spelling; for `words`, those of a sentence that the question did not hold
    is_json: bool = False  # and so for a program, which needs it exactly


def final_answer(reply: str, tool_calls: Sequence[ToolCall] = (), question: str = "") -> Final:
    """The first of: tool calls, JSON, a tagged, boxed or stated result, an option, a sentence, a number."""
    reply = reply.strip()
    if tool_calls:
        calls = sorted([call.name, _canonical(call.arguments)] for call in tool_calls)
        return Final(reply, reply, "call", json.dumps(calls))
    if (data := _data(reply)) is not None:
        if isinstance(data, dict) and len(data) == 1 and _RESULT.fullmatch(name := next(iter(data))):
            said = data[name] if isinstance(data[name], str) else _spelt(data[name])
            return Final(reply, said, *_value(said or "''"), is_json=True)
        return Final(reply, _spelt(data), "data", _spelt(data), is_json=True)
    for find in (_json_field, _tagged, _boxed):
        found = find(reply)
        if found is not None:
            return Final(reply, found, *_value(found or "''"))
    if _DECLINES.match(reply):
        return Final(reply, reply, "prose", "")
    if stated := _stated(reply):
        return Final(reply, stated, *_value(stated, question))
    return Final(reply, reply, *_unmarked(reply, question))


def same_answer(ours: Final, theirs: Final, grader: str | None = None) -> bool:
    """Whether two models gave the same answer, in either order. A grader compares them in its own way."""
    if ours.is_json and theirs.is_json:
        return ours.text == theirs.text and (ours.kind == "data") == (theirs.kind == "data")
    if "data" in (ours.kind, theirs.kind):  # a list may also be stated in a sentence
        return _value(ours.said) == _value(theirs.said)
    if grader is None or "call" in (ours.kind, theirs.kind):
        return _same_result(ours, theirs)
    if grader == "contains" and _same_result(ours, theirs):
        return True
    matches = GRADERS[grader]
    if grader == "number":
        return matches(ours.reply, [theirs.reply])
    one, other = words_of(ours.said), words_of(theirs.said)
    if not one or not other:
        return bool(ours.said) and ours.said == theirs.said
    if NEGATIONS.isdisjoint(one) != NEGATIONS.isdisjoint(other):  # "safe" appears in "not safe"
        return False
    found = matches(ours.said, [theirs.said]), matches(theirs.said, [ours.said])
    if grader == "contains":
        return any(found) or Counter(one) == Counter(other)
    return all(found)


def agrees(ours: Final, reference: Final, grader: str) -> bool | None:
    """None where the two differ but only a judge could say whether that matters, as with two paragraphs."""
    is_same = same_answer(ours, reference, grader)
    return None if not is_same and needs_a_judge(reference, grader) else is_same


def needs_a_judge(reference: Final, grader: str) -> bool:
    return not (reference.kind == "call" or reference.is_json) and too_long_to_match(grader, reference.said)


def is_right(answer: str, golds: Sequence[str], grader: str) -> bool:
    """A gold answer that is JSON is compared field by field, whatever the grader."""
    if not any(map(is_json, golds)):
        return GRADERS[grader](answer, golds)
    ours = final_answer(answer)
    exact = [gold for gold in golds if is_json(gold) and (ours.is_json or "{" in gold)]
    others = [gold for gold in golds if gold not in exact]
    return any(same_answer(ours, final_answer(gold)) for gold in exact) or GRADERS[grader](answer, others)


def _same_result(ours: Final, theirs: Final) -> bool:
    """An empty answer or an "I don't know" agrees with nothing, and prose only with the same prose."""
    if not ours.text or not theirs.text:
        return False
    if ours.text == theirs.text:
        return True
    kinds = {ours.kind, theirs.kind}
    if "words" not in kinds or kinds & {"call", "prose"}:
        return False
    # A sentence may say more than the other answer, but not a second number, an alternative or the opposite.
    fewer, more = sorted((set(ours.text.split()), set(theirs.text.split())), key=len)
    extra = more - fewer
    rival_number = any(map(_is_number, extra)) and all(map(_is_number, fewer))
    return fewer <= more and not rival_number and not extra & _RIVALS


def _unmarked(reply: str, question: str) -> tuple[Form, str]:
    lead = reply.lstrip("*")
    if option := _OPTION.fullmatch(lead):
        return "value", (option[1] or option[2]).lower()
    if verdict := _YES_OR_NO.match(lead):
        return "value", verdict[1].lower()
    if "```" not in reply:
        if bold := _bold(reply, question):
            return _value(bold, question)
        if number := _worked_number(reply, question):
            return _value(number)
        if len(reply.split()) <= MAX_WORDS and "\n" not in reply:
            return _value(reply, question)
    return "prose", " ".join(reply.split())


def _json_field(text: str) -> str | None:
    """Models often write JSON that does not parse, such as LaTeX with bare backslashes, so a field is found by name."""
    end = text[-200:] if _FIELD.search(text[-200:]) else text  # it mostly closes a long reply
    if fields := list(_FIELD.finditer(end)):
        rest = end[fields[-1].end() :][:_ENDS]
        if quoted := re.match(r'"((?:[^"\\]|\\.)*)"', rest, re.S):
            return re.sub(r'\\(["\\/])', r"\1", quoted[1])
        try:
            return json.dumps(json.JSONDecoder().raw_decode(rest)[0], sort_keys=True, ensure_ascii=False)
        except (ValueError, RecursionError):
            return rest.partition("\n")[0].rstrip(" ,}")
    return None


def _data(text: str) -> Any:
    """The JSON that a reply is, ends in or holds in its one code block, less its explanations. Else None."""
    blocks = _JSON_BLOCK.findall(text) if "```" in text else []
    found = parsed(blocks[0]) if len(blocks) == 1 else parsed(text)
    if found is None and text.endswith("}") and '{"' in "".join(text.split()):
        found = parsed(text[text.find("{") :])
    if not isinstance(found, dict):
        return found if isinstance(found, list) else None
    has_result = any(map(_RESULT.fullmatch, found))

    def explains(name: str, value: Any) -> bool:
        is_label = isinstance(value, str) and len(value.split()) < 2  # "reason": "fraud"
        if has_result or name.lower() == "confidence":
            return name.lower() in _EXPLANATIONS and not (is_label and name.lower() == "reason")
        return name.lower() in _EXPLANATIONS and isinstance(value, str) and not is_label

    return {name: value for name, value in found.items() if not explains(name, value)} or found


def _spelt(value: Any) -> str:
    """With its keys in order, and 10.0 as 10."""
    numbers = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(numbers, sort_keys=True, ensure_ascii=False)


def _tagged(text: str) -> str | None:
    found = _TAGGED.findall(text[-_ENDS:]) if "</" in text else ()
    return found[-1] if found else None


def _boxed(text: str) -> str | None:
    _, mark, rest = text.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest[:_ENDS] if mark else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:at]
    return None


def _stated(text: str) -> str | None:
    if "answer" not in text.lower() and "####" not in text:
        return None
    found = _STATED.findall(text[-_ENDS:]) or _STATED.findall(text[:_ENDS])
    if not found:
        return None
    if _OPTION.fullmatch(found[-1].strip()):
        return found[-1]
    return _first_sentence(found[-1])


def _bold(text: str, question: str) -> str:
    """What a brief reply's first sentence puts in bold, or a longer reply's only bold words. Headings do not count."""
    if len(text.split()) <= _BRIEF_WORDS:
        spans = _BOLD.findall(_first_sentence(text.partition("\n")[0])) or _BOLD.findall(text)[-1:]
    elif len(spans := _BOLD.findall(text)) > 1:
        return ""
    new = [span for span in spans if set(words_of(span)) - _asked(question)]
    return " ".join(span for span in new if not is_denied(words_of(span), text))


def _worked_number(text: str, question: str) -> str | None:
    """The one new number in the last sentence of a calculation."""
    last = re.split(r"(?<=[^\d][.!?])\s+|(?<=\d[.!?])\s+(?=[A-Z])|\n", text[-400:])[-1]
    if "=" not in text and not re.match(r"(?:So|Thus|Therefore|Hence)\b", last):
        return None
    numbers = [one for one in re.findall(rf"(?<![\w.]){_NUMBER}", last.rpartition("=")[2]) if one]
    numbers = [one for one in numbers if one not in _asked(question)] or numbers
    return numbers[0] if len(numbers) == 1 else None


@lru_cache(maxsize=8)
def _asked(question: str) -> frozenset[str]:
    return frozenset(words_of(question[-_ENDS:])) - NEGATIONS


@lru_cache(maxsize=1024)
def _value(text: str, question: str = "") -> tuple[Form, str]:
    if len(text) > _ENDS:
        return "prose", " ".join(text.split())
    text = re.sub(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}", r"\1", _boxed(text) or text)
    text = _MARKUP.sub("", text).replace("\\%", "%").replace("\\$", "$").replace("{,}", ",").replace("\u2212", "-")
    text = re.sub(r"\\[dt]?frac\{(-?\w+)\}\{(\w+)\}", r"\1/\2", text).strip()
    if option := _OPTION.fullmatch(text):
        return "value", (option[1] or option[2]).lower()
    bare = text.removesuffix(".") or text
    if len(bare) > 1 and bare[0] == bare[-1] and bare[0] in "'\"":
        bare = bare[1:-1] or "''"
    quantity = _QUANTITY.fullmatch(bare)
    if quantity and quantity[1] and not _SCALES.search(bare) and not re.match(r"0\d", quantity[1]):
        above, _, below = quantity[1].replace(",", "").partition("/")
        if int(below or 1):
            number = Fraction(above) / int(below or 1)
            return "value", str(number) if number.denominator == 1 else f"{float(number):.10g}"
    if _CODE.search(bare) or not (words := words_of(bare)):
        return "value", re.sub(r"\s+", "", bare).replace('"', "'")
    # An answer that only repeats the question's words, such as a choice between two, keeps them in their order.
    new = [word for word in words if word not in _asked(question) and word not in _FILLER]
    return ("words", " ".join(new)) if new else ("value", " ".join(words))


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[^A-Z][.!?])\s+(?=[A-Z])", text, maxsplit=1)[0]


def _is_number(word: str) -> bool:
    return word.lstrip("-")[:1].isdigit()


def _canonical(arguments: str) -> str:
    value = parsed(arguments)
    return arguments.strip() if value is None else _spelt(value)
