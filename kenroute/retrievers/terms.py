"""The words that keyword search matches, with codes, order numbers and versions kept whole."""

import re
import threading
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

import Stemmer

STOP_WORDS = frozenset(
    """a about also am an and any are as at be been being but by can could did do does else for from had has have he
    her hers him his how i if in into is it its me my of ok okay on one ones or our please s same shall she should so
    some such t tell than thanks that the their them then there these they this those to too us was we were what when
    where which who whom whose why will with would you your""".split()  # noqa: SIM905
)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character stands as a word
_LETTER = rf"[^\W_{_UNSPACED}]"
_TOKEN = re.compile(rf"[{_UNSPACED}]|(?:(?<![\w-])--?(?=[a-zA-Z]))?{_LETTER}+(?:(?:_+|[-./]){_LETTER}+)*")
_PART = re.compile(r"\d+(?:\.\d+)*|[^\W\d_]+")
_DASHES = dict.fromkeys(map(ord, "‐‑‒–−"), "-")
_OFF_THE_LINE = re.compile(r"(?<=\d)(?=[²³¹⁰-₎¼-¾⅐-⅞])")  # NFKC would make 106 of 10⁶, and 11/2 of 1½
# A number is a name, and not an amount, after one of these words.
_LABEL = re.compile(
    r"\b(code|error|errno|status|value|number|id|invoice|order|ticket|case|part|item|serial|version|release|model|sku"
    r"|record|issue|bug|contract|account|room|form)s?(?: number| no\.?| id)?:? ?#?$|\bno\. ?$|#$",
    re.IGNORECASE,
)
_COUNTED = re.compile(r" (?!(?:does|means|fails|occurs|status|details)\b)[a-z]{3,}s\b")  # "Can I order 5 laptops?"
_DATE = re.compile(r"\d\d?\.\d\d?\.(?:19|20)\d\d")
_CODE = re.compile(
    r"[a-z]+[-_/]?\d{2,}.*|[a-z]\d+[a-z]\d.*|0x[\da-f]+"  # INV-2024-0103, E42, 0x80070005
    r"|[a-z]+(?:-[a-z]+)+-\d.*|\d+[a-z]+\d.*|\d{3,}-\d{3,}-.*"  # PO-EU-17, 7F3A, 100-200-30
    r"|v?\d+\.\d+\.\d+.*|v\d+\.\d+"  # versions
    r"|[^\W_]+(?:_+[^\W_]+)+|--[a-z].*"  # settings and options
)
_stemmer, _stemming = Stemmer.Stemmer("english", 0), threading.Lock()


@dataclass(frozen=True)
class Code:
    """A string in a question that only an exact match answers."""

    text: str
    term: str
    label: str = ""  # for a plain number, the words that say what it numbers, such as "exit status"


def search_terms(text: str) -> list[str]:
    """Stems, without stop words. "INV-0103" gives "inv0103", and also "inv" and "0103"."""
    return [term for token in _TOKEN.findall(_normal(text)) for term in _terms(token)]


def codes(question: str) -> list[Code]:
    question, found = _normal(question), {}
    for match in _TOKEN.finditer(question):
        token = match[0].lower()
        labelled = _LABEL.search(question, max(0, match.start() - 24), match.start())
        if _CODE.fullmatch(token) and not _DATE.fullmatch(token):
            found[token] = Code(match[0], joined(token))
        elif labelled and re.fullmatch(r"\d[\d./-]*", token) and not _is_amount(question, match):
            found[token] = Code(match[0], joined(token), " ".join(question[: match.start()].split()[-2:]))
    return list(found.values())


def _is_amount(question: str, number: re.Match[str]) -> bool:
    return len(number[0]) < 4 and bool(_COUNTED.match(question, number.end()))


def joined(token: str) -> str:
    """One spelling for E-42, e42 and E_42, and for v2.1 and 2.1. An option keeps its dashes."""
    token = re.sub(r"^v(?=\d+\.\d)", "", token.casefold())
    return token if token.startswith("-") else re.sub(r"[-_/]", "", token)


def mentions(text: str, code: Code) -> bool:
    """Whether the text has the code, however it is spaced, even as the start or end of a longer one."""
    parts = "[-_/. ]{0,2}".join(map(re.escape, _PART.findall(code.text)))
    if code.text.startswith("--"):
        parts = rf"--(?:\[?no-\]?)?{parts}"
    return bool(re.search(rf"(?<![^\W_]){parts}(?![^\W_])", _normal(text), re.IGNORECASE))


def _normal(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", _OFF_THE_LINE.sub(" ", text)).translate(_DASHES)


@lru_cache(maxsize=100_000)
def _terms(token: str) -> tuple[str, ...]:
    token = token.casefold()
    parts = _PART.findall(token)
    words = [part for part in parts if part not in STOP_WORDS]
    with _stemming:  # a stemmer has state
        found = _stemmer.stemWords(words)
    if parts != [token]:
        found.append(joined(token))
        found += [joined(piece) for piece in re.split(r"[./]", token) if "_" in piece]  # schema.journal_mode
    for part in parts:  # so that 8.5 finds 8.5.5
        numbers = part.split(".")[:6]
        found += [".".join(numbers[:end]) for end in range(2, len(numbers))]
    return tuple(dict.fromkeys(found))
