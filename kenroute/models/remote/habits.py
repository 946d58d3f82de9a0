"""What one model's past replies say about its next."""

from contextlib import suppress

from kenroute.errors import KenrouteError
from kenroute.models.prices import listing_of
from kenroute.models.remote.tokens import PromptGuess
from kenroute.records import Usage
from kenroute.storage import cache_folder, digest, make_folder

_UNLIMITED_TOKENS = 4096  # stands for an answer with no token limit that was never seen
_FADING = 0.999  # at each reply
_WARY_REPLIES = 8  # after a reply that began inside its thinking
# The makers of closed models keep thinking out of the text.
_MAKERS = ("openai", "azure", "anthropic", "google", "x-ai")


class Peak:
    """The highest of some figures, fading."""

    value = 0.0

    def note(self, figure: float) -> None:
        self.value = max(self.value * _FADING, figure)

    @property
    def doubled(self) -> int:
        return round(2 * self.value)


class Habits:
    starts_inside_thinking = False  # its chat template opens the block, so a reply only closes it
    context = 2048  # that it is known to have
    # Running means.
    hidden_tokens = 0.0  # the thinking that it bills and does not show
    output_tokens = 0.0
    cached_share = 0.0  # of its input
    input_ratio = 1.0  # counted over estimated
    replies = 0
    _wary = 1  # replies that must still start plainly before its text is streamed

    def __init__(self, name: str, url: str | None) -> None:
        self.listing = listing_of(name, url)
        self._may_think_in_text = self.listing.seller not in _MAKERS
        self.longest = Peak()  # output with no limit but ours
        self.overrun = Peak()  # past a limit: some servers ignore it
        self.markup = Peak()  # the cost that it reports over the cost by our rates
        self.fee = Peak()  # dollars a call, beyond that
        # Input past its bound, by whether the prompt had media. Some servers add a long prompt of their own.
        self.surplus = Peak(), Peak()
        # Or a command that asks once could never stream.
        self._file = cache_folder() / "wary-1" / digest([url, name]) if url and self._may_think_in_text else None
        if self._file:
            with suppress(OSError, ValueError):
                self._wary = int(self._file.read_text())

    def may_start_inside_thinking(self) -> bool:
        return self._wary > 0 and not self.starts_inside_thinking and self._may_think_in_text

    def most_output(self, limit: int) -> int:
        """A generous guess."""
        return limit + self.overrun.doubled if limit else max(_UNLIMITED_TOKENS, self.longest.doubled)

    def note(self, size: PromptGuess, usage: Usage, seen_tokens: int) -> None:
        self.replies += 1
        weight = max(1 / self.replies, 0.05)
        hidden = min(usage.reasoning_tokens, max(usage.output_tokens - seen_tokens, 0))
        self.hidden_tokens += weight * (hidden - self.hidden_tokens)
        self.output_tokens += weight * (usage.output_tokens - self.output_tokens)
        self.cached_share += weight * (usage.cached_tokens / usage.input_tokens - self.cached_share)
        if not size.media:
            ratio = min(max(usage.input_tokens / size.tokens, 0.5), 2)
            self.input_ratio += weight * (ratio - self.input_ratio)

    def note_start(self, inside_thinking: bool) -> None:
        self.starts_inside_thinking = inside_thinking
        wary = _WARY_REPLIES if inside_thinking else max(self._wary - 1, 0)
        if self._file and wary != self._wary:
            with suppress(OSError, KenrouteError):  # then the next process holds its first reply
                make_folder(self._file.parent)
                self._file.write_text(str(wary))
        self._wary = wary
