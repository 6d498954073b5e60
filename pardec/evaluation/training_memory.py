"""The memory that a training config needs, as compiled for a device that is not at hand."""

import dataclasses
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from pardec.evaluation import lowering
from pardec.evaluation.compiling import program_bytes
from pardec.kernels.mesh import sharding
from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.masking import Masking
from pardec.models.network import Network
from pardec.runtime.memory import GIB, weight_bytes
from pardec.runtime.registry import parse_strategy
from pardec.runtime.settings import Settings
from pardec.training.acceptance import BATCH_SIZE
from pardec.training.config import checked
from pardec.training.features import Example
from pardec.training.learner import Learner
from pardec.training.objectives.objective import Setup
from pardec.training.objectives.registry import objective_named
from pardec.training.tuning import TunedModel


def report_configs(names: Sequence[str], kernels: Kernels, device_bytes: float) -> bool:
    """Prints a table of the `:accelerator` variants on the one device of the mesh, and returns whether all fit."""
    fits = True
    print("| config | update (GiB) | decoding | in all |\n|---|--:|--:|--:|")
    for name in names:
        update, decoding = _training_bytes(f"{name}:accelerator", kernels)
        print(f"| {name} | {update / GIB:.1f} | {decoding / GIB:.1f} | {(update + decoding) / GIB:.1f} |", flush=True)
        fits &= update + decoding <= device_bytes
    return fits


class _Weightless(Checkpoint):
    def stored_config(self) -> ModelConfig:
        return self.config

    def weights(self, module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> np.ndarray:
        return np.broadcast_to(np.zeros((), jax.numpy.bfloat16), shape)


def _weightless(hub_id: str) -> Checkpoint:
    fields = lowering.config_fields(hub_id.partition("/")[2].removesuffix("-Instruct"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return _Weightless(folder)


def _training_bytes(spec: str, kernels: Kernels) -> tuple[int, int]:
    """Returns the bytes of an update on the longest examples, and of decoding the prepared or the held-out ones."""
    config = checked(spec)
    checkpoint = _weightless(config.model)
    base = checkpoint.config
    masking = Masking("diffusion", base.vocab_size - 1) if "/LLaDA" in config.model else Masking()
    objective = objective_named(config.objective)(**config.options)

    is_prepared = config.answers == "generated"
    answer = config.max_new_tokens if is_prepared else config.max_length - 1
    positions = np.arange(config.max_length, dtype=np.int32)
    example = Example(positions, positions >= config.max_length - answer)
    special = {"<unused>": base.vocab_size - 1}
    setup = Setup(base, checkpoint.weights, [example], np.random.default_rng(0), masking, (0,), lambda: special)
    fitted = objective.fitted(setup._replace(masks_only=config.tuning == "masks"))

    target = objective.drafts_for()
    answerer = _weightless(target) if target else checkpoint
    strategy = parse_strategy(fitted.strategy(fitted.masking(masking)))
    decoder = objective.recorder(answerer.config, masking) if is_prepared else strategy
    rows = max(config.preparation_batch * is_prepared, BATCH_SIZE)
    programs = lowering.trace_loop(answerer.config, kernels, decoder, rows, config.max_length, Settings())
    decoding = max(program_bytes(traced.lower().compile()) for traced in programs.values())
    if is_prepared:
        recorded = jax.tree.leaves(programs["decode"].out_info.state)[-1]
        example = example._replace(features=np.zeros(recorded.shape[1:], recorded.dtype))

    on_host = Kernels(dtype=kernels.dtype)
    if tuned := TunedModel.of(config, checkpoint, on_host, fitted.masking(masking)):
        decoding += weight_bytes(base, dataclasses.replace(kernels, mesh=None))  # the base stays beside it
    batch = fitted.batch([example] * config.batch_size, (config.max_length, answer), setup.rng)
    assert kernels.mesh is not None
    teacher = Network.read(answerer.config, on_host, answerer.weights) if target else None
    update = Learner(config, fitted, setup, on_host, tuned, teacher).trace_update(batch, sharding(kernels.mesh))
    return program_bytes(update.lower().compile()), decoding
