import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pardec.core.options import MAX_NODES, option
from pardec.drafting.drafter import Drafter
from pardec.errors import UsageError
from pardec.models.config import ModelConfig
from pardec.models.masking import Masking
from pardec.training.features import Example
from pardec.training.objectives.objective import Metrics, Networks, Objective, mean_of_rows, stacked
from pardec.training.objectives.tokens import scored_logits
from pardec.training.objectives.trajectories import Collecting, Packed, Packer, State, augmented, loops, trajectories


@dataclasses.dataclass(frozen=True)
class ConsistencyObjective(Objective):
    """After wrong draft tokens, the model learns to predict what it would after right ones.

    See CLLM (Kou et al. 2024, arXiv 2403.00835) and Jacobi Forcing (Hu et al. 2025, arXiv 2512.14681).
    """

    loss: Literal["global", "local", "forcing"] = option(
        "global",
        "The consistency loss on Jacobi trajectories: CLLM's global or local, or Jacobi Forcing's with a noisy past.",
    )
    block: int = option(4, "The number of tokens that Jacobi decoding solves together.", low=2, high=MAX_NODES)
    noise_window: int = option(
        4, "The number of blocks over which the noise of loss=forcing rises from none to all.", low=2
    )
    noisy_tokens: int = option(
        64, "The tokens that a row has beyond the longest example, for the states of loss=global or local.", low=1
    )
    next_token_weight: float = option(
        10.0, "The weight of the next-token loss, which keeps the model's own answers.", low=0
    )
    next_token_target: Literal["text", "base"] = option(
        "text",
        "What the next-token loss learns: the text, as in the papers, or with LoRA the base model's distribution.",
    )
    augment: bool = option(False, "Correct some of a Jacobi state's wrong tokens at random, as CLLM does.")
    filter_repetition: bool = option(False, "Leave out answers in which a token or a line loops, as CLLM does.")

    def __post_init__(self) -> None:
        super().__post_init__()
        idle = "noisy_tokens" if self.loss == "forcing" else "noise_window"
        if getattr(self, idle) != getattr(ConsistencyObjective, idle):
            raise UsageError(f"{idle} has no effect with loss={self.loss}. Leave it out.")

    def check(self, config: Any) -> None:
        if config.tuning == "frozen":
            raise UsageError("consistency changes the model itself. Set --config.tuning=lora or full.")
        if config.tuning != "lora" and self.next_token_target == "base":
            raise UsageError("Only LoRA keeps the untuned weights. Set --config.options.next_token_target=text.")
        if config.answers != "generated" or config.temperature:
            raise UsageError(
                "Jacobi's fixed point is the model's greedy answer. Keep answers=generated and temperature=0."
            )

    def strategy(self, masking: Masking) -> str:
        return f"jacobi:window={self.block}"

    def keeps(self, text: Example) -> bool:
        return not (self.filter_repetition and loops(text.split()[1]))

    def recorder(self, base: ModelConfig, masking: Masking) -> Drafter:
        return Collecting(window=self.block, form="block")

    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Packed:
        room = lengths[1] if self.loss == "forcing" else self.noisy_tokens
        packers = [Packer(example, lengths[0] + room) for example in examples]
        for packer, example in zip(packers, examples, strict=True):
            (self._pack_schedule if self.loss == "forcing" else self._pack_states)(packer, example, rng)
        return stacked([packer.packed() for packer in packers])

    def _trajectories(self, example: Example, rng: np.random.Generator) -> list[tuple[range, list[State]]]:
        return [
            (span, augmented(states, example, rng) if self.augment else states)
            for span, states in trajectories(example, self.block)
        ]

    def _pack_states(self, packer: Packer, example: Example, rng: np.random.Generator) -> None:
        """Adds states in random order while there is room, each after the clean text."""
        pairs = [
            pair
            for _, states in self._trajectories(example, rng)
            for pair in zip(states, [*states[1:], None], strict=False)
        ]
        for state, following in (pairs[index] for index in rng.permutation(len(pairs))):
            teachers = list(range(state.start, state.end))
            if self.loss == "local" and following is not None:
                if packer.room < len(following.tokens) + len(teachers):
                    continue
                slots = packer.add_stream(following.start, following.tokens, [-1] * len(following.tokens))
                taught_by = [*range(state.start, following.start), *slots, *range(following.end, state.end)]
                teachers = taught_by[: len(teachers)]
            if packer.room >= len(teachers):
                packer.add_stream(state.start, state.tokens, teachers)

    def _pack_schedule(self, packer: Packer, example: Example, rng: np.random.Generator) -> None:
        """Adds one noisy copy of the answer. Each block takes the state whose share of unsolved tokens is nearest."""
        first = int(example.is_answer.argmax())
        tokens = example.tokens[:-1].copy()
        teachers = np.full(len(example.tokens) - 1, -1)
        for number, (span, states) in enumerate(self._trajectories(example, rng)):
            wanted = number % self.noise_window / (self.noise_window - 1)
            noises = [0, *((span.stop - state.start) / self.block for state in states)]
            if nearest := int(np.abs(np.array(noises) - wanted).argmin()):
                state = states[nearest - 1]
                tokens[state.start : state.end] = state.tokens
                teachers[state.start : span.stop] = range(state.start, span.stop)
        packer.add_stream(first, tokens[first:], teachers[first:])

    def losses(self, networks: Networks, batch: Packed) -> tuple[Array, Metrics]:
        assert networks.model is not None
        logs = jax.nn.log_softmax(scored_logits(networks.model, batch, batch.sources >= 0))

        def divergence(taught: Float[Array, "B A V"]) -> Float[Array, "B A"]:
            return (jnp.exp(taught) * (taught - logs)).sum(-1)

        if self.next_token_target == "base":
            assert networks.untuned is not None
            clean = batch.rule._replace(document=jnp.where(batch.rule.stream == 0, batch.rule.document, -1))
            untuned = scored_logits(networks.untuned, batch._replace(rule=clean), batch.labels >= 0)
            drift = divergence(jax.nn.log_softmax(untuned))
        else:
            drift = -jnp.take_along_axis(logs, batch.labels[..., None], -1)[..., 0]
        inconsistency = divergence(jax.lax.stop_gradient(logs[jnp.arange(len(logs))[:, None], batch.teachers]))
        metrics = {
            "consistency_loss": mean_of_rows(inconsistency, batch.teachers >= 0),
            "next_token_loss": mean_of_rows(drift, batch.labels >= 0),
        }
        return metrics["consistency_loss"] + self.next_token_weight * metrics["next_token_loss"], metrics
