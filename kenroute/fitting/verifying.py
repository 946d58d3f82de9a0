"""What `verified` means in a policy that kenroute writes: nine in ten of such answers are right."""

import numpy as np

RIGHT = 0.9
_Z = 1.28  # one-sided, at 90%


def is_nine_in_ten(correct: np.ndarray) -> bool:
    """By Wilson's lower bound, so that a few lucky rows prove nothing."""
    rows, right = len(correct), int(correct.sum())
    return rows > 0 and right - RIGHT * rows >= _Z * (rows * RIGHT * (1 - RIGHT)) ** 0.5


def verified_threshold(chances: np.ndarray, correct: np.ndarray) -> float | None:
    """From left-out chances of being right. None if no threshold gives nine in ten.

    It is never low, since harder traffic has few answers but those just above the threshold.
    """
    levels = np.arange(80, 100) / 100
    return next((float(level) for level in levels if is_nine_in_ten(correct[chances >= level])), None)
