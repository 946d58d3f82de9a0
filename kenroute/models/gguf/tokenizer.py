"""A GGUF file's own tokenizer and chat template as a chat format."""

import codecs
import ctypes
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import Any

from jinja2 import Template, TemplateError
from llguidance import LLTokenizer

from kenroute.errors import ModelError
from kenroute.models.chat.chat_format import ChatFormat, Ids, TemplateTurns
from kenroute.models.gguf.context import Model
from kenroute.models.gguf.file import GgufFile
from kenroute.models.gguf.library import llama
from kenroute.models.gguf.runner import fixed_context
from kenroute.records import Json

_SURROGATES = 0xD800  # no valid text holds one, so they can stand in for other characters
# Some of llama.cpp's tokenizers recurse on each character of a word, so a very long one would overflow the stack.
_LONG_RUN = re.compile(r"(?<!\S)\S{1001,}|(?<!\s)\s{1001,}")
_RUN_PART = 1000  # characters


def _in_parts(text: str) -> list[str]:
    runs = _LONG_RUN.finditer(text)
    cuts = [cut for run in runs for cut in range(run.start() + _RUN_PART, run.end(), _RUN_PART)]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


@lru_cache(16)
def _compiled(template: str) -> Template:
    """In a sandbox, with the filters and tags that transformers gives to templates."""
    return llama.llama_chat_format.Jinja2ChatFormatter(template, "", "")._environment


class GgufChatFormat(ChatFormat):
    def __init__(self, name: str, file: GgufFile, template_options: Json) -> None:
        context = fixed_context(file) or file.setting("context_length") or 8192
        super().__init__(name, file.metadata.get("tokenizer.chat_template"), template_options, context)
        self._model = Model(os.fsencode(file.path), vocab_only=True)
        self.vocab = vocab = llama.llama_model_get_vocab(self._model.pointer)
        self._piece = cache(self._read_piece)
        attributes = [llama.llama_vocab_get_attr(vocab, token) for token in range(llama.llama_vocab_n_tokens(vocab))]
        marked = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        specials = {token: attribute for token, attribute in enumerate(attributes) if attribute & marked}
        self.eos = llama.llama_vocab_eos(vocab)
        if self.eos < 0:
            raise ModelError(f"model '{name}' has no end-of-sequence token; use another conversion of it")
        bos = llama.llama_vocab_bos(vocab)
        self.bos = bos if bos >= 0 else None
        self.ends = frozenset({self.eos, *(token for token in specials if llama.llama_vocab_is_eog(vocab, token))})
        self._index_controls(specials)
        try:
            _compiled(self.template)
        except TemplateError as error:
            raise ModelError(f"the chat template of '{name}' is not valid ({error}); use another file") from error
        self.close_thinking()

    def _index_controls(self, specials: Mapping[int, int]) -> None:
        """Control tokens are those marked so, and the added tokens that the template uses, which old files leave
        unmarked. Each is found in a rendered template by its first symbol, which users' text never shows as such.
        """
        self._controls: dict[str, int] = {}
        patterns, symbols, unmarked = {}, set(), []
        for token, attribute in specials.items():
            text = self._spelling(token)
            symbol = re.search(r"[^\w\s]", text)
            is_marked = attribute & llama.LLAMA_TOKEN_ATTR_CONTROL
            if symbol is None or not (is_marked or (len(text) > 1 and text in self.template)):
                continue
            self._controls[text] = token
            symbols.add(symbol[0])
            before = r"\s*" if attribute & llama.LLAMA_TOKEN_ATTR_LSTRIP else ""
            after = r"\s*" if attribute & llama.LLAMA_TOKEN_ATTR_RSTRIP else ""
            patterns[text] = before + re.escape(text) + after
            if not is_marked:
                unmarked.append(f"(?<={re.escape(text[0])})(?={re.escape(text[1:])})")
        longest_first = sorted(patterns, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(patterns[text] for text in longest_first) or "(?!)") + ")")
        self._inside_unmarked = re.compile("|".join(unmarked) or "(?!)")
        self._hide = {ord(symbol): _SURROGATES + number for number, symbol in enumerate(sorted(symbols))}
        self._show = {stand_in: symbol for symbol, stand_in in self._hide.items()}

    def encode_text(self, text: str) -> Ids:
        ids: list[int] = []
        # llama.cpp finds an unmarked token in any text, unless the text is cut inside it.
        for part in chain.from_iterable(map(_in_parts, self._inside_unmarked.split(text))):
            data = part.encode(errors="replace")
            tokens = (llama.llama_token * (len(data) + 4))()
            ids += tokens[: llama.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), False, False)]
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._piece, ids)).decode(errors="replace")

    def token_text(self, token: int) -> str:
        return self.decode([token]) or self._spelling(token)

    def detokenizer(self) -> Callable[[int], str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return lambda token: decoder.decode(self._piece(token))

    def grammar_tokenizer(self, vocabulary: int, ends: frozenset[int]) -> LLTokenizer:
        # A leading 0xFF tells llguidance that no text may become this token.
        special = {*self._controls.values(), *ends}
        pieces = [
            b"\xff" + self._spelling(token).encode() if token in special else self._read_piece(token)
            for token in range(llama.llama_vocab_n_tokens(self.vocab))
        ]
        return LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces + [b""] * (vocabulary - len(pieces)),
            vocab_ptr=self.vocab,
            tokenize_fptr=ctypes.cast(llama.llama_cpp._lib.llama_tokenize, ctypes.c_void_p).value,
            eos_token=[self.eos, *ends - {self.eos}],
        )

    def _apply(self, turns: TemplateTurns, **arguments: Any) -> Ids:
        parts = self._control.split(self._render(self._hidden(turns), **self._hidden(arguments)))
        ids: list[int] = []
        for number, part in enumerate(parts):
            if number % 2:
                ids.append(self._controls[part if part in self._controls else part.strip()])
            elif part:
                ids += self.encode_text(part.translate(self._show))
        if self.bos is not None and ids[:1] != [self.bos] and llama.llama_vocab_get_add_bos(self.vocab):
            ids.insert(0, self.bos)
        return tuple(ids)

    def _render(self, turns: TemplateTurns, **arguments: Any) -> str:
        def raise_exception(message: str) -> None:
            raise TemplateError(message)

        return _compiled(self.template).render(
            messages=turns,
            bos_token="" if self.bos is None else self._spelling(self.bos),
            eos_token=self._spelling(self.eos),
            raise_exception=raise_exception,
            strftime_now=lambda _: self.options["date_string"],
            **(self.options | arguments),
        )

    def _hidden(self, value: Any) -> Any:
        """The same data, with a stand-in for each symbol that could start a control token."""
        if isinstance(value, str):
            return value.translate(self._hide)
        if isinstance(value, Mapping):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        return value

    def _spelling(self, token: int) -> str:
        return llama.llama_vocab_get_text(self.vocab, token).decode(errors="replace")

    def _read_piece(self, token: int) -> bytes:
        """Empty for a control token."""
        size = -llama.llama_token_to_piece(self.vocab, token, None, 0, 0, False)
        buffer = ctypes.create_string_buffer(size)
        llama.llama_token_to_piece(self.vocab, token, buffer, size, 0, False)
        return buffer.raw
