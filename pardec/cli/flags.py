"""The flags that choose a model, its prompts and its sampling."""

import dataclasses
from pathlib import Path

from absl import flags

from pardec.cli.command import torch_hidden
from pardec.generation import DEFAULT_MODEL, LanguageModel, load
from pardec.kernels import KERNEL_NAMES
from pardec.settings import DEFAULT_NEW_TOKENS, Settings
from pardec.text.prompts.files import FORMATS, PromptFile

FLAGS = flags.FLAGS
FILE_OPTIONS = ("field", "format", "encoding", "delimiter")

flags.DEFINE_string("model", DEFAULT_MODEL, "A Hub id, or a folder in transformers' layout.")
flags.DEFINE_enum("kernels", "auto", KERNEL_NAMES, "The C++ kernels for this processor, or plain XLA.")

flags.DEFINE_string("prompt", None, "One prompt.")
flags.DEFINE_string("prompts", None, "A file of prompts: text (one a line), JSON Lines, JSON, CSV or Parquet.")
flags.DEFINE_string("field", None, "The field or column of --prompts that holds the prompt.")
flags.DEFINE_enum("format", None, FORMATS, "The format of --prompts, if its extension does not say.")
flags.DEFINE_string("encoding", None, "The encoding of --prompts or standard input, if it is not Unicode.")
flags.DEFINE_string("delimiter", None, "The delimiter of a CSV file, if its header does not show it.")

flags.DEFINE_bool("raw", False, "Leave out the chat template.")
flags.DEFINE_integer("max_new_tokens", None, f"By default {DEFAULT_NEW_TOKENS}, or as many as fit into the context.")
flags.DEFINE_float("temperature", Settings.temperature, "0 is greedy.")
flags.DEFINE_integer("top_k", Settings.top_k, "Sample among this many likeliest tokens; 0 is off.")
flags.DEFINE_float("top_p", Settings.top_p, "Sample among the likeliest tokens that make up this probability.")
flags.DEFINE_float("min_p", Settings.min_p, "Sample among tokens at least this likely, relative to the likeliest.")
flags.DEFINE_float(
    "repetition_penalty", Settings.repetition_penalty, "Above 1, discourages tokens already in the text."
)
flags.DEFINE_integer("seed", Settings.seed, "With a prompt's index, decides its samples.")
flags.DEFINE_multi_string("stop", [], "Stop at this text and leave it out.")


def settings() -> Settings:
    return Settings.of({field.name: FLAGS[field.name].value for field in dataclasses.fields(Settings)})


def prompt_file(path: Path) -> PromptFile:
    return PromptFile(path, **{name: FLAGS[name].value for name in FILE_OPTIONS})


def open_model() -> LanguageModel:
    """With its tokenizer, but not yet its weights."""
    with torch_hidden():
        return load(FLAGS.model, kernels=FLAGS.kernels, lazy=True)
