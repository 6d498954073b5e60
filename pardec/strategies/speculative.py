import dataclasses
from typing import Any, Literal

from jaxtyping import Array, Bool, Float

from pardec.api import (
    MAX_NODES,
    BatchDrafter,
    Drafting,
    DraftLevel,
    DraftModel,
    LayerSkipping,
    Merged,
    ModelDrafter,
    Scheduler,
    TreeSearch,
    UsageError,
    Verifier,
    option,
)
from pardec.strategies.lookup import Lookup
from pardec.strategies.options import VERIFIER_HELP, nodes_option

CPU_NODES = 6
ACCELERATOR_NODES = 32
USUAL_BRANCHES = {None: 3, "independent": 2, "without_replacement": 1, "chain": 1}  # by the verifier's sampling


@dataclasses.dataclass(frozen=True)
class Thresholds(Scheduler):
    """Expands a node if its score is at least `min_score` and it is among the best `nodes`. Verifies from half that."""

    min_score: float
    nodes: int | None

    def worth_expanding(
        self, state: Any, level: int, frontier: Float[Array, " beam"], scores: Float[Array, " P"]
    ) -> Bool[Array, " beam"]:
        has_room = self.nodes is None or (scores >= frontier[:, None]).sum(1) < self.nodes
        return (frontier >= self.min_score) & has_room

    def worth_verifying(self, state: Any, scores: Float[Array, " N"]) -> Bool[Array, " N"]:
        return scores >= self.min_score / 2


@dataclasses.dataclass(frozen=True)
class Speculative(Drafting):
    """A smaller model, given as --draft, drafts a chain or a tree (Leviathan et al. 2023, arXiv 2211.17192).

    The tree is dynamic: a node's score is the product of the calibrated draft probabilities on its path, and each
    draft pass expands the highest. `DraftChain` is the plain form.

    Example:
        >>> model = pardec.load("HuggingFaceTB/SmolLM2-360M-Instruct", draft="HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> result = model.generate("What is 12 + 7?", pardec.Speculative(nodes=8, depth=4))
    """

    nodes: int = nodes_option(accelerator=ACCELERATOR_NODES, default=CPU_NODES)
    depth: int = option(5, "Draft passes in a step at most.", accelerator=6, low=1, high=32)
    beam: int | None = option(None, "Nodes that a draft pass expands; none is 3, or 1 for a chain.", low=1, high=32)
    branches: int | None = option(
        None,
        "Children of an expanded node; 1 drafts a chain. none is 1 for rejection and block, 2 for spectr, else 3.",
        low=1,
        high=16,
    )
    min_score: float = option(
        0.25, "The draft stops where acceptance is less likely than this.", accelerator=0.05, low=0, high=1
    )
    lookup: bool = option(False, "Lookup drafts for the draft, which then runs several tokens at once.")
    vocabulary: int | None = option(None, "The draft predicts only this many first ids, mostly the commonest.", low=1)
    bits: Literal[4, 8, 16] = option(16, "4 or 8 quantizes the draft's weights; 16 leaves them as they are.")
    verifier: str | Verifier = option("exact", VERIFIER_HELP)

    def as_batch_drafter(self) -> BatchDrafter:
        return ModelDrafter(
            drafts=(self.draft_level(),),
            search=self._search(),
            scheduler=Thresholds(self.min_score, None if self.chosen_verifier.sampling else self.nodes),
            seeds=Merged((Lookup(nodes=self.nodes),), self.nodes) if self.lookup else None,
            skipping=self.layer_skipping(),
            verifier=self.verifier,
        )

    def draft_level(self) -> DraftLevel:
        """Returns the model that drafts."""
        return DraftLevel(DraftModel(None if self.bits == 16 else self.bits), vocabulary=self.vocabulary)

    def layer_skipping(self) -> LayerSkipping | None:
        """Returns what chooses the layers that it leaves out."""
        return None

    def _search(self) -> TreeSearch:
        sampling = self.chosen_verifier.sampling
        branches = self.branches or USUAL_BRANCHES[sampling]
        beam = self.beam or (3 if self.lookup or (branches > 1 and not sampling) else 1)
        return TreeSearch(1 + self.depth * beam * branches if sampling else self.nodes, self.depth, beam, branches)

    def __post_init__(self) -> None:
        super().__post_init__()
        search = self._search()
        if self.lookup and search.beam < 2:
            raise UsageError("With lookup, the draft runs several nodes in a pass. Raise beam to at least 2.")
        if self.chosen_verifier.sampling:
            # Either default passes on every device, since a strategy's spelling names it.
            if self.lookup or self.nodes not in (CPU_NODES, ACCELERATOR_NODES):
                raise UsageError(
                    f"verifier={self.verifier} verifies all that the draft sampled. Leave out nodes and lookup."
                )
            if self.chosen_verifier.sampling == "chain" and search.beam * search.branches > 1:
                raise UsageError(f"verifier={self.verifier} takes a chain. Leave out beam and branches.")
            if search.nodes > MAX_NODES:
                raise UsageError(
                    f"That would verify {search.nodes} nodes. Lower depth, beam or branches to stay within {MAX_NODES}."
                )
        self.as_batch_drafter()  # which checks the size of the tree
