"""The flags of every command: the model, where and how it runs, and the user's own strategies."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
from absl import flags

from pardec.cli import host_flags
from pardec.cli.command import spare_torch
from pardec.cli.plugins import load_plugins
from pardec.cli.terminal import write
from pardec.core.contrib import contrib_names
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.kernels import DTYPE_NAMES, KERNEL_NAMES
from pardec.kernels.attention.choice import ATTENTION_NAMES
from pardec.models.draft import DRAFT_MODEL, FOREIGN_MODEL
from pardec.models.heads.stored import FoundHead
from pardec.models.hub import MODEL_FILES
from pardec.models.workdir import MODEL
from pardec.runtime.catalogue import describe
from pardec.runtime.drafts import OTHER_TOKENIZER
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.loading import DEFAULT_MODEL, load
from pardec.runtime.registry import head_drafter_of, parse_strategy, strategy_named, usual_strategy
from pardec.runtime.resources import required_drafts

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(host_flags)
flags.DEFINE_string(
    "model",
    None,
    "The target model: a Hub id, a folder, a GGUF file or a workdir. "
    f"By default the one that --draft was trained for, or {DEFAULT_MODEL}.",
)
flags.DEFINE_string("revision", None, "A branch, tag or commit of a Hub model.")
flags.DEFINE_multi_string("draft", [], "A small draft model, or a draft head: a workdir or a published one.")
flags.DEFINE_enum(
    "kernels", "auto", KERNEL_NAMES, "The kernels that run the model: C++ for this processor, or plain XLA."
)
flags.DEFINE_enum(
    "attention", "auto", ATTENTION_NAMES, "The attention kernel. On a CPU, a Pallas kernel is interpreted."
)
flags.DEFINE_enum(
    "dtype",
    "auto",
    DTYPE_NAMES,
    "The type of the KV cache and the matrix products. auto is bfloat16 on TPUs and newer GPUs, and float16 on a T4.",
)
flags.DEFINE_string(
    "mesh", None, "The device mesh: data=N,model=M splits the batch over N devices, and the weights over M."
)
flags.DEFINE_integer("quantize", None, "Quantize the model's matrices to 8 or 4 bits as they are read.")
flags.DEFINE_multi_string(
    "plugin",
    [],
    "A Python file whose strategies, verifiers, policies, processors and scorers become available by name.",
)
flags.DEFINE_bool("list", False, "Show every strategy with its options, and exit.")
flags.DEFINE_bool("eager", False, "Run uncompiled, so that print and a debugger work inside a strategy. Slow.")


def with_plugins(main: Callable[[list[str]], int | None]) -> Callable[[], int | None]:
    """Calls `main` with the names of the plugins' strategies, unless they are only to be listed."""

    def command() -> int | None:
        with host_flags.joined():
            names = load_plugins(FLAGS.plugin)
            if FLAGS.list:
                write(describe(), sys.stdout)
                return 0
            with jax.disable_jit(FLAGS.eager):
                return main(names)

    return command


def backend() -> dict[str, Any]:
    return {name: FLAGS[name].value for name in ("kernels", "attention", "dtype", "mesh")}


def open_model() -> LanguageModel:
    """Returns the model with its tokenizer. Its weights are read at first use."""
    spare_torch()
    return load(
        FLAGS.model, draft=FLAGS.draft, revision=FLAGS.revision, **backend(), quantize=FLAGS.quantize, lazy=True
    )


def files(model: LanguageModel) -> list[str]:
    """Returns the files of the model and of its drafts."""
    folders = [Path(name).expanduser() for name in (model.name, *FLAGS.draft)]
    folders += [folder / MODEL for folder in folders]
    folders += [model.checkpoint.files.folder, model.checkpoint.base.folder] if model.checkpoint else []
    single = [str(path) for path in folders if path.is_file()]
    return single + [str(path) for folder in folders for pattern in MODEL_FILES for path in folder.glob(pattern)]


def match_heads(model: LanguageModel, strategies: Iterable[Strategy]) -> None:
    """Refuses a strategy that lacks its draft, and a draft that no strategy uses."""
    unused = {kind for kind, each in model.heads.items() if not isinstance(each, FoundHead)}
    for strategy in strategies:
        model.strategy(strategy)
        unused -= {name for name in model.heads if _makes_use_of(strategy, name)}
    if unused:
        raise _unused_draft(model, min(unused))


def _unused_draft(model: LanguageModel, kind: str) -> UsageError:
    if kind == FOREIGN_MODEL:
        return UsageError(OTHER_TOKENIZER)
    usual = usual_strategy(model.masking, [kind])
    if kind in contrib_names() or _makes_use_of(parse_strategy(usual), kind):
        remedy = f"Use --strategy {kind if strategy_named(kind) else usual}"
    elif kind == DRAFT_MODEL:
        remedy = "Give it to --model"
    else:
        remedy = "Add the --plugin that defines one"
    held = "a model" if kind == DRAFT_MODEL else f"a head for {kind}"
    return UsageError(f"--draft holds {held}, and no strategy uses it. {remedy}, or leave it out.")


def _makes_use_of(strategy: Strategy, kind: str) -> bool:
    """A strategy that takes any head at hand, as `auto` does, takes only those that have a drafter."""
    is_usable = kind in (DRAFT_MODEL, *required_drafts(strategy)) or head_drafter_of(kind) is not None
    return is_usable and strategy.uses(kind)
