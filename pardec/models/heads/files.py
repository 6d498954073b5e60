"""Finds the head that `--draft` names: a workdir's `head.safetensors`, or a published EAGLE-3 checkpoint."""

import json
import os
from pathlib import Path

from pardec.errors import UsageError
from pardec.models import workdir
from pardec.models.checkpoint import Checkpoint
from pardec.models.heads.published import read_published
from pardec.models.heads.stored import FORMAT_VERSION, StoredHead, opened
from pardec.models.hub import ModelFiles, read_json


def holds_head(draft: str | os.PathLike[str]) -> bool:
    """Otherwise it is a model."""
    if (run := workdir.read_run(Path(os.path.expanduser(draft)))) is not None:
        return run["has_head"]
    fields = read_json(ModelFiles.find(draft).folder / "config.json") or {}
    if "speculators_model_type" in fields:
        raise UsageError(
            f"{draft} is a head in the layout of vLLM's speculators, which pardec does not read. "
            "Name one in the layout of EAGLE-3's authors."
        )
    return "draft_vocab_size" in fields


def base_of(draft: str | os.PathLike[str]) -> str:
    """The model that a workdir's head was trained for."""
    folder = Path(os.path.expanduser(draft))
    if (run := workdir.read_run(folder)) is None:
        raise UsageError(
            f"{draft} is not a workdir of pardec.train, so its base model is unknown. Check it, or add --model."
        )
    return str(folder) if run["tunes_model"] else run["base"]


def revision_of(model: str | os.PathLike[str]) -> str | None:
    """The commit of a workdir's base model, if its training named one."""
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
