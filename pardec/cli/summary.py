"""Sums the statistics of `decode`'s results, and prints them on standard error."""

import collections

from pardec.cli.terminal import tell
from pardec.core.definitions import GUARANTEES
from pardec.core.strategy import Strategy
from pardec.kernels import spell_backend
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.quality import count_4grams
from pardec.runtime.results import Generation

SUMMED = (
    "prompt_tokens",
    "cached_tokens",
    "passes",
    "draft_passes",
    "decode_tokens",
    "prefill_seconds",
    "decode_seconds",
    "compile_seconds",
)


class Summary:
    """The totals of the results so far, and the plans that `auto` chose for them."""

    def __init__(self) -> None:
        self._totals = collections.Counter[str]()
        self._plans: list[str] = []

    def add(self, result: Generation) -> None:
        repeated, grams = count_4grams(result.token_ids)
        self._totals.update({name: getattr(result, name) for name in SUMMED})
        self._totals.update({"repeated": repeated, "4-grams": grams})
        if result.plan and result.plan not in self._plans:
            self._plans.append(result.plan)

    def report(self, model: LanguageModel, strategy: Strategy, spelling: str) -> None:
        totals = self._totals
        kernels = model.kernels
        tokens = totals["decode_tokens"]
        passes = totals["passes"]
        prompt_tokens = totals["prompt_tokens"] - totals["cached_tokens"]
        tell(f"\nstrategy   {spelling}")
        for plan in self._plans:
            tell(f"chose      {plan}")
        tell(f"guarantee  {strategy.guarantee}: {GUARANTEES[strategy.guarantee]}")
        if not kernels.has_equal_bits and strategy.guarantee == "exact":
            reason = f"{kernels.dtype} rounds differently at each width on this back end"
            tell(f"           but for near ties, since {reason}")
        tell(
            f"decode     {tokens:.0f} tokens in {passes:.0f} passes: "
            f"{tokens / max(passes, 1):.2f} tokens per pass, {tokens / totals['decode_seconds']:.1f} tokens/s"
        )
        if totals["draft_passes"]:
            tell(f"drafting   {totals['draft_passes']:.0f} draft passes")
        tell(f"repetition {totals['repeated'] / max(totals['4-grams'], 1):.1%} of the 4-grams")
        speed = f"{prompt_tokens / totals['prefill_seconds']:.0f} tokens/s"
        if model.masking.source:
            tell(f"prefill    {totals['prefill_seconds']:.2f} s, with the encoder")
        else:
            how = speed if strategy.prefills(model.masking) else "read by the passes"
            tell(f"prefill    {prompt_tokens:.0f} tokens: {how}")
        if totals["cached_tokens"]:
            tell(f"           and {totals['cached_tokens']:.0f} that earlier prompts began with")
        tell(f"compile    {totals['compile_seconds']:.1f} s")
        tell(f"back end   {spell_backend(kernels.describe())}")
