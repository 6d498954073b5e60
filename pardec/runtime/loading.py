"""Loads a model, its tokenizer and its drafts."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pardec.kernels import choose_kernels
from pardec.kernels.mesh import make_mesh
from pardec.models.checkpoint import Checkpoint
from pardec.models.heads.files import base_of, holds_head
from pardec.models.workdir import is_judged_by_base, read_run
from pardec.runtime.drafts import Location, read_drafts
from pardec.runtime.language_model import LanguageModel
from pardec.text.tokenizer import load_tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

log = logging.getLogger(__name__)


def load(
    model: Location | None = None,
    *,
    draft: Location | Sequence[Location] | None = None,
    kernels: str = "auto",
    attention: str = "auto",
    dtype: str = "auto",
    mesh: str | None = None,
    lazy: bool = False,
) -> LanguageModel:
    """Loads a Hub id, a folder or a workdir; by default the draft's base model, or else SmolLM2-360M-Instruct.

    Args:
        model: The target.
        draft: A draft model and trained heads, one of each kind.
        kernels: `auto`, `xla`, or one of the CPU kernels' instruction sets.
        attention: A kernel to use in place of the back end's own attention.
        dtype: That of the KV cache and of the products on XLA.
        mesh: How rows and weights are split over devices, as `--mesh` spells it.
        lazy: Whether the weights are read only at first use.

    Returns:
        The model with its tokenizer and its drafts.

    Example:
        >>> model = pardec.load("HuggingFaceTB/SmolLM2-360M-Instruct", draft="HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    drafts = [draft] if isinstance(draft, str | os.PathLike) else list(draft or ())
    if model is None:
        model = next((base_of(each) for each in drafts if holds_head(each)), DEFAULT_MODEL)
    checkpoint = Checkpoint(model)
    run = read_run(Path(model).expanduser())
    tokenizer = load_tokenizer(checkpoint.files.folder, checkpoint.family.tokenizer_class)
    heads = read_drafts(drafts, checkpoint, tokenizer)
    backend = choose_kernels(kernels, attention, dtype, make_mesh(mesh, checkpoint.config.kv_heads))
    if checkpoint.generation_config.get("repetition_penalty") not in (None, 1):
        suggested = checkpoint.generation_config["repetition_penalty"]
        log.info("%s suggests repetition_penalty=%s, which applies only if you set it.", model, suggested)
    loaded = LanguageModel(
        lambda: checkpoint.load(backend),
        tokenizer,
        vocab_size=checkpoint.config.vocab_size,
        context=checkpoint.config.context,
        end_tokens=() if checkpoint.masking.kind == "encoder" else checkpoint.end_tokens,
        revision=checkpoint.files.revision(),
        kernels=backend,
        heads=heads,
        name=checkpoint.files.name,
        base=run["base"] if run and is_judged_by_base(run["config"], checkpoint.masking) else None,
        masking=checkpoint.masking,
        backend={"kernels": kernels, "attention": attention, "dtype": dtype, "mesh": mesh},
    )
    if not lazy:
        _ = loaded.engine
    return loaded
