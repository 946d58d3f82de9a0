"""Building and updating an index. New data is written beside the old, and one rename of the manifest swaps them."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kenroute.errors import InputError, KenrouteError, ModelError
from kenroute.models.encoders.embedder import DEFAULT_EMBEDDER, MAX_UNKNOWN, MULTILINGUAL, load_embedder, usual_prefixes
from kenroute.records import Passage
from kenroute.retrievers import coverage
from kenroute.retrievers.documents.chunking import chunk, embedded_text
from kenroute.retrievers.documents.readers import KINDS, READERS_VERSION, Skipped, find_files, read_sections
from kenroute.retrievers.manifest import DAMAGE, VERSION, IndexInfo, describe_index, is_index, write_manifest
from kenroute.retrievers.store import folders
from kenroute.retrievers.store.embedding import Embedding
from kenroute.retrievers.store.keywords import KeywordSearch
from kenroute.retrievers.store.passages import StoredPassages, write_passages
from kenroute.retrievers.store.vectors import VectorSearch, write_vectors
from kenroute.storage import PRIVATE, cache_folder, digest, make_folder, sole_writer, writing
from kenroute.telling import OnProgress, unheard

DEFAULT_CHUNK_TOKENS = 64
MIN_CHUNK_TOKENS = 8
_ENDLESS = 2000  # characters of one unknown word, which counts as a token and would fill a prompt
_FOREIGN_LETTERS = 200  # in a file, or a fifth of it. Fewer are a name or a list of languages


@dataclasses.dataclass(frozen=True)
class IndexReport(IndexInfo):
    embedded: int = 0  # in this run; the others kept their vectors
    removed: int = 0
    changed: bool = False  # False if the index was up to date, so that no file was read

    def news(self) -> list[str]:
        """The notes, unless they were already told when the index was built."""
        return self.notes() if self.changed else []

    def notes(self) -> list[str]:
        """A line for each thing that the user should hear of."""
        return _skips(self.skipped) + [f"warning: {warning}" for warning in self.warnings]


class _OtherScript(Exception):
    pass


def build_index(
    paths: Sequence[Path], out: Path, *, replace: bool = False, on_progress: OnProgress = unheard, **options: Any
) -> IndexReport:
    """Add `paths` to the index `out`, and update all that it holds. The options are those of `_Build`."""
    out, paths = Path(out), [Path(os.path.abspath(path)) for path in paths]
    folders.check_places(paths, out)
    with sole_writer(out), writing(out):
        old = _current(out)
        if old and not replace:
            paths += folders.earlier_paths(paths, out, old)
        build = partial(_Build, old, **options)
        try:
            return build().write(paths, out, on_progress)
        except _OtherScript as why:
            try:
                again = build(embedder=MULTILINGUAL)
                again.warnings.append(f"{why}, so the index uses {MULTILINGUAL}")
                return again.write(paths, out, on_progress)
            except ModelError as error:
                raise ModelError(f"{why}, and {error}; or name an --embedder that reads it") from error
        finally:
            folders.clear(out, _current(out), paths)


def cached_index(paths: Sequence[Path], on_progress: OnProgress = unheard) -> tuple[Path, IndexReport]:
    """An up-to-date index of `paths` in the user's cache. A path that is already an index is returned as it is."""
    from filelock import FileLock

    for path in map(Path, paths):
        if given := _current(path):
            if len(paths) > 1:
                raise InputError(f"{path} is an index; give it alone, or give only documents")
            return path, IndexReport(**vars(given))
    out = cache_folder() / "indexes" / digest(sorted(set(map(os.path.abspath, paths))))
    try:
        make_folder(out.parent)
        # Two questions at once take turns, as neither asked to write.
        with FileLock(out.with_suffix(".turn"), mode=PRIVATE):
            return out, build_index(paths, out, replace=True, on_progress=on_progress)
    except OSError as error:
        raise KenrouteError(f"cannot write {out.parent}: {error.strerror}. Set KENROUTE_CACHE to a folder") from error


class _Build:
    """One reading of the documents, with one embedder. An option that is None keeps the index's setting."""

    def __init__(
        self,
        old: IndexInfo | None,
        embedder: str | None = None,
        chunk_tokens: int | None = None,
        overlap_tokens: int | None = None,
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
    ) -> None:
        name = embedder or (old.embedder if old else DEFAULT_EMBEDDER)
        revision, (query, passage) = None, usual_prefixes(name)
        if old and old.embedder in (name, os.path.realpath(name)):
            revision, query, passage = old.revision, old.query_prefix, old.passage_prefix
        query = query if query_prefix is None else query_prefix
        passage = passage if passage_prefix is None else passage_prefix
        model = load_embedder(name, revision, query, passage)
        if chunk_tokens is None:
            chunk_tokens = min(old.chunk_tokens if old else DEFAULT_CHUNK_TOKENS, model.room)
        if overlap_tokens is None:
            overlap_tokens = old.overlap_tokens if old else 0
        if not MIN_CHUNK_TOKENS <= chunk_tokens <= model.room:
            raise InputError(
                f"--chunk-tokens is {chunk_tokens}; give {MIN_CHUNK_TOKENS} to {model.room}, the most {name} reads"
            )
        if not 0 <= overlap_tokens <= chunk_tokens // 2:
            raise InputError(
                f"--overlap-tokens is {overlap_tokens}; give 0 to {chunk_tokens // 2}, which is half of --chunk-tokens"
            )
        self.old, self.model, self.prefixes = old, model, (query, passage)
        self.sizes = chunk_tokens, overlap_tokens
        self.may_switch = embedder is None and model.name == DEFAULT_EMBEDDER  # to the multilingual embedder
        self.sources: set[str] = set()
        self.skipped: Skipped = []
        self.warnings: list[str] = []

    def write(self, paths: list[Path], out: Path, on_progress: OnProgress) -> IndexReport:
        old, model, (query, passage) = self.old, self.model, self.prefixes
        files, roots = find_files(paths, out, self.skipped), folders.stored_paths(paths, out)
        settings = [VERSION, READERS_VERSION, model.name, model.revision, self.prefixes, self.sizes]
        stamp = digest([settings, roots, self.skipped, [(source, _stat(path)) for source, path in files]])
        folders.clear(out, old, paths)
        old_keys, old_vectors = np.empty((2, 0), np.uint64)
        if old:
            with suppress(*DAMAGE):  # damaged data is not reused, so indexing again repairs it
                old_keys, old_vectors = _stored_vectors(out / old.data)
                if old.stamp == stamp and KeywordSearch.open(out / old.data).count:
                    return IndexReport(**vars(old))

        folder = folders.new_data(out, old, paths)
        keys = write_passages(folder, self._passages(files))
        if not len(keys):
            raise self._nothing(paths)
        passages = StoredPassages(folder)
        embedder = (model.name, model.revision, model.dimension, passage)
        earlier = {}
        if old and (old.embedder, old.revision, old.dimension, old.passage_prefix) == embedder:
            earlier = dict(zip(old_keys.tolist(), np.asarray(old_vectors), strict=True))
        vectors = Embedding(model, keys.tolist(), earlier, out / f".embedded-{digest(embedder)}")
        probes = write_vectors(folder, vectors.blocks(passages, on_progress), len(keys), model.dimension)
        KeywordSearch.build(passages).save(folder)
        content = hashlib.sha256(np.sort(keys).astype("<u8").tobytes()).hexdigest()
        info = IndexInfo(
            *embedder[:3],
            len(keys),
            *self.sizes,
            fingerprint=digest([model.revision or Path(model.name).name, content, *filter(None, self.prefixes)]),
            data=folder.name,
            probes=probes,
            stamp=stamp,
            files=len(self.sources),
            skipped=tuple(self.skipped),
            warnings=tuple(self.warnings),
            query_prefix=query,
            passage_prefix=passage,
            unrelated_cosine=coverage.unrelated_cosine(model, VectorSearch(folder, probes)),
            paths=roots,
        )
        folders.seal(folder)
        write_manifest(out, info)
        for journal in out.glob(".embedded-" + "[0-9a-f]" * 16):
            journal.unlink()
        removed = np.isin(old_keys, keys, invert=True).sum()
        return IndexReport(**vars(info), embedded=vectors.missing, removed=int(removed), changed=True)

    def _passages(self, files: list[tuple[str, Path]]) -> Iterator[tuple[int, Passage]]:
        model = self.model
        for source, path in files:
            length = unknown = 0
            for section in read_sections(path, source, self.skipped):
                for passage in chunk(section, model, *self.sizes):
                    text = passage.text
                    length += len(text)
                    if model.unknown_share([text])[0] > MAX_UNKNOWN:
                        if text.isascii() and len(text) > _ENDLESS:
                            self.skipped.append((f"{source}, {text[:20]}…", "it is encoded data, not words"))
                            continue
                        unknown += sum(letter.isalpha() and not letter.isascii() for letter in text)
                    self.sources.add(source)
                    key = hashlib.blake2b(embedded_text(passage, model).encode(), digest_size=8).digest()
                    yield int.from_bytes(key), passage
            if unknown > min(_FOREIGN_LETTERS, length / 5):
                if self.may_switch:
                    raise _OtherScript(f"{source} is in a script that {model.name} cannot read")
                self.warnings.append(model.unreadable(source))

    def _nothing(self, paths: list[Path]) -> InputError:
        message = f"there is no text to index in {', '.join(map(str, paths))}; give {KINDS} files"
        if self.old:
            message += ". The earlier index is unchanged"
        notes = _skips(self.skipped)
        if len(notes) > 20:
            notes[20:] = [f"and {len(notes) - 20:,} more"]
        return InputError("\n".join([message, *notes]))


def _skips(skipped: Sequence[tuple[str, str]]) -> list[str]:
    return [f"skipped {name}: {why}" for name, why in skipped]


def _current(out: Path) -> IndexInfo | None:
    return describe_index(out) if is_index(out) else None


def _stat(path: Path) -> tuple[int, ...]:
    with suppress(OSError):  # reading the file will report it
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def _stored_vectors(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    keys, vectors = np.load(folder / "keys.npy"), VectorSearch(folder).vectors
    if not len(keys) == len(vectors) == len(StoredPassages(folder)):
        raise ValueError("its arrays differ in size")
    return keys, vectors
