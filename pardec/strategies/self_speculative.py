import dataclasses
from typing import Literal

from pardec.api import DraftLevel, LayerSkipping, SelfDraft, UsageError, option
from pardec.strategies.layer_skipping import BestExit, SwapSearch
from pardec.strategies.speculative import Speculative

OWN_OPTIONS = {"skip": ("skip_share", "window", "search_every"), "exit": ("exit_layer",)}
LOGIT_NOISE = {4: 0.15, 8: 0.04}  # of a quantized copy, by its bits


@dataclasses.dataclass(frozen=True)
class SelfSpeculative(Speculative):
    """The target drafts for itself, with fewer bits or fewer layers, and reads its own exact KV cache.

    The tree is `Speculative`'s. The methods take after QuantSpec (arXiv 2502.10424), SWIFT (2410.06916) and DEL
    (2504.05598), whose own rules are `quant_spec`, `swift` and `dynamic_exit`.

    Example:
        >>> result = model.generate("What is 12 + 7?", pardec.SelfSpeculative(method="quantized", bits=4))
    """

    bits: Literal[4, 8, 16] | None = option(None, "Bits of the draft's weights; none is 4 if quantized, else 16.")  # type: ignore[assignment]
    method: Literal["quantized", "skip", "exit"] = option(
        "quantized", "quantized rounds the weights; skip searches for layers to leave out; exit leaves early."
    )
    skip_share: float = option(0.45, "The share of the inner layers' attentions and MLPs to skip.", low=0, high=1)
    window: int = option(
        32, "The latest tokens of the output, on which another set of layers is tried.", low=1, high=256
    )
    search_every: int = option(4, "Passes between two tries of a set of layers.", low=1)
    exit_layer: int | None = option(None, "Leave after this many layers; none chooses as it goes.", low=1)

    def draft_level(self) -> DraftLevel:
        bits = self.bits or (4 if self.method == "quantized" else 16)
        level = DraftLevel(SelfDraft(None if bits == 16 else bits), vocabulary=self.vocabulary)
        if self.method == "quantized" and bits in LOGIT_NOISE:
            return dataclasses.replace(level, logit_noise=LOGIT_NOISE[bits])
        return level

    def layer_skipping(self) -> LayerSkipping | None:
        if self.method == "skip":
            return SwapSearch(self.skip_share, self.window, self.search_every)
        return BestExit(self.exit_layer, self.depth) if self.method == "exit" else None

    def __post_init__(self) -> None:
        super().__post_init__()
        for method, names in OWN_OPTIONS.items():
            for name in names:
                if method != self.method and getattr(self, name) != getattr(SelfSpeculative, name):
                    raise UsageError(f"{name} has no effect with method={self.method}. Add method={method}.")
