"""Loads a model, its tokenizer and its drafts."""

import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pardec.errors import UsageError
from pardec.kernels import choose_kernels
from pardec.kernels.mesh import make_mesh
from pardec.media.images import PLACEHOLDER
from pardec.models.checkpoint import Checkpoint
from pardec.models.heads.files import base_of, holds_head, revision_of
from pardec.models.network import Network
from pardec.models.workdir import is_judged_by_base, read_run, target_of
from pardec.runtime.drafts import Location, find_draft, read_drafts
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.memory import require_room
from pardec.runtime.rules import check_rules
from pardec.system.forks import first_process
from pardec.text.tokenizer import load_tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

log = logging.getLogger(__name__)


def load(
    model: Location | None = None,
    *,
    draft: Location | Sequence[Location] | None = None,
    revision: str | None = None,
    kernels: str = "auto",
    attention: str = "auto",
    dtype: str = "auto",
    mesh: str | None = None,
    quantize: int | None = None,
    lazy: bool = False,
) -> LanguageModel:
    """Loads a model with its tokenizer and its drafts.

    Args:
        model: The target: a Hub id, a folder, a GGUF file, a PEFT LoRA adapter or a workdir. By default it is the
            model that the draft was trained for, or else `HuggingFaceTB/SmolLM2-360M-Instruct`.
        draft: A draft model or a trained head, or a list with at most one of each kind.
        revision: A branch, tag or commit of a Hub model.
        kernels: `"xla"`, or the CPU kernels' instruction set: `"avx512"`, `"avx2"` or `"portable"`. `"auto"` is the
            best that works on the device.
        attention: The attention kernel: `"auto"`, `"xla"`, `"pallas_tpu"`, `"pallas_gpu"` or `"mosaic_gpu"`.
        dtype: The type of the KV cache and of the matrix products on XLA: `"float32"`, `"bfloat16"` or `"float16"`.
            `"auto"` is the 16-bit type that an accelerator multiplies in, and float32 on a CPU.
        mesh: `"data=N,model=M"` splits the batch over N devices, and the weights over M.
        quantize: 4 or 8 quantizes the target's matrices to that many bits as they are read.
        lazy: Whether the weights are read only at first use.

    Returns:
        The model, ready to decode.

    Example:
        >>> model = pardec.load("HuggingFaceTB/SmolLM2-360M-Instruct", draft="HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> result = model.generate("Why is the sky blue?", "speculative")
    """
    first_process()  # no refusal yet: a pool waits for ever for a worker that fails to unpickle a model
    drafts: list[Any] = list(draft) if isinstance(draft, list | tuple) else [] if draft is None else [draft]
    for location in (model or "", *drafts):
        if not isinstance(location, str | os.PathLike):
            raise UsageError(
                f"load takes a Hub id or a folder, not a {type(location).__name__}. "
                "For a model in memory, use pardec.wrap."
            )
    if model is None:
        head = next(filter(holds_head, drafts), None)
        model = next(filter(None, map(target_of, drafts)), DEFAULT_MODEL) if head is None else base_of(head)
        revision = revision or (revision_of(head) if head and not os.path.isdir(model) else None)
    checkpoint = Checkpoint(model, revision)
    if quantize not in (None, 4, 8):
        raise UsageError(f"Weights cannot be quantized to {quantize!r} bits. Use 4 or 8.")
    if quantize and checkpoint.is_quantized:
        raise UsageError(f"{checkpoint.files.name} is quantized already. Leave out --quantize.")
    run = read_run(Path(model).expanduser())
    tokenizer = load_tokenizer(checkpoint.tokenizer_folder, checkpoint.family.tokenizer_class)
    if checkpoint.masking.source == "image":  # its template may take messages only as parts
        tokenizer = tokenizer.with_images(PLACEHOLDER, ())
    backend = choose_kernels(kernels, attention, dtype, make_mesh(mesh, checkpoint.config.kv_heads))
    found = list(map(find_draft, drafts))
    models = [checkpoint, *(each for each in found if isinstance(each, Checkpoint))]
    check_room = functools.partial(
        require_room,
        checkpoint.files.name,
        [each.config for each in models],
        backend,
        bits=quantize or (4 if checkpoint.is_quantized else None),
    )
    if any(each.awaits_download() for each in models):
        check_room()

    def build() -> Network:
        check_room()  # only now for weights at hand, since a finished benchmark opens without them
        return checkpoint.load(backend, quantize)

    heads = read_drafts(found, checkpoint, tokenizer)
    if checkpoint.masking.is_encoder_decoder:
        check_rules(checkpoint.generation, checkpoint.files.name)
    _name_unapplied(checkpoint)
    own_end = [] if tokenizer.end_token is None else [tokenizer.end_token]  # a config is often older than the tuning
    options: dict[str, Any] = {"kernels": kernels, "attention": attention, "dtype": dtype, "mesh": mesh}
    loaded = LanguageModel(
        build,
        tokenizer,
        vocab_size=checkpoint.config.vocab_size,
        context=checkpoint.config.context,
        end_tokens=() if checkpoint.masking.kind == "encoder" else [*dict.fromkeys((*checkpoint.end_tokens, *own_end))],
        revision=checkpoint.revision() + (f"+{quantize}bit" if quantize else ""),
        kernels=backend,
        heads=heads,
        name=checkpoint.files.name,
        draft_names=list(map(os.fspath, drafts)),
        base=run["base"] if run and is_judged_by_base(run["config"], checkpoint.masking) else None,
        masking=checkpoint.masking,
        backend=options,
        checkpoint=checkpoint,
        reload=functools.partial(load, model, draft=drafts, revision=revision, quantize=quantize, lazy=True, **options),
    )
    if not lazy:
        _ = loaded.engine
    return loaded


def _name_unapplied(checkpoint: Checkpoint) -> None:
    asked = ", ".join(f"{name}={value!r:.40}" for name, value in checkpoint.unapplied.items())
    instead = "Only its end tokens and your settings apply."
    if checkpoint.masking.is_encoder_decoder:
        instead = "pardec follows its other rules, and decodes one sequence: greedily, unless you set a temperature."
    if asked:
        log.warning("The generation config of %s has %s. %s", checkpoint.files.name, asked, instead)
