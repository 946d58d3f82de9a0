"""Messages to token ids and back, for any chat template. Loads no weights."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from jinja2 import TemplateError
from llguidance import LLTokenizer

from kenroute.errors import ModelError, TooLong, Unsupported
from kenroute.messages.queries import Message, Settings, Turns
from kenroute.messages.thinking import MARKS
from kenroute.models.chat import tools
from kenroute.records import Json
from kenroute.storage import digest

Ids = tuple[int, ...]
TemplateTurns = list[dict[str, Any]]  # as chat templates take them
# A template that prints today's date, or opens with a thinking block, would move every signal.
_TEMPLATE_DEFAULTS = {"enable_thinking": False, "date_string": "26 Jul 2024"}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")  # where templates look for a turn's thinking
_THOUGHT, _ANSWER = "\ue002", "\ue003"
_ASKED = {"role": "user", "content": "?"}  # for finding out what a template does
MAX_CHARACTERS_PER_TOKEN = 32


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _with_fixed_date(template: str, date: str) -> str:
    """transformers would refuse a function in place of `strftime_now`, so the template's text is changed."""

    def literal(call: re.Match[str]) -> str:
        try:
            return json.dumps(datetime.strptime(date, "%d %b %Y").strftime(call[2]))
        except ValueError:  # the policy spells the date its own way
            return json.dumps(date)

    return _TODAY.sub(literal, template)


class ChatFormat(ABC):
    """A subclass supplies the tokenizer, which any thread may call."""

    bos: int | None
    eos: int
    template_hash: str
    open_mark: str  # the start of a thinking block, if every prompt ends with one

    def __init__(self, name: str, template: str | None, template_options: Json, context: int) -> None:
        if not template:
            raise ModelError(f"model '{name}' has no chat template; use its instruction-tuned variant")
        self.name, self.context = name, context
        self.options = _TEMPLATE_DEFAULTS | dict(template_options)
        self._original, self.template = template, _with_fixed_date(template, str(self.options["date_string"]))
        # Admission, the gate and the answer all ask for the same prompt.
        self.encode = lru_cache(512)(self._encode)
        self.first_token = lru_cache(32)(self._first_token)

    @property
    def start(self) -> int:
        """The token to put before a text that is read without the template."""
        return self.eos if self.bos is None else self.bos

    def close_thinking(self) -> None:
        """Make the prompt end where an answer can start, since signals read that position. A subclass calls it last."""
        prompt = self._after_question([], add_generation_prompt=True)
        self.open_mark = next((mark for mark in MARKS if prompt.rstrip().endswith(mark)), "")
        ending = "" if self.open_mark else self._way_to_answer(prompt)
        if self.open_mark and not self.options["enable_thinking"]:
            ending, self.open_mark = MARKS[self.open_mark] + "\n\n", ""
        if ending:
            ending = "{%- if add_generation_prompt %}{{ " + json.dumps(ending) + " }}{% endif %}"
            self.template += ending
        self.template_hash = digest([self._original + ending, self.options])

    def _way_to_answer(self, prompt: str) -> str:
        """What the template itself puts between such a prompt and an answer: a header, or the end of the thinking."""

        def before_answer(*thought: str) -> str:
            turn = {"role": "assistant", "content": _ANSWER, **dict(product(_THOUGHT_FIELDS, thought))}
            return self._after_question([turn]).rpartition(_ANSWER)[0]

        plain = before_answer() or before_answer("")  # some refuse a turn with no thinking
        if prompt and plain.startswith(prompt):
            return plain[len(prompt) :] if plain[len(prompt) :].strip() else ""
        opening, has_thought, closing = before_answer(_THOUGHT).partition(_THOUGHT)
        is_thinking = has_thought and prompt.startswith(opening.rstrip()) and closing.strip() not in prompt
        return closing if is_thinking else ""

    def _after_question(self, turns: TemplateTurns, **arguments: Any) -> str:
        try:
            return self._render([{"role": "user", "content": "\ue001"}, *turns], **arguments).rpartition("\ue001")[2]
        except TemplateError:
            return ""  # each request then says what the template refuses

    @abstractmethod
    def encode_text(self, text: str) -> Ids:
        """Plain text, in which control tokens stay text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out control tokens."""

    @abstractmethod
    def token_text(self, token: int) -> str:
        """For display, so a control token is spelled out."""

    @abstractmethod
    def detokenizer(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes. It holds back half of a character."""

    @abstractmethod
    def grammar_tokenizer(self, vocabulary: int, ends: frozenset[int]) -> LLTokenizer:
        """For constrained decoding. It takes about a second to make."""

    @abstractmethod
    def _apply(self, turns: TemplateTurns, **arguments: Any) -> Ids:
        """`template` on the turns, with `options` and these arguments. Control tokens in the turns stay text."""

    @abstractmethod
    def _render(self, turns: TemplateTurns, **arguments: Any) -> str:
        """The same, as text."""

    def fit(self, messages: Turns, room: int = 0, settings: Settings | None = None) -> Ids:
        """The prompt's ids, if `room` more tokens fit after them. `settings` may bring tools and a schema."""
        listed = ""
        if settings and settings.has_form:
            messages = tools.instructed(messages, settings, list_tools=not self._lists_tools)
            if self._lists_tools and tools.offered(settings):
                listed = json.dumps(tools.offered(settings))
        characters = len(listed) + sum(len(message.text) for message in messages)
        size = f"{characters:,} characters"
        if characters <= MAX_CHARACTERS_PER_TOKEN * self.context:
            ids = self.encode(messages, listed)
            if len(ids) + room <= self.context:
                return ids
            size = f"{len(ids):,} tokens"
            if room:
                size += f" and the answer needs {room:,}"
        raise TooLong(
            f"the prompt has {size}, but {self.name} reads {self.context:,} tokens; "
            "shorten it, or add a route whose model has a longer context"
        )

    def _encode(self, messages: Turns, tools_json: str = "") -> Ids:
        arguments = {"tools": json.loads(tools_json)} if tools_json else {}
        try:
            return self._apply(self._turns(messages), add_generation_prompt=True, **arguments)
        except TemplateError as error:
            raise Unsupported(f"the chat template of {self.name} refuses this conversation: {error}") from error

    def _first_token(self, word: str) -> int:
        """The id with which the model would start to reply `word`."""
        prompt = self._apply([_ASKED], add_generation_prompt=True)
        replied = self._apply([_ASKED, {"role": "assistant", "content": word}], add_generation_prompt=False)
        for token in (*replied[common_length(prompt, replied) :], *self.encode_text(word)):
            piece = self.decode([token]).strip()
            if piece and word.strip().startswith(piece):
                return token
        raise ModelError(f"the tokenizer of {self.name} has no token that starts '{word}'; choose other words")

    @cached_property
    def tag_tokens(self) -> dict[str, int]:
        """The tags of a tool call that the template writes as one token each."""
        tags = (tools.OPENING, tools.CLOSING)
        return {text: token for token in set(self._tool_prompt) if (text := self.decode([token])) in tags}

    @cached_property
    def _lists_tools(self) -> bool:
        """Whether the template itself shows the tools, and teaches the form of call that we parse."""
        shown = self.decode(self._tool_prompt)
        return all(part in shown for part in ("some_tool", tools.OPENING, '"arguments"'))

    @cached_property
    def _tool_prompt(self) -> Ids:
        function = {"name": "some_tool", "description": "?", "parameters": {"type": "object", "properties": {}}}
        try:
            return self._apply([_ASKED], tools=[{"type": "function", "function": function}])
        except (TemplateError, TypeError):
            return ()

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return "\ue001" in self._render([{"role": "system", "content": "\ue001"}, _ASKED])
        except TemplateError:
            return False

    def _turns(self, messages: Sequence[Message]) -> TemplateTurns:
        """Alternating turns of plain text, which every template accepts."""
        turns: TemplateTurns = []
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
