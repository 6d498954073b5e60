import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import MAX_NODES, nodes_option, option
from pardec.core.ranking import top_k
from pardec.core.row import Row
from pardec.drafting import rejection
from pardec.drafting.tree import Tree
from pardec.drafting.verification import Verdict
from pardec.errors import UsageError
from pardec.models.draft import DRAFT_MODEL
from pardec.strategies.lookup import Lookup
from pardec.strategies.merged import Merged
from pardec.strategies.speculation.growth import NONE, Shape, Speculation
from pardec.strategies.speculation.pool import Pool
from pardec.strategies.speculation.speculator import Speculator


@dataclasses.dataclass(frozen=True)
class Speculative(Speculator):
    """A smaller model, given as --draft, drafts a chain or a tree (Leviathan et al. 2023, arXiv 2211.17192)."""

    nodes: int = nodes_option(accelerator=32, default=6)
    depth: int = option(5, "Passes of the draft at most.", accelerator=6, low=1, high=32)
    beam: int | None = option(
        None, "Nodes that the draft reads in a pass; none is 3, or 1 for a chain.", low=1, high=32
    )
    branches: int | None = option(
        None, "Children of each; 1 drafts a chain. none is 3 if exact, 2 for spectr, and otherwise 1.", low=1, high=16
    )
    min_score: float = option(
        0.25, "The draft stops where acceptance is less likely than this.", accelerator=0.05, low=0, high=1
    )
    lookup: bool = option(False, "Lookup guesses for the draft, which then reads several tokens at once (Ouroboros).")
    vocabulary: int | None = option(None, "The draft predicts only this many first ids, mostly the commonest.", low=1)
    bits: Literal[4, 8, 16] = option(16, "4 or 8 quantizes the draft's weights; 16 leaves them as they are.")
    verifier: Literal["exact", "rejection", "block", "spectr"] = option(
        "exact", "exact; or rejection, block or spectr, which draw the guesses and keep only the distribution."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lookup and self.shape().beam < 2:
            raise UsageError("With lookup, the draft reads several nodes in a pass. Raise beam to at least 2.")
        if not self.draws_children:
            return
        object.__setattr__(self, "guarantee", "distribution")
        nodes, _, beam, branches = self.shape()
        if self.lookup or self.nodes != Speculative().nodes:
            raise UsageError(f"verifier={self.verifier} feeds exactly what the draft drew. Leave out nodes and lookup.")
        if self.verifier == "block" and beam * branches > 1:
            raise UsageError("Block verification takes a chain. Leave out beam and branches.")
        if nodes > MAX_NODES:
            raise UsageError(
                f"That would feed {nodes} positions. Lower depth, beam or branches to stay within {MAX_NODES}."
            )

    @property
    def draws_children(self) -> bool:
        return self.verifier != "exact"

    def draft_names(self) -> tuple[str, ...]:
        return (DRAFT_MODEL if self.bits == 16 else f"{DRAFT_MODEL}:{self.bits}",)

    def draft_vocabulary(self) -> int | None:
        return self.vocabulary

    def shape(self) -> Shape:
        branches = self.branches or {"exact": 3, "spectr": 2}.get(self.verifier, 1)
        beam = self.beam or (3 if self.lookup or (branches > 1 and not self.draws_children) else 1)
        return Shape(
            1 + self.depth * beam * branches if self.draws_children else self.nodes, self.depth, beam, branches
        )

    def guessers(self) -> Merged | None:
        return Merged((Lookup(nodes=self.nodes),), self.nodes) if self.lookup else None

    def worth_reading(
        self, level: int, state: Speculation, pool: Pool, picks: Int[Array, " beam"]
    ) -> Bool[Array, " beam"]:
        """Its children must have a chance of being verified."""
        scores = pool.tree.scores[picks]
        has_room = self.draws_children | ((pool.tree.scores >= scores[:, None]).sum(1) < self.nodes)
        return (scores >= self.min_score) & has_room

    def worth_verifying(self, state: Speculation, tree: Tree) -> Bool[Array, " N"]:
        return tree.scores >= self.min_score / 2

    def draw_children(
        self, number: Array, pool: Pool, picks: Array, logits: Float[Array, "beam V"], row: Row
    ) -> tuple[Pool, Float[Array, "beam V"]]:
        branches, key = self.shape().branches, row.with_fresh_noise(2 * row.length).key

        def draw(node: Int[Array, ""], own: Float[Array, " V"]) -> tuple[Array, Int[Array, " branches"]]:
            law = row.append(*pool.path_to(node)).probabilities(own)
            noise = functools.partial(jax.random.gumbel, jax.random.fold_in(key, node))
            if self.verifier == "spectr":
                return law, (jnp.log(law) + noise((branches, len(law)))).argmax(1)
            return law, top_k(
                jnp.pad(jnp.log(law) + noise(law.shape), (0, branches), constant_values=-jnp.inf), branches
            )[1]

        laws, tokens = jax.vmap(draw)(picks.clip(0), logits)
        drawn = jnp.take_along_axis(laws, tokens, 1, mode="fill", fill_value=0)
        is_repeat = jnp.tril(tokens[..., None] == tokens[:, None], -1).any(2)  # and the first of them goes on
        # A drawn token is accepted more often than its probability says. This only steers where the draft goes on.
        chances = (0.5 + drawn / 2) * ~is_repeat * 0.5 ** jnp.arange(branches)
        parents = jnp.broadcast_to(picks[:, None], tokens.shape)
        fields = tokens, parents.clip(0), (parents != NONE) & (drawn > 0), chances
        return pool.with_nodes(self.first_child(number), *fields), laws

    def verify(self, tree: Tree, logits: Float[Array, "N V"], laws: Float[Array, "N V"] | None, row: Row) -> Verdict:
        if laws is None:
            return super().verify(tree, logits, laws, row)
        row = row.with_fresh_noise(2 * row.length + 1)
        if self.verifier == "block":
            return rejection.whole_block(tree, logits, laws, row)
        rule = rejection.spectr if self.verifier == "spectr" else rejection.recursive_rejection
        return rejection.node_by_node(rule, self.shape().branches, tree, logits, laws, row)
