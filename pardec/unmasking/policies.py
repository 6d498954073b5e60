"""A policy looks at the predictions for a block, and says which masks to replace by them."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import parse_option
from pardec.errors import UsageError, check_range, unknown


@dataclasses.dataclass(frozen=True)
class Predictions:
    """One row's block. Known tokens and padding have confidence 1 and entropy 0, so a cut changes neither."""

    masked: Bool[Array, " W"]  # those that may be chosen
    tokens: Int[Array, " W"]  # drawn with the user's settings
    confidence: Float[Array, " W"]  # their probability under the model itself, before temperature and filters
    margin: Float[Array, " W"]  # between the two largest probabilities
    entropy: Float[Array, " W"]  # in nats
    noise: Float[Array, " W"]  # standard Gumbel, new in each pass
    score: Float[Array, " W"]  # by the strategy's `order`; higher goes first
    rounds: Int[Array, ""]  # passes that have unmasked some of this block
    initial_masks: Int[Array, ""]  # before the first of those
    filter: Any = None  # Learn2PD's trained head

    @property
    def ranking(self) -> Int[Array, " W"]:
        """The positions from the best mask to the worst, and then the others. The leftmost wins a tie."""
        return jnp.lexsort((-self.score, ~self.masked))

    def best(self, count: Int[Array, ""] | int) -> Bool[Array, " W"]:
        return jnp.argsort(self.ranking) < count

    def first(self, size: int) -> "Predictions":
        fields = {name: x[:size] for name, x in vars(self).items() if name != "filter" and x.ndim}
        return dataclasses.replace(self, **fields)


Policy = Callable[..., Bool[Array, " W"]]
POLICIES: dict[str, Policy] = {}
BUILT_IN: set[str] = set()


def policy(function: Policy) -> Policy:
    """Makes a function known by its name. Its further arguments need numbers as defaults, and are set as NAME:A:B.

    Whatever it chooses, only masks are replaced; and if it chooses none, the best one is.
    """
    name, parameters = function.__name__, list(inspect.signature(function).parameters.values())
    if name in BUILT_IN or not re.fullmatch(r"\w+", name):
        raise UsageError(f"A policy of your own cannot be called {name}. Rename the function.")
    if not parameters or not all(type(each.default) in (int, float) for each in parameters[1:]):
        raise UsageError(f"Write the policy as `def {name}(seen, level=0.5)`, with a number as each default.")
    POLICIES[name] = function
    return function


def parse_policy(spec: str) -> tuple[Policy, tuple[float, ...]]:
    """The function and its arguments."""
    name, *texts = str(spec).split(":")
    if name not in POLICIES:
        raise unknown("policy", name, POLICIES)
    parameters = list(inspect.signature(POLICIES[name]).parameters.values())[1:]
    if len(texts) > len(parameters):
        raise UsageError(f"The policy {spec} has too many numbers. Write it like {spell_policy(name)}.")
    values = [each.default for each in parameters]
    for index, (text, each) in enumerate(zip(texts, parameters, strict=False)):
        values[index] = parse_option(what := f"The {each.name} of the policy {name}", text, type(each.default))
        if name in BUILT_IN:
            check_range(what, values[index], int(type(each.default) is int), 1 if each.name == "probability" else 1e9)
    return POLICIES[name], tuple(values)


def spell_policy(name: str) -> str:
    """With its defaults."""
    parameters = list(inspect.signature(POLICIES[name]).parameters.values())[1:]
    return ":".join([name, *(str(each.default) for each in parameters)])


@policy
def count(seen: Predictions, tokens: int = 1) -> Bool[Array, " W"]:
    """That many in each pass (LLaDA, Dream)."""
    return seen.best(tokens)


@policy
def maskgit(seen: Predictions, passes: int = 12, noise: float = 1.0) -> Bool[Array, " W"]:
    """A block in that many passes, few tokens first and many last; the order has noise that fades (MaskGIT)."""
    progress = jnp.minimum((seen.rounds + 1) / passes, 1)
    remaining = jnp.floor(seen.initial_masks * jnp.cos(jnp.pi / 2 * progress) + 1e-4).astype(jnp.int32)
    noisy = dataclasses.replace(seen, score=seen.score + noise * (1 - progress) * seen.noise)
    return noisy.best(jnp.maximum(seen.masked.sum() - remaining, 1))


@policy
def threshold(seen: Predictions, probability: float = 0.9) -> Bool[Array, " W"]:
    """All that are at least this confident (Fast-dLLM; with order=random, Dimple)."""
    return seen.confidence >= probability


@policy
def factor(seen: Predictions, bound: float = 1.0) -> Bool[Array, " W"]:
    """The best n, while n + 1 times the largest doubt among them stays within the bound (Fast-dLLM)."""
    doubts = jax.lax.cummax(1 - seen.confidence[seen.ranking])
    return seen.best(((jnp.arange(len(doubts)) + 2) * doubts <= bound).sum())


@policy
def entropy_bound(seen: Predictions, nats: float = 0.1) -> Bool[Array, " W"]:
    """The best n, while their entropies but for the largest sum to no more than this (Ben-Hamu et al. 2025)."""
    entropies = seen.entropy[seen.ranking]
    return seen.best((entropies.cumsum() - jax.lax.cummax(entropies) <= nats).cumprod().sum())


def filter_logits(head: Any, confidence: Float[Array, "*rows W"]) -> Float[Array, "*rows W"]:
    """For each position of a block: whether its prediction is the token that slow decoding would end with."""
    return head.linear("second", jax.nn.relu(head.linear("first", confidence)))


@policy
def learned(seen: Predictions, probability: float = 0.96) -> Bool[Array, " W"]:
    """The best one, and all that a trained filter holds this likely to be final (Learn2PD); needs --draft."""
    return (jax.nn.sigmoid(filter_logits(seen.filter, seen.confidence)) > probability) | seen.best(1)


BUILT_IN.update(POLICIES)
