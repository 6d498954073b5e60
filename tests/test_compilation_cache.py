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
from pardec.system import folders

folders.MIN_COMPILE_SECONDS = 0  # so that no test depends on the processor's speed
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def decode(strategy="autoregressive"):
    pardec.load(sys.argv[1]).generate("Hi", strategy, max_new_tokens=2)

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
jax.monitoring.register_event_listener(lambda event, **_: print(event))
before = dict(jax.config.values)
jax.jit(users_program)(1)
decode()
jax.jit(users_program)(1.0)
assert jax.config.values == before
"""
    assert "cache_misses" in python(script)
    kept = programs(tmp_path, "cache/xla-*/*")
    assert kept and "jit_users_program" not in kept
    warm = python(script)
    assert "cache_hits" in warm and "cache_misses" not in warm


def test_a_folder_that_the_user_chooses_later_takes_all_programs(python, tmp_path):
    python("""
decode()
jax.config.update("jax_compilation_cache_dir", "mine")
decode("jacobi")
jax.jit(users_program)(1)
assert jax.config.values["jax_compilation_cache_dir"] == "mine"
""")
    assert programs(tmp_path, "mine/*") >= {"jit_users_program", *programs(tmp_path, "cache/xla-*/*")}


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
    listening = "jax.monitoring.register_event_listener(lambda event, **_: print(event))\n"
    python("decode()")
    for path in tmp_path.glob("cache/xla-*/*"):
        path.write_bytes(path.read_bytes()[:100])
    python("decode()")
    read_only = "import os\nos.access = lambda path, mode, **_: mode != os.W_OK\n"  # for root, no mode would do
    events = python(f"{read_only}{listening}decode()")
    assert "cache_hits" in events and "cache_misses" not in events


def test_a_kernel_library_that_was_cut_off_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("PARDEC_CACHE", str(tmp_path))
    (tmp_path / "built").write_bytes(b"machine code")
    kept = build._keep("name", tmp_path / "built")
    assert build._kept("name") == kept != tmp_path / "built"
    kept.write_bytes(b"machine")
    assert build._kept("name") is None and not kept.exists()
