"""The parts of a `ModelDrafter` that a method chooses: its drafts, its tree's shape, and what a step may cost."""

import abc
import dataclasses
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from pardec.core.draft import Draft
from pardec.core.model import Cache
from pardec.core.resources import DraftModel, SelfDraft
from pardec.core.row import Row
from pardec.drafting.calibration import LEARNING_RATE
from pardec.drafting.proposal import Outcome


@dataclasses.dataclass(frozen=True)
class DraftLevel:
    """One of a `ModelDrafter`'s models.

    Attributes:
        model: Which model it is.
        logit_noise: By about how much its logits differ from the target's. Its draft probabilities are the softmax of
            its top-k logits over this.
        vocabulary: If given, it predicts only this many first ids.
    """

    model: DraftModel | SelfDraft
    logit_noise: float = 0.6
    vocabulary: int | None = None


@dataclasses.dataclass(frozen=True)
class TreeSearch:
    """How a `ModelDrafter` grows its tree.

    Attributes:
        nodes: The most nodes that are verified.
        rounds: The most draft passes in a step.
        beam: The nodes that a draft pass expands.
        branches: The children that each of them gets.
        top_logits: The number of a draft's top logits among which the probability is shared.
        agreement: How much the seed drafter's odds on a token raise the draft model's.
        subtree: The nodes that the seed drafter adds in a round, their root included.
        learning_rate: The learning rate for the calibration of each draft's probabilities.
    """

    nodes: int
    rounds: int
    beam: int
    branches: int
    top_logits: int = 8
    agreement: float = 2.0
    subtree: int = 6
    learning_rate: float = LEARNING_RATE


class StepReport(NamedTuple):
    """What one row's step cost and gained. `Scheduler.update` is given it.

    Attributes:
        tokens: The number of tokens that the row gained.
        verified: The number of nodes in the target's pass.
        draft_widths: The number of nodes that each draft expanded in each round.
        root_acceptance: The calibrated probability of each draft's best first token, or NaN if it gave none.
        live_rows: The number of the batch's rows that shared the step.
        outcome: The verifying pass.
    """

    tokens: Int[Array, ""]
    verified: Int[Array, ""]
    draft_widths: Int[Array, "K rounds"]
    root_acceptance: Float[Array, " K"]
    live_rows: Int[Array, ""]
    outcome: Outcome


@dataclasses.dataclass(frozen=True)
class Scheduler(abc.ABC):
    """Decides for one row which nodes are worth a draft pass, and which are worth verifying.

    Example:
        >>> class AboveATenth(pardec.Scheduler):
        ...     def worth_expanding(self, state, level, frontier, scores):
        ...         return frontier > 0.1
        ...     def worth_verifying(self, state, scores):
        ...         return scores > 0.1
    """

    def init(self, row: Row) -> Any:
        """Returns its state for a new prompt."""
        return ()

    @abc.abstractmethod
    def worth_expanding(
        self, state: Any, level: int, frontier: Float[Array, " beam"], scores: Float[Array, " P"]
    ) -> Bool[Array, " beam"]:
        """Says which nodes the draft at `level` expands next. What is false for a node must be so for all after it.

        Args:
            state: Its own.
            level: The draft's place in `drafts`.
            frontier: The scores of the likeliest nodes that this draft has not expanded, best first; 0 is no node.
            scores: The scores of all candidate nodes.

        Returns:
            Whether each node of the frontier is expanded.
        """

    @abc.abstractmethod
    def worth_verifying(self, state: Any, scores: Float[Array, " N"]) -> Bool[Array, " N"]:
        """Says which of the best nodes, with these scores, go to the target."""

    def update(self, state: Any, report: StepReport) -> Any:
        """Returns its state after a step."""
        return state


@dataclasses.dataclass(frozen=True)
class LayerSkipping(abc.ABC):
    """Chooses for each row of the batch which attentions and MLPs a `SelfDraft` leaves out.

    Example:
        >>> class OddLayers(pardec.LayerSkipping):
        ...     def start(self, rows):
        ...         return ()
        ...     def skipped(self, state, rows):
        ...         is_odd = jnp.arange(rows.num_layers) % 2 == 1
        ...         return jnp.tile(is_odd[:, None], (len(rows.done), 1, 2))
    """

    @abc.abstractmethod
    def start(self, rows: Row) -> Any:
        """Returns its state for new prompts."""

    @abc.abstractmethod
    def skipped(self, state: Any, rows: Row) -> Bool[Array, "B layers 2"]:
        """Returns, for each layer, whether its attention and its MLP are skipped."""

    def update(self, state: Any, rows: Row, outcome: Outcome, draft: Draft, cache: Cache) -> Any:
        """Returns its state after a step. The rows and the target's KV cache already have the new tokens."""
        return state
