"""The flags that `decode` and `bench` share: prompts, sampling and output."""

import dataclasses

from absl import flags

from pardec.cli.command import comma_separated
from pardec.core.options import parse_option
from pardec.errors import LARGEST_COUNT
from pardec.runtime.prefixes import DEFAULT_MEGABYTES
from pardec.runtime.settings import DEFAULT_NEW_TOKENS, Settings
from pardec.text.chat_format import SHIPPED
from pardec.text.prompts.files import FORMATS
from pardec.text.prompts.made_up import SETS
from pardec.text.prompts.public import PUBLIC_SETS

FLAGS = flags.FLAGS

flags.DEFINE_string("prompt", None, "The text of one prompt.")
flags.DEFINE_string(
    "prompts",
    None,
    "A file of prompts: text (one a line), JSON Lines, JSON, CSV, Parquet or .xlsx. "
    f"Or a data set: a Hub id, a folder, or one of {', '.join([*PUBLIC_SETS, *SETS])}.",
)
flags.DEFINE_string(
    "field", None, "The column, field or dotted path that holds a record's prompt. Several, with commas, are joined."
)
flags.DEFINE_enum("format", None, FORMATS, "The format of --prompts, if its extension does not say.")
flags.DEFINE_string("encoding", None, "The encoding of --prompts or standard input, if it is not Unicode.")
flags.DEFINE_string("delimiter", None, "The delimiter of a CSV file, if its header does not show it.")
flags.DEFINE_integer(
    "header",
    None,
    "The line number of a table's header, if a title looks like one.",
    lower_bound=1,
    upper_bound=LARGEST_COUNT,
)
flags.DEFINE_bool("quotes", None, "Whether quotes in a CSV file enclose cells, or are just text.")
flags.DEFINE_string("sheet", None, "The sheet of a workbook, if several hold prompts.")
flags.DEFINE_string("subset", None, "The configuration of a data set that has several.")
flags.DEFINE_string("split", None, "The split of a data set. By default test, validation, or the only one.")
flags.DEFINE_string("data_files", None, "A pattern for the files of a data set to read, in place of a split.")

flags.DEFINE_string("audio", None, "A sound file for Whisper, in any format. It goes with each prompt that has none.")
flags.DEFINE_string("language", None, "The language of the sound, such as en or german. By default Whisper detects it.")
flags.DEFINE_string("task", None, "Whisper's task: transcribe, or translate into English.")
flags.DEFINE_multi_string("image", None, "An image file for SmolVLM. It goes with each prompt that has none.")
flags.DEFINE_integer("image_size", None, "Scale each image's longer side to this many pixels; 512 gives a single tile.")
flags.DEFINE_bool("truncate", False, "Cut a source text that is longer than the encoder's context.")
flags.DEFINE_bool(
    "checkpoint_rules", True, "Follow an encoder-decoder's forced and suppressed tokens and length rules."
)

flags.DEFINE_bool("raw", False, "Leave out the chat template.")
flags.DEFINE_string("system", None, "A system prompt, for the prompts that have none.")
flags.DEFINE_string(
    "chat_template", None, f"A Jinja file in place of the model's own chat template, or {' or '.join(SHIPPED)}."
)
flags.DEFINE_string(
    "template_kwargs", None, 'JSON with variables for the chat template, such as {"enable_thinking": false}.'
)
flags.DEFINE_integer(
    "max_new_tokens",
    None,
    "The most tokens to generate. "
    f"By default {DEFAULT_NEW_TOKENS} or an encoder-decoder's own limit, as far as they fit.",
)
flags.DEFINE_bool("fit_context", False, "Cut --max_new_tokens to the room that each prompt leaves in the context.")
flags.DEFINE_float("temperature", Settings.temperature, "The sampling temperature; 0 is greedy.")
flags.DEFINE_integer("top_k", Settings.top_k, "Sample among this many likeliest tokens; 0 is off.")
flags.DEFINE_float("top_p", Settings.top_p, "Sample among the likeliest tokens that make up this probability.")
flags.DEFINE_float("min_p", Settings.min_p, "Sample among tokens at least this likely, relative to the likeliest.")
flags.DEFINE_float(
    "repetition_penalty",
    Settings.repetition_penalty,
    "Above 1, this discourages the tokens of the prompt and the output so far.",
)
flags.DEFINE_float("presence_penalty", 0.0, "Subtract this from the logit of each token in the output so far.")
flags.DEFINE_float(
    "frequency_penalty", 0.0, "Subtract this from a token's logit once for each time that it is in the output so far."
)
flags.DEFINE_multi_string("banned_tokens", [], "Token ids that are never generated, with commas between them.")
flags.DEFINE_integer("min_new_tokens", 0, "Forbid end tokens among this many first tokens.")
flags.DEFINE_bool("ignore_eos", False, "Forbid end tokens altogether, so that only the limit or --stop ends an output.")
flags.DEFINE_multi_string("processors", [], "A logit processor that a --plugin defines, as NAME[:key=value,...].")
flags.DEFINE_string("regex", None, "A regular expression that the whole output matches.")
flags.DEFINE_string("json_schema", None, "A JSON schema that the output follows, as a file or as text.")
flags.DEFINE_integer(
    "seed", Settings.seed, "The seed for sampling. With a prompt's index, it decides that prompt's samples."
)
flags.DEFINE_multi_string("stop", [], "Stop at this text and leave it out.")
flags.DEFINE_string("template", None, "For unmasking: the answer as text, with the mask token for each missing token.")
flags.DEFINE_integer(
    "batch_size", 1, "The number of prompts that are decoded together.", lower_bound=1, upper_bound=LARGEST_COUNT
)
flags.DEFINE_integer(
    "prefix_cache",
    None,
    "Megabytes for the KV cache of earlier texts, whose prefixes are not prefilled again. "
    f"By default {DEFAULT_MEGABYTES} on the CPU kernels and 0 elsewhere. A benchmark keeps none.",
)

flags.DEFINE_string("output", None, "Write one JSON object per output to this file.")
flags.DEFINE_string("trace", None, "Write an HTML page that shows each pass, for the first prompts.")
flags.DEFINE_bool("logprobs", False, "Add each token's log-probability to the records.")


def settings() -> Settings:
    values = {field.name: FLAGS[field.name].value for field in dataclasses.fields(Settings)}
    banned = comma_separated(FLAGS.banned_tokens)
    values["banned_tokens"] = [parse_option("Each of banned_tokens", text, int) for text in banned]
    return Settings.of(values)
