"""A checkpoint with random weights, from which a model is trained from scratch."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from pardec.errors import UsageError
from pardec.models.adapter import ADAPTER_CONFIG
from pardec.models.checkpoint import Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.hub import INDEX, SMALL_FILES, WEIGHTS
from pardec.models.parameters import Parameter
from pardec.models.transformer import Transformer
from pardec.training.tuning import in_forward_order

# The configs of the shipped models. Those in one folder share its tokenizer.
SHIPPED = {path.stem: path for path in Path(__file__).parents[1].glob("configs/*_models/*_model.json")}


def copy_architecture(model: str, folder: Path, revision: str | None = None) -> None:
    """Copies a model's config and tokenizer to a folder, without its weights."""
    if model in SHIPPED and not Path(model).exists():
        files = {"config.json": SHIPPED[model]} | {path.name: path for path in SHIPPED[model].parent.glob("tokenizer*")}
    else:
        source = Checkpoint(model, revision).base.folder
        files = {
            path.name: path
            for pattern in SMALL_FILES
            for path in source.glob(pattern)
            if path.name not in (INDEX, ADAPTER_CONFIG)
        }
    for name, path in files.items():
        shutil.copyfile(path, folder / name)


def write_random_model(model: str, folder: Path, seed: int, revision: str | None = None) -> None:
    """Writes a checkpoint with the architecture and tokenizer of `model`, and initial weights."""
    copy_architecture(model, folder, revision)
    like = Checkpoint(folder)
    if like.family.derived:
        raise UsageError(f"pardec cannot train a model like {model} from scratch. Name a decoder-only one.")
    rng = np.random.default_rng([seed, 3])
    parts: dict[tuple[str, bool], list[np.ndarray]] = {}
    for parameter, layer in _layer_by_layer(like):
        name, transposed, *_ = like.family.modules[parameter.module]
        prefix = "" if name == "lm_head" else like.family.prefixes[0]
        values = _initial_values(parameter, like.config, rng).astype(np.float32)
        parts.setdefault((f"{prefix}{name.format(layer)}.{parameter.tensor}", transposed), []).append(values)
    joined = ((name, transposed, np.concatenate(each)) for (name, transposed), each in parts.items())
    tensors = {name: values.T.copy() if transposed else values for name, transposed, values in joined}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def _layer_by_layer(checkpoint: Checkpoint) -> list[tuple[Parameter, int | None]]:
    """Lists the tensors of the embeddings, then those of each layer, and then those of the LM head."""
    parameters = in_forward_order(checkpoint, Transformer(checkpoint.config))
    outside = [(parameter, None) for parameter in parameters if parameter.layers is None]
    inside = [(parameter, layer) for parameter in parameters for layer in parameter.layers or ()]
    before = [each for each in outside if "embedding" in each[0].module]
    after = [each for each in outside if each not in before]
    return [*before, *sorted(inside, key=lambda each: each[1]), *after]


def _initial_values(parameter: Parameter, config: ModelConfig, rng: np.random.Generator) -> np.ndarray:
    if not parameter.is_matrix:
        return np.full(parameter.shape, 1 - config.norm.offset if parameter.tensor == "weight" else 0)
    if parameter.module.endswith("embedding") and not config.tied_embeddings:
        return rng.normal(0, 1 / config.embedding_scale, parameter.shape)
    # What is added to the residual stream starts small.
    additions = 2 * len(config.layers) if parameter.module in ("attention_output", "down") else 1
    return rng.normal(0, (additions * parameter.shape[1]) ** -0.5, parameter.shape)
