"""What a drafter hands to the target, and what it gets back."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pardec.core.contracts import StrategyError, checked_array, checked_type
from pardec.core.options import MAX_NODES
from pardec.drafting.tree import Tree


class Probes(NamedTuple):
    """Extra positions in the verifying pass, whose hidden states help to draft. They are never verified or cached.

    A drafter puts them into its `Proposal`, and finds their hidden states in `Outcome.probe_hidden`.

    Attributes:
        tokens: The token of each probe.
        anchors: The node that each one follows. It attends to that node and its ancestors.
        offsets: Its position, counted from its anchor's.
        mask: Which probes it attends to. One that does not attend to itself is padding.
    """

    tokens: Int[Array, "*B X"]
    anchors: Int[Array, "*B X"]
    offsets: Int[Array, "*B X"]
    mask: Bool[Array, "*B X X"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Proposal:
    """A draft tree for each row of a batch. A verifier gets one row of it.

    Attributes:
        tree: The trees, with the rows on the first axis.
        distributions: For draft tokens that were sampled, row i is the distribution q that node i's children were drawn
            from. None stands for deterministic drafts, and is right for any tree.
        branches: How many children were sampled for a node. They stand in the order of their draws.
        draft_passes: How many passes of a draft model or a head each row took.
        notes: Any pytree. It comes back to the drafter's `update` in the same step.
        probes: Extra positions for the same pass.
        widths: Smaller widths for which the target's pass is compiled too. A step takes the smallest that holds every
            valid node, which saves time where padding is not free.
        faults: See `Step`. If None, the trees are checked for impossible parents.
        are_distinct: Whether siblings were drawn without replacement, which a verifier such as `spectr` cannot use.

    Example:
        >>> proposal = pardec.Proposal(jax.vmap(pardec.Tree.branches)(tokens), draft_passes=1)
    """

    tree: Tree
    distributions: Float[Array, "*B N V"] | None = None
    branches: int = dataclasses.field(default=1, metadata={"static": True})
    draft_passes: Any = 0
    notes: Any = None
    probes: Probes | None = None
    widths: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    faults: Int[Array, "*B 3"] | None = None
    are_distinct: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def chain(
        cls,
        tokens: Int[Array, "B n"],
        distributions: Float[Array, "B n V"] | None = None,
        *,
        valid: ArrayLike = True,
        draft_passes: ArrayLike = 0,
    ) -> "Proposal":
        """Proposes one chain for each row.

        Args:
            tokens: The draft tokens.
            distributions: The one that each token was sampled from, if they were sampled.
            valid: Which tokens are drafted; a chain ends at its first false.
            draft_passes: The passes that drafting took.

        Returns:
            The proposal.

        Example:
            >>> proposal = pardec.Proposal.chain(jnp.array([[5, 6], [7, 8]]))
            >>> proposal.tree.parents.tolist()
            [[0, 0, 1], [0, 0, 1]]
        """
        tokens = checked_array("Proposal.chain: the tokens", tokens, jnp.int32, ("rows", "tokens"))
        tree = jax.vmap(Tree.chain)(tokens, jnp.broadcast_to(valid, tokens.shape))
        if distributions is not None:  # nothing is drawn after the last token
            distributions = jnp.pad(distributions, ((0, 0), (0, 1), (0, 0)))
        return cls(tree, distributions, draft_passes=draft_passes)


class Outcome(NamedTuple):
    """One row's verifying pass, or a batch's with a leading axis. After a merge it also holds other drafters' nodes.

    Attributes:
        tree: The tree as the target ran it. The arrays below mean nothing where it is not valid.
        positions: The position of each node.
        hidden: The target's hidden state at each node.
        logits: Each node's prediction of the token after it.
        accepted: The nodes of the accepted path, the root among them. The row gained as many tokens.
        own: Where in `tree` each node that this drafter proposed is, or -1 if it was not verified.
        layer_inputs: The residual stream as it enters each layer.
        probe_hidden: The target's hidden state at each of the proposal's `Probes`.
    """

    tree: Tree
    positions: Int[Array, " N"]
    hidden: Float[Array, "N E"]
    logits: Float[Array, "N V"]
    accepted: Bool[Array, " N"]
    own: Int[Array, " n"]
    layer_inputs: Sequence[Float[Array, "N E"]] = ()
    probe_hidden: Float[Array, "X E"] | None = None

    def for_part(self, places: Int[Array, " n"]) -> "Outcome":
        """Returns it for a drafter whose nodes stood at `places` of this drafter's tree, or nowhere if -1."""
        return self._replace(own=jnp.where(places >= 0, jnp.take_along_axis(self.own, places.clip(0), -1), -1))


def checked_tree(method: str, tree: Any, rows: tuple[int, ...] = ()) -> Tree:
    checked_type(method, tree, Tree, " For one continuation, return Tree.chain(tokens).")
    tokens = checked_array(f"{method}: the tree's tokens", tree.tokens, jnp.int32, (*rows, "nodes"))
    if not 1 <= tokens.shape[-1] <= MAX_NODES:
        raise StrategyError(f"{method}: a tree has 1 to {MAX_NODES} nodes, the root included, not {tokens.shape[-1]}.")
    return Tree(
        tokens,
        checked_array(f"{method}: the tree's parents", tree.parents, jnp.int32, tokens.shape),
        checked_array(f"{method}: the tree's valid", tree.valid, jnp.bool_, tokens.shape),
        checked_array(f"{method}: the tree's scores", tree.scores, jnp.float32, tokens.shape),
    )


def checked_proposal(method: str, proposal: Any, batch_size: int, vocab_size: int) -> Proposal:
    checked_type(method, proposal, Proposal, " For one continuation in each row, use Proposal.chain(tokens).")
    tree = checked_tree(method, proposal.tree, (batch_size,))
    if proposal.distributions is not None:
        shape = (*tree.tokens.shape, vocab_size)
        checked_array(f"{method}: the distributions", proposal.distributions, jnp.float32, shape)
    draft_passes = jnp.asarray(proposal.draft_passes)
    draft_passes = draft_passes if draft_passes.ndim else jnp.full(batch_size, draft_passes)
    return dataclasses.replace(
        proposal,
        tree=tree,
        draft_passes=checked_array(f"{method}: the draft_passes", draft_passes, jnp.int32, (batch_size,)),
        faults=jax.vmap(_first_orphan)(tree) if proposal.faults is None else proposal.faults,
    )


def _first_orphan(tree: Tree) -> Int[Array, " 3"]:
    """Returns the first valid node whose parent does not come before it (0 if none), that parent, and a spare 0."""
    nodes = jnp.arange(len(tree.parents))
    node = (tree.valid & (nodes > 0) & ((tree.parents < 0) | (tree.parents >= nodes))).argmax()
    return jnp.stack([node, tree.parents[node], 0], dtype=jnp.int32)
