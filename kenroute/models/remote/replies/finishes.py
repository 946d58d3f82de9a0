"""Why a reply ended, from the many words that servers have for it."""

_WORDS = {
    "stop": "stop eos eos_token end_turn stop_sequence complete completed tool_calls tool_call tool_use function_call "
    "pause_turn compaction",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete",
    "content_filter": "content_filter refusal safety recitation guardrail_intervened prohibited_content blocklist spii",
    "stopped": "stopped",
    "broken": "error abort aborted cancelled canceled failed timeout insufficient_system_resource network_error "
    "server_error in_progress queued malformed_function_call",
}
_FINISHES = {word: finish for finish, words in _WORDS.items() for word in words.split()}


def finish_of(said: str) -> str | None:
    """None for a word that is not known."""
    return _FINISHES.get(said.lower().partition(":")[0])
