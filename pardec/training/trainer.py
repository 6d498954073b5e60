"""The one trainer: reads and prepares the data, then updates, evaluates and saves until the last step."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pardec.errors import UsageError, is_out_of_memory
from pardec.kernels.cpu.training import kernels_for_training
from pardec.kernels.mesh import padded_batch, to_host
from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import Checkpoint
from pardec.models.draft import DRAFT_MODEL, StoredModel
from pardec.models.heads.stored import StoredHead
from pardec.models.masking import Masking
from pardec.models.workdir import HEAD, MODEL, is_judged_by_base
from pardec.runtime import hosts
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.loading import load
from pardec.runtime.registry import parse_strategy
from pardec.system.folders import compilation_cache
from pardec.system.progress import tracked
from pardec.system.storage import local_folder, writing
from pardec.training import curves
from pardec.training.acceptance import HeldOut
from pardec.training.batches import Batches
from pardec.training.config import FREE, ConfigLike, checked
from pardec.training.examples import read_examples
from pardec.training.features import source_of
from pardec.training.learner import Learner
from pardec.training.models import (
    frozen_resources,
    in_place_of_draft,
    lasting_name,
    load_target,
    origin_of,
    require_trainable,
    training_backend,
)
from pardec.training.objectives.heads import HeadObjective
from pardec.training.objectives.objective import Objective, Setup
from pardec.training.objectives.registry import objective_named
from pardec.training.optimizers import make_optimizer
from pardec.training.preparation import digest
from pardec.training.scratch import write_random_model
from pardec.training.tuning import TunedModel
from pardec.training.workdir import Workdir

log = logging.getLogger(__name__)


@compilation_cache()
def train(
    config: ConfigLike,
    workdir: str | os.PathLike[str],
    *,
    kernels: str = "auto",
    dtype: str = "auto",
    mesh: str | None = None,
) -> dict[str, Any]:
    """Trains a draft head or tunes a model. Calling it again with the same workdir resumes from the last checkpoint.

    Args:
        config: A config, a dict of the keys that differ from the defaults, or what `read_config` takes.
        workdir: The run's folder. It gets the checkpoints, the metrics, and the head or model that `load` reads.
        kernels: The kernels for preparing, tuning and evaluating, as in `load`. A head always learns on XLA.
        dtype: The type of the products: auto, float32 or bfloat16. What is learnt stays float32.
        mesh: `data=N,model=M` splits the batch over N devices, and a tuned model over M.

    Returns:
        The last figures on the held-out examples, among them `step`, `loss` and `tokens_per_pass`.

    Example:
        >>> figures = pardec.training.train("medusa:quick", "runs/medusa")
        >>> model = pardec.load(draft="runs/medusa")
    """
    config = checked(config)
    backend = training_backend(kernels, dtype, mesh)
    objective = objective_named(config.objective)(**config.options)
    objective.check(config)
    parse_strategy(objective.strategy(Masking()))
    if config.tensorboard:
        curves.Board.library()
    with Workdir(local_folder(workdir), local_folder(config.prepared) if config.prepared else None) as folder:
        if folder.version == 1:  # whose shipped configs said muon for what they now call nadamw
            config.update({key: folder.run["config"][key] for key in ("optimizer", "weight_decay")})
        folder.require_same("config", config.to_dict(), FREE)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                _train_in(folder, config, objective, backend, Path(scratch))
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UsageError(
                "The device is out of memory. Raise accumulation, lower preparation_batch or max_length, "
                "or for a tuned model set remat, tuning=lora or --mesh."
            ) from None
        hosts.everywhere()  # waits until the first host has written everything
        return folder.run["held_out"]


def _train_in(
    folder: Workdir, config: ConfigDict, objective: Objective, backend: Mapping[str, Any], scratch: Path
) -> None:
    """Loads models and data, checks that they are those of the workdir's run, and trains unless that has finished."""
    try:
        if config.from_scratch:
            write_random_model(config.model, scratch, config.seed, config.revision)
        location = scratch if config.from_scratch else config.model
        revision = None if config.from_scratch else config.revision
        base = load(location, draft=config.draft, revision=revision, lazy=True, **backend)
        checkpoint = base.checkpoint
        assert checkpoint is not None
        require_trainable(config, checkpoint)
        if target := objective.drafts_for():
            base = load_target(objective, checkpoint, backend)
        examples = read_examples(config, base)
    except UsageError:  # a finished run no longer needs its model or its data
        if not (folder.run.get("finished") and folder.run["config"] == config.to_dict()):
            raise
    else:
        inputs = {"weights": checkpoint.fingerprint(), "data": digest(examples), "dtype": base.kernels.dtype}
        inputs["checksum"] = checkpoint.checksum
        if target and base.checkpoint:
            inputs["target"] = base.checkpoint.checksum
        if config.draft:
            base.strategy("draft_chain")  # which refuses another tokenizer, and a head
            inputs["draft"] = base.heads[DRAFT_MODEL].digest()
        was_checksummed = "checksum" in folder.run.get("inputs", ())
        folder.require_same("inputs", inputs, free=() if was_checksummed else ("checksum",))
        hosts.require_same(base, config.to_dict(), inputs)
    if folder.run.get("finished"):
        log.warning("Training in %s has already finished.", folder.folder)
        return
    rows = config.batch_size // config.accumulation
    fitting = padded_batch(base.kernels.mesh, rows)
    if rows != fitting:
        raise UsageError(
            f"The mesh cannot split batch_size / accumulation = {rows} rows. "
            f"Set --config.batch_size={fitting * config.accumulation}, or make data smaller."
        )
    assert checkpoint is not None
    training = _Training(config, objective, folder, base, checkpoint, examples)
    training.begin(inputs)
    training.learn()


class _Training:
    """One run, from the preparation of its examples to its last step.

    `checkpoint` is the config's model. `base` writes the answers: it is the same model, or a draft model's target.
    """

    def __init__(
        self,
        config: ConfigDict,
        objective: Objective,
        workdir: Workdir,
        base: LanguageModel,
        checkpoint: Checkpoint,
        examples: list[Any],
    ):
        self.config = config
        self.workdir = workdir
        self.base = base
        self.checkpoint = checkpoint
        self.answerer = base.checkpoint or checkpoint
        self.origin = origin_of(config, checkpoint)
        self.judge = base
        if self.origin.name != lasting_name(checkpoint):
            self.judge = load(self.origin.name, revision=self.origin.revision, lazy=True, **base.backend)
        if config.tuning == "frozen":  # before the long preparation
            parse_strategy(objective.strategy(base.masking)).check_model(base.masking)
        self.batches = Batches(config, objective, base, self.answerer, examples)

        setup = self._setup()
        self.objective = objective.fitted(setup)
        self.masking = self.objective.masking(base.masking)
        self._check_recurrent_layers()
        strategy = parse_strategy(self.objective.strategy(self.masking))
        strategy.check_model(self.masking)
        self.tuned = TunedModel.of(config, checkpoint, kernels_for_training(base.kernels), self.masking)
        self.learner = self._learner(setup)
        held_out = [self.batches.examples[index] for index in range(config.held_out)]
        sources = [functools.partial(source_of, each) for each in examples[: config.held_out]]
        self.held_out = HeldOut(base, checkpoint, held_out, sources, strategy, config.max_new_tokens, self.masking)

    def _setup(self) -> Setup:
        config = self.config
        return Setup(
            base=self.checkpoint.stored_config(),
            weights=self.checkpoint.weights,
            texts=self.batches.texts[config.held_out :],
            rng=np.random.default_rng(config.seed),
            masking=self.base.masking,
            end_tokens=self.base.end_tokens,
            special_tokens=lambda: self.checkpoint.special_tokens,
            from_scratch=config.from_scratch,
            features=self.batches.first_features(),
            masks_only=config.tuning == "masks",
            tokenizer=self.base.tokenizer,
            draft=getattr(self.base.heads.get(DRAFT_MODEL), "config", None),
        )

    def _check_recurrent_layers(self) -> None:
        model = self.config.model
        if len(self.checkpoint.config.attentions) >= len(self.checkpoint.config.layers):
            return
        if self.config.pack:
            raise UsageError(f"The recurrent layers of {model} cannot keep examples apart. Set pack=false.")
        if self.masking.kind != "autoregressive":
            raise UsageError(
                f"{self.objective.name} lets tokens see later ones, which the recurrent layers of {model} cannot. "
                "Name a model with attention in every layer."
            )

    def _learner(self, setup: Setup) -> Learner:
        base = self.base
        for_head = Kernels(dtype=base.kernels.dtype, mesh=base.kernels.mesh)  # on XLA a head may be any function
        target = base.engine.model if self.objective.drafts_for() else None
        if self.workdir.version == 1:
            log.warning("This run keeps the optimiser that it began with, which has no Muon and no weight decay.")
        optimizer = make_optimizer(self.config, knows_matrices=self.workdir.version > 1)
        resources = frozen_resources(self.objective, base)
        return Learner(self.config, self.objective, setup, for_head, self.tuned, target, optimizer, resources)

    def begin(self, inputs: Mapping[str, str]) -> None:
        """Describes the run in its workdir."""
        self.workdir.note(
            config=self.config.to_dict(),
            inputs=inputs,
            base=None if self.config.from_scratch else self.origin.name,
            base_revision=None if self.config.from_scratch else self.origin.revision,
            strategy=self.objective.strategy(self.masking),
            target=lasting_name(self.answerer) if self.objective.drafts_for() else None,
            has_head=self.objective.has_head(),
            tunes_model=self.tuned is not None,
            finished=False,
            device=jax.local_devices()[0].device_kind,
        )

    def learn(self) -> None:
        """Takes the steps after the newest checkpoint."""
        config = self.config
        learner = self.learner
        workdir = self.workdir
        saved, learner.state = workdir.restore(learner.state)
        earlier = workdir.metrics()
        latest = dict[str, Any]()
        began = time.monotonic() - (earlier[-1]["seconds"] if earlier else 0)
        with contextlib.ExitStack() as stack:
            board = None
            if config.tensorboard and hosts.is_first():
                board = curves.Board(workdir.folder / "tensorboard", saved + 1)
                stack.callback(board.close)

            def report(step: int, split: str, metrics: Mapping[str, Any]) -> None:
                seconds = round(time.monotonic() - began, 2)
                record = {"step": step, "split": split, "seconds": seconds, **_scalars(metrics)}
                workdir.add_metrics(record)
                if board:
                    board.add(record)

            steps = range(saved + 1, config.steps + 1)
            for step in tracked(steps, "Training", saved, lambda: f"at loss {latest['loss']:.3f}"):
                latest.update(learner.update(self.batches.for_step(self.objective, step)))
                if not np.isfinite([latest["loss"], latest["gradient_norm"]]).all():
                    kept = f"The checkpoint of step {saved} is intact" if saved else "Nothing was saved yet"
                    raise UsageError(
                        f"The loss or its gradient is not finite at step {step}. {kept}. "
                        f"Train with a lower {'model_' * bool(self.tuned)}learning_rate or --dtype float32, "
                        "in a new workdir."
                    )
                report(step, "train", latest)
                if step % config.evaluate_every == 0 or step == config.steps:
                    report(step, "held_out", self._evaluate(step))
                    workdir.write("curves.png", curves.plot(workdir.metrics()))
                if step % config.checkpoint_every == 0 or step == config.steps:
                    workdir.save(step, learner.state)
                    saved = step
        workdir.note(finished=True)

    def _evaluate(self, step: int) -> dict[str, Any]:
        """Returns the held-out figures. It first writes the head and the tuned model, to measure what users get."""
        measured = map(self.learner.measure, self.batches.held_out(self.objective))
        metrics = jax.tree.map(lambda *each: np.mean(each, 0), *measured)
        tuned = self._export_model(metrics)
        trained = self.checkpoint if tuned is None else Checkpoint(tuned)
        if head := self.learner.head(metrics):
            name = self.workdir.run["base"]
            name = name if tuned is None else f"the tuned {name}"
            self.workdir.write(HEAD, head.to_bytes(name, trained.fingerprint(), trained.checksum))
        decoded = self._decode_held_out(head, tuned, trained)
        self.workdir.note(held_out={"step": step, **_scalars(metrics), **decoded})
        _log_held_out(step, metrics["loss"], decoded)
        return metrics | decoded

    def _export_model(self, metrics: Mapping[str, Any]) -> Path | None:
        """Writes the tuned model and returns its folder, or None if the model is frozen."""
        if self.tuned is None:
            return None
        folder = self.workdir.folder / MODEL
        learnt = to_host(self.learner.state.learnt["model"])
        acceptance = tuple(round(float(rate), 3) for rate in metrics.get("acceptance", ()))
        if hosts.is_first():
            with writing(self.workdir.folder):
                self.tuned.export(learnt, folder, dataclasses.replace(self.masking, acceptance=acceptance))
        hosts.everywhere()
        return folder

    def _decode_held_out(self, head: StoredHead | None, tuned: Path | None, trained: Checkpoint) -> dict[str, Any]:
        config = self.config
        if (
            head
            and tuned is None
            and config.answers == "generated"
            and not config.temperature
            and isinstance(self.objective, HeadObjective)
            and self.held_out.needs_only_head
            and not self.objective.required_resources()
        ):
            return self.held_out.on_record(head)
        if self.objective.drafts_for():
            stored = StoredModel(*trained.as_stored(), self.answerer.config.vocab_size)
            _, draft = in_place_of_draft(self.base, stored)
            return self.held_out.by_decoding(draft, tuned=None, judge=self.judge)
        judge = self.judge if is_judged_by_base(config, self.masking) else None
        return self.held_out.by_decoding(head, tuned, judge)


def _log_held_out(step: int, loss: float, decoded: Mapping[str, Any]) -> None:
    collapse = f" COLLAPSE: {decoded['collapse']}." if decoded.get("collapse") else ""
    right = f" {decoded['right_answers']:.0%} of the answers are right." if "right_answers" in decoded else ""
    log.log(
        logging.WARNING if collapse else logging.INFO,
        "Step %d, held out: loss %.3f, %.2f tokens per pass.%s",
        step,
        loss,
        decoded["tokens_per_pass"],
        right + collapse,
    )


def _scalars(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics that are one value, as JSON takes them."""
    return {name: np.asarray(value).item() for name, value in metrics.items() if np.ndim(value) == 0}
