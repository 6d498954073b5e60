"""A draft model with another tokenizer, and the maps between its tokens and the target's."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pardec.core.draft import Draft
from pardec.core.resources import Loader, Resource
from pardec.models.draft import FOREIGN_MODEL

if TYPE_CHECKING:
    from pardec.core.row import Row

LONGEST_SPELLING = 8  # in the draft's tokens; it reads no more of one of the target's
BROKEN = "\N{REPLACEMENT CHARACTER}"  # in the text of a token that holds part of a character


class Tokenizers(NamedTuple):
    target: Any
    draft: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bridge:
    """What `ForeignDraft` loads: a draft model with another tokenizer, and maps from the target's tokens to its own.

    Attributes:
        draft: The model, which uses its own vocabulary.
        spellings: For each of the target's tokens, up to 8 of the draft's tokens with the same text, and then -1.
        shared: For each of the target's tokens, the draft's one token with the same text, or -1.
        tokenizers: The `target`'s and the `draft`'s, with `encode_bare(text)` and `decode(tokens)` for the host.

    Example:
        >>> bridge = rows.resources[pardec.ForeignDraft()]
        >>> draft_cache = bridge.draft.prefill(bridge.spelled(rows))
    """

    draft: Draft
    spellings: Int[Array, "V n"]
    shared: Int[Array, " V"]
    tokenizers: Tokenizers = dataclasses.field(metadata={"static": True})

    def spelled(self, rows: "Row") -> "Row":
        """Returns the batch with each token replaced by its spelling, as the draft reads it."""
        tokens, ends = jax.vmap(self.spell)(rows.tokens, rows.length)
        return self.rows_of(rows, tokens, ends[:, -1])

    def spell(self, tokens: Int[Array, " S"], length: Int[Array, ""]) -> tuple[Int[Array, " S"], Int[Array, " S"]]:
        """Returns the spelling of the first `length` tokens, as far as it fits, and where that of each one ends."""
        pieces = self.spellings[tokens]
        is_piece = (pieces >= 0) & (jnp.arange(len(tokens)) < length)[:, None]
        sizes = is_piece.sum(1, jnp.int32)
        ends = sizes.cumsum()
        places = jnp.where(is_piece, (ends - sizes)[:, None] + jnp.arange(pieces.shape[1]), len(tokens))
        return jnp.zeros_like(tokens).at[places].set(pieces, mode="drop"), ends

    def rows_of(self, rows: "Row", tokens: Int[Array, "B S"], lengths: Int[Array, " B"]) -> "Row":
        """Returns a batch of the draft's own tokens, which decodes greedily and without processors."""
        return dataclasses.replace(
            rows,
            tokens=tokens,
            length=lengths.clip(1),
            limit=jnp.full_like(lengths, tokens.shape[1]),
            sampler=type(rows.sampler)(),
            processor_states=(),
            vocab_size=self.draft.vocab_size,
        )


@dataclasses.dataclass(frozen=True)
class ForeignDraft(Resource[Bridge]):
    """The model that `--draft` names, if its tokenizer is not the target's, as a `Bridge`.

    Example:
        >>> def required_resources(self):
        ...     return (pardec.ForeignDraft(),)
    """

    @property
    def draft_kind(self) -> str:
        return FOREIGN_MODEL

    def load(self, loader: Loader) -> Bridge:
        foreign = loader.drafts[FOREIGN_MODEL]
        size = foreign.model.vocab_size
        by_text = {text: token for token, text in enumerate(_texts(foreign.tokenizer, size)) if BROKEN not in text}
        spellings = np.full((loader.vocab_size, LONGEST_SPELLING), -1, np.int32)
        shared = np.full(loader.vocab_size, -1, np.int32)
        for token, text in enumerate(_texts(loader.tokenizer, loader.vocab_size)):
            shared[token] = by_text.get(text, -1) if text else -1
            pieces = [shared[token]] if shared[token] >= 0 else foreign.tokenizer.encode_bare(text)[:LONGEST_SPELLING]
            spellings[token, : len(pieces)] = pieces
        tokenizers = Tokenizers(loader.tokenizer, foreign.tokenizer)
        return Bridge(Draft(foreign.model, size), spellings, shared, tokenizers)  # type: ignore[arg-type]


def _texts(tokenizer: Any, vocab_size: int) -> list[str]:
    """A model's vocabulary may be padded beyond its tokenizer's."""
    known = set(tokenizer.vocabulary().values())
    return [tokenizer.text_within(token) if token in known else "" for token in range(vocab_size)]
