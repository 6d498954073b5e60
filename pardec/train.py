"""Trains a draft head or tunes a model. Running the command again resumes.

python -m pardec.train --config hydra --workdir runs/hydra
python -m pardec.train --config eagle:quick --config.steps=100 --config.options.rollout=3
"""

import functools
import shlex
import sys
from pathlib import Path

import jax
from absl import flags

from pardec.cli import host_flags
from pardec.cli.allocator import keep_freed_memory
from pardec.cli.command import run_command, spare_torch
from pardec.cli.plugins import load_plugins
from pardec.cli.terminal import tell, write
from pardec.errors import UsageError
from pardec.kernels import DTYPE_NAMES, KERNEL_NAMES
from pardec.models.workdir import read_run
from pardec.runtime.catalogue import describe_options, options_of
from pardec.training.config import TrainingKeys, read_config
from pardec.training.objectives.registry import OBJECTIVES
from pardec.training.trainer import train

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(host_flags)
flags.DEFINE_string(
    "config",
    None,
    "The config: a FILE or a shipped NAME, optionally with :quick or :accelerator. --config.key=value changes a key.",
)
SHORT = ("model", "revision", "system", "chat_template", "template_kwargs")
for key in SHORT:
    flags.DEFINE_string(key, None, f"Short for --config.{key}.")
flags.DEFINE_string("workdir", None, "The folder where the run is kept. By default runs/NAME.")
flags.DEFINE_multi_string("plugin", [], "A Python file whose objectives and strategies become available by name.")
flags.DEFINE_string(
    "mesh", None, "The device mesh: data=N,model=M splits the batch over N devices, and a tuned model over M."
)
flags.DEFINE_enum(
    "dtype",
    "auto",
    [name for name in DTYPE_NAMES if name != "float16"],
    "The type of the matrix products. The trained parameters stay float32.",
)
flags.DEFINE_enum(
    "kernels",
    "auto",
    KERNEL_NAMES,
    "The kernels for preparing data, tuning and evaluating. A head always trains on XLA.",
)
flags.DEFINE_bool("list", False, "Show every key of a config and of each objective, and exit.")
flags.DEFINE_bool("eager", False, "Run uncompiled, so that print and a debugger work inside an objective. Slow.")


def take_overrides(arguments: list[str]) -> dict[str, str]:
    """Removes `--config.key=value` and `--config.key value`, which absl would not know."""
    overrides = {}
    while found := [index for index, word in enumerate(arguments) if word.startswith("--config.")]:
        key, equals, text = arguments.pop(found[0]).removeprefix("--config.").partition("=")
        is_apart = not equals and not (arguments[found[0] :] or ["--"])[0].startswith("--")
        overrides[key] = arguments.pop(found[0]) if is_apart else text if equals else "true"
    return overrides


@host_flags.joined()
def main(overrides: dict[str, str]) -> None:
    load_plugins(FLAGS.plugin)
    if FLAGS.list:
        objectives = {f"--config.options.KEY of {name}": cls for name, cls in OBJECTIVES.items()}
        sections = {"--config.KEY": TrainingKeys} | objectives
        write("\n".join(f"{title}\n{describe_options(options_of(cls))}" for title, cls in sections.items()), sys.stdout)
        return
    if FLAGS.config is None:
        raise UsageError(f"There is nothing to train. Give --config FILE, or one of {', '.join(OBJECTIVES)}.")
    short = {key: str(FLAGS[key].value) for key in SHORT if FLAGS[key].value is not None}
    for key in short.keys() & overrides.keys():
        raise UsageError(f"--{key} is short for --config.{key}. Give one of them.")
    config = read_config(FLAGS.config, overrides | short)
    run_name = Path(FLAGS.config.replace(".py:", ":")).name.removesuffix(".py").replace(":", "-")
    workdir = FLAGS.workdir or str(Path("runs", run_name))
    spare_torch()
    with jax.disable_jit(FLAGS.eager):
        held_out = train(config, workdir, kernels=FLAGS.kernels, dtype=FLAGS.dtype, mesh=FLAGS.mesh)
    for name, value in held_out.items():
        if value is not None:
            write(f"{name:18}{value:.4g}\n" if isinstance(value, float) else f"{name:18}{value}\n", sys.stdout)
    run = read_run(Path(workdir).expanduser()) or {}
    options = ["--strategy", run["strategy"], "--draft" if run["has_head"] or run.get("target") else "--model", workdir]
    options += [f"--{key}={config[key]}" for key in SHORT[2:] if config[key] is not None]
    options += [f"--plugin={file}" for file in FLAGS.plugin]
    tell(f"Try: python -m pardec.decode {shlex.join(options)} --prompt ...")


if __name__ == "__main__":
    keep_freed_memory()
    run_command(functools.partial(main, take_overrides(sys.argv)))
