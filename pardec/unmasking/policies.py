"""The registry of policies, and the built-in ones. A policy says which positions of the open block change."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.core.options import is_traced
from pardec.core.specs import check_numbers, parse_numbers
from pardec.errors import UsageError, check_range, unknown
from pardec.unmasking.predictions import Edit, Predictions

Policy = Callable[..., Bool[Array, " W"] | Edit]
POLICIES: dict[str, Policy] = {}
BUILT_IN: set[str] = set()
LARGEST = 10**9  # of a built-in policy's numbers, which must fit 32 bits
RANGES = {"probability": (0, 1), "tokens": (1, LARGEST), "passes": (1, LARGEST)}


def policy(function: Policy) -> Policy:
    """Registers a policy under its function's name, for the option `policy=NAME:A:B` of the strategies that unmask.

    Args:
        function: It takes the `Predictions` for one row's open block, and returns a boolean for each mask to
            unmask, or an `Edit`. If it changes nothing, the best mask is unmasked. Its further arguments need
            numbers as defaults, and are the A and B of the option.

    Returns:
        The same function.

    Example:
        This unmasks from left to right, and is chosen by `diffusion:policy=leftmost:4`.

        >>> @pardec.policy
        ... def leftmost(seen, tokens=2):
        ...     return seen.masked.cumsum() <= tokens
    """
    name = function.__name__
    if name in BUILT_IN or not name.isidentifier():
        raise UsageError(f"A policy of your own cannot be called {name}. Rename the function.")
    check_numbers("policy", function, "seen")
    POLICIES[name] = function
    return function


def parse_policy(spec: str) -> tuple[Policy, tuple[float, ...]]:
    """Returns the function that NAME:A:B names, and the numbers that it gives."""
    name = str(spec).partition(":")[0]
    if name not in POLICIES:
        raise unknown("policy", name, POLICIES)
    numbers = parse_numbers("policy", spec, POLICIES[name])
    if name in BUILT_IN:
        _, *parameters = inspect.signature(POLICIES[name]).parameters
        for parameter, number in zip(parameters, numbers, strict=False):
            if not is_traced(number):
                check_range(f"The {parameter} of the policy {name}", number, *RANGES.get(parameter, (0, LARGEST)))
    return POLICIES[name], numbers


@policy
def count(seen: Predictions, tokens: int = 1) -> Bool[Array, " W"]:
    """Unmasks the best n masks in each pass (LLaDA, arXiv 2502.09992; Dream, 2508.15487)."""
    return seen.best(tokens)


@policy
def maskgit(seen: Predictions, passes: int = 12, noise: float = 1.0) -> Bool[Array, " W"]:
    """Leaves floor(M cos(pi t / 2T)) of a block's M masks after pass t of T (MaskGIT, arXiv 2202.04200).

    Masks are ranked by score + noise * (1 - t / T) * Gumbel(0, 1).
    """
    progress = jnp.minimum((seen.rounds + 1) / passes, 1)
    remaining = jnp.floor(seen.initial_masks * jnp.cos(jnp.pi / 2 * progress) + 1e-4).astype(jnp.int32)
    noisy = dataclasses.replace(seen, score=seen.score + noise * (1 - progress) * seen.noise)
    return noisy.best(jnp.maximum(seen.masked.sum() - remaining, 1))


@policy
def threshold(seen: Predictions, probability: float = 0.9) -> Bool[Array, " W"]:
    """Unmasks every mask with confidence >= p (Fast-dLLM, arXiv 2505.22618; with order=random, Dimple)."""
    return seen.confidence >= probability


@policy
def factor(seen: Predictions, bound: float = 1.0) -> Bool[Array, " W"]:
    """Unmasks the best n masks, for the largest n with (n + 1)(1 - min confidence) <= f (Fast-dLLM, 2505.22618)."""
    largest_errors = jax.lax.cummax(1 - seen.confidence[seen.ranking])
    counts = jnp.arange(len(largest_errors)) + 1
    return seen.best(((counts + 1) * largest_errors <= bound).sum())


@policy
def entropy_bound(seen: Predictions, nats: float = 0.1) -> Bool[Array, " W"]:
    """Unmasks the best masks while their entropies H have sum(H) - max(H) <= gamma (EB-Sampler, arXiv 2505.24857)."""
    entropies = seen.entropy[seen.ranking]
    within_bound = entropies.cumsum() - jax.lax.cummax(entropies) <= nats
    return seen.best(within_bound.cumprod().sum())


def filter_logits(head: Any, confidence: Float[Array, "*rows W"]) -> Float[Array, "*rows W"]:
    """Predicts for each position of a block whether its token is the one that slow decoding would end with."""
    return head.linear("second", jax.nn.relu(head.linear("first", confidence)))


@policy
def learned(seen: Predictions, probability: float = 0.96) -> Bool[Array, " W"]:
    """Unmasks the best mask and all with sigmoid(filter(confidence)) > p (Learn2PD, 2509.25188); needs --draft."""
    return (jax.nn.sigmoid(filter_logits(seen.filter, seen.confidence)) > probability) | seen.best(1)


BUILT_IN.update(POLICIES)
