"""Puts transformers, llama.cpp, OpenVINO and CTranslate2 into the benchmark's table, each at its best draft length.

It takes every flag of pardec.bench. Peers decode greedily at batch 1, from the same token ids. docs/peers.md says
how to install them and convert the weights.

  python scripts/compare_peers.py --gguf 360m-f16.gguf --openvino 360m-f16 --strategy auto \\
      --prompts spec_bench --limit 24 --turns 1 --max_new_tokens 128 --whole_process --out results
"""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from pardec import LanguageModel, UsageError
from pardec.cli import bench_flags, decoding_flags, model_flags
from pardec.cli.command import run_command
from pardec.cli.terminal import tell, write
from pardec.errors import unknown
from pardec.evaluation.bench.contenders import Record
from pardec.evaluation.bench.match import BUILT_IN_PROMPTS
from pardec.evaluation.bench.metrics import OVERALL
from pardec.evaluation.bench.protocol import Question
from pardec.evaluation.bench.report import Benchmark
from pardec.evaluation.bench.store import RUN
from pardec.kernels.cpu.build import thread_count
from pardec.models.heads.files import holds_head
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.text.messages import as_chat
from pardec.text.prompts.files import PromptFile


class Mode(NamedTuple):
    """A way to run a peer. `model` and `draft` are the flags that name their weights."""

    program: str
    model: str
    mode: str = "plain"
    draft: str | None = None
    is_exact: bool = True


PEERS = {
    "transformers": Mode("transformers", "model"),
    "transformers+lookup": Mode("transformers", "model", "lookup"),
    "transformers+draft": Mode("transformers", "model", "draft", "draft_transformers"),
    "llama.cpp": Mode("llama.cpp", "gguf"),
    "llama.cpp+lookup": Mode("llama.cpp", "gguf", "lookup"),
    "llama.cpp+draft": Mode("llama.cpp", "gguf", "draft", "draft_gguf"),
    "llama.cpp+copy": Mode("llama.cpp", "gguf", "draft", "gguf_4bit"),
    "llama.cpp-8bit": Mode("llama.cpp", "gguf_8bit", is_exact=False),
    "openvino": Mode("openvino", "openvino"),
    "openvino+lookup": Mode("openvino", "openvino", "lookup"),
    "openvino+draft": Mode("openvino", "openvino", "draft", "draft_openvino"),
    "openvino-rounded": Mode("openvino", "openvino", is_exact=False),
    "ctranslate2": Mode("ctranslate2", "ctranslate2"),
    "ctranslate2-mkl": Mode("ctranslate2", "ctranslate2", "mkl"),
}
# The fields of a generation config that a peer is given, where pardec follows them.
PASSED_RULES = (
    *("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size", "min_length"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)

HOPELESS = 2  # A peer whose answers take this many times as long as another's is not timed from start to exit.

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(bench_flags)
flags.DEFINE_list("peers", None, f"Some of {', '.join(PEERS)}. By default, all whose models are given.")
flags.DEFINE_string("draft_transformers", None, "The draft model of transformers+draft. By default, that of --draft.")
flags.DEFINE_string("gguf", None, "The same weights as a 16-bit GGUF file, from llama.cpp's convert_hf_to_gguf.py.")
flags.DEFINE_string("gguf_8bit", None, "And as Q8_0, from llama-quantize. Its output is not that of the model.")
flags.DEFINE_string("draft_gguf", None, "A draft model as a GGUF file, best Q8_0, for llama.cpp+draft.")
flags.DEFINE_string("gguf_4bit", None, "The model itself as Q4_0, which drafts for it in llama.cpp+copy.")
flags.DEFINE_string("openvino", None, "The folder of the same weights, exported by optimum-cli in fp16.")
flags.DEFINE_string("draft_openvino", None, "That of a draft model, best in int8, for openvino+draft.")
flags.DEFINE_string("ctranslate2", None, "The folder of an encoder-decoder, from ct2-transformers-converter.")
flags.DEFINE_string("peer_python", sys.executable, "The Python of an environment that has the peers.")
flags.DEFINE_bool("whole_process", False, "Also time the first strategy and the peers from start to exit.")
flags.DEFINE_list("draft_lengths", ["1", "2", "4", "8"], "The draft lengths to try.")
flags.DEFINE_string("tune_prompts", str(BUILT_IN_PROMPTS), "Prompts to try them on. Report on others.")
flags.DEFINE_integer("tune_tokens", 64, "New tokens for each of those.", lower_bound=2)
flags.DEFINE_integer("peer_context", 4096, "llama.cpp's context at most.", lower_bound=16)


def _weights(flag: str | None, model: LanguageModel) -> str | None:
    if flag == "draft_transformers":
        return FLAGS.draft_transformers or next((each for each in FLAGS.draft if not holds_head(each)), None)
    return model.name if flag == "model" else flag and FLAGS[flag].value


class Peer:
    batch_size = 1
    setting = ""

    def __init__(self, name: str, model: LanguageModel, stack: contextlib.ExitStack):
        self.name = name
        self._model = model
        self.draft_length = 0
        command = [FLAGS.peer_python, str(Path(__file__).with_name("peer_worker.py"))]
        self._worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )
        stack.callback(self._worker.kill)
        mode = PEERS[name]
        self.guarantee = "not pardec" if mode.is_exact else "not exact"
        setup = mode._asdict() | {"model": _weights(mode.model, model), "draft": _weights(mode.draft, model)}
        sizes = {"threads": thread_count(), "context": min(model.context, FLAGS.peer_context)}
        fields = model.checkpoint.generation if model.checkpoint and model.masking.is_encoder_decoder else {}
        setup |= {
            "source": model.masking.source,
            "rules": {name: fields[name] for name in PASSED_RULES if name in fields},
        }
        self._source_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "source.npy")
        self._version = self._ask(end_tokens=model.end_tokens, **setup, **sizes)["version"]
        self.label = name

    def warm_up(self, request: Request) -> None:
        self._decode(request._replace(max_new_tokens=4), draft_length=2)

    def set_draft_length(self, length: int) -> None:
        self.draft_length = length
        self.label = f"{self.name} ({length} ahead)"

    def describe(self) -> str:
        return self._version

    def run(self, requests: Sequence[Request]) -> list[Record]:
        return [self._decode(request, self.draft_length) for request in requests]

    def _decode(self, request: Request, draft_length: int) -> Record:
        if request.later_chunks or min(request.tokens) < 0:
            raise UsageError("Peers take one window of sound in a known language. Cut it to 30 s, and add --language.")
        source = None
        if request.source is not None:
            np.save(source := str(self._source_file), request.source.inputs)
        record = self._ask(
            prompt=request.tokens, limit=request.max_new_tokens, draft_length=draft_length, source=source
        )
        text = [token for token in record["token_ids"] if token not in (*self._model.end_tokens, *request.unwritten)]
        return record | {"text": self._model.tokenizer.decode(text), "prompt_tokens": request.prompt_tokens}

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
    if settings.temperature or settings.stop or settings.repetition_penalty != 1 or not settings.checkpoint_rules:
        raise UsageError(
            "Peers decode greedily. Leave out --temperature, --stop, --repetition_penalty and --nocheckpoint_rules."
        )
    if not all(length.isdecimal() and int(length) for length in FLAGS.draft_lengths or ["none"]):
        raise UsageError("--draft_lengths takes whole numbers from 1 on, such as 2,4,8.")
    needs = {name: filter(None, (mode.model, mode.draft)) for name, mode in PEERS.items()}
    missing = {name: [flag for flag in needs[name] if _weights(flag, model) is None] for name in PEERS}
    names = FLAGS.peers or [name for name in PEERS if not missing[name]]
    for name in names:
        if name not in PEERS:
            raise unknown("peer", name, PEERS)
        if missing[name]:
            raise UsageError(f"{name} needs --{missing[name][0]}. Give it, or leave {name} out of --peers.")

    short = dataclasses.replace(settings, max_new_tokens=FLAGS.tune_tokens)
    requests = [model.request_of(each, short) for each in PromptFile(Path(FLAGS.tune_prompts))]
    peers = [Peer(name, model, stack) for name in names]
    for peer in peers:
        peer.warm_up(requests[0])
        if "+" in peer.name:
            tune(peer, requests)
    return peers


def peer_process_seconds(peer: Peer, model: LanguageModel, questions: Sequence[Question]) -> float:
    """The peer is spared the tokenizer, since it gets token ids."""
    settings = decoding_flags.settings()
    requests = [model.request_of(each, settings) for _, each, _ in questions]
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        fresh = Peer(peer.name, model, stack)
        fresh.set_draft_length(peer.draft_length)
        fresh.run(requests)
    return time.perf_counter() - began


def own_process_seconds(strategy: str, questions: Sequence[Question]) -> tuple[float, float]:
    """Times `pardec.decode` with an empty cache folder, and then with the one that this has filled."""
    passed_on = ("model", "revision", "draft", "kernels", "dtype", "plugin", *Settings().record())
    given = [line for name in passed_on if FLAGS[name].present for line in FLAGS[name].serialize().splitlines()]
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        records = (
            {"messages": as_chat(each.prompt()), "template_kwargs": dict(each.variables), **each.media}
            for _, each, _ in questions
        )
        (prompts := Path(folder, "prompts.jsonl")).write_text(
            "\n".join(json.dumps(each, default=os.path.abspath) for each in records)
        )
        command = [sys.executable, "-m", "pardec.decode", f"--strategy={strategy}", f"--prompts={prompts}"]
        for _ in range(2):
            began = time.perf_counter()
            environment = os.environ | {"PARDEC_CACHE": folder}
            subprocess.run([*command, "--prefix_cache=0", *given], env=environment, capture_output=True, check=True)
            seconds.append(time.perf_counter() - began)
    return seconds[1], seconds[0]


def whole_processes(
    result: Benchmark, exact_peers: Sequence[Peer], questions: Sequence[Question]
) -> dict[str, tuple[float, float]]:
    """Returns the seconds from start to exit, warm and at first, of the first strategy and each peer that might win."""
    model = model_flags.open_model()
    processes = {strategy: own_process_seconds(strategy, questions) for strategy in FLAGS.strategy[:1]}
    answers = {row.contender: row.seconds_per_output or 0 for row in result.rows if row.category == OVERALL}
    fastest = min((answers[peer.label] for peer in exact_peers), default=0)
    for peer in exact_peers:
        if answers[peer.label] <= HOPELESS * fastest:
            seconds = peer_process_seconds(peer, model, questions)
            processes[peer.label] = (seconds, seconds)
    return processes


def over_the_fastest_peer(
    result: Benchmark, exact_peers: Sequence[str], processes: dict[str, tuple[float, float]]
) -> str:
    """Returns a table of each measure, and for pardec's strategies its ratio to the best exact peer's."""
    rows = [row for row in result.rows if row.category == OVERALL]
    columns = {
        "decode tokens/s": {row.contender: row.tokens_per_second or 0 for row in rows},
        "seconds per answer": {row.contender: row.seconds_per_output or 0 for row in rows},
    }
    for place, name in enumerate(["whole process, warm, s", "with an empty cache, s"] if processes else []):
        columns[name] = {label: seconds[place] for label, seconds in processes.items()}

    def cell(label: str, name: str) -> str:
        if (value := columns[name].get(label)) is None:
            return ""
        peers = [columns[name][peer] for peer in exact_peers if peer in columns[name]]
        if not peers or label not in FLAGS.strategy:
            return f"{value:.3g}"
        return f"{value:.3g} ({value / max(peers) if 'tokens' in name else min(peers) / value:.2f}x)"

    lines = [["decoder", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[row.contender, *(cell(row.contender, name) for name in columns)] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(_: list[str]) -> None:
    peers: list[Peer] = []

    def started(model: LanguageModel, settings: Settings) -> list[Peer]:
        peers.extend(start_peers(model, settings, stack))
        return peers

    with contextlib.ExitStack() as stack:
        result, questions = bench_flags.run_benchmark(started)
    exact = [peer for peer in peers if PEERS[peer.name].is_exact]
    processes = whole_processes(result, exact, list(questions)[::2]) if FLAGS.whole_process else {}
    write(f"\n{over_the_fastest_peer(result, [peer.label for peer in exact], processes)}", sys.stdout)


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
