"""The benchmark's protocol, figures, folder and reports."""

import csv
import dataclasses
import errno
import gzip
import http.server
import io
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from commands import records, run
from fakes import counting_model
from markdown_it import MarkdownIt

import pardec
from pardec.cli.plugins import load_plugin
from pardec.evaluation.bench import protocol, tables
from pardec.evaluation.bench.digests import source_digest
from pardec.evaluation.bench.line_up import line_up
from pardec.evaluation.bench.metrics import summarize
from pardec.evaluation.bench.store import Store
from pardec.kernels.attention.choice import Attention
from pardec.kernels.xla import Kernels
from pardec.runtime.registry import STRATEGIES
from pardec.runtime.settings import Settings
from pardec.text.prompts.data_sets import DataSet
from pardec.text.prompts.files import PromptFile
from pardec.text.prompts.public import PUBLIC_SETS, fetch_public_set
from pardec.text.prompts.records import Conversation

HOSTILE = r"=1+1 <b>&|$x_1$ *a* \input{x} 50% [a](b)"
ROWS = [
    {"question_id": 1, "category": "writing", "turns": ["abab", "and again"]},
    {"question_id": 2, "category": "coding", "turns": ["xyz"]},
    {"question_id": 3, "category": HOSTILE, "turns": ["1 + 1"], "answer": "#### 2"},
    {"question_id": 4, "category": HOSTILE, "turns": ["q"]},
]


def test_a_run_is_complete_resumes_and_refuses_other_settings(chat_folder, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    out = tmp_path / "out"
    arguments = ["--model", chat_folder, "--prompts", tmp_path / "in.jsonl", "--max_new_tokens=24", "--out", out]
    arguments += ["--strategy=lookup", "--sweep=nodes=2,4", "--sweep=batch_size=1,2"]
    out.mkdir()
    done = run("bench", *arguments, "--output", out / "copy.jsonl")
    assert done.returncode == 0, done.stderr
    assert "| lookup:nodes=4 | 2 " in done.stdout
    first = records(out / "records.jsonl")
    assert len(first) == 5 * 3 * 2

    model = pardec.load(chat_folder)
    answer = model.generate("abab", "autoregressive", max_new_tokens=24).text
    chat = [
        {"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(["abab", answer, "and again"])
    ]
    second = model.generate(chat, "autoregressive", max_new_tokens=24).token_ids
    assert [record["token_ids"] for record in first if record["turn"] == 2] == [second] * 6

    rows = list(csv.DictReader((out / "results.csv").open(encoding="utf-8")))
    assert {row["category"] for row in rows} == {"overall", "mt_bench", f"'{HOSTILE}"}
    own = [record for record in first if (record["contender"], record["batch_size"]) == ("lookup:nodes=2", 1)]
    speed = sum(record["decode_tokens"] for record in own) / sum(record["decode_seconds"] for record in own)
    assert float(rows[1]["tokens_per_second"]) == pytest.approx(speed)
    assert (rows[1]["equal_to_baseline"], rows[1]["accuracy"] != "") == ("5", True)
    assert all(float(rows[1][name]) > 0 for name in ("first_token_seconds", "compile_seconds", "peak_bytes"))
    assert {"device", "versions", "settings", "format_version"} <= json.loads((out / "run.json").read_text()).keys()
    for name in ("speed", "pass_cost", "categories", "batch_size"):
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    lines = (out / "records.jsonl").read_bytes().splitlines(keepends=True)
    (out / "records.jsonl").write_bytes(b"".join(lines[:20]) + lines[20][:50])  # a crash within the second round
    assert "Resuming after 2 of 4" in run("bench", *arguments, "--output", tmp_path / "copy.jsonl").stderr
    assert "would overwrite" in run("bench", *arguments, "--output", out / "records.jsonl").stderr
    resumed = records(out / "records.jsonl")
    assert resumed[:18] == first[:18]
    assert [record["token_ids"] for record in resumed] == [record["token_ids"] for record in first]

    refused = run("bench", *arguments, "--max_new_tokens=25")
    assert (refused.returncode, "max_new_tokens was 24 and is now 25" in refused.stderr) == (1, True)
    assert records(out / "records.jsonl") == resumed == records(tmp_path / "copy.jsonl")


def test_python_takes_instances_records_and_token_ids(tmp_path):
    strategies, prompts = [pardec.Jacobi(window=2), pardec.Autoregressive()], [[1, 2], np.array([5]), [7, 8, 9]]
    result = pardec.benchmark(counting_model(), strategies, prompts, limit=2, max_new_tokens=8)
    assert [(row.contender, row.equal_to_baseline) for row in result.rows] == [
        ("autoregressive", 2),
        ("jacobi:window=2", 2),
    ]
    assert "| jacobi:window=2 " in result._repr_markdown_() and "## Costs" in str(result)
    assert result.plot("speed")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(pardec.UsageError, match="needs a sweep of batch_size"):
        result.plot("batch_size")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompts": []}, "is empty"),
        ({"prompts": {"prompt": "Hi"}}, "The prompts are a list"),
        ({"prompts": [[1], 3.5]}, "prompt 2: a record is"),
        ({"sweep": {"nodes": 4}}, "a list of values"),
        ({"sweep": {"batch_size": [1]}, "batch_size": 2}, "Use one of them"),
        ({"strategies": pardec.Jacobi}, "a name or an instance"),
        ({"field": "question"}, "does not apply to a list"),
        ({"limit": 0}, "limit must be"),
        ({"max_tokens": 3}, "Did you mean max_new_tokens"),
        ({"strategies": ["hydra"]}, "needs a trained head"),
        ({"model": "some/name"}, "what pardec.load or pardec.wrap returns"),
    ],
)
def test_bad_arguments_in_python(given, message):
    with pytest.raises(pardec.UsageError, match=message):
        pardec.benchmark(**{"model": counting_model(), "strategies": "lookup", "prompts": [[1]]} | given)


def test_instances_are_swept_and_namesakes_kept_apart():
    first, second = (type("Mine", (pardec.Lookup,), {})() for _ in range(2))
    entries = line_up([pardec.Jacobi(recycled=1), first, second], {"window": [2, 4]}, 1)
    assert [entry.label for entry in entries[1:3]] == ["jacobi:window=2,recycled=1", "jacobi:window=4,recycled=1"]
    assert (entries[1].strategy.window, len({entry.label for entry in entries})) == (2, 5)
    merge = pardec.Merged((pardec.Lookup(), pardec.Recycling()))
    assert len(line_up([merge, "lookup+recycling"], {"nodes": [3], "lookup.max_match": [2]}, 1)) == 2


def test_a_folder_on_a_drive_without_locks_and_with_finders_litter(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr("fcntl.flock", no_locks)
    (tmp_path / ".DS_Store").touch()
    with Store(tmp_path, {}) as store:
        store.add_round([record("autoregressive")])
    assert len(records(tmp_path / "records.jsonl")) == 1


@pytest.mark.full
def test_transformers_joins_the_table(chat_folder, tmp_path):
    (tmp_path / "in.txt").write_text("abab abab\nhello\n")
    script = Path(__file__).parents[1] / "scripts" / "compare_peers.py"
    arguments = [
        f"--model={chat_folder}",
        f"--draft={chat_folder}",
        "--strategy=speculative",
        f"--out={tmp_path}/out",
    ]
    arguments += [f"--prompts={tmp_path}/in.txt", f"--tune_prompts={tmp_path}/in.txt", "--draft_lengths=2,3"]
    arguments += ["--max_new_tokens=20", "--whole_process"]
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert next(line for line in done.stdout.splitlines()[::-1] if line.startswith("| speculative")).count("x)") == 4
    written = records(tmp_path / "out" / "records.jsonl")
    assert len({record["contender"] for record in written}) == 5
    assert all(record["equals_baseline"] for record in written)


def test_the_scripts_for_batches_prefill_and_agreement_report(chat_folder, tmp_path):
    def printed(script, *arguments):
        command = [sys.executable, Path(__file__).parents[1] / "scripts" / script, f"--model={chat_folder}"]
        return subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    (tmp_path / "in.txt").write_text("abab abab\nhello\nwhy\n")
    table = printed("compare_batches.py", f"--prompts={tmp_path}/in.txt", "--batch_size=2", "--max_new_tokens=8")
    assert table.count("| 3/3 |") == 2
    assert "GFLOP/s" in printed("time_prefill.py", "--tokens=16", "--repeats=1")
    table = printed("measure_agreement.py", f"--quantized={chat_folder},4", "--prompt=why", "--max_new_tokens=40")
    assert [" 100.0% " in line for line in table.splitlines()[2:]] == [True, False]


@dataclasses.dataclass
class Fake:
    label: str
    order: list
    last: int = 3
    batch_size: int = 1
    setting: str = ""

    def run(self, requests):
        self.order.append(self.label)
        return [{"token_ids": [2, self.last], "text": ""} for _ in requests]


def test_contenders_take_turns_and_a_mismatch_is_explained():
    order = []
    contenders = [Fake("autoregressive", order), Fake("b", order), Fake("c", order, last=9)]
    questions = [protocol.Question(0, Conversation([1], (), {}, ""))]
    played = [protocol.play_round(counting_model(), Settings(), contenders, questions, n) for n in range(3)]
    assert "".join(label[0] for label in order) == "abcbcacab"
    assert [record["equals_baseline"] for record in played[1]] == [True, True, False]
    assert played[1][2]["first_difference"] == {"position": 1, "expected": 3, "actual": 9, "margin": 10.0}


def test_a_limit_spreads_over_the_set():
    prompts = [Conversation(str(number), ("more", "and more"), {}, "") for number in range(12)]
    chosen = list(protocol.Questions(prompts, 12, 4, turns=2))
    assert [(number, conversation.later_turns) for number, conversation, _ in chosen] == [
        (n, ("more",)) for n in (0, 3, 6, 9)
    ]


def test_sweeps():
    entries = line_up(
        ["jacobi", "lookup+recycling:min_score=0", "autoregressive"], {"nodes": [4, 6], "batch_size": [1, 8]}, 1
    )
    labels = [
        "autoregressive",
        "jacobi",
        "lookup+recycling:min_score=0,nodes=4",
        "lookup+recycling:min_score=0,nodes=6",
    ]
    assert [(entry.label, entry.batch_size) for entry in entries] == [
        (label, size) for size in (1, 8) for label in labels
    ]
    assert entries[3][1].nodes == 6
    with pytest.raises(pardec.UsageError, match="Did you mean window"):
        line_up(["jacobi"], {"windows": [2, 3]}, 1)


def test_autos_constants_and_the_verifier_are_swept():
    entries = line_up(["auto", "lookup"], {"max_cost": [1.5], "verifier": ["top_k:3"]}, 1)
    auto, lookup = (entry.strategy for entry in entries[1:])
    assert (auto.max_cost, lookup.guarantee, lookup.as_verifier().numbers) == (1.5, "lossy", (3,))


def test_draft_passes_are_reported_where_all_records_count_them():
    counted = [record("b", number, passes=4, draft_passes=10) for number in range(2)]
    older = record("b", 2, passes=4)
    assert summarize([record("autoregressive"), *counted])[1].draft_passes_per_pass == 2.5
    assert summarize([record("autoregressive"), *counted, older])[1].draft_passes_per_pass is None


def record(contender, number=0, **fields):
    usual = {"decode_tokens": 8, "decode_seconds": 1.0, "equals_baseline": True, "category": None, "token_ids": [1] * 8}
    return {"contender": contender, "batch_size": 1, "batch": number, "index": number, **usual, **fields}


def test_acceptance_counts_the_bonus_token_and_stops_at_the_first_miss():
    drafted = record(
        "b", passes=3, positions=15, token_passes=[1] * 5 + [2] + [3] * 2, decode_seconds=0.5, drafter_seconds=0.1
    )
    row = summarize([record("autoregressive"), drafted])[1]
    assert (row.tokens_per_pass, row.drafts_accepted, row.positions_per_pass) == (8 / 3, 5 / 12, 5)
    assert row.acceptance_by_depth == [2 / 3, 1 / 3, 1 / 3, 1 / 3]
    assert (row.speed_up, row.speed_up_low, row.drafter_share) == (2, None, 0.2)


def test_the_interval_covers_the_truth_and_cancels_shared_noise():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        load = rng.uniform(1, 5, 30)
        names = ("autoregressive", "the same")
        row = summarize(
            record(name, n, decode_seconds=load[n] * rng.uniform(0.9, 1.1)) for n in range(30) for name in names
        )[1]
        covered += row.speed_up_low < 1 < row.speed_up_high
        assert row.speed_up_high - row.speed_up_low < 0.1
    assert 51 <= covered < 60


def test_names_stay_text_in_every_table():
    summaries = summarize([record("autoregressive", category=name) for name in (f"{HOSTILE}\n\x1b[2J", "_plain_")])
    table = tables.make_tables(summaries, {"autoregressive": "exact"}, by_category=True)[0]
    cells = [token for token in MarkdownIt().enable("table").parse(tables.markdown(table)) if token.type == "inline"]
    assert {child.type for cell in cells for child in cell.children} == {"text"}
    assert {f"{HOSTILE}  [2J", "_plain_"} <= {"".join(child.content for child in cell.children) for cell in cells}
    assert r"\textless{}b\textgreater{}\&\textbar{}\$x\_1\$ {*}a{*} \textbackslash{}input\{x\} 50\%" in tables.latex(
        table, ""
    )
    rows = list(csv.reader(io.StringIO(tables.spreadsheet(summaries, {"autoregressive": "exact"}))))
    assert rows[2][2].startswith("'=1+1")


def test_a_folder_is_not_shared_clobbered_or_misread(tmp_path):
    with Store(tmp_path / "a", {"device": "one"}) as store:
        store.add_round([record("autoregressive")])
        with pytest.raises(pardec.UsageError, match="Another benchmark"):
            Store(tmp_path / "a", {"device": "one"}).__enter__()
    with pytest.raises(pardec.UsageError, match="device was one and is now two"):
        Store(tmp_path / "a", {"device": "two"}).__enter__()
    with pytest.raises(pardec.UsageError, match="holds other files"):
        Store(tmp_path, {}).__enter__()
    (tmp_path / "a" / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(pardec.UsageError, match="format version 2"):
        Store(tmp_path / "a", {}).__enter__()


def test_a_run_resumes_once_attention_has_been_picked_and_says_which_ran(chat_folder, tmp_path, monkeypatch):
    as_on_a_tpu = Kernels(attention=Attention("pallas_tpu", optional=True))  # it leaves tiny heads to XLA
    monkeypatch.setattr("pardec.runtime.loading.choose_kernels", lambda *_: as_on_a_tpu)
    model = pardec.load(chat_folder)
    for _ in range(2):
        result = pardec.benchmark(model, "autoregressive", ["a", "b"], max_new_tokens=2, out=tmp_path)
        first_round = (tmp_path / "records.jsonl").read_text().splitlines(keepends=True)[0]
        (tmp_path / "records.jsonl").write_text(first_round)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["attention"], stored["attention_picked"]) == ("pallas_tpu or xla", ["xla"])
    assert result.rows[0].outputs == 2 and "pallas_tpu" not in result.caption()


def test_an_edit_of_a_plugins_neighbour_changes_its_mark(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("SIZE = 2")
    (tmp_path / "mine.py").write_text("import pardec, neighbour_of_mine\nclass Marked(pardec.Lookup): pass")
    strategy = load_plugin(tmp_path / "mine.py")[0]()
    del STRATEGIES["marked"]
    before = source_digest(strategy)
    (tmp_path / "neighbour_of_mine.py").write_text("SIZE = 6")
    assert source_digest(strategy) != before


def test_public_sets_are_pinned_and_fetched_once_and_only_whole(tmp_path, monkeypatch, caplog):
    line = b'{"prompt": "def f():"}\n'
    replies = [(line, None), (line, 9999), (b"<html>Sign in</html>", None), (gzip.compress(line), None)]
    paths = [f"/openai/human-eval/{PUBLIC_SETS['humaneval'].commit}/data/HumanEval.jsonl.gz"]

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body, length = replies.pop(0)
            self.send_response(200 if self.path in paths else 404)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PARDEC_CACHE", str(tmp_path))
        monkeypatch.setattr("pardec.text.prompts.public.HOST", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(pardec.UsageError, match="checksum is wrong"):
            fetch_public_set("humaneval")
        monkeypatch.setenv("PARDEC_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")
        paths[:] = ["/openai/human-eval/master/data/HumanEval.jsonl.gz"]
        for reason in ("cut off", "did not hold prompts"):
            with pytest.raises(pardec.UsageError, match=reason):
                fetch_public_set("humaneval")
        fetch_public_set("humaneval")
        server.shutdown()
    assert [conversation.opening for conversation in PromptFile(fetch_public_set("humaneval"))] == ["def f():"]
    assert "is not humaneval as of commit 6d43fb9" in caplog.text


def test_a_data_set_folder(chat_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (tmp_path / "set" / f"{split}.jsonl").write_text(json.dumps({"Input": f"from {split}"}))
    assert [conversation.opening for conversation in DataSet(str(tmp_path / "set"), "input")] == ["from test"]
    with pytest.raises(pardec.UsageError, match="Did you mean train"):
        DataSet(str(tmp_path / "set"), split="trian")
    arguments = [
        "--prompts",
        tmp_path / "set",
        "--split=train",
        "--trace",
        tmp_path / "t.html",
        "--field=input",
        "--output",
        tmp_path / "out.jsonl",
    ]
    run(
        "bench",
        "--model",
        chat_folder,
        "--strategy=autoregressive",
        *arguments,
        HF_DATASETS_CACHE=str(tmp_path / "cache"),
    )
    assert records(tmp_path / "out.jsonl")[0]["prompt_tokens"] == len("<[user]from train[assistant]")
    assert "from train" in (tmp_path / "t.html").read_text()
