"""`python -m pardec.decode`."""

import hashlib
import http.server
import json
import shutil
import signal
import socket
import subprocess
import threading
import time

import jax
import pytest
from absl import flags as absl_flags
from checkpoints import edit_json
from commands import command_line, records, run

import pardec
from pardec.cli.command import respelled
from pardec.cli.interrupts import plain_interrupts
from pardec.cli.output import OutputFile

PROMPTS = ["Hello there", " a", "Count: one, two, three, one, two"]


def test_a_file_of_prompts_in_batches_equals_the_api_row_by_row(chat_folder, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    (tmp_path / "out.jsonl").write_text("an older run\n")
    model = pardec.load(chat_folder)
    settings = {"max_new_tokens": 30, "temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 4}
    settings["repetition_penalty"] = 1.3
    text = model.generate(PROMPTS[1], "autoregressive", index=1, **settings).text
    settings["stop"] = next(letter for letter in text[2:] if letter.isascii() and letter.isalnum())
    flags = [f"--{name}={value}" for name, value in settings.items()]
    files = ["--prompts", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"]
    done = run("decode", "--model", chat_folder, "--strategy=jacobi", "--batch_size=2", *files, *flags)

    expected = [model.generate(prompt, "jacobi", index=index, **settings) for index, prompt in enumerate(PROMPTS)]
    assert done.stdout == "".join(f"{result.text}\n" for result in expected)
    assert all(word in done.stderr for word in ("guarantee  exact", "tokens per pass", "tokens/s"))
    assert expected[1].finish_reason == "stop"
    for record, result in zip(records(tmp_path / "out.jsonl"), expected, strict=True):
        for field in ("index", "text", "token_ids", "finish_reason", "prompt_tokens", "passes", "decode_tokens"):
            assert record[field] == getattr(result, field)
        assert min(record["prefill_seconds"], record["decode_seconds"], record["compile_seconds"]) > 0
        assert (record["format_version"], record["settings"]["repetition_penalty"]) == (1, 1.3)


def test_standard_input_is_one_prompt_and_nothing_heavy_is_imported(chat_folder):
    done = run(
        "decode", "--model", chat_folder, "--raw", "--max_new_tokens=9", stdin=b" a\nb\n", PYTHONPROFILEIMPORTTIME="1"
    )
    assert done.stdout == pardec.load(chat_folder).generate(" a\nb\n", raw=True, max_new_tokens=9).text + "\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jax" in imported
    assert not imported & {"torch._C", "datasets", "matplotlib"}


def test_without_a_compiler_it_runs_on_xla_and_says_so_once(chat_folder, tmp_path):
    environment = {"CXX": "no-such-compiler", "PARDEC_CACHE": str(tmp_path)}
    done = run("decode", "--model", chat_folder, "--prompts=-", "--max_new_tokens=9", stdin=b"a\nb\n", **environment)
    expected = pardec.load(chat_folder).generate_many(["a", "b"], max_new_tokens=9)
    assert done.stdout == "".join(f"{result.text}\n" for result in expected)
    assert done.stderr.count("No C++ compiler") == 1
    assert "xla kernels" in done.stderr
    assert any(tmp_path.glob("xla-*/*")), "the persistent compilation cache is on"


def test_ctrl_c_keeps_what_was_finished(chat_folder, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n" * 3000)
    output = tmp_path / "out.jsonl"
    arguments = command_line("decode", "--model", chat_folder, "--prompts", tmp_path / "in.txt", "--output", output)
    # A shell's background job ignores SIGINT, and so would its children; a handler is not inherited.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, usual)
        while process.poll() is None and not (output.exists() and output.read_text().count("\n") > 2):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    indices = [record["index"] for record in records(output)]
    assert indices == list(range(len(indices)))
    assert 2 < len(indices) < 3000


def test_ctrl_c_within_a_comparison_of_pytrees_is_an_interrupt():
    class Interrupted:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            raise KeyboardInterrupt

    jax.tree_util.register_static(Interrupted)
    first = jax.tree.structure(Interrupted())
    second = jax.tree.structure(Interrupted())
    with pytest.raises(KeyboardInterrupt), plain_interrupts():
        assert first == second


def test_ctrl_c_within_a_finalizer_is_not_lost():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), plain_interrupts():
        Interrupted()
        for _ in range(3000):
            time.sleep(0.01)
    signal.signal(signal.SIGINT, usual)


def test_other_errors_pass_as_they_are():
    with pytest.raises(ZeroDivisionError), plain_interrupts():
        _ = 1 / 0


def test_rows_that_finished_before_a_batch_mate_are_kept(tmp_path):
    with pytest.raises(KeyboardInterrupt), OutputFile(str(tmp_path / "out")) as output:
        for index in (3, 0, 2):
            output.add(index, {"index": index})
        raise KeyboardInterrupt
    assert [record["index"] for record in records(tmp_path / "out")] == [0, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt=a", "--strategy=jacoby"], "Did you mean jacobi"),
        (["--prompt=a", "--top_p=1.5"], "top_p must be a number above 0 and at most 1"),
        (["--prompt=a", "--temprature=1"], "Did you mean: temperature"),
        (["--prompt", "two", "words"], "quotes around text"),
        (["--prompts=missing.txt"], "missing.txt: No such file"),
        (["--prompts={folder}/long.txt"], "line 2: The prompt has 318 tokens and the model's context is 200"),
        (["--prompts={folder}/long.txt", "--output={folder}/long.txt"], "which is an input"),
        (["--prompt=a", "--output={folder}/no/such.jsonl"], "Cannot write"),
        (["--prompt=a", "--model=./no/such/folder"], "neither a folder nor a Hub id"),
        (["--prompt=a", "--prompt=b"], "Give one --prompt"),
        ([], "There is no prompt"),
    ],
)
def test_mistakes_end_in_a_short_message_before_weights_load(chat_folder, tmp_path, arguments, message):
    folder = shutil.copytree(chat_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "long.txt").write_text("a\n" + "b" * 300)
    (folder / "kept.jsonl").write_text("an older run\n")
    given = [argument.format(folder=folder) for argument in arguments]
    done = run("decode", "--model", folder, "--output", folder / "kept.jsonl", *given)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert (folder / "kept.jsonl").read_text() == "an older run\n"


def test_a_filter_under_greedy_decoding_is_not_ignored_silently(chat_folder, tmp_path):
    edit_json(shutil.copytree(chat_folder, tmp_path / "m") / "generation_config.json", do_sample=True, temperature=9)
    done = run("decode", "--model", tmp_path / "m", "--prompt=a", "--top_k=5", "--max_new_tokens=9")
    assert "top_k changes nothing" in done.stderr
    assert done.stdout == pardec.load(chat_folder).generate("a", max_new_tokens=9).text + "\n"


@pytest.mark.parametrize(
    ("status", "code", "message"), [(401, "RepoNotFound", "no such model"), (403, "GatedRepo", "is gated")]
)
def test_unknown_and_gated_models(tmp_path, status, code, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        done = run("decode", "--model=some/model", "--prompt=a", **hub)
        server.shutdown()
    assert done.returncode == 1
    assert message in done.stderr


def test_a_mirror_that_describes_a_commit_which_it_does_not_hold(chat_folder, tmp_path):
    held = "a" * 40
    files = {path.name: path.read_bytes() for path in chat_folder.iterdir()}
    listing = [{"type": "file", "path": name, "size": len(data), "oid": held} for name, data in files.items()]

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            last = self.path.partition("?")[0].rpartition("/")[2]
            described = {"id": "some/model", "sha": held if last == held else "b" * 40}
            described["siblings"] = [{"rfilename": name} for name in files]
            body = files.get(last) or json.dumps(listing if "/tree/" in self.path else described).encode()
            self.send_response(404 if "b" * 40 in self.path else 200)
            headers = {"X-Repo-Commit": held, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    arguments = "--model=some/model", "--prompt=a", "--max_new_tokens=9", "--strategy=autoregressive"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        done = run("decode", *arguments, HF_HUB_OFFLINE="0", **hub)
        server.shutdown()
    assert done.stdout == pardec.load(chat_folder).generate("a", max_new_tokens=9).text + "\n", done.stderr
    assert (tmp_path / "models--some--model" / "refs" / "main").read_text() == held, "so that it opens offline"


def test_a_cached_model_does_not_wait_for_a_silent_hub(chat_folder, tmp_path):
    repository, commit = tmp_path / "hub" / "models--some--model", "a" * 40
    shutil.copytree(chat_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        done = run("decode", "--model=some/model", "--prompt=a", "--max_new_tokens=9", HF_HUB_OFFLINE="0", **hub)
    assert done.stdout == pardec.load(chat_folder).generate("a", max_new_tokens=9).text + "\n"


def test_a_revision_is_the_one_that_runs(chat_folder, tmp_path):
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, context in (("main", "a" * 40, 3), ("older", "b" * 40, 4)):
        snapshot = shutil.copytree(chat_folder, repository / "snapshots" / commit)
        edit_json(snapshot / "config.json", max_position_embeddings=context)
        (repository / "refs" / branch).write_text(commit)
    hub = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert "context is 4" in run("decode", "--model=some/model", "--revision=older", "--prompt=a", **hub).stderr


def test_hyphens_in_flags_and_a_limit(chat_folder):
    done = run("decode", "--model", chat_folder, "--prompts=sums", "--limit=2", "--max-new-tokens", "3", "--raw")
    assert "prompt 2 of 2" in done.stderr and "decode     6 tokens" in done.stderr


@pytest.mark.parametrize(
    ("command", "argument", "message"),
    [
        ("decode", "--nonsense", "error: Unknown command line flag 'nonsense'"),
        ("decode", "--output=a.csv", "error: --output writes JSON Lines. Name it a.jsonl."),
        ("bench", "--output=no_such_results", "use --out no_such_results"),
        ("check", "mine.py", "Put it after --plugin"),
    ],
)
def test_a_newcomers_slips(command, argument, message):
    done = run(command, argument)
    assert (done.returncode, message in done.stderr, len(done.stderr.splitlines())) == (1, True, 1), done.stderr


def test_a_table_that_cannot_be_saved_leaves_nothing_behind(chat_folder, tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(pardec.UsageError, match="Cannot write"):
        pardec.load(chat_folder).save_table(tmp_path / "taken", ["Hi"], max_new_tokens=2)
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize("text", ["--top-k=5 means what?", "--top-k", "--flagfile=x.txt", "--", "top-k", ""])
@pytest.mark.parametrize("flag", ["--first-prompt", "-first_prompt"])
def test_a_value_that_looks_like_a_flag_is_not_respelled(flag, text):
    known = absl_flags.FlagValues()
    absl_flags.DEFINE_string("first_prompt", None, "", flag_values=known)
    absl_flags.DEFINE_integer("top_k", 0, "", flag_values=known)
    absl_flags.DEFINE_bool("is_raw", False, "", flag_values=known)
    absl_flags.DEFINE_bool("use_quotes", True, "", flag_values=known)
    words = ["decode", "--is-raw", flag, text, "--nouse-quotes", "--top-k=3"]
    assert known(list(respelled(words, known))) == ["decode"]
    assert known.flag_values_dict() == {"first_prompt": text, "top_k": 3, "is_raw": True, "use_quotes": False}


def test_a_text_may_begin_with_a_flag(chat_folder, tmp_path):
    text = "--top-k=5 means what?"
    run(
        "decode",
        "--model",
        chat_folder,
        "--strategy=autoregressive",
        "--prompt",
        text,
        "--stop",
        text,
        "--max-new-tokens=1",
        "--output",
        tmp_path / "out.jsonl",
    )
    assert records(tmp_path / "out.jsonl")[0]["settings"]["stop"] == [text]
