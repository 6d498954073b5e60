"""The manual follows the code, and its examples run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from PIL import Image
from source_checkpoints import picture, tune, write_wave

import pardec
import pardec.training
from pardec.runtime.catalogue import catalogue, options_of
from pardec.runtime.registry import BUILT_IN
from pardec.system.folders import cache_folder
from pardec.training.objectives.registry import OBJECTIVES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)
# Appended to each command, where they override the example's own.
QUICK = {
    "decode": "--max_new_tokens=6",
    "bench": "--max_new_tokens=6 --limit=4 --turns=1",
    "check": "--only=greedy_tokens",
    "train": "--config.examples=12 --config.held_out=4 --config.steps=2 --config.max_new_tokens=6",
}


def blocks(page):
    """Without the files of examples/, which the commands beside them load."""
    text = re.sub(r"<!-- generated.*?<!-- end -->", "", page.read_text(), flags=re.DOTALL)
    return re.findall(r"```(bash|python)\n(.*?)```", text, re.DOTALL)


def quickly(script, runs_benchmarks):
    def shorten(found):
        takes_limit = not (found[2] == "decode" and "[MASK]" in found[1])  # an encoder fills all masks
        if found[2] == "bench" and not runs_benchmarks:
            return f"{found[1]} --only_check_args"
        return f"{found[1]} {QUICK[found[2]] * takes_limit}"

    script = re.sub(r"  # .*", "", script.replace("\\\n", ""))
    return re.sub(r"(python -m pardec\.(\w+).*)", shorten, script)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
@pytest.mark.parametrize("form", ["quick", pytest.param("whole", marks=pytest.mark.full)])
def test_the_examples_run(page, form, home):
    """A benchmark compiles for half a minute, so the quick form runs the README's and parses the others' flags."""
    (home / "examples").symlink_to(ROOT / "examples")
    (home / "cache" / "prompts").mkdir(parents=True)  # the public sets seem fetched; programs are shared as usual
    (home / "cache" / "kernels").symlink_to(cache_folder("kernels"))
    questions = [f"What is {number} + 2?" for number in range(12)]
    lines = "".join(f"{json.dumps({'question': text, 'answer': '#### 4'})}\n" for text in questions)
    (home / "openai" / "gsm8k").mkdir()
    (home / "openai/gsm8k/README.md").write_text("---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n")
    for name in (
        "cache/prompts/gsm8k.jsonl",
        "cache/prompts/spec_bench.jsonl",
        "earlier.jsonl",
        "openai/gsm8k/train.jsonl",
    ):
        (home / name).write_text(lines)
    for name in ("questions.csv", "questions.txt", "letter.txt"):
        (home / name).write_text("\n".join(["question", *questions[:4]]))
    write_wave(home / "talk.wav", tune(1.5))
    Image.fromarray(picture()).save(home / "chart.png")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(home / "datasets")}
    environment["PARDEC_CACHE"] = str(home / "cache")
    environment["JAX_COMPILATION_CACHE_DIR"] = jax.config.values["jax_compilation_cache_dir"]
    for language, text in blocks(page):
        script = quickly(text, runs_benchmarks=form == "whole" or page.stem == "README")
        command = ["bash", "-exc", script] if language == "bash" else [sys.executable, "-c", text]
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-3000:]


def test_the_generated_parts_are_current():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/update_manual.py", "--check"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_strategy_objective_and_public_name_is_described():
    built_in = [entry for entry in catalogue() if entry.name in BUILT_IN]
    assert [entry.name for entry in built_in if entry.options and f"strategy {entry.name} -->" not in MANUAL] == []
    shipped = {name: cls for name, cls in OBJECTIVES.items() if cls.__module__.startswith("pardec.")}
    assert [name for name, cls in shipped.items() if options_of(cls) and f"objective {name} -->" not in MANUAL] == []
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \|.*\|.*\| (\w+)[^|]*\|$", PAGES[0].read_text().partition("## Strat")[2]))
    assert rows == {entry.name: entry.guarantee for entry in built_in}
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    described = {*re.findall(r"(?m)^## `([\w.]+)`", reference), *re.findall(r"`(\w+)` (?:is|names) ", reference)}
    assert {*pardec.__all__, *(f"training.{name}" for name in pardec.training.__all__)} <= described


def build_site(folder, out):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", out]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_site_builds(tmp_path):
    done = build_site(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "<td><code>lazy</code></td>" in (tmp_path / "reference" / "decoding.html").read_text()


def test_broken_links_fail_the_site(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "index.md").write_text("# Home\n\n[page](missing.md), [anchor](#nowhere)")
    (tmp_path / "mkdocs.yml").write_text((ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0])
    done = build_site(tmp_path, tmp_path / "site")
    assert done.returncode and re.search(r"WARNING.*missing.md.*\nWARNING.*#nowhere", done.stderr), done.stderr


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "WORKSPACE.md"], ids=lambda page: page.stem)
def test_links_outside_the_site_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in (re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles), target


def test_the_citation_names_this_version():
    assert f"\nversion: {pardec.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_importing_defines_no_flags():
    code = (
        "import pardec.training, absl.flags as f; print([m for m in f.FLAGS.flags_by_module_dict() if 'pardec' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, "--unknown"], text=True) == "[]\n"
