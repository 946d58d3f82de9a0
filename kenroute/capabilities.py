"""What a model can give. A back end declares these, and a signal names the ones that it needs."""

from enum import Enum


class Capability(Enum):
    """Each value is how messages name it."""

    LOGPROBS = "log-probabilities"
    TOP_K = "the likeliest next tokens"
    TOKENS = "its tokenizer"
    LOGITS = "raw logits"
    STATES = "hidden states"
    LAYERS = "access to single layers"  # attention weights, or running one block again
    TOOLS = "tool calls"
    IMAGES = "image input"
