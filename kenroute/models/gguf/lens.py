"""The final norm and output head of a GGUF model, read from its file."""

from collections.abc import Sequence

import numpy as np

from kenroute.errors import ModelError
from kenroute.models.engine.runner import Finisher, Lens, fitted_finish
from kenroute.models.gguf.file import GgufFile

_TOLERANCE = 0.06  # llama.cpp rounds activations to 8 bits before a quantised product, and the lens does not
_CHECKED_TOKENS = 16


class GgufLens(Lens):
    def __init__(self, file: GgufFile, depth: int) -> None:
        self._file, weights = file, file.weights
        head = weights.get("output.weight") or weights.get("token_embd.weight")
        if head is None:
            raise ModelError(f"{file.path.name} ({file.architecture}) has no output head; use a chat model")
        self._head = head
        self.depth, self.hidden, self.vocabulary = depth, head.shape[0], head.shape[1]

        def vector(default: np.ndarray, *names: str) -> np.ndarray:
            return next((weights[name].row(0) for name in names if name in weights), default)

        self._gain = vector(np.ones(self.hidden, np.float32), "output_norm.weight", "token_embd_norm.weight")
        self._shift = vector(np.zeros_like(self._gain), "output_norm.bias")
        self._bias = vector(np.zeros(self.vocabulary, np.float32), "output.bias")
        rms_epsilon = file.setting("attention.layer_norm_rms_epsilon")
        self._centred = rms_epsilon is None
        self._epsilon = rms_epsilon or file.setting("attention.layer_norm_epsilon") or 0.0
        self._finish: Finisher = lambda z: z

    def check(self, states: np.ndarray, logits: np.ndarray) -> None:
        """Raises LookupError unless this lens gives llama.cpp's logits from one position's states."""
        if states.shape[-1] != self.hidden or not _is_close(self.norm(states[self.depth + 1]), states[self.depth]):
            raise LookupError("its final norm is of an unknown kind")
        tokens = np.argsort(logits)[-_CHECKED_TOKENS:]
        bare, expected = self.logits_of(states[self.depth], tokens.tolist()), logits[tokens]
        cap, scale = self._file.setting("final_logit_softcapping"), self._file.setting("logit_scale")
        self._finish = fitted_finish(bare, expected, cap, scale, np.tanh)
        if not _is_close(self._finish(bare), expected):
            raise LookupError("its output head does not reproduce its logits")

    def norm(self, states: np.ndarray) -> np.ndarray:
        if self._centred:
            states = states - states.mean(-1, keepdims=True)
        states = states / np.sqrt((states**2).mean(-1, keepdims=True) + self._epsilon)
        return states * self._gain + self._shift

    def logits_of(self, states: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        logits = states @ np.stack([self._head.row(token) for token in tokens]).T
        return self._finish(logits + self._bias[list(tokens)])


def _is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.linalg.norm(ours - theirs) <= _TOLERANCE * np.linalg.norm(theirs))
