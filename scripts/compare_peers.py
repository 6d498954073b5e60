"""Puts transformers and llama.cpp into the benchmark's table, each at its best draft length.

It takes every flag of pardec.bench. Peers decode greedily at batch 1, from the same token ids.

  CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python torch
  python scripts/compare_peers.py --gguf 360m-f16.gguf --draft_gguf 135m-f16.gguf \\
      --draft HuggingFaceTB/SmolLM2-135M-Instruct --prompts spec_bench --limit 24 --out results
"""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from pardec import LanguageModel, UsageError
from pardec.cli import bench_flags, model_flags
from pardec.cli.command import run_command
from pardec.cli.terminal import tell
from pardec.errors import unknown
from pardec.evaluation.bench.contenders import Record
from pardec.evaluation.bench.match import BUILT_IN_PROMPTS
from pardec.evaluation.bench.store import RUN
from pardec.kernels.cpu.build import thread_count
from pardec.models.heads.files import holds_head
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.text.prompts.files import PromptFile

# Each peer with the flags that it needs.
PEERS = {
    "transformers": (),
    "transformers+lookup": (),
    "transformers+draft": ("draft",),
    "llama.cpp": ("gguf",),
    "llama.cpp+lookup": ("gguf",),
    "llama.cpp+draft": ("gguf", "draft_gguf"),
    "llama.cpp-8bit": ("gguf_8bit",),
}

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(bench_flags)
flags.DEFINE_list("peers", None, f"Some of {', '.join(PEERS)}. By default, all whose models are given.")
flags.DEFINE_string("gguf", None, "The same weights as a 16-bit GGUF file, from llama.cpp's convert_hf_to_gguf.py.")
flags.DEFINE_string("gguf_8bit", None, "And as Q8_0, from llama-quantize. Its output is not that of the model.")
flags.DEFINE_string("draft_gguf", None, "The model of --draft as a GGUF file, for llama.cpp+draft.")
flags.DEFINE_list("draft_lengths", ["1", "2", "4", "8"], "The draft lengths to try.")
flags.DEFINE_string("tune_prompts", str(BUILT_IN_PROMPTS), "Prompts to try them on. Report on others.")
flags.DEFINE_integer("tune_tokens", 64, "New tokens for each of those.", lower_bound=2)
flags.DEFINE_integer("peer_context", 4096, "llama.cpp's context at most.", lower_bound=16)


def _draft_model() -> str | None:
    return next((each for each in FLAGS.draft if not holds_head(each)), None)


class Peer:
    batch_size = 1
    guarantee = "not pardec"

    def __init__(self, name: str, model: LanguageModel, stack: contextlib.ExitStack):
        self.name = name
        self._model = model
        self.draft_length = 0
        program, _, mode = name.partition("+")
        command = [sys.executable, str(Path(__file__).with_name("peer_worker.py"))]
        self._worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )
        stack.callback(self._worker.kill)
        setup = {"model": model.name, "draft": _draft_model(), "gguf": FLAGS.gguf, "draft_gguf": FLAGS.draft_gguf}
        if program.endswith("-8bit"):
            program = program.removesuffix("-8bit")
            setup["gguf"] = FLAGS.gguf_8bit
            self.guarantee = "not exact"
        sizes = {"threads": thread_count(), "context": min(model.context, FLAGS.peer_context)}
        self._version = self._ask(program=program, mode=mode or "plain", end_tokens=model.end_tokens, **setup, **sizes)[
            "version"
        ]
        self.label = name
        self._ask(prompt=[1, 2, 3, 1, 2], limit=4, draft_length=2)  # to warm up

    def set_draft_length(self, length: int) -> None:
        self.draft_length = length
        self.label = f"{self.name} ({length} ahead)"

    def describe(self) -> str:
        return self._version

    def run(self, requests: Sequence[Request]) -> list[Record]:
        records = [
            self._ask(prompt=row.tokens, limit=row.max_new_tokens, draft_length=self.draft_length) for row in requests
        ]
        for record in records:
            text = [token for token in record["token_ids"] if token not in self._model.end_tokens]
            record["text"] = self._model.tokenizer.decode(text)
        return records

    def _ask(self, **message: Any) -> dict[str, Any]:
        assert self._worker.stdin and self._worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self._worker.stdin, flush=True)
        reply = json.loads(self._worker.stdout.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise UsageError(f"{self.name} failed ({reply['error']}). See --help, or leave it out of --peers.")
        return reply


def tune(peer: Peer, requests: Sequence[Request]) -> None:
    """The lengths take turns, as the contenders do. A resumed run keeps the length that it began with."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        for label in json.loads(Path(os.path.expanduser(FLAGS.out), RUN).read_text())["contenders"]:
            if found := re.fullmatch(rf"{re.escape(peer.name)} \((\d+) ahead\)", label):
                peer.set_draft_length(int(found[1]))
                return
    records: dict[int, list[Record]] = {int(length): [] for length in FLAGS.draft_lengths}
    for request in requests:
        for length, own in records.items():
            peer.set_draft_length(length)
            own += peer.run([request])
    speeds = {
        length: sum(r["decode_tokens"] for r in own) / (sum(r["decode_seconds"] for r in own) or 1)
        for length, own in records.items()
    }
    peer.set_draft_length(max(speeds, key=speeds.__getitem__))
    tell(f"{peer.name}, tokens/s by draft length: {', '.join(f'{n}: {speed:.1f}' for n, speed in speeds.items())}")


def start_peers(model: LanguageModel, settings: Settings, stack: contextlib.ExitStack) -> list[Peer]:
    if settings.temperature or settings.stop or settings.repetition_penalty != 1:
        raise UsageError("Peers decode greedily. Leave out --temperature, --stop and --repetition_penalty.")
    if not all(length.isdecimal() and int(length) for length in FLAGS.draft_lengths or ["none"]):
        raise UsageError("--draft_lengths takes whole numbers from 1 on, such as 2,4,8.")
    given = {flag: FLAGS[flag].value for needs in PEERS.values() for flag in needs} | {"draft": _draft_model()}
    missing = {name: [flag for flag in needs if given[flag] is None] for name, needs in PEERS.items()}
    names = FLAGS.peers or [name for name in PEERS if not missing[name]]
    for name in names:
        if name not in PEERS:
            raise unknown("peer", name, PEERS)
        if missing[name]:
            raise UsageError(f"{name} needs --{missing[name][0]}. Give it, or leave {name} out of --peers.")

    short = dataclasses.replace(settings, max_new_tokens=FLAGS.tune_tokens)
    requests = [model.request(each.prompt(), short, 0, each.variables) for each in PromptFile(Path(FLAGS.tune_prompts))]
    peers = [Peer(name, model, stack) for name in names]
    for peer in peers:
        if "+" in peer.name:
            tune(peer, requests)
    return peers


def main(_: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        bench_flags.run_benchmark(lambda model, settings: start_peers(model, settings, stack))


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
