"""Verifiers for guesses that were drawn from known laws. They keep the model's distribution, with other tokens.

`laws[i]` is the law from which node i's children were drawn, and siblings stand in the order of their draws.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.drafting.tree import Tree
from pardec.drafting.verification import Verdict

Law = Float[Array, " V"]
Laws = Float[Array, "N V"]
# From the model's law, the draft's, siblings' tokens, which of them exist and a uniform number for each:
# which of them pass, and the law to draw from if none does.
Rule = Callable[[Law, Law, Int[Array, " k"], Bool[Array, " k"], Float[Array, " k"]], tuple[Bool[Array, " k"], Law]]


def recursive_rejection(p: Law, q: Law, tokens: Array, exist: Array, uniforms: Array) -> tuple[Array, Law]:
    """For draws without replacement (Sequoia, arXiv 2402.12374). With one, it is Leviathan et al.'s rule."""
    passes = []
    for token, exists, uniform in zip(tokens, exist, uniforms, strict=True):
        passes.append(exists & (uniform * q[token] < p[token]))
        p, q = jnp.where(exists, _normalised(p - q, p), p), _normalised(q.at[token].set(0), q)
    return jnp.stack(passes), p


def spectr(p: Law, q: Law, tokens: Array, exist: Array, uniforms: Array) -> tuple[Array, Law]:
    """K-SEQ, for independent draws (Sun et al. 2023, arXiv 2310.15141)."""
    count = exist.sum()

    def chances(divisor: Array) -> tuple[Array, Array]:
        """That one draw passes, and that any does."""
        one = jnp.minimum(q, p / divisor).sum().clip(max=1)
        return one, 1 - (1 - one) ** count

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        one, some = chances(middle := (bounds[0] + bounds[1]) / 2)
        is_safe = some <= middle * one
        return jnp.where(is_safe, bounds[0], middle), jnp.where(is_safe, middle, bounds[1])

    divisor = jax.lax.fori_loop(0, 12, halve, (jnp.float32(1), jnp.maximum(count, 1.0)))[1]
    one, some = chances(divisor)
    residual = _normalised(p - jnp.minimum(q, p / divisor) * some / one.clip(1e-30), p)
    return exist & (uniforms * divisor * q[tokens] < p[tokens]), residual


def node_by_node(rule: Rule, siblings: int, tree: Tree, logits: Laws, laws: Laws, row: Row) -> Verdict:
    """Descends to the first child that passes. `row` must have noise that drew none of the guesses."""
    nodes = jnp.arange(len(tree.tokens))

    def descend(walk: tuple[Array, Row, Verdict]) -> tuple[Array, Row, Verdict]:
        node, row, _ = walk
        children = jnp.nonzero((tree.parents == node) & tree.valid & (nodes > 0), size=siblings)[0]
        keys = jax.random.split(jax.random.fold_in(row.key, node))
        p, uniforms = row.probabilities(logits[node]), jax.random.uniform(keys[0], (siblings,))
        passes, residual = rule(p, laws[node], tree.tokens[children], children > 0, uniforms)
        child = jnp.where(passes.any(), children[passes.argmax()], -1)
        return child, row.append(tree.tokens[child][None], 1), Verdict(node, _draw(keys[1], residual))

    zero = jnp.int32(0)
    return jax.lax.while_loop(lambda walk: walk[0] >= 0, descend, (zero, row, Verdict(zero, zero)))[2]


def whole_block(chain: Tree, logits: Laws, laws: Laws, row: Row) -> Verdict:
    """A later guess can make up for an earlier one (Sun et al. 2024, arXiv 2403.10444)."""
    nodes, guesses = jnp.arange(len(chain.tokens)), jnp.roll(chain.tokens, -1)
    p = jax.vmap(lambda own, depth: row.append(guesses, depth).probabilities(own))(logits, nodes)
    q = laws * jnp.append(chain.valid[1:], False)[:, None]  # nothing was drawn after the last guess
    weights = [jnp.float32(1)]
    for ratio in (p[nodes, guesses] / q[nodes, guesses].clip(1e-30))[:-1]:
        weights.append(jnp.minimum(weights[-1] * ratio, 1))
    weight, keys = jnp.stack(weights), jax.random.split(row.key)
    residuals = (weight[:, None] * p - q).clip(0)
    mass = residuals.sum(1)
    stands = chain.valid & ((jax.random.uniform(keys[0], nodes.shape) * (mass + 1 - weight) < mass) | (weight == 1))
    node = jnp.where(stands, nodes, 0).max()
    return Verdict(node, _draw(keys[1], _normalised(residuals[node], p[node])))


def _normalised(mass: Law, otherwise: Law) -> Law:
    mass = mass.clip(0)
    return jnp.where(mass.sum() > 0, mass / mass.sum(), otherwise)


def _draw(key: Array, law: Law) -> Int[Array, ""]:
    return jax.random.categorical(key, jnp.log(law)).astype(jnp.int32)
