"""A Hugging Face tokenizer as a chat format."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from tokenizers.decoders import DecodeStream
from transformers import AutoConfig, AutoTokenizer

from kenroute.errors import ModelError
from kenroute.models.chat.chat_format import ChatFormat, Ids, TemplateTurns
from kenroute.records import Json


class HfChatFormat(ChatFormat):
    def __init__(self, name: str, folder: Path, template_options: Json) -> None:
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config(decoder=True)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # a damaged file can raise anything
            raise ModelError(f"cannot read the tokenizer or config of '{name}' in {folder}: {error}") from error
        context = getattr(config, "max_position_embeddings", None) or 8192
        template = self.tokenizer.chat_template
        super().__init__(
            name, template.get("default") if isinstance(template, dict) else template, template_options, context
        )
        self.bos, self.eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self._lock = threading.Lock()  # the tokenizer's settings change on every call
        self.close_thinking()

    def encode_text(self, text: str) -> Ids:
        with self._lock:
            ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def token_text(self, token: int) -> str:
        with self._lock:
            return self.tokenizer.decode([token])

    def detokenizer(self) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=True)

        def step(token: int) -> str:
            with self._lock:
                return stream.step(self.tokenizer.backend_tokenizer, token) or ""

        return step

    def grammar_tokenizer(self, vocabulary: int, ends: frozenset[int]) -> LLTokenizer:
        with self._lock:
            return from_tokenizer(self.tokenizer, max(vocabulary, len(self.tokenizer)), [self.eos, *ends - {self.eos}])

    def _apply(self, turns: TemplateTurns, **arguments: Any) -> Ids:
        arguments |= {"return_dict": False, "sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
        with self._lock:
            return tuple(
                self.tokenizer.apply_chat_template(turns, chat_template=self.template, **arguments, **self.options)
            )

    def _render(self, turns: TemplateTurns, **arguments: Any) -> str:
        return self.tokenizer.apply_chat_template(
            turns, chat_template=self.template, tokenize=False, **arguments, **self.options
        )
