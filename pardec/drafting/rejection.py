"""The verifiers that keep the target's distribution p, for draft tokens that were sampled from a known q.

A deterministic draft is a sample from a point mass. For it, all three rules accept x with probability p(x) and
otherwise sample from the rest of p, which is the same as sampling from p and comparing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.core.sampling import gumbel
from pardec.drafting.proposal import Proposal
from pardec.drafting.verifier import Verdict, verifier
from pardec.drafting.verifiers import descend, match_samples

Distribution = Float[Array, " V"]
Weigh = Callable[[Distribution, Distribution, Int[Array, ""]], tuple[Array, Array, Distribution]]
# Takes p, q, the tokens of a node's children, which of them exist, and a uniform number for each.
# Returns which of them are accepted, and the residual distribution to sample from if none is.
SiblingTest = Callable[
    [Distribution, Distribution, Int[Array, " k"], Bool[Array, " k"], Float[Array, " k"]],
    tuple[Bool[Array, " k"], Distribution],
]


@verifier("distribution", sampling="without_replacement")
def rejection(proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Accepts x with probability min(1, p(x) / q(x)), or samples from max(p - q, 0) (Leviathan et al. 2023).

    Siblings are tried in turn against the residual, as in Sequoia (arXiv 2402.12374).
    """
    return rejection_sampling(proposal, logits, row, lambda p, q, token: (p[token], q[token], p - q))


def rejection_sampling(proposal: Proposal, logits: Float[Array, "N V"], row: Row, weigh: Weigh) -> Verdict:
    """Verifies sampled draft tokens by a rule of the form of speculative sampling, which may be relaxed.

    Args:
        proposal: One row's proposal, whose siblings were drawn without replacement. If it has no `distributions`,
            it is verified by `match_samples`.
        logits: The target's, at each node.
        row: The row before this step, with the fresh noise that the verifier `rejection` gets.
        weigh: Takes p, q and a draft token. It returns a and b, for acceptance with probability min(1, a / b), and
            the residual, whose positive part is the distribution after a rejection.

    Returns:
        The last accepted node, and the bonus token.

    Example:
        >>> verdict = pardec.rejection_sampling(proposal, logits, row, lambda p, q, x: (2 * p[x], q[x], p - q))
    """

    def test(p: Distribution, q: Distribution, tokens: Array, exist: Array, uniforms: Array) -> tuple[Array, Array]:
        accepted = []
        for token, exists, uniform in zip(tokens, exist, uniforms, strict=True):
            target_mass, draft_mass, residual = weigh(p, q, token)
            accepted.append(exists & (uniform * draft_mass < target_mass))
            p = jnp.where(exists, _normalised(residual, p), p)
            q = _normalised(q.at[token].set(0), q)
        return jnp.stack(accepted), p

    return _node_by_node(test, proposal, logits, row)


@verifier("distribution", sampling="independent")
def spectr(proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Accepts each of k samples with probability min(1, p(x) / (rho q(x))) (K-SEQ; Sun et al., arXiv 2310.15141)."""

    def test(p: Distribution, q: Distribution, tokens: Array, exist: Array, uniforms: Array) -> tuple[Array, Array]:
        count = exist.sum()

        def acceptance_rates(rho: Array) -> tuple[Array, Array]:
            of_one = jnp.minimum(q, p / rho).sum().clip(max=1)
            return of_one, 1 - (1 - of_one) ** count

        def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) / 2
            of_one, of_any = acceptance_rates(middle)
            is_safe = of_any <= middle * of_one
            return jnp.where(is_safe, low, middle), jnp.where(is_safe, middle, high)

        _, rho = jax.lax.fori_loop(0, 12, bisect, (jnp.float32(1), jnp.maximum(count, 1.0)))
        of_one, of_any = acceptance_rates(rho)
        residual = _normalised(p - jnp.minimum(q, p / rho) * of_any / of_one.clip(1e-30), p)
        return exist & (uniforms * rho * q[tokens] < p[tokens]), residual

    return _node_by_node(test, proposal, logits, row)


@verifier("distribution", sampling="chain")
def block(proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Verifies a chain jointly, with weights w' = min(w p(x) / q(x), 1) (Sun et al. 2024, arXiv 2403.10444)."""
    chain = proposal.tree
    if proposal.distributions is None:
        return match_samples(chain, logits, row)
    nodes = jnp.arange(len(chain.tokens))
    drafted = jnp.roll(chain.tokens, -1)
    p = jax.vmap(lambda own, depth: row.append(drafted, depth).probabilities(own))(logits, nodes)
    q = proposal.distributions * jnp.append(chain.valid[1:], False)[:, None]  # nothing is drawn after the last token

    running = [jnp.float32(1)]
    for ratio in (p[nodes, drafted] / q[nodes, drafted].clip(1e-30))[:-1]:
        running.append(jnp.minimum(running[-1] * ratio, 1))
    weights = jnp.stack(running)
    residuals = (weights[:, None] * p - q).clip(0)
    mass = residuals.sum(1)

    test_key, bonus_key = jax.random.split(row.key)
    accepted = (jax.random.uniform(test_key, nodes.shape) * (mass + 1 - weights) < mass) | (weights == 1)
    node = jnp.where(chain.valid & accepted, nodes, 0).max()
    return Verdict(node, _sample(bonus_key, _normalised(residuals[node], p[node])))


def _node_by_node(test: SiblingTest, proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Descends to the first child that is accepted, until none is."""
    tree = proposal.tree
    if (q := proposal.distributions) is None:
        return match_samples(tree, logits, row)
    nodes = jnp.arange(len(tree.tokens))

    def decide(node: Int[Array, ""], row: Row) -> tuple[Bool[Array, " N"], Int[Array, ""]]:
        children = jnp.nonzero((tree.parents == node) & tree.valid & (nodes > 0), size=proposal.branches)[0]
        test_key, bonus_key = jax.random.split(jax.random.fold_in(row.key, node))
        uniforms = jax.random.uniform(test_key, children.shape)
        p = row.probabilities(logits[node])
        accepted, residual = test(p, q[node], tree.tokens[children], children > 0, uniforms)
        return accepted.any() & (nodes == children[accepted.argmax()]), _sample(bonus_key, residual)

    return descend(tree, row, decide)


def _normalised(mass: Distribution, otherwise: Distribution) -> Distribution:
    mass = mass.clip(0)
    return jnp.where(mass.sum() > 0, mass / mass.sum(), otherwise)


def _sample(key: Array, distribution: Distribution) -> Int[Array, ""]:
    return (jnp.log(distribution) + gumbel(key, distribution.shape)).argmax().astype(jnp.int32)
