"""Rebuilds the tokenizer of a GGUF file, which holds its pieces but only the name of the rule that splits a text."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pardec.errors import UsageError

CONTROL = 3
USER_DEFINED = 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITS = {
    "smollm": None,
    "llama-bpe": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen2": _WORDS.replace("DIGITS", r"\p{N}"),
}


def tokenizer_files(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the files by name. A tokenizer that cannot be rebuilt exactly must lie beside the file."""
    own = {name.removeprefix("tokenizer.").removeprefix("ggml."): value for name, value in metadata.items()}
    if "tokens" not in own:
        return {}
    pieces = own["tokens"]
    settings = {
        f"{name}_token": pieces[own[f"{name}_token_id"]] for name in ("bos", "eos") if f"{name}_token_id" in own
    }
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": own.get("chat_template")}
    if own.get("model") == "gpt2" and own.get("pre") in SPLITS:
        return {"tokenizer.json": json.loads(_byte_level(own).to_str()), "tokenizer_config.json": settings}
    if not (beside := path.with_name("tokenizer.json")).is_file():
        raise UsageError(
            f"{path} has a tokenizer of the kind {own.get('model')}/{own.get('pre')}, which pardec cannot rebuild. "
            "Put the model's tokenizer.json beside it."
        )
    try:
        return {"tokenizer.json": json.loads(beside.read_bytes()), "tokenizer_config.json": settings}
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {beside} ({error}). Download it again.") from None


def _byte_level(own: Mapping[str, Any]) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    pieces = own["tokens"]
    rule = own["pre"]
    merges = [tuple(merge.split(" ")) for merge in own.get("merges", [])]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule == "llama-bpe"))
    if rule == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    pattern = SPLITS[rule]
    split = (
        pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(individual_digits=True)
    )
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    added = (
        (piece, kind) for piece, kind in zip(pieces, own["token_type"], strict=True) if kind in (CONTROL, USER_DEFINED)
    )
    tokenizer.add_tokens([AddedToken(piece, normalized=False, special=kind == CONTROL) for piece, kind in added])
    if own.get("add_bos_token", rule == "llama-bpe"):
        start = pieces[own["bos_token_id"]], own["bos_token_id"]
        tokenizer.post_processor = processors.TemplateProcessing(single=[start[0], "$A"], special_tokens=[start])
    return tokenizer
