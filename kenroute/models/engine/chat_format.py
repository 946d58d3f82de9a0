"""Messages to token ids and back, for any chat template. Loads no weights."""

import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from kenroute.errors import ModelError, TooLong, Unsupported
from kenroute.queries import Message
from kenroute.storage import digest

Ids = tuple[int, ...]
# A template that prints today's date, or opens with a thinking block, would move every signal.
_TEMPLATE_DEFAULTS = {"enable_thinking": False, "date_string": "26 Jul 2024"}
_MAX_CHARACTERS_PER_TOKEN = 32


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class ChatFormat:
    def __init__(self, name: str, folder: Path, template_options: Mapping[str, Any]) -> None:
        self.name = name
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config(decoder=True)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # a damaged file can raise anything
            raise ModelError(f"cannot read the tokenizer or config of '{name}' in {folder}: {error}") from error
        if not self.tokenizer.chat_template:
            raise ModelError(f"model '{name}' has no chat template; use its instruction-tuned variant")
        self.context: int = getattr(self.config, "max_position_embeddings", None) or 8192
        self._options = _TEMPLATE_DEFAULTS | dict(template_options)
        self.template_hash = digest([self.tokenizer.chat_template, self._options])
        self._lock = threading.Lock()  # the tokenizer's settings change on every call
        self._has_system_role = self._keeps_system_text()
        # Admission, the gate and the answer all ask for the same prompt.
        self.encode = lru_cache(512)(self._encode)
        self.first_token = lru_cache(32)(self._first_token)

    def fit(self, messages: tuple[Message, ...], room: int = 0) -> Ids:
        """The prompt's ids, if `room` more tokens fit after them."""
        characters = sum(len(message.text) for message in messages)
        size = f"{characters:,} characters"
        if characters <= _MAX_CHARACTERS_PER_TOKEN * self.context:
            ids = self.encode(messages)
            if len(ids) + room <= self.context:
                return ids
            size = f"{len(ids):,} tokens" + f" and the answer needs {room:,}" * bool(room)
        raise TooLong(
            f"the prompt has {size}, but {self.name} reads {self.context:,} tokens; "
            "shorten it, or add a route whose model has a longer context"
        )

    def encode_text(self, text: str) -> Ids:
        """Plain text, in which control tokens stay text."""
        with self._lock:
            return tuple(
                self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            )

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _encode(self, messages: tuple[Message, ...]) -> Ids:
        try:
            return self._apply(self._turns(messages), add_generation_prompt=True)
        except TemplateError as error:
            raise Unsupported(f"the chat template of {self.name} refuses this conversation: {error}") from error

    def _first_token(self, word: str) -> int:
        """The id with which the model would start to reply `word`."""
        asked = [{"role": "user", "content": "?"}]
        prompt = self._apply(asked, add_generation_prompt=True)
        replied = self._apply([*asked, {"role": "assistant", "content": word}], add_generation_prompt=False)
        for token in (*replied[common_length(prompt, replied) :], *self.encode_text(word)):
            if (piece := self.decode([token]).strip()) and word.strip().startswith(piece):
                return token
        raise ModelError(f"the tokenizer of {self.name} has no token that starts '{word}'; choose other words")

    def _apply(self, turns: list[dict[str, str]], *, add_generation_prompt: bool) -> Ids:
        with self._lock:
            return tuple(
                self.tokenizer.apply_chat_template(
                    turns,
                    add_generation_prompt=add_generation_prompt,
                    return_dict=False,
                    sanitize_control_tokens=True,
                    tokenizer_kwargs={"verbose": False},
                    **self._options,
                )
            )

    def _keeps_system_text(self) -> bool:
        turns = [{"role": "system", "content": "\ue001"}, {"role": "user", "content": "?"}]
        try:
            return "\ue001" in self.tokenizer.apply_chat_template(turns, tokenize=False, **self._options)
        except TemplateError:
            return False

    def _turns(self, messages: Sequence[Message]) -> list[dict[str, str]]:
        """Alternating turns of plain text, which every template accepts."""
        turns: list[dict[str, str]] = []
        for message in messages:
            role, text = message.role, message.text
            if role == "tool":
                role, text = "user", f"Tool result: {text}"
            elif role == "system" and not (self._has_system_role and all(t["role"] == "system" for t in turns)):
                role = "user"
            text = "\n".join(filter(None, [text, *(f"Tool call: {c.name}({c.arguments})" for c in message.tool_calls)]))
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += f"\n\n{text}"
            else:
                turns.append({"role": role, "content": text})
        return turns
