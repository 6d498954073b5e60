"""The built packages are whole, and each way to install gives a pardec that works outside the checkout."""

import email
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest

import pardec

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv")


def call(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PARDEC_CACHE"] = str(folder / "cache")  # so that the kernels are built from the installed sources
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "pardec", folder / "pardec", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    """It is built from the source package, so what that lacks is missing here too."""
    call(*UV, "build", "--no-build-isolation", "--python", sys.executable, folder=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        yield wheel


def test_the_wheel_has_its_metadata(wheel):
    metadata = email.message_from_bytes(wheel.read(f"pardec-{pardec.__version__}.dist-info/METADATA"))
    assert metadata.get_all("Provides-Extra") == ["cuda", "cuda13", "lm-eval", "serve", "tpu", "test"]
    assert {"jax>=0.7.2", 'jax[tpu]; extra == "tpu"'} <= set(metadata.get_all("Requires-Dist"))
    assert metadata["License-File"] == "LICENSE"


def test_the_wheel_holds_every_file(source, wheel):
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (path for path in source.glob("pardec/**/*") if path.is_file() and path.suffix != ".pyc")
    assert packed == {str(path.relative_to(source)) for path in files}


def repository(source, folder):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    copy = shutil.copytree(source, folder / "repository", ignore=shutil.ignore_patterns("dist", "*.egg-info"))
    for words in (("init",), ("add", "."), ("commit", "-m", "All")):
        call(*git, *words, folder=copy)
    return copy


@pytest.mark.parametrize("form", ["url", "archive"])
def test_a_notebook_installs_from_a_git_url_or_an_upload(form, source, tmp_path, monkeypatch):
    """The first cell runs where pardec seems to be missing, and pip writes to a folder of its own."""
    copy = repository(source, tmp_path)
    if form == "url":
        monkeypatch.setenv("PARDEC_SOURCE", copy.as_uri())
    else:
        call("git", "archive", "--prefix=pardec-main/", "-o", tmp_path / "pardec-main.zip", "HEAD", folder=copy)
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "site"))
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # which pip reads as --no-build-isolation
    notebook = nbformat.read(ROOT / "notebooks" / "1_tour.ipynb", 4)
    hiding = nbformat.v4.new_code_cell("import importlib.metadata; importlib.metadata.distributions = lambda: []")
    notebook.cells = [hiding, notebook.cells[1]]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert (tmp_path / "site" / "pardec" / "decode.py").exists(), notebook.cells[1].outputs


@pytest.mark.full
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("form", ["whl", "tar.gz", "git"])
def test_a_clean_environment_decodes_and_trains(form, installer, source, chat_folder, tmp_path):
    if form == "git":
        package = f"git+{repository(source, tmp_path).as_uri()}"
    else:
        call(*UV, "build", "--out-dir", tmp_path, source, folder=tmp_path)
        package = next(tmp_path.glob(f"*.{form}"))
    call(sys.executable, "-m", "venv", "clean", folder=tmp_path)
    python = tmp_path / "clean" / "bin" / "python"
    if installer == "pip":
        call(python, "-m", "pip", "install", "--no-compile", package, folder=tmp_path)
    else:
        call(*UV, "pip", "install", "--python", python, package, folder=tmp_path)
    assert "torch" not in call(python, "-m", "pip", "freeze", "--exclude=pardec", folder=tmp_path)

    small = ("--config.examples=12", "--config.held_out=4", "--config.steps=2")
    call(
        python, "-m", "pardec.train", "--config=medusa:quick", f"--config.model={chat_folder}", *small, folder=tmp_path
    )
    call(python, "-m", "pardec.train", "--config=next_token", *small, folder=tmp_path)
    decode = ("--draft=runs/medusa-quick", "--strategy=medusa", "--prompt=Hi", "--output=out.jsonl", "--trace=t.html")
    call(python, "-m", "pardec.decode", *decode, folder=tmp_path)
    record = json.loads((tmp_path / "out.jsonl").read_text())
    assert record["kernels"] != "xla" and record["token_ids"]
    shutil.rmtree(tmp_path / "clean")
