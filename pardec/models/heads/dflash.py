"""DFlash's draft network (Chen et al. 2026, arXiv 2602.06036), with the additions of DSpark and DFlash2."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.kernels.operands import Tokens
from pardec.models.heads.head import Head
from pardec.models.heads.layer import Cached, HeadLayer

PREDECESSORS = "predecessor.embedding"  # a vector for each of the target's tokens
SUCCESSORS = "successor.output"  # and one for each of the head's


@dataclasses.dataclass(frozen=True)
class DFlashNetwork:
    """Drafts a block in one pass. Its layers read the root and mask tokens, and attend to the target's features.

    All methods work under `jax.vmap`.

    Attributes:
        head: The trained head, of the kind `dflash`.

    Example:
        >>> network = pardec.DFlashNetwork(head)
        >>> states = network.states(roots, root_positions, network.entries(tapped, positions))
        >>> first_draft_logits = network.given(roots, states[:, 0], head.logits(states[:, 0]))
    """

    head: Head

    @property
    def layers(self) -> list[HeadLayer]:
        """Its decoder layers, in order."""
        return [HeadLayer(self.head, sizes, f"{number}.") for number, sizes in enumerate(self.head.sizes["layers"])]

    def entries(self, tapped: Sequence[Float[Array, "B T E"]], positions: Int[Array, "B T"]) -> list[Cached]:
        """Computes what the draft layers' KV cache holds for tokens that the target has run on.

        Args:
            tapped: The inputs of the target's layers `head.sizes["taps"]`, in that order.
            positions: The position of each token.

        Returns:
            The keys and the values of each draft layer.
        """
        scaled = [x * scale for x, scale in zip(tapped, self.head.sizes["tap_scales"], strict=True)]
        context = self.head.norm("context_norm", self.head.linear("fuse", jnp.concatenate(scaled, -1)))
        by_layer = (layer.entries(context, positions) for layer in self.layers)
        return [(keys.swapaxes(1, 2), values.swapaxes(1, 2)) for keys, values in by_layer]

    def states(
        self, roots: Int[Array, " B"], starts: Int[Array, " B"], cached: Sequence[Cached]
    ) -> Float[Array, "B K E"]:
        """Runs the layers on a block of the root and mask tokens.

        Args:
            roots: Each row's root.
            starts: Its position. The block sees the entries before that.
            cached: Each layer's `entries`, by position.

        Returns:
            A state for each draft token after the root, for `head.logits` and `given`.
        """
        head = self.head
        size = head.sizes["block"]
        positions = starts[:, None] + jnp.arange(size)
        x = head.embed(jnp.where(jnp.arange(size) == 0, roots[:, None], head.sizes["mask_token"]))
        for layer, own in zip(self.layers, cached, strict=True):
            mask = jnp.tri(size, dtype=bool) | (not layer.sizes["causal"])
            tokens = Tokens(positions, jnp.tile(mask, (len(x), 1, 1)))
            x = self._through(layer, x, tokens, own, starts)
        return head.norm("final_norm", x if head.sizes["shifted"] else x[:, 1:])

    def given(
        self, previous: Int[Array, "*rows"], states: Float[Array, "*rows E"], logits: Float[Array, "*rows W"]
    ) -> Float[Array, "*rows W"]:
        """Conditions draft logits on the token before, by DSpark's Markov head or DFlash2's selector.

        Args:
            previous: The token before each draft position.
            states: The states of those positions.
            logits: Their `head.logits`.

        Returns:
            The new logits. Plain DFlash leaves them as they are, and DFlash2 gives `-inf` to all but its candidates.
        """
        if self.head.has("selector"):
            places, scores = self.selected(previous, states, logits)
            return jnp.put_along_axis(jnp.full_like(logits, -jnp.inf), places, scores, -1, inplace=False)
        if self.head.has(PREDECESSORS):  # DSpark's Markov head
            return logits + self.head.linear(SUCCESSORS, self.head.lookup(PREDECESSORS, previous))
        return logits

    def selected(
        self, previous: Int[Array, "*rows"], states: Float[Array, "*rows E"], logits: Float[Array, "*rows W"]
    ) -> tuple[Int[Array, "*rows k"], Float[Array, "*rows k"]]:
        """Scores the top-k logits again with DFlash2's selector. The arguments are those of `given`.

        Returns:
            The candidates' places in `head.vocabulary`, and their new logits.
        """
        head = self.head
        best, places = jax.lax.top_k(logits, min(head.sizes["candidates"], logits.shape[-1]))
        query = head.lookup(PREDECESSORS, previous) * head.linear("selector", states)
        return places, best + (head.lookup(SUCCESSORS, places) * query[..., None, :]).sum(-1)

    def confidence(self, previous: Int[Array, "*rows"], states: Float[Array, "*rows E"]) -> Float[Array, "*rows"]:
        """Applies DSpark's confidence head.

        Args:
            previous: The token before each draft position.
            states: The states of those positions.

        Returns:
            The log-odds that each draft token is accepted, given that those before it are.
        """
        if self.head.arrays["confidence.weight"].shape[1] > states.shape[-1]:
            states = jnp.concatenate([states, self.head.lookup(PREDECESSORS, previous)], -1)
        return self.head.linear("confidence", states)[..., 0]

    def _through(self, layer: HeadLayer, x: Array, tokens: Tokens, cached: Cached, length: Array) -> Array:
        x += self._sublayer(f"{layer.prefix}attention", lambda x: layer.attend(x, tokens, None, cached, length)[0], x)
        return x + self._sublayer(f"{layer.prefix}mlp", layer.mlp, x)

    def _sublayer(self, name: str, function: Callable[[Array], Array], x: Float[Array, "B T E"]) -> Array:
        """DFlash2 puts a short causal convolution before and after it, whose taps depend on the normed input."""
        normed = self.head.norm(f"{name}_norm", x)
        if not self.head.has(f"{name}_filter"):
            return function(normed)
        base = self.head.arrays[f"{name}_filter.base"]  # by side, tap and channel
        by_group = self.head.linear(f"{name}_filter", normed).reshape(*x.shape[:2], *base.shape[:2], -1)
        taps = base + by_group.repeat(x.shape[-1] // by_group.shape[-1], -1)
        return _convolve(function(_convolve(normed, taps[:, :, 0])), taps[:, :, 1])


def _convolve(x: Float[Array, "B T E"], taps: Float[Array, "B T taps E"]) -> Float[Array, "B T E"]:
    delayed = [jnp.pad(x, ((0, 0), (delay, 0), (0, 0)))[:, : x.shape[1]] for delay in range(taps.shape[2])]
    return (jnp.stack(delayed, 2) * taps).sum(2)
