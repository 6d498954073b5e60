"""The rules in an encoder-decoder's generation config, as logit processors in transformers' order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pardec.core.penalties import Ban
from pardec.core.processors import Processor
from pardec.core.rules import BanAtFirst, BanSequence, ForceFirst, ForceLast, MinLength, NoRepeatNgram
from pardec.errors import LARGEST_COUNT, UsageError, check_range
from pardec.models.checkpoint import Checkpoint
from pardec.runtime.settings import Settings


def rule_fields(checkpoint: Checkpoint | None, settings: Settings) -> Mapping[str, Any]:
    """Returns the generation config if its rules apply, and otherwise nothing."""
    if checkpoint and checkpoint.masking.is_encoder_decoder and settings.checkpoint_rules:
        return checkpoint.generation
    return {}


def checkpoint_rules(fields: Mapping[str, Any], settings: Settings, end_tokens: Sequence[int]) -> list[Processor]:
    """The user's own minimum replaces the checkpoint's, and `ignore_eos` also lifts a forced end."""
    rules: list[Processor] = []
    if size := fields.get("no_repeat_ngram_size"):
        rules.append(NoRepeatNgram(size))
    banned = [word for word in fields.get("bad_words_ids", ()) if not (len(word) == 1 and word[0] in end_tokens)]
    rules += [BanSequence(_ids(word)) for word in banned]
    if not settings.min_new_tokens and fields.keys() & {"min_length", "min_new_tokens"}:
        new = fields.get("min_new_tokens", 0)
        rules.append(MinLength(np.int32(0 if new else fields["min_length"]), np.int32(new)))
    if "forced_bos_token_id" in fields:
        rules.append(ForceFirst(np.int32(fields["forced_bos_token_id"])))
    if "forced_eos_token_id" in fields and not settings.ignore_eos:
        rules.append(ForceLast(_ids(fields["forced_eos_token_id"])))
    if "suppress_tokens" in fields:
        rules.append(Ban(_ids(fields["suppress_tokens"])))
    if "begin_suppress_tokens" in fields:
        rules.append(BanAtFirst(_ids(fields["begin_suppress_tokens"])))
    return rules


def check_rules(fields: Mapping[str, Any], name: str) -> None:
    """Refuses a generation config without a start token, or with a rule that is no whole number or list of them."""
    if "decoder_start_token_id" not in fields:
        raise UsageError(f"{name} names no decoder_start_token_id. Add it to generation_config.json.")
    numbers = ("decoder_start_token_id", "forced_bos_token_id", "no_repeat_ngram_size", "max_new_tokens", "max_length")
    for field in fields.keys() & {*numbers, "min_length", "min_new_tokens"}:
        check_range(f"The {field} of {name}", fields[field], 0, LARGEST_COUNT, whole=True)
    lists = [fields.get(field, 0) for field in ("forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")]
    try:
        list(map(_ids, (*lists, *map(list, fields.get("bad_words_ids", ())))))
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"The generation config of {name} has a rule that is no list of ids. Mend it.") from None


def _ids(given: Any) -> np.ndarray:
    return np.array(given, np.int32).reshape(-1)
