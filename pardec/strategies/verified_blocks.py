"""One pass verifies a draft, and writes the next one for every way that the verdict may go.

After the root and after each guess hangs a block of masks, which sees the text up to there and itself.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pardec.core.row import Row
from pardec.core.strategy import Model, Step
from pardec.drafting.drafter import follow_verdict, lay_out
from pardec.drafting.tree import Tree
from pardec.drafting.verification import match_samples
from pardec.models.cache import Cache
from pardec.unmasking.canvas import gather


def verified_step(guesses: Int[Array, "B block-1"], rows: Row, model: Model, cache: Cache) -> Step:
    size = guesses.shape[1] + 1
    trees, positions, mask = jax.vmap(lay_out)(jax.vmap(Tree.chain)(guesses), rows)
    hidden, cache = model(*jax.vmap(_with_blocks)(trees, positions, mask, rows), cache)
    logits = model.logits(hidden[:, :size], trees.valid)
    verdicts = jax.vmap(match_samples)(trees, logits, rows)
    accepted, tokens, logprobs = jax.vmap(follow_verdict)(trees, logits, verdicts)
    counts = accepted.sum(1, jnp.int32)

    # The block's first mask stands where the model's own token now does. The others are drawn with the noise that
    # will judge them.
    rows, ahead = rows.append(tokens, counts), jnp.arange(size - 1)
    drafted = model.logits(gather(hidden, size * (1 + verdicts.node[:, None]) + 1 + ahead))
    guesses = rows.sample_each(drafted, rows.length[:, None] + ahead)
    return Step(tokens, counts, cache.commit(jnp.pad(accepted, ((0, 0), (0, size * size)))), guesses, logprobs)


def _with_blocks(
    tree: Tree, positions: Int[Array, " N"], mask: Bool[Array, "N N"], row: Row
) -> tuple[Int[Array, " T"], Int[Array, " T"], Bool[Array, "T T"]]:
    size = len(positions)
    node, offset = jnp.divmod(jnp.arange(size * size), size)
    places = positions[node] + 1 + offset
    live = tree.valid[node] & (places < row.limit)
    own = (node[:, None] == node) & live
    mask = jnp.block([[mask, jnp.zeros((size, size * size), bool)], [mask[node] & live[:, None], own & live[:, None]]])
    return jnp.append(tree.tokens, jnp.full(size * size, row.masking.token)), jnp.append(positions, places * live), mask
