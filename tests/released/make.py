"""Writes the files beside it. Run it with the release that they are to pin on PYTHONPATH; today that is 5da4b1f."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent.absolute()
sys.path.insert(0, str(HERE.parent))

import pinned  # noqa: E402

from pardec import training  # noqa: E402
from pardec.training.workdir import Workdir  # noqa: E402

WORDS = ["<end>", *(f"w{number}" for number in range(1, 23)), "<mask>"]


def write_model(folder, layers):
    """The next token depends on the last one enough for drafts to hit. A shallower model shares the first layers."""
    rng = np.random.default_rng(0)
    tensors = {
        "model.embed_tokens.weight": 1.5 * rng.normal(size=(24, 16)),
        "model.norm.weight": np.ones(16),
        "lm_head.weight": 0.75 * rng.normal(size=(24, 16)),
    }
    tensors["lm_head.weight"][23] = 0  # so that no answer has the mask
    shapes = {"self_attn.q": (16, 16), "self_attn.k": (8, 16), "self_attn.v": (8, 16), "self_attn.o": (16, 16)}
    shapes |= {"mlp.gate": (24, 16), "mlp.up": (24, 16), "mlp.down": (16, 24)}
    for layer in range(layers):
        for name, shape in shapes.items():
            tensors[f"model.layers.{layer}.{name}_proj.weight"] = 0.8 * rng.normal(size=shape) / shape[1] ** 0.5
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = 1 + 0.1 * rng.normal(size=16)
    config = {"model_type": "llama", "vocab_size": 24, "hidden_size": 16, "intermediate_size": 24, "eos_token_id": 0}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": WORDS[token], "special": True, **flags} for token in (0, 23)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {word: id for id, word in enumerate(WORDS)}},
    }
    folder.mkdir()
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def write_workdir(name):
    """For a run that is also kept half way, as it stood after that checkpoint."""
    config = pinned.config(name)
    save = Workdir.save

    def save_and_copy(workdir, step, state):
        save(workdir, step, state)
        if step < config.steps:
            shutil.copytree(name, f"{name}_half")

    Workdir.save = save_and_copy
    training.train(config, name)
    Workdir.save = save
    shutil.rmtree(f"{name}/checkpoints")
    for folder in Path().glob(f"{name}*"):
        (folder / "curves.png").unlink(missing_ok=True)
        for path in (folder / "training.json", *folder.glob("checkpoints/*/commit_success.txt")):
            path.write_text(path.read_text().replace(f"{os.getcwd()}/", ""))
    head = Path(name, "head.safetensors")
    if head.exists():  # with as many blanks, since a header states its length
        head.write_bytes(head.read_bytes().replace(f"{os.getcwd()}/".encode(), b" " * (len(os.getcwd()) + 1)))


def run(command, *flags):
    subprocess.run([sys.executable, "-m", f"pardec.{command}", *pinned.FLAGS, *flags], check=True)


def write_all():
    write_model(Path("model"), layers=4)
    write_model(Path("draft"), layers=1)
    rng = np.random.default_rng(1)
    prompts = [" ".join(rng.choice(WORDS[1:-1], size)) for size in rng.integers(2, 9, 16)]
    Path("prompts.txt").write_text("".join(f"{prompt}\n" for prompt in prompts))
    pinned.write_masked_models()
    for name in pinned.RUNS:
        write_workdir(name)
    run("decode", "--strategy=lookup+recycling", "--output=records.jsonl", "--save_table=table.safetensors")
    run("bench", *pinned.BENCH_FLAGS)
    for path in [*Path("bench").glob("*.png"), *Path("bench").glob("*.pdf")]:
        path.unlink()
    lines = [f"{json.dumps(case)}: {json.dumps(pinned.decode(case))}" for case in pinned.CASES]
    Path("outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_all()
        shutil.copytree(scratch, HERE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("prepared", "masked_*"))
