"""A draft model that learns between prompts."""

import os
from typing import Any

import numpy as np

from pardec.errors import UsageError
from pardec.kernels.cpu.training import kernels_for_training
from pardec.kernels.mesh import to_host
from pardec.models.checkpoint import Checkpoint
from pardec.runtime.results import Generation
from pardec.runtime.settings import Settings
from pardec.system.storage import local_folder, writing
from pardec.text.batching import bucket
from pardec.text.tokenizer import Prompt
from pardec.training.config import ConfigLike, checked
from pardec.training.features import Example
from pardec.training.learner import Learner
from pardec.training.models import frozen_resources, in_place_of_draft, load_target, require_trainable, training_backend
from pardec.training.objectives.distillation import DistillationObjective
from pardec.training.objectives.objective import Setup
from pardec.training.objectives.registry import objective_named
from pardec.training.optimizers import make_optimizer
from pardec.training.tuning import TunedModel


class OnlineDistillation:
    """Decodes speculatively, and teaches the draft model where it was rejected (OSD; Liu et al. 2024, 2310.07177).

    Args:
        config: As `train` takes it, with the objective `distillation`. An update follows every `batch_size` answers
            with a rejection, at the constant `model_learning_rate`. The keys for data, steps and evaluation are unused.
            Another objective for draft models, such as `omni_draft`, learns from whole answers.
        folder: A new folder. After each update it holds the draft model, for `--draft`.
        **backend: `kernels`, `dtype` and `mesh`, as in `train`.

    Attributes:
        model: The target with the latest draft model.
        updates: The number of updates so far.

    Example:
        >>> online = pardec.training.OnlineDistillation("distillation", "runs/online")
        >>> rates = [online.generate(prompt, max_new_tokens=128).tokens_per_pass for prompt in prompts]
    """

    def __init__(self, config: ConfigLike, folder: str | os.PathLike[str], **backend: Any):
        config = checked(config)
        self._config = config
        self._objective = objective_named(config.objective)(**config.options)
        if not self._objective.drafts_for() or config.from_scratch:
            raise UsageError("Only a pretrained draft model learns online. Start from the config distillation.")
        self._objective.check(config)
        self._folder = local_folder(folder)
        if self._folder.exists():
            raise UsageError(f"{folder} exists. Name a new folder; to go on from that draft, make it the model.")
        checkpoint = Checkpoint(config.model, config.revision)
        require_trainable(config, checkpoint)
        self.model = load_target(self._objective, checkpoint, training_backend(**backend))
        self.updates = 0
        self._buffer: list[Example] = []

        kernels = self.model.kernels
        self._setup = Setup(checkpoint.stored_config(), checkpoint.weights, (), np.random.default_rng(config.seed))
        self._tuned: Any = TunedModel.of(config, checkpoint, kernels_for_training(kernels), checkpoint.masking)
        optimizer = make_optimizer(config, is_endless=True)
        target = self.model.engine.model
        resources = frozen_resources(self._objective, self.model)
        self._learner = Learner(
            config, self._objective, self._setup, kernels, self._tuned, target, optimizer, resources
        )

    def generate(self, prompt: Prompt, *, index: int = 0, **settings: Any) -> Generation:
        """Decodes one prompt speculatively, and then updates the draft model if a batch of answers is full.

        Args:
            prompt: Text, a list of chat messages or a list of token ids.
            index: The prompt's index, which with the seed decides its samples.
            **settings: The settings of `LanguageModel.generate`.

        Returns:
            The generation, which was drafted before that update.
        """
        result = self.model.generate(prompt, self._objective.strategy(self.model.masking), index=index, **settings)
        prompt_tokens = self.model.request(prompt, Settings.of(settings), index).tokens
        tokens = np.array([*prompt_tokens, *result.token_ids], np.int32)
        places = np.arange(len(tokens)) - len(prompt_tokens)
        is_learnt = places >= 0
        if isinstance(self._objective, DistillationObjective):
            is_learnt = np.isin(places, rejections(result, self._objective.depth))
        length = min(self._config.max_length, self._setup.base.context)
        if is_learnt[:length].any():
            self._buffer.append(Example(tokens[:length], is_learnt[:length]))
        if len(self._buffer) == self._config.batch_size:
            self._update()
        return result

    def _update(self) -> None:
        examples = self._buffer
        self._buffer = []
        length = bucket(max(len(each.tokens) for each in examples), self._setup.base.context)
        metrics = self._learner.update(self._objective.batch(examples, (length, length), self._setup.rng))
        if not np.isfinite(metrics["gradient_norm"]):
            raise UsageError("The draft model's gradient is not finite. Start again with a lower model_learning_rate.")
        with writing(self._folder):
            learnt = to_host(self._learner.state.learnt["model"])
            self._tuned.export(learnt, self._folder, self._tuned.checkpoint.masking)
        kind, draft = in_place_of_draft(self.model, Checkpoint(self._folder).load(self.model.kernels))
        engine = self.model.engine
        self.model.engine = engine.with_weights_of(engine.model, engine.heads | {kind: draft})
        self.model.engine.legacies = engine.legacies
        self.updates += 1


def rejections(result: Generation, depth: int) -> np.ndarray:
    """Returns the places of the tokens that replaced a draft token. The last pass may have been cut short instead."""
    _, counts = np.unique(result.token_passes, return_counts=True)
    return (counts.cumsum() - 1)[:-1][counts[:-1] <= depth]
