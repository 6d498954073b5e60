"""pardec keeps its own programs on disk, and leaves the user's programs and JAX's config alone."""

import os
import subprocess
import sys

import pytest

from pardec.kernels.cpu import build
from pardec.system.folders import cache_folder

PRELUDE = """
import sys
import jax
import pardec
from pardec.runtime.programs import Engine
from pardec.system import folders

folders.MIN_COMPILE_SECONDS = 0  # so that no test depends on the processor's speed
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def decode(strategy="autoregressive"):
    return pardec.load(sys.argv[1]).generate("Hi", strategy, max_new_tokens=2).token_ids

def say_what_is_traced():
    trace = Engine.trace
    Engine.trace = lambda *arguments, **options: print("traced") or trace(*arguments, **options)

def users_program(x):
    return x + 1
"""


@pytest.fixture
def python(chat_folder, tmp_path):
    """Runs a script in a fresh process, where only the kernels are cached."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(cache_folder("kernels"))
    environment = os.environ | {"PARDEC_CACHE": str(tmp_path / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)

    def run(script):
        command = [sys.executable, "-c", PRELUDE + script, chat_folder]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def programs(folder, pattern):
    return {path.name.partition("-")[0] for path in folder.glob(pattern)}


def test_only_pardecs_programs_are_kept_and_a_second_process_reads_them(python, tmp_path):
    script = """
say_what_is_traced()
before = dict(jax.config.values)
jax.jit(users_program)(1)
decode()
jax.jit(users_program)(1.0)
assert jax.config.values == before
"""
    assert "traced" in python(script)
    kept = programs(tmp_path, "cache/xla-*/*")
    assert kept and "jit_users_program" not in kept
    assert "traced" not in python(script)


def test_a_kept_programs_result_can_enter_a_loop_that_is_traced_later(python):
    script = """
from pardec.runtime.executables import kept
x = jax.numpy.zeros(3)
kept("increment", (x,), lambda: jax.jit(users_program).lower(x))
loaded = kept("increment", (x,), lower=None)
print(jax.jit(lambda start: jax.lax.while_loop(lambda y: y[0] < 2, lambda _: x + 2, start))(loaded(x)))
"""
    assert python(script) == "[2. 2. 2.]\n"


def test_a_kept_program_never_stands_in_for_other_code(python):
    python("""
import jax.numpy as jnp
from pardec.core import sampling

usual = decode("jacobi")
sampling.argmax = lambda logits: jnp.int32(7)
assert decode("jacobi") == [7, 7] != usual
""")
    plugin = """
class Constant(pardec.Processor):
    def apply(self, state, logits, row, position):
        return logits.at[{0}].set(1e9)

model = pardec.load(sys.argv[1])
assert model.generate("Hi", "autoregressive", max_new_tokens=1, processors=[Constant()]).token_ids == [{0}]
"""
    python(plugin.format(5) + plugin.format(6))


def test_a_folder_that_the_user_chooses_later_takes_all_programs(python, tmp_path):
    python("""
decode()
jax.config.update("jax_compilation_cache_dir", "mine")
decode("jacobi")
jax.jit(users_program)(1)
assert jax.config.values["jax_compilation_cache_dir"] == "mine"
""")
    assert programs(tmp_path, "mine/*") >= {"jit_users_program", "jit_program"}


def test_training_and_checking_keep_their_programs_and_restore_the_config(python, tmp_path):
    python("""
from pardec.training.config import read_config

before = dict(jax.config.values)
pardec.check_strategy("autoregressive", pardec.load(sys.argv[1]), only=["token_limits"])
small = {"examples": "12", "held_out": "4", "steps": "1", "max_new_tokens": "4", "model": sys.argv[1]}
pardec.training.train(read_config("medusa:quick", small), "run")
jax.jit(users_program)(1)
assert {name: jax.config.values[name] for name in before} == before
""")
    kept = programs(tmp_path, "cache/xla-*/*")
    assert any("update" in name for name in kept) and "jit_users_program" not in kept


def test_a_program_that_was_cut_off_is_replaced_and_a_cache_that_cannot_be_written_is_read(python, tmp_path):
    both = "decode()\npardec.load(sys.argv[1], kernels='xla').generate('Hi', 'autoregressive', max_new_tokens=1)"
    listening = "jax.monitoring.register_event_listener(lambda event, **_: print(event))\nsay_what_is_traced()\n"
    python(both)
    for path in tmp_path.glob("cache/xla-*/*"):
        path.write_bytes(path.read_bytes()[:100])
    python(both)
    read_only = "import os\nos.access = lambda path, mode, **_: mode != os.W_OK\n"  # for root, no mode would do
    events = python(f"{read_only}{listening}{both}")
    assert "cache_hits" in events and "cache_misses" not in events and events.count("traced") == 3  # those for XLA


def test_a_kernel_library_that_was_cut_off_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("PARDEC_CACHE", str(tmp_path))
    (tmp_path / "built").write_bytes(b"machine code")
    kept = build._keep("name", tmp_path / "built")
    assert build._kept("name") == kept != tmp_path / "built"
    kept.write_bytes(b"machine")
    assert build._kept("name") is None and not kept.exists()
