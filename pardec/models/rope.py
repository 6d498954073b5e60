"""Rotary position frequencies, with the scalings that published checkpoints use."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pardec.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary position embedding (RoPE, arXiv 2104.09864).

    Attributes:
        frequencies: The angle per position of each pair of a head's dimensions.
        magnitude: A factor on cosine and sine, as in YaRN.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    @staticmethod
    def of(head_size: int, theta: float = 10_000.0) -> "Rope":
        """Returns the rotary position embedding without any scaling.

        Args:
            head_size: How many of a head's dimensions it turns, which must be even.
            theta: The base. Pair i turns by `theta ** (-2 * i / head_size)` for each position.

        Returns:
            The embedding, for the attribute `rope` of `Attention`.

        Example:
            >>> Rope.of(4, theta=16.0).frequencies
            (1.0, 0.25)
        """
        return read_rope({"rope_theta": theta}, head_size, context=0)

    def rotation(self, positions: Int[Array, "B T"]) -> tuple[Float[Array, "B T D/2"], Float[Array, "B T D/2"]]:
        """Returns the cosines and sines for `Kernels.rotate`."""
        angles = positions[..., None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


Parameters = Mapping[str, Any]
# A scaling gives, per pair, how far its frequency moves to `frequency / factor`, and the magnitude.
Scaling = Callable[[np.ndarray, Parameters], tuple[np.ndarray | float, float]]


def _llama3(frequencies: np.ndarray, p: Parameters) -> tuple[np.ndarray, float]:
    turns = p["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    return 1 - np.clip((turns - p["low_freq_factor"]) / (p["high_freq_factor"] - p["low_freq_factor"]), 0, 1), 1.0


def _yarn(frequencies: np.ndarray, p: Parameters) -> tuple[np.ndarray, float]:
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(p["original_max_position_embeddings"] / (2 * math.pi * times), p["rope_theta"])

    def magnitude(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(p["factor"], 1))

    low = pair_that_turns(p.get("beta_fast") or 32)
    high = pair_that_turns(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    if p.get("attention_factor") is not None:
        return ramp, p["attention_factor"]
    if p.get("mscale") and p.get("mscale_all_dim"):
        return ramp, magnitude(p["mscale"]) / magnitude(p["mscale_all_dim"])
    return ramp, magnitude()


SCALINGS: dict[str, Scaling] = {"linear": lambda *_: (1.0, 1.0), "llama3": _llama3, "yarn": _yarn}


def rope_type(parameters: Parameters) -> str:
    """Returns the name of the scaling, which older configs give as `type`."""
    return parameters.get("rope_type", parameters.get("type", "default"))


def read_rope(parameters: Parameters, head_size: int, context: int) -> Rope:
    """Reads transformers' `rope_parameters`, with `rope_theta` among them."""
    p = {"original_max_position_embeddings": context, **parameters}
    kind = rope_type(p)
    if kind != "default" and kind not in SCALINGS:
        raise UsageError(f"rope_type={kind!r} is not implemented; pardec has {', '.join(SCALINGS)}")
    if p.get("partial_rotary_factor") not in (None, 1):
        raise UsageError(f"partial_rotary_factor={p['partial_rotary_factor']} is not implemented")
    if head_size % 2:
        raise UsageError(f"rotary positions need an even head_dim, not {head_size}")
    if not (isinstance(p["rope_theta"], numbers.Real) and 0 < float(p["rope_theta"]) < math.inf):
        raise UsageError(f"rope_theta must be a positive number, not {p['rope_theta']!r}")

    # In float32, as the checkpoints were trained.
    frequencies = 1 / np.float32(p["rope_theta"]) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    magnitude = 1.0
    if kind != "default":
        if p["factor"] is None:
            p["factor"] = context / p["original_max_position_embeddings"]
        stretch, magnitude = SCALINGS[kind](frequencies, p)
        frequencies = frequencies * (1 - stretch) + frequencies / p["factor"] * stretch
    frequencies = frequencies / np.float32(p.get("frequency_divisors", 1))  # GGUF's form of Llama 3's scaling
    return Rope(tuple(frequencies.tolist()), magnitude)


def stretched_context(parameters: Parameters, context: int) -> int:
    """Returns the context that YaRN gives. Users add it to a config and leave `max_position_embeddings` as it was."""
    if rope_type(parameters) != "yarn" or parameters.get("factor") is None:
        return context
    return max(context, int(parameters["factor"] * parameters.get("original_max_position_embeddings", context)))
