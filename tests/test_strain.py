"""Nothing is lost, wrong or endless when weights are broken, the disk is full or the numbers are huge."""

import os
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from commands import command_line, run
from denoisers import tiny_masked
from fakes import counting_model, tiny_model
from safetensors.numpy import load_file, save_file

import pardec
from pardec.runtime import program_store
from pardec.system.storage import write_whole

HUGE = 2**31 - 1


def shell(script, folder, *arguments):
    """Runs `script`, in which "$@" is decode with these arguments."""
    command = ["bash", "-c", script, "bash", *command_line("decode", *arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize(
    "script",
    [
        '"$@" --prompts - --output in.txt < in.txt',
        '"$@" --prompts in.txt >> in.txt',
        'ln in.txt link.txt && "$@" --prompts in.txt --output link.txt',
        '"$@" --prompt a --strategy lookup:corpus=in.txt --trace in.txt',
        '"$@" --prompt a --strategy recycling:warm=in.txt --output in.txt',
        '"$@" --prompt a --output model/config.json',
    ],
)
def test_no_file_that_a_run_reads_is_written(chat_folder, tmp_path, script):
    shutil.copytree(chat_folder, tmp_path / "model")
    (tmp_path / "in.txt").write_text("Hello\n")
    done = shell(script, tmp_path, "--model=model")
    assert done.returncode == 1 and ("is an input" in done.stderr or "also uses" in done.stderr)
    assert (tmp_path / "in.txt").read_text() == "Hello\n"
    assert (tmp_path / "model" / "config.json").read_bytes() == (chat_folder / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('"$@" > /dev/full', "No space left"),
        ('"$@" >&-', "Standard output is closed"),
        ('"$@" --batch_size 99999999999999999999', "batch_size"),
        ('"$@" --top_k 99999999999999999999', "at most"),
        ('"$@" --min_new_tokens 99999999999999999999', "at most"),
        ('ulimit -d 3000000; yes a | head -30000 | "$@" --prompts - --batch_size 30000 --raw', "Out of memory"),
    ],
)
def test_a_limit_of_the_machine_ends_in_one_line(chat_folder, tmp_path, script, message):
    prompt = [] if "--prompts" in script else ["--prompt=a"]
    done = shell(script, tmp_path, "--model", chat_folder, "--strategy=autoregressive", "--max_new_tokens=4", *prompt)
    assert done.returncode == 1 and message in done.stderr.splitlines()[-1]


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    page = tmp_path / "page.html"
    page.write_text("old")
    script = (
        "import resource, sys; from pardec.evaluation.trace.page import save_page; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); save_page('x' * 5000, sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, page], stderr=subprocess.PIPE, text=True) as process:
        assert "Cannot write" in process.stderr.read()
    assert (page.read_text(), os.listdir(tmp_path)) == ("old", ["page.html"])
    (tmp_path / f"page.html.{process.pid}.part").write_text("what a killed process left")
    write_whole(page, b"new")
    assert (page.read_text(), os.listdir(tmp_path)) == ("new", ["page.html"])


def spoiled(folder, target, name, row):
    tensors = load_file(shutil.copytree(folder, target) / "model.safetensors")
    tensors[name][row, 0] = np.nan
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("strategy", ["autoregressive", "lookup"])
def test_logits_that_are_not_finite_are_an_error(chat_folder, tmp_path, strategy):
    model = pardec.load(spoiled(chat_folder, tmp_path / "m", "model.layers.1.mlp.up_proj.weight", 3))
    with pytest.raises(pardec.UsageError, match="non-finite logits"):
        model.generate("a", strategy, max_new_tokens=4)


class Stubborn(pardec.Drafter):
    name = "stubborn"

    def propose(self, state, row):
        return pardec.Tree.chain(jnp.zeros(3, jnp.int32))


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_rejected_draft_changes_nothing_even_if_it_is_nan(chat_folder, tmp_path, kernels):
    expected = pardec.load(chat_folder).generate("a", "autoregressive", max_new_tokens=8).token_ids
    assert 0 not in expected
    model = pardec.load(spoiled(chat_folder, tmp_path / "m", "model.embed_tokens.weight", 0), kernels=kernels)
    assert model.generate("a", Stubborn(), max_new_tokens=8).token_ids == expected


def test_logprobs_do_not_depend_on_the_batch(chat_folder):
    model = pardec.load(chat_folder)
    alone, together = (
        [row.logprobs for row in model.generate_many(["a", "b c", "d"], "autoregressive", **settings)]
        for settings in ({"batch_size": size, "max_new_tokens": 9, "logprobs": True} for size in (1, 3))
    )
    assert alone == together


def test_an_interrupted_stream_does_not_end_as_if_it_were_whole():
    stream = counting_model().stream([1], "autoregressive", max_new_tokens=40)
    next(stream)
    with pytest.raises(KeyboardInterrupt):
        stream._pieces.throw(KeyboardInterrupt)
    with pytest.raises(pardec.UsageError, match="interrupted"):
        next(stream)


def test_old_programs_are_released(monkeypatch):
    monkeypatch.setattr(program_store, "MAX_PROGRAMS", 4)
    monkeypatch.setattr(program_store, "_by_last_use", type(program_store._by_last_use)())
    model = counting_model()
    for window in (1, 2, 3, 1):
        assert model.generate([1], f"jacobi:window={window}", max_new_tokens=3).token_ids == [2, 3, 4]
    assert len(model.engine._programs) == 4


@pytest.mark.full
def test_five_hundred_configurations_run_in_one_process():
    model = tiny_model()
    expected = model.generate([1, 2], "autoregressive", max_new_tokens=4).token_ids
    for number in range(500):
        strategy = f"lookup:nodes={2 + number % 10},max_match={1 + number // 10}"
        assert model.generate([1, 2], strategy, max_new_tokens=4).token_ids == expected


POOLS = """
import multiprocessing, sys
import pardec

def decode(model):
    try:
        return model.generate("a", "autoregressive", max_new_tokens=4).token_ids
    except pardec.UsageError as error:
        return str(error)

if __name__ == "__main__":
    model = pardec.load(sys.argv[1])
    expected = decode(model)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(decode, [model]) == [expected]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.map(decode, [model]))
"""


def test_a_forked_process_is_sent_to_spawn_where_the_model_works(chat_folder, tmp_path):
    (tmp_path / "pools.py").write_text(POOLS)
    done = subprocess.run([sys.executable, tmp_path / "pools.py", chat_folder], capture_output=True, timeout=120)
    assert b'get_context("spawn")' in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("spec", "limit"),
    [
        ("speculative:depth=32,beam=32,branches=16,nodes=256,min_score=0", 4096),
        ("self_speculative:depth=32,beam=32,branches=16", 4096),
        (f"jacobi:recycled={HUGE}", 256),
        (f"lookahead:window={HUGE},ngram={HUGE}", 256),
    ],
)
def test_a_product_of_options_is_refused_before_anything_is_read(chat_folder, tmp_path, spec, limit):
    folder = shutil.copytree(chat_folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(pardec.UsageError, match=f"within {limit}"):
        pardec.load(folder, draft=folder, lazy=True).generate("a", spec)


def test_huge_counts_are_refused_or_do_not_overflow():
    with pytest.raises(pardec.UsageError, match="at most"):
        counting_model().generate([1], f"lookup:verifier=top_k:{HUGE + 1}")
    model = tiny_masked("diffusion")
    huge, whole = (model.generate([1], f"daedal:initial={n},growth={n}", max_new_tokens=8) for n in (HUGE, 8))
    assert huge.token_ids == whole.token_ids


def test_a_fault_of_pardecs_own_keeps_its_traceback(chat_folder):
    broken = "import runpy, pardec; pardec.Jacobi.propose = lambda *_: None; "
    broken += "runpy.run_module('pardec.decode', run_name='__main__')"
    arguments = ["--model", chat_folder, "--prompt=a", "--strategy=jacobi"]
    done = subprocess.run([sys.executable, "-c", broken, *arguments], capture_output=True, text=True)
    assert "Traceback" in done.stderr and "jacobi.propose must return" in done.stderr


def test_a_corpus_may_have_a_plus_in_its_name(chat_folder, tmp_path):
    (corpus := tmp_path / "lookup+recycling.txt").write_text("a b c\n")
    flags = ["--model", chat_folder, "--prompt=a", "--max_new_tokens=2"]
    assert run("decode", *flags, f"--strategy=lookup:corpus={corpus}").returncode == 0
