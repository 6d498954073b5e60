"""95% intervals for measures of quality, over the outputs that were scored."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Output = TypeVar("Output")
FEWEST_OUTPUTS = 4
GROUPS = 20
NORMAL_QUANTILE = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def mean_of(scores: Sequence[float]) -> Estimate:
    """Returns the mean. Scores of 0 and 1 get Wilson's interval, which is not empty when no answer is right."""
    if len(scores) < FEWEST_OUTPUTS or not set(scores) <= {0, 1}:
        return jackknifed(lambda some: sum(some) / len(some), scores)
    share = sum(scores) / len(scores)
    prior = NORMAL_QUANTILE**2 / len(scores)
    centre = (share + prior / 2) / (1 + prior)
    radius = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return Estimate(share, max(centre - radius, 0), min(centre + radius, 1))


def jackknifed(
    measure: Callable[[Sequence[Output]], float], outputs: Sequence[Output], is_positive: bool = False
) -> Estimate:
    """Returns a measure with its jackknife interval over groups of outputs, which also suits a corpus's BLEU."""
    from scipy.special import stdtrit

    value = measure(outputs)
    if len(outputs) < FEWEST_OUTPUTS:
        return Estimate(value)
    count = min(GROUPS, len(outputs))
    groups = np.random.default_rng(0).permutation(len(outputs)) % count
    partial = [measure(list(itertools.compress(outputs, groups != group))) for group in range(count)]
    radius = float(stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * np.var(partial)))
    lowest = 0 if is_positive else -math.inf
    return Estimate(value, max(value - radius, lowest), value + radius)
