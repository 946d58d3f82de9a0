"""Messages to token ids and back, for any chat template. Loads no weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from kenroute.errors import ModelError, TooLong, Unsupported
from kenroute.queries import Message
from kenroute.storage import digest

Ids = tuple[int, ...]
Turns = list[dict[str, Any]]  # as chat templates take them
# A template that prints today's date, or opens with a thinking block, would move every signal.
_TEMPLATE_DEFAULTS = {"enable_thinking": False, "date_string": "26 Jul 2024"}
MAX_CHARACTERS_PER_TOKEN = 32


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class ChatFormat(ABC):
    """A subclass supplies the tokenizer, which any thread may call."""

    bos: int | None
    eos: int

    def __init__(self, name: str, template: str | None, template_options: Mapping[str, Any], context: int) -> None:
        if not template:
            raise ModelError(f"model '{name}' has no chat template; use its instruction-tuned variant")
        self.name, self.template, self.context = name, template, context
        self.options = _TEMPLATE_DEFAULTS | dict(template_options)
        self.template_hash = digest([template, self.options])
        # Admission, the gate and the answer all ask for the same prompt.
        self.encode = lru_cache(512)(self._encode)
        self.first_token = lru_cache(32)(self._first_token)

    @abstractmethod
    def encode_text(self, text: str) -> Ids:
        """Plain text, in which control tokens stay text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out control tokens."""

    @abstractmethod
    def detokenizer(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes. It holds back half of a character."""

    @abstractmethod
    def _apply(self, turns: Turns, **arguments: Any) -> Ids:
        """`template` on the turns, with `options` and these arguments. Control tokens in the turns stay text."""

    @abstractmethod
    def _render(self, turns: Turns, **arguments: Any) -> str:
        """The same, as text."""

    def fit(self, messages: tuple[Message, ...], room: int = 0) -> Ids:
        """The prompt's ids, if `room` more tokens fit after them."""
        characters = sum(len(message.text) for message in messages)
        size = f"{characters:,} characters"
        if characters <= MAX_CHARACTERS_PER_TOKEN * self.context:
            ids = self.encode(messages)
            if len(ids) + room <= self.context:
                return ids
            size = f"{len(ids):,} tokens"
            if room:
                size += f" and the answer needs {room:,}"
        raise TooLong(
            f"the prompt has {size}, but {self.name} reads {self.context:,} tokens; "
            "shorten it, or add a route whose model has a longer context"
        )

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
            piece = self.decode([token]).strip()
            if piece and word.strip().startswith(piece):
                return token
        raise ModelError(f"the tokenizer of {self.name} has no token that starts '{word}'; choose other words")

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return "\ue001" in self._render([{"role": "system", "content": "\ue001"}, {"role": "user", "content": "?"}])
        except TemplateError:
            return False

    def _turns(self, messages: Sequence[Message]) -> Turns:
        """Alternating turns of plain text, which every template accepts."""
        turns: Turns = []
        for message in messages:
            role, text = message.role, message.text
            is_opening = all(turn["role"] == "system" for turn in turns)
            if role == "tool":
                role, text = "user", f"Tool result: {text}"
            elif role == "system" and not (is_opening and self._has_system_role):
                role = "user"
            calls = [f"Tool call: {call.name}({call.arguments})" for call in message.tool_calls]
            text = "\n".join(filter(None, [text, *calls]))
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += f"\n\n{text}"
            else:
                turns.append({"role": role, "content": text})
        return turns
