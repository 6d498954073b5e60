"""What the strategies with a draft model share."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from pardec.engine.row import Row
from pardec.engine.runner import chunk_width
from pardec.models.cache import Cache
from pardec.models.draft import DRAFT_MODEL, DraftModel


class WithDraftModel:
    """Gives a strategy `self.draft`. List it before the strategy's base class."""

    def head_names(self) -> tuple[str, ...]:
        return (DRAFT_MODEL,)

    def with_heads(self, heads: Mapping[str, Any]) -> Self:
        bound = copy.copy(self)
        vars(bound)["_draft_model"] = heads[self.head_names()[0]]
        return bound

    @property
    def draft(self) -> DraftModel:
        return vars(self)["_draft_model"]

    def read_prompts(self, rows: Row) -> Cache:
        """The draft's cache, with each prompt but for its last token."""
        empty = self.draft.empty_cache(*rows.tokens.shape)
        return self.draft.read(empty, rows.tokens, rows.length - 1, chunk_width(len(rows.length)))
