"""Reads what `--draft` names: trained heads, and a second model. Derives what else a strategy needs."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.kernels.mesh import place
from pardec.models.checkpoint import Checkpoint
from pardec.models.draft import DRAFT_MODEL, TARGET, DraftModel, StoredModel
from pardec.models.heads.files import holds_head, read_head
from pardec.models.heads.stored import StoredHead
from pardec.runtime.programs import Engine
from pardec.runtime.tables import read_table
from pardec.strategies.corpus import Corpus
from pardec.strategies.files import CORPUS, TABLE
from pardec.text.prompts.files import PromptFile
from pardec.text.tokenizer import Tokenizer, load_tokenizer

Location = str | os.PathLike[str]
Stored = StoredHead | StoredModel
DERIVED = (TARGET, CORPUS, TABLE)  # the kinds that need no --draft

log = logging.getLogger(__name__)


def read_drafts(drafts: Sequence[Location], target: Checkpoint, tokenizer: Tokenizer) -> dict[str, Stored]:
    found: list[Stored] = [
        read_head(each, target) if holds_head(each) else _read_model(Checkpoint(each), target, tokenizer)
        for each in drafts
    ]
    if len({each.kind for each in found}) < len(found):
        raise UsageError("Two of the drafts are of the same kind. Give one of each kind.")
    return {each.kind: each for each in found}


def required(strategy: Strategy) -> list[str]:
    """What it needs of --draft."""
    return [kind for name in strategy.head_names() if (kind := name.partition(":")[0]) not in DERIVED]


def derive(tokenizer: Tokenizer, engine: Engine, name: str) -> Any:
    kind, _, detail = name.partition(":")
    if kind in (TARGET, DRAFT_MODEL):
        return engine.head(kind).quantized(int(detail)) if detail else DraftModel(engine.model, engine.vocab_size)  # type: ignore[arg-type]
    path = detail.partition(":")[2]
    arrays = read_table(path, tokenizer) if kind == TABLE else _read_corpus(path, tokenizer)
    return jax.tree.map(lambda values: place(engine.mesh, values, values.dtype), arrays)


def _read_corpus(path: str, tokenizer: Tokenizer) -> Corpus:
    def texts() -> Iterator[list[int]]:
        for each in PromptFile(Path(path)):
            opening = [each.opening] if isinstance(each.opening, str) else [m["content"] for m in each.opening]
            with each.blamed():
                yield from (
                    tokenizer.encode(text, raw=True) for text in (*opening, *each.later_turns, each.answer()) if text
                )

    if not len((corpus := Corpus.of(texts())).ends):
        raise UsageError(f"The corpus {path} has no text of two tokens or more. Name another file.")
    return corpus


def _read_model(draft: Checkpoint, target: Checkpoint, tokenizer: Tokenizer) -> StoredModel:
    name = draft.files.name
    if not draft.masking.is_causal:
        raise UsageError(f"The draft {name} is a {draft.masking.kind} model. Name an autoregressive one.")
    theirs = load_tokenizer(draft.files.folder, draft.family.tokenizer_class)
    if (token := tokenizer.first_difference(theirs)) is not None:
        raise UsageError(
            f"The tokenizers differ: token {token} is {tokenizer.piece(token)!r} for {target.files.name} and "
            f"{theirs.piece(token)!r} for the draft {name}. Name a draft with the model's tokenizer."
        )
    if draft.config.context < target.config.context:
        log.warning("The draft's context is %d tokens. Beyond that, it stops drafting.", draft.config.context)
    return StoredModel(draft.stored_config(), draft.weights, target.config.vocab_size, draft.fingerprint)
