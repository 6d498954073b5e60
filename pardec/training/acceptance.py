"""Measures tokens per pass on the held-out examples, with the real strategy in the real loop."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pardec.core.resources import DraftModel, SelfDraft
from pardec.core.strategy import Strategy
from pardec.kernels.formats import Weight
from pardec.kernels.mesh import place
from pardec.kernels.xla import Kernels
from pardec.models.cache import Cache
from pardec.models.checkpoint import Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.draft import DRAFT_MODEL, StoredModel
from pardec.models.encoders.encoder import Source
from pardec.models.heads.eagle import usual_taps
from pardec.models.heads.stored import StoredHead
from pardec.models.masking import Masking
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.programs import Engine
from pardec.runtime.quality import Quality
from pardec.runtime.runner import Run
from pardec.runtime.settings import Settings
from pardec.strategies.autoregressive import Autoregressive
from pardec.text.batching import Request, make_batch
from pardec.text.prompts import made_up
from pardec.training.features import Example, outputs_of
from pardec.training.objectives.objective import padded

BATCH_SIZE = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Recording:
    """Stands in for a frozen model. Heads read only accepted positions, whose features and tokens are on record."""

    tokens: Int[Array, "B L"]
    features: Float[Array, "B L F"]
    embedding: Weight
    config: ModelConfig = dataclasses.field(metadata={"static": True})
    kernels: Kernels = dataclasses.field(metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def num_layers(self) -> int:
        return len(self.config.layers)

    @property
    def context(self) -> int:
        return self.config.context

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return Cache.of_stacks(self.kernels, batch, capacity, [])

    def embed(self, tokens: Array) -> Array:
        return self.kernels.lookup(self.embedding, tokens) * self.config.embedding_scale

    def __call__(self, inputs: Array, positions: Array, mask: Any, cache: Cache) -> tuple[Array, Cache]:
        rows = jnp.arange(len(self.tokens))[:, None]
        hidden, *tapped = jnp.split(self.features[rows, positions], 4, -1)
        by_layer = dict(zip(usual_taps(self.num_layers), tapped, strict=True))
        self._following = self.tokens[rows, positions + 1]
        layer_inputs = [by_layer.get(layer, jnp.zeros_like(hidden)) for layer in range(self.num_layers)]
        return hidden, cache.with_entries([], [], positions, hidden[..., 0], layer_inputs)

    def logits(self, hidden: Array, wanted: Array | None = None) -> Array:
        return jax.nn.one_hot(self._following, self.vocab_size)


class _Decoded(NamedTuple):
    """A batch's outputs, and the target's passes summed over its rows."""

    outputs: list[list[int]]
    passes: int


def _tokens_per_pass(batches: Sequence[_Decoded]) -> float:
    return sum(len(output) for batch in batches for output in batch.outputs) / sum(batch.passes for batch in batches)


class HeldOut:
    """Decodes the held-out prompts, and keeps its compiled programs from one measurement to the next."""

    def __init__(
        self,
        base: LanguageModel,
        checkpoint: Checkpoint,
        examples: Sequence[Example],
        sources: Sequence[Callable[[], Source | None]],
        strategy: Strategy,
        new_tokens: int,
        masking: Masking,
    ):
        self._masking = masking
        self._base = base
        self._checkpoint = checkpoint
        self._examples = examples
        self._sources = sources
        self._strategy = strategy
        self._new_tokens = new_tokens
        self._prompts = [example.split()[0] for example in examples]
        self._engine: Engine | None = None
        self._quality: Quality | None = None

    @property
    def needs_only_head(self) -> bool:
        """Whether the strategy runs no model, so that recorded features can stand in for the base."""
        return not any(isinstance(each, DraftModel | SelfDraft) for each in self._strategy.required_resources())

    def on_record(self, head: StoredHead) -> dict[str, Any]:
        """Returns what `by_decoding` would without running the model, if that is frozen and wrote greedy answers."""
        config = self._checkpoint.config
        kernels = self._base.kernels
        table = kernels.pack(self._checkpoint.weights("embedding", "weight", (config.vocab_size, config.hidden_size)))
        length = max(len(example.tokens) for example in self._examples)
        results = []
        for start in range(0, len(self._examples), BATCH_SIZE):
            some = list(self._examples[start : start + BATCH_SIZE])
            rows = (some * BATCH_SIZE)[:BATCH_SIZE]
            tokens = place(kernels.mesh, padded([row.tokens for row in rows], length), np.int32)
            features = place(kernels.mesh, padded([row.features for row in rows], length), np.float32)
            requests = [Request(0, prompt, len(answer)) for prompt, answer in map(Example.split, some)]
            results.append(self._decode(_Recording(tokens, features, table, config, kernels), head, requests, ()))
        return {"tokens_per_pass": _tokens_per_pass(results)}

    def by_decoding(
        self, head: StoredHead | StoredModel | None, tuned: Path | None, judge: LanguageModel | None
    ) -> dict[str, Any]:
        """Returns tokens per pass, and with a `judge` the quality of a tuned model's outputs beside the judge's own."""
        model = self._base.engine.model if tuned is None else Checkpoint(tuned).load(self._base.kernels)
        requests = [
            Request(0, prompt, min(self._new_tokens, self._base.context - len(prompt)), source=source())
            for prompt, source in zip(self._prompts, self._sources, strict=True)
        ]
        batches = [requests[start : start + BATCH_SIZE] for start in range(0, len(requests), BATCH_SIZE)]
        results = [self._decode(model, head, batch, self._base.end_tokens) for batch in batches]
        found: dict[str, Any] = {"tokens_per_pass": _tokens_per_pass(results)}
        outputs = [output for each in results for output in each.outputs]
        if judge is None or self._masking.kind != "autoregressive":
            found["right_answers"] = np.mean(list(map(self._is_right, self._examples, outputs))).item()
        if tuned is None or judge is None:
            return found
        if self._quality is None:
            settings = Settings(max_new_tokens=self._new_tokens)
            pieces = judge.run(
                [each._replace(number=n) for n, each in enumerate(requests)], Autoregressive(), settings, BATCH_SIZE
            )
            own = {piece.number: piece.result.token_ids for piece in pieces if piece.result}
            self._quality = Quality.of(judge, requests, [own[number] for number in sorted(own)])
        quality = Quality.of(judge, requests, outputs)
        return found | {
            "repetition": quality.repetition,
            "repetition_before": self._quality.repetition,
            "base_loss": quality.loss,
            "base_loss_before": self._quality.loss,
            "collapse": quality.collapse(self._quality),
        }

    def _is_right(self, example: Example, output: list[int]) -> bool:
        """Returns whether an output follows the rules of its built-in task, or else equals the example's answer."""
        prompt, answer = example.split()
        decode = self._base.tokenizer.decode
        verdict = made_up.is_right(
            decode(prompt), decode([each for each in output if each not in self._base.end_tokens])
        )
        return output == answer if verdict is None else verdict

    def _decode(
        self, model: Any, head: StoredHead | StoredModel | None, requests: Sequence[Request], ends: Sequence[int]
    ) -> _Decoded:
        base = self._base
        heads = {} if head is None else {head.kind: head.build(base.kernels)}
        if DRAFT_MODEL in base.heads and DRAFT_MODEL not in heads:
            heads[DRAFT_MODEL] = base.engine.heads[DRAFT_MODEL]
        self._engine = (
            self._engine.with_weights_of(model, heads)
            if self._engine
            else Engine(model, base.vocab_size, heads, self._masking, base.tokenizer)
        )
        sampler = base.sampler(Settings(checkpoint_rules=not isinstance(model, _Recording)))
        options: dict[str, Any] = {"seed": 0, "sampler": sampler, "end_tokens": ends, "logprobs": False}
        run = Run(self._engine, self._strategy, make_batch(requests, BATCH_SIZE, base.context, **options))
        progress = run.finish()
        return _Decoded(outputs_of(requests, progress), int(progress.counters.passes[:, -1].sum()))
