"""Writes a trained head for another engine.

python -m pardec.export --draft runs/eagle --to sglang --out eagle-for-sglang
"""

import typing

from absl import flags
from safetensors.numpy import save

from pardec.cli.command import run_command
from pardec.errors import UsageError
from pardec.models.checkpoint import Checkpoint
from pardec.models.heads.files import base_of, holds_head, read_head, revision_of
from pardec.models.heads.published.export import Layout, exported
from pardec.models.hub import WEIGHTS
from pardec.models.workdir import read_run
from pardec.system.storage import local_folder, write_whole, writing

FLAGS = flags.FLAGS
flags.DEFINE_string("draft", None, "The workdir of an eagle or dflash head.")
flags.DEFINE_enum("to", None, typing.get_args(Layout), "The layout to write: SGLang's, or that of vLLM's speculators.")
flags.DEFINE_string("out", None, "A new or empty folder, for config.json and model.safetensors.")
flags.DEFINE_string("model", None, "The head's base model, if it is no longer where training found it.")


def main() -> None:
    if missing := [name for name in ("draft", "to", "out") if not FLAGS[name].value]:
        raise UsageError(f"--{missing[0]} is missing. Write --draft WORKDIR --to sglang|speculators --out DIR.")
    workdir = local_folder(FLAGS.draft)
    if read_run(workdir) is None or not holds_head(workdir):
        raise UsageError(f"{FLAGS.draft} is not the workdir of a head. Name one that pardec.train has written.")
    out = local_folder(FLAGS.out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{FLAGS.out} is not an empty folder. Name a new one with --out.")
    base = Checkpoint(FLAGS.model) if FLAGS.model else Checkpoint(base_of(workdir), revision_of(workdir))
    result = exported(read_head(workdir, base), base, FLAGS.to)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out / WEIGHTS, save(result.tensors, {"format": "pt"}))
        write_whole(out / "config.json", result.config_json())
    print(f"Wrote {out}, a draft for {base.files.name}.")


if __name__ == "__main__":
    run_command(main)
