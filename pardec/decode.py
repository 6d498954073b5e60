"""Decodes prompts with a parallel strategy: text to standard output, statistics to standard error.

python -m pardec.decode --strategy jacobi --prompt "Write a Python function that merges two sorted lists."
python -m pardec.decode --prompts questions.jsonl --batch_size 4 --output answers.jsonl
"""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator

from absl import flags

from pardec.cli import flags as shared_flags
from pardec.cli import inputs
from pardec.cli.command import run_command
from pardec.cli.output import OutputFile
from pardec.cli.terminal import tell, write
from pardec.engine.strategy import GUARANTEES, Strategy
from pardec.errors import check_range
from pardec.kernels import choose_kernels
from pardec.results import Generation, Piece
from pardec.strategies.registry import DEFAULT_STRATEGY, STRATEGIES, parse_strategy

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(shared_flags)
flags.DEFINE_string("strategy", DEFAULT_STRATEGY, f"NAME[+NAME][:key=value,...], from {', '.join(STRATEGIES)}.")
flags.DEFINE_integer("batch_size", 1, "Prompts decoded together.")
flags.DEFINE_string("output", None, "Write one JSON object per prompt to this file.")

SUMMED = ("prompt_tokens", "passes", "decode_tokens", "prefill_seconds", "decode_seconds", "compile_seconds")


def main() -> None:
    strategy, settings = parse_strategy(FLAGS.strategy), shared_flags.settings()
    check_range("batch_size", FLAGS.batch_size, 1, whole=True)
    with contextlib.ExitStack() as stack:
        prompts = stack.enter_context(inputs.conversations())
        count = sum(1 for _ in prompts)
        output = None if FLAGS.output is None else stack.enter_context(OutputFile(FLAGS.output, FLAGS.prompts))
        model = shared_flags.open_model()
        collections.deque(inputs.requests(model, prompts, settings), maxlen=0)  # all must fit before weights load

        context = {
            "model": FLAGS.model,
            "kernels": choose_kernels(FLAGS.kernels).name,
            "strategy": str(strategy),
            "guarantee": strategy.guarantee,
            "settings": dataclasses.asdict(settings),
        }
        totals = dict.fromkeys(SUMMED, 0.0)
        pieces = model.run(
            inputs.requests(model, prompts, settings), strategy, settings, FLAGS.batch_size, watched=True
        )
        for result in print_in_order(pieces, count):
            totals = {name: total + getattr(result, name) for name, total in totals.items()}
            if output:
                output.add(result, context)
    report(strategy, totals, choose_kernels(FLAGS.kernels).name)


def print_in_order(pieces: Iterable[Piece], count: int) -> Iterator[Generation]:
    """Streams the earliest unfinished prompt and holds its batch mates' text back. Yields results as they come."""
    held: dict[int, list[Piece]] = collections.defaultdict(list)
    current, announced = 0, -1
    for piece in pieces:
        if piece.result:
            yield piece.result
        held[piece.number].append(piece)
        while current in held:
            if count > 1 and announced < current:
                tell(f"--- prompt {current + 1} of {count}")
                announced = current
            ready = held.pop(current)
            finished = ready[-1].result is not None
            write("".join(piece.text for piece in ready) + "\n" * finished, sys.stdout)
            current += finished


def report(strategy: Strategy, totals: dict[str, float], kernels: str) -> None:
    tokens, passes, prompt_tokens = totals["decode_tokens"], totals["passes"], totals["prompt_tokens"]
    tell(f"\nstrategy   {strategy}")
    tell(f"guarantee  {strategy.guarantee}: {GUARANTEES[strategy.guarantee]}")
    if kernels == "xla" and strategy.guarantee == "exact":
        tell("           but for near ties, since plain XLA rounds differently at each width")
    tell(
        f"decode     {tokens:.0f} tokens in {passes:.0f} passes: "
        f"{tokens / passes:.2f} tokens per pass, {tokens / totals['decode_seconds']:.1f} tokens/s"
    )
    tell(f"prefill    {prompt_tokens:.0f} tokens: {prompt_tokens / totals['prefill_seconds']:.0f} tokens/s")
    tell(f"compile    {totals['compile_seconds']:.1f} s, {kernels} kernels")


if __name__ == "__main__":
    run_command(main)
