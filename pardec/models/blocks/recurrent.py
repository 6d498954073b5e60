"""Mixers that keep a state of fixed size in place of keys and values.

A pass leaves the state as it is: each token starts from it, and adds the tokens that it sees. `commit` then replays
the accepted path. So they verify trees as attention does.
"""

import dataclasses
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import UsageError
from pardec.kernels.mesh import DATA, constrain
from pardec.kernels.operands import dense
from pardec.kernels.recurrence import Writes
from pardec.kernels.xla import Kernels
from pardec.models.blocks.block import Mixer, Pass
from pardec.models.blocks.primitives import Linear, Norm, NormConfig
from pardec.models.cache import LayerCache


class RecurrentEntries(NamedTuple):
    inputs: Float[Array, "*L B T C"]  # of the convolution
    writes: Writes | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentCache:
    """The `StackCache` of recurrent layers: a convolution's last inputs, and the delta rule's states, if any."""

    inputs: Float[Array, "L B taps-1 C"]
    states: Float[Array, "L B H K U"] | None
    capacity: int = dataclasses.field(metadata={"static": True})
    key_heads: int = dataclasses.field(default=0, metadata={"static": True})

    def empty_entries(self, tokens: int) -> RecurrentEntries:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((*self.inputs.shape[:2], tokens, *shape))

        if self.states is None:
            return RecurrentEntries(zeros(self.inputs.shape[3]), None)
        heads, key_size, value_size = self.states.shape[2:]
        writes = Writes(zeros(self.key_heads, key_size), zeros(heads, value_size), zeros(heads))
        return RecurrentEntries(zeros(self.inputs.shape[3]), writes)

    def commit(self, entries: RecurrentEntries, slots: Int[Array, "B T"], kernels: Kernels) -> Self:
        kept = slots < self.capacity
        earlier = self.inputs.shape[2]
        sources = _last_seen(kept, earlier, earlier)
        inputs = jnp.concatenate([self.inputs, entries.inputs], 2)[:, jnp.arange(len(kept))[:, None], sources]
        if self.states is None or entries.writes is None:
            return dataclasses.replace(self, inputs=inputs)
        return dataclasses.replace(self, inputs=inputs, states=kernels.replay(self.states, entries.writes, kept))

    def laid_out(self, mesh: Mesh | None) -> Self:
        return constrain(mesh, self, (None, DATA))

    def check_truncation(self) -> None:
        raise UsageError(
            "Recurrent layers cannot take back tokens, as draft_chain's draft model and the search of skipped layers "
            "must. Use speculative, or self_speculative with bits."
        )


class CausalConvolution(nn.Module):
    """A depthwise convolution over each token and its nearest ancestors. The last tap is the token's own."""

    taps: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "B T C"], now: Pass, cache: LayerCache) -> Float[Array, "B T C"]:
        assert isinstance(cache.stack, RecurrentCache)
        channels = x.shape[-1]
        weight = self.param("weight", nn.initializers.normal(self.taps**-0.5), (channels, 1, self.taps))
        sources = _last_seen(jnp.tril(_dense_mask(now)), self.taps - 1, self.taps)
        if now.slots is not None:
            x = now.slots.scatter(x, cache.scratch.inputs)
            sources = now.slots.gather(sources)
        y = now.kernels.convolve(jnp.concatenate([cache.stack.inputs[cache.layer], x], 1), sources, weight[:, 0])
        return y + self.param("bias", nn.initializers.zeros, (channels,)) if self.use_bias else y


class ShortConvolution(Mixer):
    """LFM2's mixer: `x + output(c * convolve(b * y))`, where b, c and y are projections of `norm(x)`.

    Attributes:
        hidden_size: The size of the residual stream.
        taps: How many tokens the convolution covers.
        use_bias: Whether the projections and the convolution have a bias.
        norm: The norm of the input.
    """

    hidden_size: int
    taps: int = 3
    use_bias: bool = False
    norm: NormConfig = NormConfig()

    @nn.compact
    def __call__(self, x: Float[Array, "B T E"], now: Pass, cache: LayerCache) -> tuple[Array, RecurrentEntries]:
        normed = Norm(self.norm, name="attention_norm")(x, now.kernels)
        projected = Linear(3 * self.hidden_size, self.use_bias, name="recurrent_input")(normed, now.kernels, now.live)
        input_gate, output_gate, y = jnp.split(projected, 3, -1)
        inputs = input_gate * y
        convolved = CausalConvolution(self.taps, self.use_bias, name="convolution")(inputs, now, cache)
        output = Linear(self.hidden_size, self.use_bias, name="recurrent_output")
        return output(output_gate * convolved, now.kernels, now.live, x), RecurrentEntries(inputs, None)

    @nn.nowrap
    def empty_cache(self, layers: int, batch: int, capacity: int, dtype: str) -> RecurrentCache:
        return RecurrentCache(jnp.zeros((layers, batch, self.taps - 1, self.hidden_size)), None, capacity)


class GatedDeltaNet(Mixer):
    """Qwen3.5's linear attention (Yang et al., arXiv 2412.06464).

    Attributes:
        key_heads: The number of query and key heads, which divides `value_heads`.
        value_heads: The number of value heads, each with a state.
        key_size: The size of a query or key head.
        value_size: The size of a value head.
        taps: How many tokens the convolution covers.
        norm: The norm of the input.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int = 4
    norm: NormConfig = NormConfig()

    @nn.compact
    def __call__(self, x: Float[Array, "B T E"], now: Pass, cache: LayerCache) -> tuple[Array, RecurrentEntries]:
        kernels = now.kernels
        key_channels = self.key_heads * self.key_size
        value_channels = self.value_heads * self.value_size
        outputs = {"recurrent_input": 2 * key_channels + value_channels, "recurrent_gate": value_channels}
        outputs |= {"rate": self.value_heads, "time_step": self.value_heads}
        matrices = [Linear(size, name=name).matrix(x.shape[-1]) for name, size in outputs.items()]
        normed = Norm(self.norm, name="attention_norm")(x, kernels)
        inputs, gate, rates, time_steps = kernels.linear(normed, matrices, now.live)

        convolved = kernels.activate("silu", CausalConvolution(self.taps, name="convolution")(inputs, now, cache))
        queries, keys, values = jnp.split(convolved, [key_channels, 2 * key_channels], -1)
        time_steps = jax.nn.softplus(time_steps + self.param("dt_bias", nn.initializers.ones, (self.value_heads,)))
        log_decays = -jnp.exp(self.param("A_log", nn.initializers.zeros, (self.value_heads,))) * time_steps
        wanted = Writes(self._unit(keys, kernels), values.reshape(*x.shape[:2], -1, self.value_size), log_decays)
        queries = self._unit(queries, kernels, length=self.key_size**-0.5)
        read, written = _delta_rule(queries, wanted, jax.nn.sigmoid(rates), now, cache)

        read = Norm(dataclasses.replace(self.norm, offset=0.0), name="recurrent_norm")(read, kernels)
        gated = kernels.activate("silu", gate, read.reshape(gate.shape))
        output = Linear(x.shape[-1], name="recurrent_output")(gated, kernels, now.live, x)
        return output, RecurrentEntries(inputs, wanted._replace(values=written))

    @nn.nowrap
    def empty_cache(self, layers: int, batch: int, capacity: int, dtype: str) -> RecurrentCache:
        channels = 2 * self.key_heads * self.key_size + self.value_heads * self.value_size
        states = jnp.zeros((layers, batch, self.value_heads, self.key_size, self.value_size))
        return RecurrentCache(jnp.zeros((layers, batch, self.taps - 1, channels)), states, capacity, self.key_heads)

    @nn.nowrap
    def _unit(self, x: Float[Array, "B T G*K"], kernels: Kernels, length: float = 1.0) -> Float[Array, "B T G K"]:
        """Scales each head to that Euclidean length."""
        heads = x.reshape(*x.shape[:2], self.key_heads, self.key_size)
        scale = jnp.full(self.key_size, length * self.key_size**-0.5, jnp.float32)
        return kernels.normalize(heads, scale, None, epsilon=1e-6 / self.key_size, offset=0.0, center=False)


def _delta_rule(queries: Array, wanted: Writes, rates: Array, now: Pass, cache: LayerCache) -> tuple[Array, Array]:
    """Runs over the new tokens, or over the draft tree that they join."""
    assert isinstance(cache.stack, RecurrentCache) and cache.stack.states is not None
    context = _dense_mask(now), cache.stack.states, cache.layer
    if (slots := now.slots) is None:
        return now.kernels.delta_rule(queries, wanted, rates, *context)
    wanted = jax.tree.map(slots.scatter, wanted, cache.scratch.writes)
    read, written = now.kernels.delta_rule(slots.scatter(queries, 0), wanted, slots.scatter(rates, 0), *context)
    return slots.gather(read), slots.gather(written)


def _dense_mask(now: Pass) -> Bool[Array, "B T T"]:
    tokens = now.tokens if now.slots is None else now.slots.tokens
    return dense(tokens.mask)


def _last_seen(sees: Bool[Array, "*rows T"], earlier: int, count: int) -> Int[Array, "*rows count"]:
    """Returns the places of the last tokens that are seen, oldest first, where `earlier` cached ones precede the T."""
    sees = jnp.concatenate([jnp.ones((*sees.shape[:-1], earlier), bool), sees], -1)
    remaining = jax.lax.cumsum(sees.astype(jnp.int32), sees.ndim - 1, reverse=True)
    return ((remaining[..., None, :] >= jnp.arange(count, 0, -1)[:, None]).sum(-1, jnp.int32) - 1).clip(0)
