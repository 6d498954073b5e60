import os

import pytest
from checkpoints import save_chat_model, save_modernbert

from pardec.system.folders import compilation_cache

# Test processes already fill the cores; two threads still exercise the pool.
os.environ.setdefault("PARDEC_THREADS", "2")
os.environ.setdefault("PJRT_NPROC", "2")  # with one thread, as on one core, the TPU interpreter deadlocks
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    """The tests' own programs go to pardec's cache too, so that processes share them."""
    with compilation_cache():
        yield


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny Llama with a byte-level tokenizer and a chat template."""
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Tiny models in folders that are named like the manual's Hub models. A folder comes before the Hub."""
    folder = tmp_path_factory.mktemp("stand_ins")
    chat = save_chat_model(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct", context=2048, pad_token="<pad>")
    for name in ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "openai-community/gpt2"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(chat)
    save_modernbert(folder / "answerdotai" / "ModernBERT-base", max_position_embeddings=64)
    return list(folder.iterdir())


@pytest.fixture
def home(stand_ins, tmp_path):
    """A working directory in which the manual's models need no download."""
    for owner in stand_ins:
        (tmp_path / owner.name).symlink_to(owner)
    return tmp_path
