"""A training workdir as decoding reads it. `training/workdir.py` writes it."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pardec.errors import UsageError
from pardec.models.masking import Masking

FORMAT_VERSION = 2
RUN = "training.json"
HEAD = "head.safetensors"
MODEL = "model"

log = logging.getLogger(__name__)


def read_run(folder: Path) -> dict[str, Any] | None:
    """Returns the content of `training.json`, or None if the folder is no workdir."""
    path = folder / RUN
    try:
        run = json.loads(path.read_bytes())
        check_version(run, path, FORMAT_VERSION)
        _ = run["base"], run["config"], run["finished"], run["has_head"], run["tunes_model"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged or not pardec's ({error!r}). Restore it, or name another folder."
        ) from None
    return run


def target_of(draft: str | os.PathLike[str]) -> str | None:
    """Returns the model that a workdir's draft model was distilled from, if it is such a workdir."""
    return (read_run(Path(draft).expanduser()) or {}).get("target")


def is_judged_by_base(config: Any, masking: Masking) -> bool:
    """A model that learns to fill masks in the data's answers is meant to answer otherwise than its base."""
    return not config.get("from_scratch") and (config.get("answers") != "given" or masking.kind == "autoregressive")


def check_version(content: Mapping[str, Any], path: Path, known: int) -> None:
    if content["format_version"] not in range(1, known + 1):
        raise UsageError(f"{path} has format version {content['format_version']}. Upgrade pardec to read it.")


def trained_file(folder: Path, run: Mapping[str, Any], name: str) -> Path:
    """Returns the path of the head or the tuned model, as of the run's last evaluation."""
    if not (folder / name).exists():
        raise UsageError(f"{folder} has no {name} yet. Run its training command again, which resumes.")
    if not run["finished"]:
        log.warning("Training in %s is unfinished; this is its %s as last evaluated.", folder, name.partition(".")[0])
    return folder / name


def model_folder(folder: Path) -> Path:
    """Returns a workdir's tuned model, and any other folder as it is."""
    if (run := read_run(folder)) is None:
        return folder
    if not run["tunes_model"]:
        raise UsageError(f"{folder} holds a head for {run['base']}, and no model. Give it to --draft.")
    if collapse := run.get("held_out", {}).get("collapse"):
        log.warning("The model in %s has collapsed: %s. Its speed-up does not count.", folder, collapse)
    return trained_file(folder, run, MODEL)
