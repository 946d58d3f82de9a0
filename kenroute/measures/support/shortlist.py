"""Choosing, by words alone, the few sentences of the passages that could support a claim."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from kenroute.measures.support.claims import spans, terms
from kenroute.records import Passage

Terms = frozenset[str]
_LONGEST = 400  # characters; a listing has no full stops, and is cut at line ends or spaces
_MOST_DISTANT = 2  # sentences from elsewhere in one premise
# A blank line, or the end of a table's row.
_PARAGRAPH = re.compile(r"\n[ \t]*\n\s*|(?: \| [^\n|]*|; \w[^\n:;]*: [^\n;]*)\n")
_RUN_TOGETHER = re.compile(r"(?<=[a-z]{2}[.!?])(?=[A-Z][a-z])")  # a full stop that has lost its space


@dataclass(frozen=True, order=True)
class Sentence:
    """`passages[passage].text[start:end]`"""

    passage: int
    start: int
    end: int
    paragraph: int
    terms: Terms


class Premises:
    def __init__(self, passages: Sequence[Passage], stretch: int) -> None:
        self._passages, self._stretch = passages, stretch
        self._titles = [_title(passage) for passage in passages]
        self._title_terms = [terms(title) for title in self._titles]
        self.sentences: list[Sentence] = []
        self._paragraphs: list[list[Sentence]] = []
        for number, passage in enumerate(passages):
            for pieces in _paragraphs(passage.text):
                at = len(self._paragraphs)
                self._paragraphs.append([Sentence(number, a, b, at, terms(passage.text[a:b])) for a, b in pieces])
                self.sentences += self._paragraphs[-1]
        self._counts = Counter(term for sentence in self.sentences for term in self.terms_of([sentence]))
        self._around = [self.terms_of(paragraph) for paragraph in self._paragraphs]
        self.terms = frozenset(self._counts)

    def worth(self, found: Terms) -> float:
        """A term counts for more, the fewer sentences hold it."""
        return math.fsum(math.log(1 + len(self.sentences) / self._counts.get(term, 1)) for term in found)

    def text(self, sentence: Sentence) -> str:
        return self._passages[sentence.passage].text[sentence.start : sentence.end]

    def premise(self, chosen: Sequence[Sentence]) -> str:
        """The sentences in their own order, after the title of the first one's passage."""
        title, text = self._titles[chosen[0].passage], " ".join(" ".join(map(self.text, sorted(chosen))).split())
        return f"{title}: {text}" if title else text

    def terms_of(self, chosen: Iterable[Sentence]) -> Terms:
        return frozenset().union(*(sentence.terms | self._title_terms[sentence.passage] for sentence in chosen))

    def best(self, said: Terms, asked: Terms) -> int:
        """The sentence that holds most of what is said, in a paragraph that is about what was asked."""

        def promise(at: int) -> float:
            sentence = self.sentences[at]
            new = 2 * self.worth(sentence.terms & said - asked) + self.worth(sentence.terms & said & asked)
            return new + self.worth(self._around[sentence.paragraph] & (said | asked))

        return max(range(len(self.sentences)), key=promise)

    def widened(self, at: int, wanted: Terms, *, distant: bool) -> list[Sentence]:
        """That sentence first, then its neighbours, then others that hold terms which those lack."""
        best = self.sentences[at]
        runs = (
            self.sentences[start : start + self._stretch] for start in range(max(0, at - self._stretch + 1), at + 1)
        )
        near = ([one for one in run if one is not best and one.passage == best.passage] for run in runs)
        chosen = [best, *max(near, key=lambda run: self.worth(self.terms_of(run) & wanted - best.terms))]
        for _ in range(_MOST_DISTANT):
            lacking = wanted - self.terms_of(chosen)
            others = self.sentences if distant else self._paragraphs[best.paragraph]
            extra = max(others, key=lambda sentence: self.worth(sentence.terms & lacking))
            chosen += [extra] if extra.terms & lacking else []
        return chosen


def _title(passage: Passage) -> str:
    """The file's name and the headings, which often alone name the subject."""
    name = PurePath(passage.source).stem if PurePath(passage.source).suffix else ""
    return " > ".join(filter(None, [re.sub("[-_]", " ", name), passage.title]))[-_LONGEST // 2 :]


def _paragraphs(text: str) -> Iterator[list[tuple[int, int]]]:
    for start, end in pairwise([0, *(found.end() for found in _PARAGRAPH.finditer(text)), len(text)]):
        cuts = [start, *(found.start() for found in _RUN_TOGETHER.finditer(text, start, end)), end]
        pieces = [one for a, b in pairwise(cuts) for x, y in spans(text[a:b]) for one in _cut(text, a + x, a + y)]
        if pieces:
            yield pieces


def _cut(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    while end - start > _LONGEST:
        least, most = start + _LONGEST // 4, start + _LONGEST
        cut = next((at for gap in "\n " if (at := text.rfind(gap, least, most)) > 0), most)
        yield start, cut
        start = cut + text[cut].isspace()
    yield start, end
