"""Samples a chain of draft tokens, one in each draft pass, for as long as a rule says to go on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pardec.core.contracts import checked_array
from pardec.core.ranking import top_k
from pardec.core.row import Row
from pardec.core.sampling import gumbel
from pardec.drafting.proposal import Proposal
from pardec.drafting.tree import Tree

Predict = Callable[[Row, Any, Bool[Array, " B"]], tuple[Float[Array, "B V"], Any, Any]]


class _Level(NamedTuple):
    tokens: Int[Array, "*B k"]
    valid: Bool[Array, "*B k"]
    is_drafted: Bool[Array, "*B"]
    probabilities: Float[Array, "*B k"]  # before temperature and filters
    distribution: Float[Array, "*B V"]


def sample_chain(
    predict: Predict, rows: Row, carry: Any, depth: int, branches: int = 1, keeps_last: bool = True
) -> tuple[Proposal, Any]:
    """Drafts a chain for each row, until no row goes on.

    Args:
        predict: Takes the rows with their draft tokens so far, the carry, and which rows are still drafting. It returns
            the next token's logits, the next carry, and which rows go on after that token, or True for all.
        rows: The batch.
        carry: The first carry, such as a draft model's KV cache.
        depth: The most draft tokens in a row.
        branches: The tokens that are drawn at each depth, without replacement. All but the first are leaves.
        keeps_last: Whether the token at which a row stops is proposed too.

    Returns:
        The proposal and the last carry. Node 1 + d * branches + r has rank r at depth d. Its `Tree.conditionals` are
        the draft probabilities before temperature.

    Example:
        >>> def predict(rows, draft_cache, wanted):
        ...     logits, draft_cache = draft.next_logits(rows, draft_cache, wanted)
        ...     return logits, draft_cache, rows.confidence(logits) >= 0.4
        >>> proposal, draft_cache = pardec.sample_chain(predict, rows, draft_cache, depth=8)
    """
    branches = min(branches, rows.vocab_size)

    def is_open(walk: tuple[Array, Array, Row, Any, _Level]) -> Array:
        level, wanted, *_ = walk
        return (level < depth) & wanted.any()

    def draft_level(walk: tuple[Array, Array, Row, Any, _Level]) -> tuple[Array, Array, Row, Any, _Level]:
        level, wanted, rows, carry, levels = walk
        logits, carry, goes_on = predict(rows, carry, wanted)
        if not isinstance(goes_on, bool):
            goes_on = checked_array("sample_chain: which rows go on", goes_on, jnp.bool_, wanted.shape)
        new = jax.vmap(_draw, (0, 0, None))(rows, jnp.asarray(logits), branches)
        new = new._replace(valid=new.valid & (wanted & (keeps_last | goes_on))[:, None], is_drafted=wanted)
        levels = jax.tree.map(lambda every, own: every.at[:, level].set(own), levels, new)
        rows = rows.with_token(new.tokens[:, 0])
        return level + 1, wanted & goes_on & (rows.length + 1 < rows.limit), rows, carry, levels

    shape = (len(rows.done), depth, branches)
    empty = _Level(
        tokens=jnp.zeros(shape, jnp.int32),
        valid=jnp.zeros(shape, bool),
        is_drafted=jnp.zeros(shape[:2], bool),
        probabilities=jnp.zeros(shape),
        distribution=jnp.zeros((*shape[:2], rows.vocab_size)),
    )
    *_, carry, levels = jax.lax.while_loop(is_open, draft_level, (jnp.int32(0), ~rows.done, rows, carry, empty))

    # Node 0 and each first child have the distribution of the next level. A leaf's is never read.
    next_levels = np.append(0, np.arange(1, depth + 1).repeat(branches)).clip(max=depth - 1)
    passes = levels.is_drafted.sum(1, jnp.int32)
    trees = jax.vmap(_comb)(levels)
    return Proposal(trees, levels.distribution[:, next_levels], branches, passes, are_distinct=branches > 1), carry


def _draw(row: Row, logits: Float[Array, " V"], count: int) -> _Level:
    processed = row.processed(logits)
    q = row.probabilities(logits)
    if count == 1:
        tokens = row.sample(logits, row.length)[None]
        valid = jnp.ones(1, bool)
    else:
        is_greedy = row.sampler.temperature is None
        noise = gumbel(jax.random.fold_in(row.key, row.length), q.shape)  # that of `Row.sample`
        best, tokens = top_k(processed if is_greedy else jnp.log(q) + noise, count)
        valid = best > -jnp.inf
    return _Level(tokens, valid, jnp.bool(True), jax.nn.softmax(processed)[tokens], q)


def _comb(levels: _Level) -> Tree:
    """Returns the tree in which each level's tokens hang from the first token of the level before."""
    depth, branches = levels.tokens.shape
    parents = (1 + branches * np.arange(-1, depth - 1)).clip(0).repeat(branches)
    tree = Tree.chain(levels.tokens.ravel(), levels.valid.ravel())._replace(parents=jnp.int32(np.append(0, parents)))
    return tree.with_conditionals(jnp.append(1.0, levels.probabilities))
