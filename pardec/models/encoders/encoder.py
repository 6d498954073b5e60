"""What the transformer asks of an encoder."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import flax.linen as nn
from jaxtyping import Array, Int, Shaped

from pardec.models.masking import SourceKind

if TYPE_CHECKING:
    from pardec.models.transformer import Transformer


class Source(NamedTuple):
    """An encoder's input: for one row, or for a batch with a leading axis and padded at the end.

    Attributes:
        inputs: Tokens, the frames of a log-mel spectrogram, or the tiles of images.
        length: How many of them count.
        languages: The tokens among which the model chooses where the prompt leaves its language open.
    """

    inputs: Shaped[Array, "..."]
    length: Int[Array, "*B"]
    languages: Int[Array, "*B n"] | None = None


class Encoder(nn.Module):
    """Computes `Cache.source`, which no pass changes. Like a `Block`, it is also its own config."""

    kind: ClassVar[SourceKind]

    def __call__(self, decoder: "Transformer", source: Source, tokens: Int[Array, "B S"], empty: Any) -> Any:
        """Encodes each row's source.

        Args:
            decoder: The model that will read the result.
            source: The inputs.
            tokens: The decoder's prompts.
            empty: What `empty` returned.

        Returns:
            The same form, with the result in it.
        """
        raise NotImplementedError

    @nn.nowrap
    def empty(self, decoder: "Transformer", batch: int, capacity: int) -> Any:
        """Returns `Cache.source` for rows without a source."""
        raise NotImplementedError

    @nn.nowrap
    def blank(self) -> Source:
        """Returns one row's source, of a usual size and with no content."""
        raise NotImplementedError
