"""Finds the head that `--draft` names: a workdir's `head.safetensors`, or a published checkpoint."""

import contextlib
import functools
import json
import os
from pathlib import Path

from pardec.errors import UsageError
from pardec.models import workdir
from pardec.models.checkpoint import Checkpoint
from pardec.models.families.gemma4 import NormedValueAttention
from pardec.models.heads.published import read_published, reader_of
from pardec.models.heads.published.mtp import has_mtp_layer, read_assistant, read_mtp_layer
from pardec.models.heads.stored import FORMAT_VERSION, FoundHead, StoredHead
from pardec.models.hub import ModelFiles
from pardec.models.tensors import opened


def holds_head(draft: str | os.PathLike[str]) -> bool:
    """Returns whether it is a head, and not a draft model."""
    if (run := workdir.read_run(Path(os.path.expanduser(draft)))) is not None:
        return run["has_head"]
    return reader_of(ModelFiles.find(draft)) is not None


def base_of(draft: str | os.PathLike[str]) -> str:
    """Returns the model that a workdir's head was trained for."""
    folder = Path(os.path.expanduser(draft))
    if (run := workdir.read_run(folder)) is None:
        raise UsageError(
            f"{draft} is not a workdir of pardec.train, so its base model is unknown. Check it, or add --model."
        )
    return str(folder) if run["tunes_model"] else run["base"]


def revision_of(model: str | os.PathLike[str]) -> str | None:
    """Returns the commit of a workdir's base model, if its training named one."""
    run = workdir.read_run(Path(os.path.expanduser(model)))
    return run.get("base_revision") if run else None


def read_head(draft: str | os.PathLike[str], base: Checkpoint) -> StoredHead:
    folder = Path(os.path.expanduser(draft))
    if (run := workdir.read_run(folder)) is None:
        return read_published(ModelFiles.find(draft), base)
    with opened(workdir.trained_file(folder, run, workdir.HEAD)) as file:
        about = json.loads(file.metadata()["pardec"])
        workdir.check_version(about, folder / workdir.HEAD, FORMAT_VERSION)
        # The first release stored only the fingerprint.
        if about["fingerprint"] != base.fingerprint() or ("checksum" in about and about["checksum"] != base.checksum):
            raise UsageError(
                f"The head in {draft} was trained for {about['base']}, and {base.files.name} has other weights. "
                f"Use --model {base_of(draft)}, or train a head with --config.model={base.files.name}."
            )
        return StoredHead(about["kind"], about["sizes"], file.get_tensors())


def found_heads(base: Checkpoint) -> list[FoundHead]:
    """Returns the heads that come with a model. Gemma 4's assistant is the model's name with `-assistant` added."""
    if has_mtp_layer(base):
        return [FoundHead("mtp", functools.partial(read_mtp_layer, base))]
    if isinstance(base.config.layers[0].mixer, NormedValueAttention):
        name = base.base.name if base.base.on_hub else base.base.folder.absolute()
        with contextlib.suppress(UsageError):  # most fine-tunes have none
            files = ModelFiles.find(f"{name}-assistant")
            if reader_of(files) is read_assistant:
                return [FoundHead("assistant", functools.partial(read_published, files, base))]
    return []
