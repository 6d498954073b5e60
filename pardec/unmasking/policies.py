"""The registry of policies, and the built-in ones. A policy says which positions of the open block change."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.core.options import parse_option
from pardec.errors import UsageError, check_range, unknown
from pardec.unmasking.predictions import Edit, Predictions

Policy = Callable[..., Bool[Array, " W"] | Edit]
POLICIES: dict[str, Policy] = {}
BUILT_IN: set[str] = set()


def policy(function: Policy) -> Policy:
    """Registers a policy under its function's name, for the option `policy=NAME:A:B` of the strategies that unmask.

    Args:
        function: It takes the `Predictions` for one row's open block, and returns a boolean for each mask to
            unmask, or an `Edit`. If it changes nothing, the best mask is unmasked. Its further arguments need
            numbers as defaults, and are the A and B of the option.

    Returns:
        The same function.

    Example:
        This unmasks from left to right, and is chosen by `diffusion:policy=leftmost:4`::

            @pardec.policy
            def leftmost(seen, tokens=2):
                return seen.masked.cumsum() <= tokens
    """
    name = function.__name__
    parameters = list(inspect.signature(function).parameters.values())
    if name in BUILT_IN or not re.fullmatch(r"\w+", name):
        raise UsageError(f"A policy of your own cannot be called {name}. Rename the function.")
    if not parameters or not all(type(each.default) in (int, float) for each in parameters[1:]):
        raise UsageError(f"Write the policy as `def {name}(seen, level=0.5)`, with a number as each default.")
    POLICIES[name] = function
    return function


def parse_policy(spec: str) -> tuple[Policy, tuple[float, ...]]:
    """Returns the function that NAME:A:B names, and its arguments."""
    name, *texts = str(spec).split(":")
    if name not in POLICIES:
        raise unknown("policy", name, POLICIES)
    parameters = _parameters(name)
    if len(texts) > len(parameters):
        raise UsageError(f"The policy {spec} has too many numbers. Write it like {spell_policy(name)}.")
    values = [parameter.default for parameter in parameters]
    for index, (text, parameter) in enumerate(zip(texts, parameters, strict=False)):
        what = f"The {parameter.name} of the policy {name}"
        values[index] = parse_option(what, text, type(parameter.default))
        if name in BUILT_IN:
            low = 1 if isinstance(parameter.default, int) else 0
            high = 1 if parameter.name == "probability" else 1e9
            check_range(what, values[index], low, high)
    return POLICIES[name], tuple(values)


def spell_policy(name: str) -> str:
    """Returns NAME:A:B with the policy's defaults."""
    return ":".join([name, *(str(parameter.default) for parameter in _parameters(name))])


def _parameters(name: str) -> list[inspect.Parameter]:
    return list(inspect.signature(POLICIES[name]).parameters.values())[1:]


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
