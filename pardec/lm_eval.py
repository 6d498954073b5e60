"""lm-evaluation-harness's command, with the model `pardec`. It needs `pip install "pardec[lm_eval]"`.

python -m pardec.lm_eval --model pardec --model_args pretrained=HuggingFaceTB/SmolLM2-135M-Instruct --tasks gsm8k
"""

import sys
from collections.abc import Sequence
from typing import Any

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    if __name__ != "__main__":
        raise
    sys.exit(f'error: This command needs {error.name}. Run pip install "pardec[lm_eval]".')

from pardec.cli.plugins import load_plugins
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.loading import load
from pardec.runtime.settings import DEFAULT_NEW_TOKENS, LISTS, Settings
from pardec.system.progress import tracked

LOADING = ("draft", "revision", "kernels", "attention", "dtype", "mesh", "quantize")


@register_model("pardec")
class PardecLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate`, which tokenises and truncates as the harness's own back end `hf` does.

    Args:
        pretrained: What `load` takes, or what it or `wrap` returns.
        strategy: The strategy for the tasks that generate. Since commas part `--model_args`, a semicolon may stand for
            one.
        batch_size: The number of prompts that are decoded together.
        max_length: The most tokens of a prompt and its continuation. A longer prompt loses its start.
        plugin: A file with strategies of your own.
        device: Has no effect, since JAX chooses the device.
        **options: The keywords of `load`, and the settings of `LanguageModel.generate`.
    """

    def __init__(
        self,
        pretrained: LanguageModel | str | None = None,
        strategy: Strategy | str | None = None,
        batch_size: int | str = 1,
        max_length: int | None = None,
        plugin: str | None = None,
        device: str | None = None,
        **options: Any,
    ):
        super().__init__()
        load_plugins([plugin] if plugin else [])
        loading = {name: options.pop(name) for name in LOADING if name in options}
        self.model = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        if self.model.masking.source or self.model.masking.kind == "encoder":
            raise UsageError("The harness continues text, which needs a decoder without an encoder. Use pardec.bench.")
        if not str(batch_size).isdecimal():
            raise UsageError(f"batch_size must be a whole number, not {batch_size!r}.")
        self._checked = Settings.of(options)
        self._settings = options | {name: getattr(self._checked, name) for name in LISTS}
        self._strategy = self.model.strategy(strategy.replace(";", ",") if isinstance(strategy, str) else strategy)
        self._batch_size = int(batch_size)
        self.max_length = min(max_length or self.model.context, self.model.context)
        self._tokens = 0
        self._passes = 0

    @property
    def eot_token_id(self) -> int:
        end = self.model.tokenizer.end_token
        return self.model.end_tokens[0] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self.model.tokenizer.start_token
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.model.name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to its results."""
        return {"strategy": str(self._strategy), "tokens_per_pass": self._passes and self._tokens / self._passes}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.model.tokenizer.formatted(self._checked.chat_format).render(chat_history)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.model.tokenizer
        is_bare = add_special_tokens is False or string.startswith(tokenizer.decode([self.prefix_token_id]))
        return tokenizer.encode_bare(string) if is_bare else tokenizer.encode(string, raw=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        answers = []
        for index in tracked(range(len(requests)), "Scoring"):
            key, context, continuation = requests[index]
            answers.append(self._score(context, continuation))
            self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for index in tracked(range(len(requests)), "Scoring"):
            tokens = self.tok_encode(requests[index].args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self._longest_input, context_len=1)
            totals.append(sum(self._score(*make_disjoint_window(window))[0] for window in windows))
            self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, totals[-1])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        overrides = [self._settings_of(request.args[1]) for request in requests]
        prompts = [
            self.tok_encode(request.args[0])[-max(self.max_length - own["max_new_tokens"], 1) :]
            for request, own in zip(requests, overrides, strict=True)
        ]
        settings: dict[str, Any] = self._settings | {"raw": True, "chat_template": None}
        results = self.model.generate_many(
            prompts, self._strategy, batch_size=self._batch_size, overrides=overrides, **settings
        )
        texts = []
        for index in tracked(range(len(requests)), "Generating"):
            result = next(results)
            self._tokens += result.decode_tokens
            self._passes += result.passes
            texts.append(result.text)
            self.cache_hook.add_partial("generate_until", requests[index].args, result.text)
        return texts

    @property
    def _longest_input(self) -> int:
        """The harness does not count the last token, which is only predicted. pardec's buffer holds it too."""
        return min(self.max_length, self.model.context - 1)

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        room = max(self._longest_input + 1 - len(continuation), 1)
        score = self.model.score(context[-room:], continuation)
        return score.total, score.is_greedy

    def _settings_of(self, given: dict[str, Any]) -> dict[str, Any]:
        own = dict(normalize_gen_kwargs(given, self._checked.max_new_tokens or DEFAULT_NEW_TOKENS))
        own.pop("do_sample", None)
        stops = [*filter(None, own.pop("until")), *self._checked.stop]
        return {"max_new_tokens": own.pop("max_gen_toks"), "stop": stops, **own}


if __name__ == "__main__":
    try:
        cli_evaluate()
    except UsageError as error:
        sys.exit(f"error: {error}")
