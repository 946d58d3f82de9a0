"""Turning a query of any length into the few texts that are embedded for it."""

from dataclasses import dataclass

from kenroute.models.encoders.embedder import MAX_UNKNOWN, Embedder
from kenroute.retrievers.documents.sentences import sentences
from kenroute.textfiles import whole

MAX_WINDOWS = 64
_DILUTED = 64  # tokens, past which one question hardly moves the vector of the whole text


@dataclass(frozen=True)
class Views:
    """A passage's score is its best cosine with any of `texts`."""

    texts: tuple[str, ...]
    question: int | None = None  # which of them is the question in a query longer than the window
    warnings: tuple[str, ...] = ()


def views_of(query: str, embedder: Embedder) -> Views:
    query = whole(query).strip()
    tokens = embedder.count([query])[0]
    texts, asked, warnings = embedder.split(query, embedder.room) if tokens else [], None, []
    long = len(texts) > 1
    if len(texts) > MAX_WINDOWS:
        texts = texts[: MAX_WINDOWS // 2] + texts[-MAX_WINDOWS // 2 :]
        warnings.append(
            f"the query has {tokens:,} tokens; retrieval read {sum(embedder.count(texts)):,} at its two ends"
        )
    if tokens > _DILUTED:
        parts = [line.strip() for sentence in sentences(query) for line in _last_line_apart(sentence)]
        ends = [embedder.split(parts[-1], _DILUTED)[-1], embedder.split(parts[0], _DILUTED)[0]]
        questions = (part for part in (*parts[:-4:-1], parts[0]) if part.endswith(("?", "？")))
        if asked := next(questions, None):
            asked = embedder.split(asked, _DILUTED)[-1]
        texts += [*ends, *filter(None, [asked])]
    texts = list(dict.fromkeys(texts))
    readable = [text for text, share in zip(texts, embedder.unknown_share(texts), strict=True) if share <= MAX_UNKNOWN]
    if len(readable) < len(texts):
        warnings.append(embedder.unreadable("the query"))
    return Views(tuple(readable), readable.index(asked) if long and asked in readable else None, tuple(warnings))


def _last_line_apart(sentence: str) -> list[str]:
    """Logs and tables have no full stops, so a question on the line after them would be part of their sentence."""
    head, _, last = sentence.strip().rpartition("\n")
    return [head, last] if head.strip() and last.lstrip()[:1].isupper() else [sentence]
