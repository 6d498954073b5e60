"""What the loop and a strategy may ask of a model and of its KV cache."""

from typing import Any, Protocol, Self, runtime_checkable

from jaxtyping import Array, Bool, Float, Int


@runtime_checkable
class Cache(Protocol):
    """A KV cache with a length for each row. A pass only reads it, and `commit` then keeps some of that pass.

    The cache of pardec's transformer has two further methods. `entries_of(layer)` returns an attention layer's keys
    and values by slot. `rewritten(source, slots, change)` returns the cache with the lengths of the cache `source`,
    and with that one's keys and values in some slots, after `change` has mapped them.

    Example:
        >>> hidden, cache = model(tokens, positions, mask, cache)
        >>> cache = cache.commit(accepted)
    """

    @property
    def length(self) -> Int[Array, " B"]:
        """The number of tokens that each row has cached."""

    @property
    def pending(self) -> Any:
        """What the last pass computed for its tokens, or None once that is committed."""

    @property
    def layer_inputs(self) -> Any:
        """The residual stream as it entered each layer in the pending pass, indexed by layer."""

    def with_pending(self, pending: Any) -> Self:
        """Returns this cache as if that pass had just run on it."""

    def commit(self, keep: Bool[Array, "B T"]) -> Self:
        """Ends the pending pass.

        Args:
            keep: Which of its tokens are appended, in their order. The others are forgotten.

        Returns:
            The longer cache, with nothing pending.
        """

    def truncate(self, length: Int[Array, " B"]) -> Self:
        """Returns the cache with at most `length` tokens in each row."""


class Model(Protocol):
    """A language model as a function of tokens, positions, mask and KV cache.

    A strategy's `step` is given one. Every call counts as a pass, so it must not be called inside a JAX loop.

    Example:
        >>> hidden, cache = model(tokens, positions, mask, cache)
        >>> logits = model.logits(hidden)
    """

    @property
    def hidden_size(self) -> int:
        """The size of the hidden states that a pass returns."""

    @property
    def num_layers(self) -> int:
        """The number of layers whose inputs a pass shows."""

    def __call__(
        self, inputs: Int[Array, "B T"] | Float[Array, "B T E"], positions: Int[Array, "B T"], mask: Any, cache: Any
    ) -> tuple[Float[Array, "B T E"], Any]:
        """Runs one pass.

        Args:
            inputs: Tokens, or their embeddings.
            positions: The position of each token.
            mask: Booleans `[B, T, T]`. Token i sees its row's cache, and token j where `mask[b, i, j]` is true. A token
                that does not see itself is padding.
            cache: The KV cache, which is only read.

        Returns:
            The hidden states, and the cache with this pass pending.
        """

    def embed(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        """Returns the embeddings of the tokens."""

    def logits(self, hidden: Float[Array, "B T E"], wanted: Bool[Array, "B T"] | None = None) -> Float[Array, "B T V"]:
        """Applies the LM head. Where `wanted` is false, the result means nothing and may cost nothing."""

    def empty_cache(self, batch: int, capacity: int) -> Any:
        """Returns a KV cache with room for `capacity` tokens in each row."""
