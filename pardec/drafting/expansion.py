"""Gives the nodes that a draft model has just run on their children, in one row's pool."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.core.ranking import top_k
from pardec.core.row import Row
from pardec.core.sampling import gumbel
from pardec.drafting.calibration import Calibration
from pardec.drafting.pool import Pool, write_at
from pardec.drafting.scheduling import TreeSearch
from pardec.drafting.verifier import Sampling


def top_logits(
    search: TreeSearch, pool: Pool, frontier: Int[Array, " beam"], logits: Float[Array, "beam V"], row: Row
) -> tuple[Float[Array, "beam k"], Int[Array, "beam k"]]:
    """Returns each node's top-k logits with the Gumbel noise that the target will sample with, and their tokens."""
    count = min(max(search.top_logits, search.branches), row.vocab_size)
    positions = row.length + pool.tree.depths()[frontier]
    return jax.vmap(functools.partial(row.top_samples, count=count))(logits, positions)


def add_best_children(
    search: TreeSearch,
    level: int,
    start: Int[Array, ""],
    calibration: Calibration,
    pool: Pool,
    frontier: Int[Array, " beam"],
    logits: Float[Array, "beam k"],
    tokens: Int[Array, "beam k"],
) -> Pool:
    """Adds each node's likeliest children from `start` on, and rescores the children that it already had."""
    children = pool.children_of(frontier)
    is_child = children[:, None] & (tokens[..., None] == pool.tree.tokens)  # [beam, k, P]
    prior = (is_child * pool.conditionals).sum(2).clip(max=0.9)
    q = jax.nn.softmax(logits + jnp.log1p(search.agreement * prior / (1 - prior)))

    is_rescored = children.any(0)
    rescored = (is_child * q[..., None]).sum((0, 1))
    best_q, best = jax.lax.top_k(q, min(search.branches, tokens.shape[1]))
    all_q = write_at(start, jnp.where(is_rescored, rescored, pool.draft_probabilities[level]), best_q)
    pool = pool._replace(
        conditionals=jnp.where(is_rescored, calibration(rescored), pool.conditionals),
        draft_probabilities=pool.draft_probabilities.at[level].set(all_q),
    )
    is_new = ~jnp.take_along_axis(is_child.any(2), best, 1)
    return pool.with_children(start, frontier, jnp.take_along_axis(tokens, best, 1), is_new, calibration(best_q))


def add_sampled_children(
    sampling: Sampling,
    branches: int,
    start: Int[Array, ""],
    pool: Pool,
    frontier: Int[Array, " beam"],
    logits: Float[Array, "beam V"],
    row: Row,
) -> tuple[Pool, Float[Array, "beam V"]]:
    """Adds sampled children from `start` on, and also returns the distributions that they were drawn from."""

    def sample(node: Int[Array, ""], logits: Float[Array, " V"]) -> tuple[Array, Int[Array, " branches"]]:
        q = row.append(*pool.path_to(node)).probabilities(logits)
        key = jax.random.fold_in(row.key, node)
        if sampling == "independent":
            return q, (jnp.log(q) + gumbel(key, (branches, len(q)))).argmax(1)
        noisy = jnp.log(q) + gumbel(key, q.shape)
        return q, top_k(jnp.pad(noisy, (0, branches), constant_values=-jnp.inf), branches)[1]

    distributions, tokens = jax.vmap(sample)(frontier.clip(0), logits)
    q = jnp.take_along_axis(distributions, tokens, 1, mode="fill", fill_value=0)
    is_repeat = jnp.tril(tokens[..., None] == tokens[:, None], -1).any(2)  # only the first of them is expanded
    # A sampled token is accepted more often than its probability says. This only steers where the tree grows.
    conditionals = (0.5 + q / 2) * ~is_repeat * 0.5 ** jnp.arange(branches)
    return pool.with_children(start, frontier, tokens, q > 0, conditionals), distributions
