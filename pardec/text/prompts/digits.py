"""Draws scikit-learn's 8x8 digits, a token for each pixel. A classifier scores the pictures.

The images are E. Alpaydin's and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import functools
import random
import re
from typing import Any

from pardec.errors import UsageError

WIDTH = 8
LEVELS = [str(level) for level in range(17)]


def problem(rng: random.Random, for_training: bool = False) -> dict[str, str]:
    pixels, labels = _images()
    index = rng.randrange(len(labels))
    return {"prompt": f"draw {labels[index]} =", "answer": " ".join(LEVELS[int(level)] for level in pixels[index])}


def asked_for(prompt: str) -> int | None:
    """Returns the digit, if the prompt is this task's."""
    return int(prompt[5]) if re.fullmatch("draw [0-9] =", prompt) else None


def is_right(prompt: str, text: str) -> bool | None:
    """Returns whether the text is a whole picture that is classified as the digit, or None for another task."""
    if (digit := asked_for(prompt)) is None:
        return None
    levels = text.split()
    if len(levels) != WIDTH**2 or not set(levels) <= set(LEVELS):
        return False
    return bool(_classifier().predict([list(map(int, levels))])[0] == digit)


@functools.cache
def _images() -> Any:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UsageError("The digits come with scikit-learn. Install it: pip install scikit-learn") from None
    return load_digits(return_X_y=True)


@functools.cache
def _classifier() -> Any:
    images = _images()
    from sklearn.svm import SVC

    return SVC(gamma=0.001).fit(*images)
