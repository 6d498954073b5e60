"""What a strategy may learn about the machine before it is compiled."""

from collections.abc import Sequence
from typing import Any, Protocol

from pardec.core.resources import DraftModel, SelfDraft
from pardec.models.masking import Masking


class Machine(Protocol):
    """A model with its drafts on this device, at one batch size and cache size. `Strategy.planned` gets one.

    Example:
        >>> def planned(self, machine):
        ...     (cost,) = machine.costs([8])
        ...     return self if cost < 1.5 else pardec.Autoregressive()
    """

    @property
    def batch_size(self) -> int:
        """The number of rows."""

    @property
    def masking(self) -> Masking:
        """The kind of the target."""

    @property
    def has_draft_model(self) -> bool:
        """Whether `DraftModel` is at hand."""

    @property
    def head_drafters(self) -> Sequence[Any]:
        """A drafter with its default options for each trained head at hand."""

    @property
    def skips_padding(self) -> bool:
        """Whether padding costs next to nothing, as on the CPU kernels."""

    @property
    def loops_wait(self) -> bool:
        """Whether each turn of a loop waits for the host, as on a GPU. A `ModelDrafter` then takes all its rounds."""

    @property
    def weight_bytes(self) -> int:
        """The size of the target's weights."""

    def with_rows(self, batch_size: int) -> "Machine":
        """Returns the same machine with another number of rows, as when some have finished."""

    def costs(self, widths: Sequence[int], draft: DraftModel | SelfDraft | None = None) -> list[float]:
        """Measures passes of several widths.

        Args:
            widths: The numbers of positions in each row of a pass.
            draft: The draft to run in place of the target.

        Returns:
            The time of a pass at each width, in plain passes of the target.
        """

    def step_cost(self, strategy: Any) -> float:
        """Returns the time of a planned strategy's whole step, with drafting and verifying, in the same unit."""
