"""The models and prompts that a strategy is checked on."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pardec.core.penalties import RepetitionPenalty
from pardec.core.processors import Processor
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.evaluation.checker.checksum import Checksum
from pardec.evaluation.untrained import ImaginedMachine, Letters, untrained_heads
from pardec.kernels import choose_kernels
from pardec.kernels.mesh import make_mesh
from pardec.models.masking import Masking
from pardec.models.tiny import TINY, tiny_transformer, tiny_weights
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.results import Generation
from pardec.runtime.settings import Settings
from pardec.text.batching import Request

SMALLEST_CONTEXT = 16
NO_SETTINGS = ("repetition_penalty", "checksum_penalty", "end_token", "index", "batch_size")  # of a case's options
TEXTS = (
    "Repeat this list twice: apple, pear, plum, fig, lime, date, kiwi, melon.",
    "def is_prime(n):",
    "Hi",
    "A train covers 60 km in an hour. How far does it get in 3 hours? Explain each step.",
    "Why is the sky blue?",
)


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model with the prompts and sizes that suit it."""

    name: str
    model: LanguageModel
    prompts: Sequence[list[int]]
    new_tokens: int
    draws: int  # for the test of frequencies
    temperature: float  # at which its samples vary, and draft tokens are still accepted
    audio: Any = None  # what every prompt comes with, for a model that hears

    def request(self, prompt: list[int]) -> Request:
        return self.model.request(prompt, Settings(max_new_tokens=1, audio=self.audio))

    def sampling(self, seed: int) -> dict[str, Any]:
        """Returns the options of a case that samples with every filter on."""
        filters = {"top_k": 12, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.1}
        return {"seed": seed, "temperature": 0.7 * self.temperature, **filters}

    def is_unmasked_by(self, strategy: Strategy) -> bool:
        """Returns whether the strategy unmasks on this model, and so does not verify causally."""
        if strategy.guarantee != "lossy" or "autoregressive" in strategy.suits:
            return False
        engine = self.model.engine
        planned = strategy.planned(engine.machine(engine, 1, self.model.context))
        return "autoregressive" not in planned.suits  # verified blocks are causal under any verifier

    def settings(self, strategy: Strategy, options: Mapping[str, Any]) -> Settings:
        """Returns the settings for a case's options.

        The processors are there even at values that change nothing, so that the checks share their compiled programs.
        """
        processors: list[Processor] = [RepetitionPenalty(options.get("repetition_penalty", 1.0))]
        if strategy.guarantee != "lossy":
            processors.append(Checksum(options.get("checksum_penalty", 0.0)))
        plain = {name: value for name, value in options.items() if name not in NO_SETTINGS}
        # A checkpoint's rules would force an end token at each limit that a check sets.
        fixed = {"prefix_cache": 0, "checkpoint_rules": False, "audio": self.audio}
        return Settings(**{"max_new_tokens": self.new_tokens, **fixed, **plain}, processors=processors)

    def decode(self, strategy: Strategy, prompts: Sequence[list[int]], **options: Any) -> list[Generation]:
        """Decodes with the keywords of `generate_many`, and with `end_token` and `checksum_penalty`."""
        model = self.model.with_end_tokens([options.get("end_token", -1)])
        settings = self.settings(strategy, options)
        requests = [model.request(each, settings, index) for index, each in enumerate(prompts, options.get("index", 0))]
        pieces = model.run(requests, strategy, settings, options.get("batch_size", 1))
        return sorted((piece.result for piece in pieces if piece.result), key=lambda result: result.index)


Subjects = Sequence[Subject]


@functools.cache
def tiny_subjects(
    heads: tuple[str, ...] = (),
    masking: Masking = Masking(),  # noqa: B008
    kernels: str = "auto",
    attention: str = "auto",
    dtype: str = "float32",
    mesh: str | None = None,
) -> tuple[Subject, ...]:
    """Returns one model so predictable that long drafts are accepted, and one on which every fault shows."""
    backend = choose_kernels(kernels, attention, dtype, make_mesh(mesh, TINY.kv_heads))
    vocab_size = TINY.vocab_size
    random = LanguageModel(
        lambda: tiny_transformer(backend),
        Letters(vocab_size),
        vocab_size=vocab_size,
        context=TINY.context,
        end_tokens=(),
        kernels=backend,
        heads=untrained_heads(heads, TINY, masking, tiny_weights()),
        masking=masking,
    )
    random.engine.machine = ImaginedMachine

    stored = untrained_heads(heads, TINY, masking, tiny_weights(counting=True))
    counting_heads = {name: head.build(backend) for name, head in stored.items()}
    counting = copy.copy(random)
    counting.engine = random.engine.with_weights_of(tiny_transformer(backend, counting=True), counting_heads)

    prompts = _random_prompts(vocab_size, (1, 5, 17, 40, 2, 9, 26))
    cycles = [
        [token % vocab_size for token in range(start, start + size)] for start, size in ((0, 52), (7, 3), (3, 27))
    ]
    return (
        Subject("the tiny counting model", counting, cycles, new_tokens=vocab_size, draws=2000, temperature=3.0),
        Subject("the tiny random model", random, prompts, new_tokens=64, draws=2000, temperature=1.0),
    )


def real_subject(model: LanguageModel) -> Subject:
    """Returns a user's model with a few short prompts."""
    if model.context < SMALLEST_CONTEXT:
        raise UsageError(
            f"The checks need a context of {SMALLEST_CONTEXT} tokens, and this model's is {model.context}. "
            "Leave out the model to check on the built-in ones."
        )
    if model.masking.kind == "encoder":  # the checks need answers of a length that they choose
        model = model.with_end_tokens(())
        model.masking = dataclasses.replace(model.masking, kind="diffusion")
    if model.masking.source == "audio":  # the prompts are then the text that came earlier
        new_tokens = min(32, model.context // 4)
        prompts = [prompt[:new_tokens] for prompt in _random_prompts(min(model.vocab_size, 1000), (17, 5, 1, 26, 9))]
        return Subject("this model", model, prompts, new_tokens, draws=320, temperature=1.0, audio=_melody())
    settings = Settings(max_new_tokens=1)
    try:
        requests = [model.request(text, settings) for text in TEXTS]
        prompts = [request.source_tokens or list(request.tokens) for request in requests]
    except UsageError:  # a model that knows no English
        prompts = _random_prompts(model.vocab_size, (17, 5, 1, 26, 9))
    new_tokens = min(32, model.context // 2)
    prompts = [prompt[new_tokens - model.context :] for prompt in prompts]
    return Subject("this model", model, prompts, new_tokens, draws=320, temperature=1.0)


def _melody(rate: int = 16_000) -> tuple[np.ndarray, int]:
    pitches = np.repeat([262, 330, 392, 523], rate // 4)
    return 0.3 * np.sin(2 * np.pi * pitches.cumsum() / rate), rate


def _random_prompts(vocab_size: int, lengths: Sequence[int]) -> list[list[int]]:
    return [np.random.default_rng(length).integers(0, vocab_size, length).tolist() for length in lengths]
