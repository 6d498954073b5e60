"""What a checkpoint's `generation_config.json` asks for. Only its end tokens apply, so the rest is named."""

from collections.abc import Mapping
from typing import Any

# transformers' fields, with the values at which they change nothing, besides null.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("top_k", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("do_sample", "early_stopping", "remove_invalid_values", "token_healing"), False),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "stop_strings"), None),
    "max_length": 20,
}
# These are about bookkeeping or speed.
HARMLESS = ("_", "output_", "return_", "cache_", "assistant_", "num_assistant_", "prompt_lookup_", "compile_")
KNOWN = (
    *("eos_token_id", "bos_token_id", "pad_token_id", "mask_token_id", "transformers_version", "use_cache"),
    *("target_lookbehind", "renormalize_logits", "low_memory", "disable_compile", "is_assistant", "trust_remote_code"),
)


def unapplied(generation_config: Mapping[str, Any] | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that would change the output. Older checkpoints keep them in `config.json`."""
    fields = generation_config or {name: config[name] for name in NEUTRAL if name in config}
    return {
        name: value
        for name, value in fields.items()
        if value not in (None, [], NEUTRAL.get(name)) and name not in KNOWN and not name.startswith(HARMLESS)
    }
