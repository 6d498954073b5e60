"""The models and prompts that a strategy is checked on."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.evaluation.untrained import ImaginedMachine, untrained_heads
from pardec.kernels import choose_kernels
from pardec.kernels.mesh import make_mesh
from pardec.models.masking import Masking
from pardec.models.tiny import TINY, tiny_transformer, tiny_weights
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.results import Generation
from pardec.runtime.settings import Settings
from pardec.text.tokenizer import Tokenizer

TEXTS = (
    "Repeat this list twice: apple, pear, plum, fig, lime, date, kiwi, melon.",
    "def is_prime(n):",
    "Hi",
    "A train covers 60 km in an hour. How far does it get in 3 hours? Explain each step.",
    "Why is the sky blue?",
)


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    model: LanguageModel
    prompts: Sequence[list[int]]
    new_tokens: int
    draws: int  # for the test of frequencies
    temperature: float  # at which its samples vary, and drafts still hit

    def decode(
        self, strategy: Strategy | str, prompts: Sequence[list[int]], end_token: int = -1, **options: Any
    ) -> list[Generation]:
        options = {"max_new_tokens": self.new_tokens, **options}
        return list(self.model.with_end_tokens([end_token]).generate_many(prompts, strategy, **options))


@functools.cache
def tiny_subjects(
    heads: tuple[str, ...] = (),
    masking: Masking = Masking(),  # noqa: B008
    kernels: str = "auto",
    attention: str = "auto",
    dtype: str = "float32",
    mesh: str | None = None,
) -> tuple[Subject, ...]:
    """One model on which every fault shows, and one so predictable that long drafts are accepted."""
    backend, vocabulary = choose_kernels(kernels, attention, dtype, make_mesh(mesh, TINY.kv_heads)), TINY.vocab_size
    sizes: dict[str, Any] = {"vocab_size": vocabulary, "context": TINY.context, "end_tokens": (), "kernels": backend}
    stored, counting_heads = (untrained_heads(heads, TINY, masking, tiny_weights(each)) for each in (False, True))
    random = LanguageModel(lambda: tiny_transformer(backend), Tokenizer(), heads=stored, masking=masking, **sizes)
    random.engine.machine = ImaginedMachine
    counting, built = copy.copy(random), {name: head.build(backend) for name, head in counting_heads.items()}
    counting.engine = random.engine.with_weights_of(tiny_transformer(backend, counting=True), built)

    prompts = [np.random.default_rng(size).integers(0, vocabulary, size).tolist() for size in (1, 5, 17, 40, 2, 9, 26)]
    cycles = [
        [token % vocabulary for token in range(start, start + size)] for start, size in ((0, 52), (7, 3), (3, 27))
    ]
    return (
        Subject("the tiny counting model", counting, cycles, new_tokens=vocabulary, draws=2000, temperature=3.0),
        Subject("the tiny random model", random, prompts, new_tokens=64, draws=2000, temperature=1.0),
    )


def real_subject(model: LanguageModel) -> Subject:
    if model.masking.kind == "encoder":  # the checks need answers of a length that they choose
        model = model.with_end_tokens(())
        model.masking = dataclasses.replace(model.masking, kind="diffusion")
    settings = Settings(max_new_tokens=1)
    try:
        prompts = [list(model.request(text, settings).tokens) for text in TEXTS]
    except UsageError:  # a model that knows no English
        prompts = [np.random.default_rng(n).integers(0, model.vocab_size, n).tolist() for n in (17, 5, 1, 26, 9)]
    new_tokens = min(32, model.context - max(map(len, prompts)))
    return Subject("this model", model, prompts, new_tokens, draws=320, temperature=1.0)
