import dataclasses
from typing import Any, Literal

from jaxtyping import Array, Bool

from pardec.core.options import option
from pardec.core.row import Row
from pardec.core.strategy import State
from pardec.drafting.drafter import Outcome
from pardec.errors import UsageError
from pardec.models.cache import Cache
from pardec.models.draft import TARGET
from pardec.strategies.speculation.growth import USUAL_BLUR, Growth, Speculation
from pardec.strategies.speculation.speculative import Speculative
from pardec.strategies.speculation.thinning import Del, Swift

OWN_OPTIONS = {"skip": ("skip_share", "window", "search_every"), "exit": ("exit_layer",)}


@dataclasses.dataclass(frozen=True)
class SelfSpeculative(Speculative):
    """The target drafts for itself, with fewer bits or fewer layers, and reads its own exact cache."""

    bits: Literal[4, 8, 16] | None = option(None, "Of the draft's weights; none is 4 if quantized, and otherwise 16.")  # type: ignore[assignment]
    method: Literal["quantized", "skip", "exit"] = option(
        "quantized", "quantized (QuantSpec); skip searches for layers to leave out (SWIFT); exit leaves early (DEL)."
    )
    skip_share: float = option(0.45, "Of the inner layers' attentions and MLPs.", low=0, high=1)
    window: int = option(32, "The latest tokens of the output, on which another set is tried.", low=1, high=256)
    search_every: int = option(4, "Passes between such tries.", low=1)
    exit_layer: int | None = option(None, "Leave after this many layers; none chooses as it goes.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for method, names in OWN_OPTIONS.items():
            for name in names:
                if method != self.method and getattr(self, name) != getattr(SelfSpeculative, name):
                    raise UsageError(f"{name} has no effect with method={self.method}. Add method={method}.")

    def draft_names(self) -> tuple[str, ...]:
        bits = self.bits or (4 if self.method == "quantized" else 16)
        return (TARGET if bits == 16 else f"{TARGET}:{bits}",)

    def blur(self, level: int) -> float:
        return super().blur(level) if self.method == "quantized" else USUAL_BLUR

    @property
    def _thinning(self) -> Any:
        if self.method == "skip":
            return Swift(self.draft(), self.skip_share, self.window, self.search_every)
        if (self.exit_layer or 0) > self.draft().depth:
            raise UsageError(f"The model has {self.draft().depth} layers. Lower exit_layer={self.exit_layer}.")
        return Del(self.draft(), self.exit_layer, self.depth) if self.method == "exit" else None

    def first_notes(self, row: Row) -> State:
        return self._thinning.first(row) if self._thinning else ()

    def skipped(self, state: Speculation) -> Bool[Array, "B layers 2"] | None:
        return self._thinning and self._thinning.skipped(state.notes)

    def learn(self, state: Speculation, rows: Row, outcome: Outcome, growth: Growth, cache: Cache) -> State:
        return self._thinning.learn(state.notes, rows, outcome, cache) if self._thinning else ()
