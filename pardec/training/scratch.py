"""A checkpoint with random weights, from which a model is trained from scratch."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import WEIGHTS, Checkpoint
from pardec.models.hub import SMALL_FILES
from pardec.models.transformer import Transformer

LIST_MODEL = "list_model"  # the shipped architecture for `lists`


def architecture_of(model: str) -> Checkpoint:
    is_shipped = model == LIST_MODEL and not Path(model).exists()
    return Checkpoint(Path(__file__).parents[1] / "configs" / LIST_MODEL if is_shipped else model)


def write_random_model(like: Checkpoint, folder: Path, seed: int) -> None:
    """With the config and the tokenizer of `like`, whose own weights are not read."""
    rng, config, parts = np.random.default_rng([seed, 3]), like.config, dict[tuple[str, bool], list[np.ndarray]]()

    def draw(module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> Any:
        if len(shape) == 1:
            values = np.full(shape, (tensor == "weight") * (1 - config.norm_offset))
        elif module.endswith("embedding") and not config.tied_embeddings:
            values = rng.normal(0, 1 / config.embedding_scale, shape)
        else:  # what is added to the residual stream starts small
            depth = 2 * len(config.layers) if module in ("attention_output", "down") else 1
            values = rng.normal(0, (depth * shape[1]) ** -0.5, shape)
        name, transposed, _ = like.family.modules[module]
        name = f"{'' if name == 'lm_head' else like.family.prefixes[0]}{name.format(layer)}.{tensor}"
        parts.setdefault((name, transposed), []).append(values.astype(np.float32))
        return values

    Transformer(config, Kernels(), draw)
    joined = ((name, transposed, np.concatenate(each)) for (name, transposed), each in parts.items())
    tensors = {name: values.T.copy() if transposed else values for name, transposed, values in joined}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    for path in (path for pattern in SMALL_FILES for path in like.files.folder.glob(pattern)):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
