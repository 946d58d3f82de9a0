"""Comparing an answer with gold answers, by its words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

from kenroute.errors import known
from kenroute.records import is_json

F1_CUTOFF = 0.5
MAX_GOLD_WORDS = 12  # for contains and exact: a right answer hardly ever repeats a longer reference word for word
MAX_F1_WORDS = 50
MAX_REFERENCE_WORDS = 30  # a short answer may come in a sentence
_ARTICLES = {"a", "an", "the"}
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts with no spaces, matched character by character
_SIGN = r"(?:(?<![\w)\]%+-])-)?"  # not the hyphen of 1914-1918 or B-52
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)*|(?<![\w.])\.\d+"
_TOKEN = re.compile(
    rf"""(?P<number>{_SIGN}(?:{_DIGITS})(?:/\d+)?)(?P<suffix>(?:st|nd|rd|th|s)\b)?
       | [{_UNSPACED}]
       | [^\W\d_{_UNSPACED}](?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0980-\u0dff])*
         (?:[+\#]+(?!\w)|(?<=\b[abo])-(?![\w-])|(?<=\bab)-(?![\w-]))?  # C++, C#, and grades and blood groups
       | [<>=≤≥≠±√∞♯♭]""",
    re.VERBOSE,
)
_NUMBER = re.compile(rf"{_SIGN}(?:{_DIGITS})(?:/\d+|e[-+]?\d{{1,3}}\b)?")
_FINAL = re.compile(r"####|\\boxed|final answer|answer is|answer:")
_UNITS = "one two three four five six seven eight nine"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = f"zero {_UNITS} ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_COUNTS = {word: n for n, word in enumerate(_WORDS.split())} | {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_SPELT = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[- ]({_UNITS.replace(' ', '|')})|(?<!\bno )(?!one of\b)({'|'.join(_COUNTS)}))\b"
)
_MEASURES = set("$€£¥₹%")
NEGATIONS = {"no", "not", "never", "cannot", "isnt", "arent", "wasnt", "werent", "dont", "doesnt", "didnt", "cant"}
_CLAUSE_END = re.compile(r"[;:!?()\n—]|[,.](?!\w)|\s[-–]\s")
# These two match normalised words. A verb or "but" ends a denial's reach: "what does not burn is neon".
_DENIAL = (
    rf"(?:{'|'.join(sorted(NEGATIONS - {'no'}))}|neither|nor|no longer|rather than|instead of)"
    r"(?: (?:think|believe)(?: \w+){1,2})?"
    r"(?: (?!(?:but|only|just|is|are|was|were|s|and|until|before|than)\b)\w+){0,3}"
)
_IS_WRONG = r"(?:is|was) (?:wrong|incorrect|not (?:correct|right|it))"


def contains(answer: str, golds: Sequence[str]) -> bool:
    """Whether a gold answer appears in the answer as whole words, and is not only denied there."""
    said = f" {' '.join(words_of(answer))} "
    for gold in _usable(golds, answer):
        appears = f" {' '.join(gold)} " in said or _is_letter(gold, answer)
        if appears and not is_denied(gold, answer):
            return True
    return False


def exact(answer: str, golds: Sequence[str]) -> bool:
    return words_of(answer) in _usable(golds, answer)


def f1(answer: str, golds: Sequence[str]) -> bool:
    """Whether the token F1 with some gold answer reaches F1_CUTOFF."""
    said = words_of(answer)
    return any(_overlap(said, gold) >= F1_CUTOFF and not is_denied(gold, answer) for gold in _usable(golds, answer))


def number(answer: str, golds: Sequence[str]) -> bool:
    """Whether the answer's final number equals a gold answer's."""
    said = _final_number(answer)
    if said is None:
        return False
    return any(said == _final_number(gold) and not is_denied(words_of(gold), answer) for gold in golds)


GRADERS: Mapping[str, Callable[[str, Sequence[str]], bool]] = {
    "contains": contains,
    "exact": exact,
    "f1": f1,
    "number": number,
}


def ungradable(grader: str, golds: Sequence[str]) -> str | None:
    """Why this grader cannot grade against these gold answers, or None if it can."""
    if grader != "judge":
        known(grader, "grader", GRADERS)
    if not any(gold.strip() for gold in golds):
        return "there is no gold answer; add one under `answer`, or grade by agreement with --reference"
    if grader == "judge" or any(map(is_json, golds)):
        return None
    if grader == "number":
        found = any(_final_number(gold) is not None for gold in golds)
        return None if found else "no gold answer holds a number; use the contains grader or a model as judge"
    if not (usable := _usable(golds)):
        return f"the gold answer {golds[0][:40]!r} is empty once normalised; use a model as judge"
    shortest = min(map(_length, usable))
    if shortest > (MAX_F1_WORDS if grader == "f1" else MAX_GOLD_WORDS):
        return f"the shortest gold answer has {shortest} words, too many for '{grader}'; use a model as judge"
    return None


def too_long_to_match(grader: str, reference: str) -> bool:
    """Whether a model's answer is prose, which another right answer would hardly repeat word for word."""
    return grader != "number" and _length(words_of(reference)) > MAX_REFERENCE_WORDS


def _length(words: list[str]) -> int:
    """In words. A run of a script with no spaces counts as one."""
    return len(re.sub(f"[{_UNSPACED}] (?=[{_UNSPACED}])", "", " ".join(words)).split())


def _fold(text: str) -> str:
    """One spelling for case, accents, widths and minus signs."""
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞²³¹⁰-⁹])", " ", text)  # 1½ is not 11/2, nor 10² 102
    text = unicodedata.normalize("NFC", re.sub("[\u0300-\u0337]", "", unicodedata.normalize("NFKD", text))).casefold()
    text = text.translate({0x2212: "-", 0x2013: "-", 0x2044: "/", 0x2019: "'"})
    return re.sub(r"-[$€£](?=\d)", "-", text)


def words_of(text: str) -> list[str]:
    """Words and numbers, without punctuation and articles. Signs, decimal points and the ends of C++ and C# stay."""
    text = re.sub(r"(?<=\d)'s\b", "s", _fold(text))  # the 1990's
    text = re.sub(r"(?<=\w)'s\b", " s", text)
    text = re.sub(r"(?<=[^\W\d])'(?=\w)", "", text).replace("&", " and ")
    text = re.sub(r"\b(?:[a-z]\.){2,}(?:[a-z]\b)?", lambda m: m[0].replace(".", "") + " ", text)  # U.S.A.
    words = [
        _digits(match["number"]) + (match["suffix"] or "") if match["number"] else match[0]
        for match in _TOKEN.finditer(_in_digits(text))
    ]
    # A closing "a" is a name, as in vitamin A.
    return [word for at, word in enumerate(words, 1) if word not in _ARTICLES or (word == "a" and at == len(words))]


def _digits(text: str) -> str:
    """1,000 is 1000 and 2.50 is 2.5, but 007 is not 7."""
    text = re.sub(r"^(-?)\.", r"\g<1>0.", text.replace(",", ""))
    return text.rstrip("0").rstrip(".") if text.count(".") == 1 and "/" not in text else text


def _in_digits(text: str) -> str:
    """Numbers below a hundred that are spelt out, such as twenty-seven."""
    return _SPELT.sub(lambda match: str(sum(_COUNTS[word] for word in match.groups() if word)), text)


def _usable(golds: Sequence[str], answer: str = "") -> list[list[str]]:
    """The gold answers that have words. An answer may leave out a sign such as $ or %, but not give another."""
    signs = _MEASURES & set(answer)
    fitting = (gold for gold in golds if not signs or _MEASURES & set(gold) <= signs)
    return [words for gold in fitting if (words := words_of(gold))]


def is_denied(gold: list[str], answer: str) -> bool:
    """Whether the answer names the gold only to deny it: "not in Paris", or "Paris is not the capital"."""
    if not re.search(r"(?i)n[o'’]t\b|\b(?:ne[vi]|no[r ]|rather|instead|wrong|incorrect)", answer):
        return False
    answer = re.sub(r"(?i)\b(?:is|was|are|were)(?: not|n['’]t) the\b(?! only| same)", "is wrong", answer)
    clauses = [" ".join(words_of(clause)) for clause in _CLAUSE_END.split(answer)]
    named = r"(?: \|)* ".join(map(re.escape, gold))
    denied = rf"(?<!\S)(?:{_DENIAL} {named}|{named} {_IS_WRONG})(?!\S)"
    rest, denials = re.subn(denied, "|", " | ".join(clauses))
    return denials > 0 and not re.search(rf"(?<!\S){named}(?!\S)", rest)


def _is_letter(gold: list[str], answer: str) -> bool:
    """The choice A, told from the article by its capital and by what stands around it."""
    named = gold[-1] == "a" and (len(gold) == 1 or f" {' '.join(gold[:-1])} a " in f" {_fold(answer)} ")
    return named and bool(re.search(r"\bA(?:[).:,*]|\s+is\b)|[a-z:] A\b(?![+-])", answer))


def _overlap(ours: list[str], theirs: list[str]) -> float:
    return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))


def _final_number(text: str) -> Fraction | None:
    """The first number after the last mark such as "answer is", or else the last number."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _fold(text).replace("{,}", ","))
    marked = _FINAL.split(text)
    line = marked[-1].lstrip(" :*\n").partition("\n")[0].rpartition("=")[2] if len(marked) > 1 else ""
    found = _NUMBER.findall(line)[:1] or _NUMBER.findall(text)[-1:]
    found = found or _NUMBER.findall(_in_digits(text))[-1:]
    try:
        return Fraction(found[0].replace(",", "")) if found else None
    except (ValueError, ZeroDivisionError):  # such as 1.2.3
        return None
