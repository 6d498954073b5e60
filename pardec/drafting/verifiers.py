"""The verifiers that need only the draft tokens: the exact one, and the relaxed ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.drafting.proposal import Proposal
from pardec.drafting.tree import Tree
from pardec.drafting.verifier import Verdict, verifier
from pardec.kernels.target import loops_wait

# Takes a node and the row up to it. Returns the nodes that are accepted if they are its children, and the bonus token.
Decision = Callable[[Int[Array, ""], Row], tuple[Bool[Array, " N"], Int[Array, ""]]]


@verifier("exact")
def exact(proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Accepts a draft token if it is the one that plain decoding samples: x = argmax(log p + Gumbel noise)."""
    return match_samples(proposal.tree, logits, row)


@verifier("lossy")
def typical(proposal: Proposal, logits: Array, row: Row, epsilon: float = 0.09, delta: float = 0.3) -> Verdict:
    """Accepts x if p(x) > min(epsilon, delta exp(-H(p))) (Medusa; Cai et al. 2024, arXiv 2401.10774)."""

    def is_typical(row: Row, logits: Float[Array, " V"], token: Array) -> Array:
        p = row.probabilities(logits)
        entropy = jax.scipy.special.entr(p).sum()
        return p[token] > jnp.minimum(epsilon, delta * jnp.exp(-entropy))

    return longest_accepted(proposal.tree, logits, row, is_typical)


@verifier("lossy")
def top_k(proposal: Proposal, logits: Float[Array, "N V"], row: Row, k: int = 2) -> Verdict:
    """Accepts x if it is among the target's k likeliest tokens (Stern et al. 2018, arXiv 1811.03115)."""

    def is_near_the_top(row: Row, logits: Float[Array, " V"], token: Array) -> Array:
        processed = row.processed(logits)
        return jnp.sum(processed > processed[token]) < k

    return longest_accepted(proposal.tree, logits, row, is_near_the_top)


@verifier("lossy")
def lenient(proposal: Proposal, logits: Float[Array, "N V"], row: Row, lenience: float = 0.5) -> Verdict:
    """Accepts x if p(x) >= lenience max(p), with p before temperature (Leviathan et al. 2023, A.5, for greedy)."""

    def is_nearly_as_likely(row: Row, logits: Float[Array, " V"], token: Array) -> Array:
        processed = row.processed(logits)
        return processed[token] >= processed.max() + jnp.log(lenience)

    return longest_accepted(proposal.tree, logits, row, is_nearly_as_likely)


def match_samples(tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Verifies exactly: samples from the target, and descends for as long as a child has the sampled token.

    Each draw sees the tokens before it, as processors require.

    Args:
        tree: One row's draft tree.
        logits: The target's, at each node.
        row: The row before this step.

    Returns:
        The last accepted node, and the bonus token.

    Example:
        >>> node, bonus_token = pardec.match_samples(proposal.tree, logits, row)
    """

    def decide(node: Int[Array, ""], row: Row) -> tuple[Bool[Array, " N"], Int[Array, ""]]:
        token = row.sample(logits[node], row.length)
        return tree.tokens == token, token

    return descend(tree, row, decide)


def descend(tree: Tree, row: Row, decide: Decision) -> Verdict:
    """Follows the accepted children, from the root on. Only that path is decided, but on a GPU all nodes at once."""
    nodes = jnp.arange(len(tree.tokens))
    if loops_wait():
        depths = tree.depths()
        paths = tree.paths()
        accepted, tokens = jax.vmap(lambda node: decide(node, row.append(paths[node], depths[node])))(nodes)
        reached = tree.keeping(accepted[tree.parents, nodes]).valid
        last = jnp.where(reached, depths, -1).argmax().astype(jnp.int32)
        return Verdict(last, tokens[last])

    def one_level(walk: tuple[Bool[Array, " N"], Row, Verdict]) -> tuple[Bool[Array, " N"], Row, Verdict]:
        reached, row, _ = walk  # several nodes, where siblings have the same token
        node = reached.argmax().astype(jnp.int32)
        accepted, token = decide(node, row)
        reached = reached[tree.parents] & accepted & tree.valid & (nodes > 0)
        return reached, row.with_token(tree.tokens[reached.argmax()]), Verdict(node, token)

    start = (nodes == 0, row, Verdict(jnp.int32(0), jnp.int32(0)))
    return jax.lax.while_loop(lambda walk: walk[0].any(), one_level, start)[2]


def longest_accepted(
    tree: Tree, logits: Float[Array, "N V"], row: Row, is_accepted: Callable[[Row, Array, Array], Bool[Array, ""]]
) -> Verdict:
    """Verifies by a relaxed rule: takes the longest path whose tokens all pass, and of those the likeliest.

    A token that a processor forbids never passes.

    Args:
        tree: One row's draft tree.
        logits: The target's, at each node.
        row: The row before this step.
        is_accepted: Takes the row up to a draft token, the target's logits there and the token, and returns a boolean.

    Returns:
        The last accepted node, and a bonus token that is sampled from the target.

    Example:
        >>> def is_likely(row, logits, token):
        ...     return row.probabilities(logits)[token] > 0.1
        >>> node, bonus_token = pardec.longest_accepted(proposal.tree, logits, row, is_likely)
    """
    paths = tree.paths()
    depths = tree.depths()

    def test(parent: Array, token: Array) -> tuple[Array, Array]:
        before = row.append(paths[parent], depths[parent])
        is_allowed = before.processed(logits[parent])[token] > -jnp.inf
        return is_allowed & is_accepted(before, logits[parent], token), jax.nn.log_softmax(logits[parent])[token]

    accepted, logprobs = jax.vmap(test)(tree.parents, tree.tokens)
    lengths = jnp.where(tree.keeping(accepted).valid, depths, -1)
    totals = jnp.where(tree.ancestors(), logprobs.at[0].set(0), 0).sum(1)
    node = jnp.where(lengths == lengths.max(), totals, -jnp.inf).argmax().astype(jnp.int32)
    after = row.append(paths[node], depths[node])
    return Verdict(node, after.sample(logits[node], after.length))
