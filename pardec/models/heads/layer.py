"""A decoder layer of a draft head: the transformer's own blocks, over the head's arrays and under `vmap`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from pardec.kernels.attention import xla
from pardec.kernels.operands import Matrix, Past, Rule, Tokens
from pardec.kernels.xla import Kernels
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Pass
from pardec.models.blocks.primitives import NormConfig
from pardec.models.cache import Entries
from pardec.models.families.hybrid import GatedAttention
from pardec.models.heads.head import Head, multiply_rows, row_wise
from pardec.models.rope import Rope

KeysAndValues = tuple[Float[Array, "B T G D"], Float[Array, "B T G D"]]
Cached = tuple[Float[Array, "B G S D"], Float[Array, "B G S D"]]  # a slot is a position
Shapes = dict[str, tuple[int, ...]]  # of each module's weight


def attention_sizes(attention: Attention) -> dict[str, Any]:
    """Returns what a head stores of an attention layer. The rest shows in its arrays."""
    assert attention.rope is not None
    sizes = {"kv_heads": attention.num_kv_heads, "head_size": attention.head_size}
    window = {"window": attention.window} if attention.window else {}
    return sizes | window | {"rope": dataclasses.astuple(attention.rope)}


def layer_shapes(attention: Attention, hidden_size: int, intermediate_size: int, inputs: int | None = None) -> Shapes:
    """Returns the shapes of a layer without its first norm. Attention reads `inputs` values, if that is given."""
    queries = attention.num_heads * attention.head_size
    keys = attention.num_kv_heads * attention.head_size
    head_norms = ("query_norm", "key_norm") if attention.query_key_norm else ()
    return {
        "query": (queries, inputs or hidden_size),
        **dict.fromkeys(("key", "value"), (keys, inputs or hidden_size)),
        **dict.fromkeys(head_norms, (attention.head_size,)),
        "attention_output": (hidden_size, queries),
        "mlp_norm": (hidden_size,),
        **dict.fromkeys(("gate", "up"), (intermediate_size, hidden_size)),
        "down": (hidden_size, intermediate_size),
    }


@dataclasses.dataclass(frozen=True)
class HeadLayer:
    """The arrays of a head whose names start with `prefix`, and their `attention_sizes`."""

    head: Head
    sizes: Mapping[str, Any]
    prefix: str = ""

    @property
    def norm(self) -> NormConfig:
        return NormConfig(epsilon=self.head.epsilon)

    @property
    def rope(self) -> Rope:
        frequencies, magnitude = self.sizes["rope"]
        return Rope(tuple(frequencies), magnitude)

    def entries(self, x: Float[Array, "B T inputs"], positions: Int[Array, "B T"]) -> KeysAndValues:
        """Returns the keys and values for normed inputs."""
        _, (keys, values) = self._attend(x, Tokens(positions, Rule.causal(positions, positions >= 0)), None)
        return keys, values

    def attend(
        self,
        x: Float[Array, "B t inputs"],
        tokens: Tokens,
        earlier: KeysAndValues | None,
        cached: Cached | None,
        length: Int[Array, " B"] | None,
    ) -> tuple[Float[Array, "B t E"], KeysAndValues]:
        """Returns what attention adds for normed inputs, and all keys and values; see `EagleLayer.advance`."""
        none = jnp.zeros((len(x), 0, self.sizes["kv_heads"], self.sizes["head_size"]))
        earlier = earlier or (none, none)
        keys, values = cached or (none.swapaxes(1, 2), none.swapaxes(1, 2))
        capacity = keys.shape[2]
        length = jnp.full(len(x), capacity) if length is None else length
        past = Past(keys[None], values[None], jnp.tile(jnp.arange(capacity), (len(x), 1)), length)
        attended, new = self._attend(x, tokens, (earlier, past))
        return self.head.linear(f"{self.prefix}attention_output", attended), _joined(earlier, new)

    def mlp(self, x: Float[Array, "*rows E"]) -> Float[Array, "*rows outputs"]:
        """Returns what a gated MLP with SiLU adds for normed inputs."""
        gate = jax.nn.silu(self.head.linear(f"{self.prefix}gate", x))
        return self.head.linear(f"{self.prefix}down", gate * self.head.linear(f"{self.prefix}up", x))

    def feed_forward(self, module: nn.Module, x: Float[Array, "*rows E"]) -> Float[Array, "*rows E"]:
        """Applies a feed-forward part, with its norm and its residual connection."""

        def apply(variables: Any, rows: Float[Array, "N 1 E"]) -> Any:
            live = jnp.ones(rows.shape[:2], bool)
            alone = Tokens(jnp.zeros(live.shape, jnp.int32), live[..., None])
            return module.apply(variables, rows, Pass(self.head.kernels, alone, live))

        return row_wise(self.head.kernels, Partial(apply, self._variables()), x)

    def _attend(self, x: Array, tokens: Tokens, cache: tuple[KeysAndValues, Past] | None) -> Any:
        variables = self._variables()
        params = variables["params"]
        head_size = self.sizes["head_size"]
        rotary_size = 2 * len(self.rope.frequencies)
        attended_size = params["attention_output"]["weight"].shape[1]
        is_gated = params["query"]["weight"].shape[0] > attended_size
        mixer = (_GatedAttention if is_gated else _Attention)(
            num_heads=attended_size // head_size,
            num_kv_heads=self.sizes["kv_heads"],
            head_size=head_size,
            rope=self.rope,
            rotary_size=rotary_size if rotary_size < head_size else None,
            window=self.sizes.get("window"),
            query_key_norm=self.norm if "query_norm" in params else None,
            qkv_bias="bias" in params["query"],
        )
        rotation = mixer.encode_positions(tokens.positions[:, -x.shape[1] :])
        now = Pass(_RowKernels(self.head.kernels), tokens, jnp.ones(x.shape[:2], bool), None, rotation)
        return mixer.apply(variables, x, now, cache)

    def _variables(self) -> dict[str, Any]:
        arrays = self.head.arrays
        own = {name.removeprefix(self.prefix): arrays[name] for name in arrays if name.startswith(self.prefix)}
        return {"params": traverse_util.unflatten_dict(own, sep=".")}


class _Attention(Attention):
    """Takes normed inputs, and stops before the output projection. Without a cache it gives only the entries."""

    @nn.compact
    def __call__(self, x: Array, now: Pass, cache: Any) -> tuple[Array, Entries]:
        queries, entries = self.project(x, now)
        attended = queries if cache is None else self.attend(queries, entries, now, cache)
        return attended.reshape(*x.shape[:2], -1), entries

    def attend(self, queries: Array, entries: Entries, now: Pass, cache: Any) -> Array:
        earlier, past = cache
        keys, values = _joined(earlier, entries)
        return xla.attend(queries, keys, values, now.tokens, past, scale=self.head_size**-0.5, window=self.window)


class _GatedAttention(GatedAttention, _Attention):
    pass


@dataclasses.dataclass(frozen=True)
class _RowKernels(Kernels):
    """Plain XLA, but for the products. Those are the head's own, which work under `vmap`."""

    products: Kernels

    def _linear(self, x: Array, matrices: Sequence[Matrix], live: Array, residual: Array | None) -> list[Array]:
        results = [multiply_rows(self.products, x, matrix) for matrix in matrices]
        return results if residual is None else [residual + y for y in results]


def _joined(earlier: KeysAndValues, new: KeysAndValues) -> KeysAndValues:
    return jnp.concatenate([earlier[0], new[0]], 1), jnp.concatenate([earlier[1], new[1]], 1)
