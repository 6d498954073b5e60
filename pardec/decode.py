"""Decodes prompts with a parallel strategy: text to standard output, statistics to standard error.

python -m pardec.decode --strategy jacobi --prompt "Write a Python function that merges two sorted lists."
python -m pardec.decode --prompts questions.jsonl --batch_size 4 --output answers.jsonl
python -m pardec.decode --model openai/whisper-small --audio talk.wav
"""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from absl import flags

from pardec.cli import decoding_flags, host_flags, inputs, model_flags
from pardec.cli.command import run_command
from pardec.cli.output import OutputFile, check_writable
from pardec.cli.streaming import print_in_order
from pardec.cli.summary import Summary
from pardec.cli.terminal import tell
from pardec.errors import LARGEST_COUNT, UsageError
from pardec.evaluation.trace.page import MAX_PROMPTS, Traced, render_page, save_page
from pardec.runtime import hosts
from pardec.runtime.chunks import require_traceable
from pardec.runtime.following import STREAMING, Watch
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.registry import parse_strategy, usual_strategy
from pardec.runtime.resources import paths_read_by
from pardec.runtime.scoring import MOST_TOP_TOKENS, score, score_prompt
from pardec.runtime.settings import Settings
from pardec.runtime.tables import WARMING, TableWriter
from pardec.text.batching import Request
from pardec.text.prompts.records import Conversation

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.adopt_module_key_flags(decoding_flags)
flags.DEFINE_string(
    "strategy",
    None,
    "The strategy, as NAME[+NAME][:key=value,...]; --list shows them. By default, one that suits the model.",
)
flags.DEFINE_integer(
    "limit", None, "Decode only the first this many prompts.", lower_bound=1, upper_bound=LARGEST_COUNT
)
flags.DEFINE_integer(
    "num_samples",
    1,
    "The number of outputs for each prompt, which share one prefill.",
    lower_bound=1,
    upper_bound=LARGEST_COUNT,
)
flags.DEFINE_string(
    "save_table", None, "Save what recycling has learnt from all prompts to this file, for its option warm=FILE."
)
flags.DEFINE_bool("prompt_logprobs", False, "Add the log-probabilities of the prompt's tokens to the records.")
flags.DEFINE_integer(
    "top_logprobs",
    0,
    "Add the log-probabilities of this many likeliest tokens at each position to the records.",
    lower_bound=0,
    upper_bound=MOST_TOP_TOKENS,
)
flags.DEFINE_bool("color", False, "Colour the tokens that came in one pass.")


def main(plugins: list[str]) -> None:
    settings = decoding_flags.settings()
    # A mistake in the strategy shows before any download.
    corpora = [] if FLAGS.strategy is None else paths_read_by(parse_strategy(FLAGS.strategy))
    check_flags(settings)
    is_traced = bool(FLAGS.trace)
    saves_table = bool(FLAGS.save_table)
    host_flags.leave_to_first("output", "trace", "save_table")
    targets = {name: FLAGS[name].value for name in ("trace", "output", "save_table")}
    check_writable(targets, *inputs.files(), *corpora)
    with contextlib.ExitStack() as stack:
        prompts = stack.enter_context(inputs.conversations())
        has_later_turns = collections.Counter(bool(each.later_turns) for each in itertools.islice(prompts, FLAGS.limit))
        count = has_later_turns.total() * FLAGS.num_samples
        if has_later_turns[True]:
            tell(f"{has_later_turns[True]} prompts have later turns, which decode leaves out and pardec.bench plays.")
        model = model_flags.open_model()
        check_writable(targets, *model_flags.files(model))
        if FLAGS.strategy is None:
            FLAGS["strategy"].value = usual_strategy(model.masking, model.heads)
            if plugins and not FLAGS.draft:
                tell(f"Decoding with {FLAGS.strategy}. For the plugin's strategy, add --strategy {plugins[0]}.")
        strategy = parse_strategy(FLAGS.strategy)
        model_flags.match_heads(model, [strategy])
        settings.check_fits(strategy, model.vocab_size)
        # Going through them also shows that all fit, before the weights load.
        hosts.require_same(
            model,
            strategy,
            settings,
            FLAGS.batch_size,
            FLAGS.num_samples,
            is_traced,
            FLAGS.color,
            more=requests(model, prompts, settings),
        )
        output = None if FLAGS.output is None else stack.enter_context(OutputFile(FLAGS.output))
        traced: list[Traced] = []
        samples = (
            each for request in requests(model, prompts, settings) for each in request.samples(FLAGS.num_samples)
        )
        shown = list(itertools.islice(samples, MAX_PROMPTS if FLAGS.trace else 0))
        stack.callback(save_trace, model, traced)

        context = {
            "model": model.name,
            "draft": FLAGS.draft,
            "strategy": str(strategy),
            "guarantee": strategy.guarantee,
        }
        watch = Watch(steps=1 if FLAGS.color else STREAMING.steps, trace=is_traced)
        table = TableWriter(model.tokenizer) if saves_table else None
        under_way: dict[int, tuple[Mapping[str, Any], Request]] = {}
        pieces = model.run(
            requests(model, prompts, settings, under_way),
            strategy,
            settings,
            FLAGS.batch_size,
            watch,
            table=table,
            num_samples=FLAGS.num_samples,
        )
        summary = Summary()
        for result in print_in_order(pieces, count, FLAGS.color, "prompt" if FLAGS.num_samples == 1 else "sample"):
            summary.add(result)
            own_id, request = under_way.pop(result.index)
            scores = scores_of(model, request, result.token_ids)  # on every host
            if output:
                record = {**own_id, **result.record(), **scores, **context, **model.kernels.describe()}
                record |= {"quantize": FLAGS.quantize} if FLAGS.quantize else {}
                output.add(result.index, record | {"settings": settings.record()})
            if result.index < len(shown):
                traced.append(Traced(f"prompt {result.index + 1}", strategy, shown[result.index], result))
        summary.report(model, strategy, FLAGS.strategy)
        if table and FLAGS.save_table:
            tell(f"table      {FLAGS.save_table}, with {table.save(FLAGS.save_table)} predictions")


def check_flags(settings: Settings) -> None:
    """Refuses flags that contradict each other, and gives --save_table its default strategy."""
    if FLAGS["strategy"].present > 1:
        raise UsageError("decode takes one --strategy. Merge drafters as A+B, or compare them with pardec.bench.")
    for name in ("logprobs", "prompt_logprobs", "top_logprobs"):
        if FLAGS[name].value and not FLAGS.output:
            raise UsageError(f"--{name} adds them to the records. Add --output FILE.jsonl.")
    if FLAGS.save_table:
        FLAGS["strategy"].value = FLAGS.strategy or WARMING
        if "recycling" not in FLAGS.strategy.partition(":")[0]:
            raise UsageError(f"--save_table saves recycling's table. Use --strategy {WARMING}, or leave that out.")
    if FLAGS.num_samples > 1 and not settings.temperature:
        raise UsageError("Greedy decoding gives the same output each time. Set a --temperature for --num_samples.")


def requests(
    model: LanguageModel, prompts: Iterable[Conversation], settings: Settings, noted: dict[int, Any] | None = None
) -> Iterator[Request]:
    """Keeps each request in `noted`, with what its record calls itself."""
    for index, conversation in enumerate(itertools.islice(prompts, FLAGS.limit)):
        with conversation.blamed():
            request = model.request_of(conversation, settings, index)
            if FLAGS.trace:
                require_traceable(request)
        if noted is not None:
            for number, sample in enumerate(request.samples(FLAGS.num_samples)):
                place = {"prompt_index": index, "sample": number} if FLAGS.num_samples > 1 else {}
                noted[sample.number] = conversation.own_id() | place, request
        yield request


def scores_of(model: LanguageModel, request: Request, output: list[int]) -> dict[str, Any]:
    """Returns the fields of a record that take a further pass over its text."""
    fields: dict[str, Any] = {}
    if FLAGS.top_logprobs:
        fields["top_logprobs"] = score(model, request, output, FLAGS.top_logprobs).top_logprobs
    if FLAGS.prompt_logprobs:
        scored = score_prompt(model, request, FLAGS.top_logprobs)
        fields |= {"prompt_token_ids": list(request.tokens), "prompt_logprobs": [None, *scored.logprobs]}
        fields |= {"prompt_top_logprobs": [None, *scored.top_logprobs]} if FLAGS.top_logprobs else {}
    return fields


def save_trace(model: LanguageModel, traced: list[Traced]) -> None:
    if traced:
        save_page(render_page(model, sorted(traced, key=lambda row: row.result.index)), FLAGS.trace)
        tell(f"trace      {FLAGS.trace}" + (f", of the first {len(traced)} prompts" if len(traced) > 1 else ""))


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
