"""Reads what `--draft` names: trained heads, and a second model."""

import dataclasses
import logging
import os
from collections.abc import Collection, Sequence
from typing import Any

from pardec.core.contrib import contrib_names
from pardec.errors import UsageError
from pardec.models.checkpoint import Checkpoint
from pardec.models.draft import DRAFT_MODEL, FOREIGN_MODEL, ForeignModel, StoredModel
from pardec.models.heads.files import found_heads, holds_head, read_head
from pardec.models.heads.stored import FoundHead, StoredHead
from pardec.text.tokenizer import Tokenizer, load_tokenizer

Location = str | os.PathLike[str]
Stored = StoredHead | FoundHead | StoredModel | ForeignModel
OTHER_TOKENIZER = (
    "The tokenizers differ, of the draft and of the model. "
    "Name a draft with the model's tokenizer, or use --strategy tli, slem or omni_draft."
)

log = logging.getLogger(__name__)


def find_draft(draft: Location) -> Checkpoint | Location:
    """Returns a model's checkpoint, or a head's location. Neither downloads any weights."""
    return draft if holds_head(draft) else Checkpoint(draft)


def read_drafts(drafts: Sequence[Checkpoint | Location], target: Checkpoint, tokenizer: Tokenizer) -> dict[str, Stored]:
    found: list[Stored] = [
        _read_model(each, target, tokenizer) if isinstance(each, Checkpoint) else read_head(each, target)
        for each in drafts
    ]
    if len({each.kind for each in found}) < len(found):
        raise UsageError("Two of the drafts are of the same kind. Give one of each kind.")
    return {each.kind: each for each in (*found_heads(target), *found)}


def missing_draft(strategy: str, kind: str, given: Collection[str]) -> UsageError:
    """Returns the error for a strategy that needs a kind of draft which is not among those given."""
    if kind == DRAFT_MODEL and FOREIGN_MODEL in given:
        return UsageError(OTHER_TOKENIZER)
    if kind == FOREIGN_MODEL:
        return UsageError(
            f"{strategy} needs a small model with another tokenizer. Add --draft MODEL, "
            "or for one with the same tokenizer use speculative."
        )
    if kind == DRAFT_MODEL:
        return UsageError(
            f"{strategy} needs a small model with the same tokenizer. Add --draft MODEL, or in Python draft=."
        )
    others = f", and the draft holds one for {' and '.join(given)}" if given else ""
    config = f"contrib:{kind}" if kind in contrib_names() else kind
    return UsageError(
        f"{kind} needs a trained head{others}. Give its workdir as the draft (--draft DIR), "
        f"after `python -m pardec.train --config {config} --workdir DIR`."
    )


def _read_model(draft: Checkpoint, target: Checkpoint, tokenizer: Tokenizer) -> StoredModel | ForeignModel:
    name = draft.files.name
    if not draft.masking.is_causal:
        raise UsageError(f"The draft {name} is a {draft.masking.kind} model. Name an autoregressive one.")
    config, weights = draft.as_stored()
    if not _takes_same_source(draft, target):
        if draft.masking.is_encoder_decoder or target.masking.is_encoder_decoder:
            raise UsageError(
                f"The draft {name} does not read what {target.files.name} reads. Name a smaller model of its family."
            )
        config = dataclasses.replace(config, encoder=None)  # it drafts from the text alone
    theirs = load_tokenizer(draft.tokenizer_folder, draft.family.tokenizer_class)
    if draft.config.context < target.config.context:
        log.warning("The draft's context is %d tokens. Beyond that, it stops drafting.", draft.config.context)
    stored = StoredModel(config, weights, target.config.vocab_size, draft.fingerprint)
    return as_draft_for(target.files.name, tokenizer, name, theirs, stored)


def _takes_same_source(draft: Checkpoint, target: Checkpoint) -> bool:
    """Returns whether the draft's encoder can take the input of the target's."""

    def form(encoder: Any) -> Any:
        if encoder is None:
            return None
        size = encoder.body.context if encoder.kind == "text" else encoder.blank().inputs.shape
        return encoder.kind, size, getattr(encoder, "tokens_per_tile", None)

    return form(draft.config.encoder) == form(target.config.encoder)


def as_draft_for(target: str, ours: Tokenizer, name: str, theirs: Tokenizer, draft: Any) -> Any:
    """Returns the draft, or if the tokenizers differ a `ForeignModel` of it."""
    if (token := ours.first_difference(theirs)) is None:
        return draft
    log.warning(
        "The tokenizers differ: token %d is %r for %s and %r for the draft %s. Only tli, slem and omni_draft use it.",
        *(token, ours.piece(token), target, theirs.piece(token), name),
    )
    return ForeignModel(draft, theirs)
