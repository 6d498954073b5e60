"""How a model was trained to fill masks, which decides the strategies that suit it."""

import dataclasses
from typing import Any, Literal, Self, get_args

from pardec.errors import UsageError, check_range, unknown

FORMAT_VERSION = 1
FIELD = "pardec_masking"  # of a tuned model's config.json
STORED = ("kind", "token", "shifted", "block", "aligned")  # the rest follows from the architecture

Kind = Literal["autoregressive", "set_block", "block_diffusion", "diffusion", "encoder"]
KINDS: tuple[Kind, ...] = get_args(Kind)
CAUSAL: tuple[Kind, ...] = ("autoregressive", "set_block")  # those that predict the next token
SourceKind = Literal["text", "audio", "image"]


@dataclasses.dataclass(frozen=True)
class Masking:
    """The kind of a model: how it was trained to predict tokens, and what its encoder reads.

    It is not an attention mask. A strategy finds the target's in `row.masking`.

    Attributes:
        kind: One of `autoregressive`, `set_block`, `block_diffusion`, `diffusion` and `encoder`.
        token: The id of its mask token, or -1.
        shifted: Whether a masked token is predicted by the position before it. For `set_block`, masks are then causal.
        block: The block size that it was trained on, if any; for `set_block` the largest.
        aligned: Whether blocks count from position 0 and the prompt is made of them too, as in SDAR.
        source: What its encoder reads, if it has one: `text`, `audio` or `image`.
        image_token: The id that holds an image's places in a prompt, or -1.
        acceptance: For causal masks, the acceptance rate in training of the first one, of the first two, and so on.

    Example:
        >>> pardec.Masking().is_causal, pardec.Masking("diffusion", token=3).is_causal
        (True, False)
    """

    kind: Kind = "autoregressive"
    token: int = -1
    shifted: bool = False
    block: int | None = None
    aligned: bool = False
    source: SourceKind | None = None
    image_token: int = -1
    acceptance: tuple[float, ...] = ()

    @property
    def is_causal(self) -> bool:
        """Whether it predicts the next token from the text before it, as `autoregressive` and `set_block` do."""
        return self.kind in CAUSAL

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether it reads a source text or a sound by cross-attention."""
        return self.source in ("text", "audio")

    def stored(self) -> dict[str, Any]:
        """Returns what a tuned model's `config.json` keeps of it."""
        fields = {name: getattr(self, name) for name in STORED if name != "aligned" or self.aligned}
        measured = {"acceptance": self.acceptance} if self.acceptance else {}
        return {"format_version": FORMAT_VERSION, **fields, **measured}

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """Reads what `stored` returned, and refuses it if it is damaged or of a newer version."""
        try:
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise UsageError(f"{FIELD} has format version {version}; upgrade pardec to read it")
            stored = {"aligned": False, **stored}
            acceptance = tuple(map(float, stored.get("acceptance", ())))
            masking = cls(**{name: stored[name] for name in STORED}, acceptance=acceptance)
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{FIELD} is damaged; it needs {', '.join(cls().stored())}") from None
        if masking.kind not in KINDS:
            raise unknown("kind of model", str(masking.kind), KINDS)
        if masking.kind in ("set_block", "block_diffusion"):
            check_range(f"{FIELD}'s block", masking.block, 1, whole=True)
        if acceptance and len(acceptance) != masking.block:
            raise UsageError(f"{FIELD}'s acceptance needs a rate for each of the block's {masking.block} masks")
        return masking
