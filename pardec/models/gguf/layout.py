"""Writes a GGUF file's config, tokenizer and list of tensors into a folder in transformers' layout, once."""

import atexit
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pardec.errors import UsageError
from pardec.models.gguf.vocabulary import tokenizer_files
from pardec.system.folders import cache_folder
from pardec.system.storage import write_whole

FORMAT_VERSION = 1
TENSORS = "gguf_tensors.json"
ARCHITECTURES = ("llama", "qwen2", "qwen3")
FIELDS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")


def described(path: Path) -> Path:
    """Returns the folder, which is kept in the cache, since the `gguf` package takes seconds over a vocabulary."""
    sources = [path.resolve(), *sorted(path.parent.glob("tokenizer*.json"))]
    marks = FORMAT_VERSION, [(source, source.stat().st_size, source.stat().st_mtime_ns) for source in sources]
    if (root := cache_folder("gguf")) is None:
        root = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, root)
    folder = root / hashlib.sha256(repr(marks).encode()).hexdigest()[:16]
    if not (folder / TENSORS).is_file():
        for name, content in _files(path).items():
            write_whole(folder / name, json.dumps(content).encode())
    return folder


def _files(path: Path) -> dict[str, Any]:
    import gguf

    try:
        reader = gguf.GGUFReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (OSError, ValueError, IndexError) as error:
        raise UsageError(f"{path} is not a whole GGUF file ({error}). Download it again.") from None
    if metadata.get("split.count", 1) > 1:
        raise UsageError(f"{path} is one of several parts. Join them with `llama-gguf-split --merge`.")
    tensors = {each.name: each for each in reader.tensors}
    index = {
        name: {"type": each.tensor_type.name, "shape": each.shape[::-1].tolist(), "offset": int(each.data_offset)}
        for name, each in tensors.items()
    }
    config = _config(path, metadata, tensors)
    return {"config.json": config, **tokenizer_files(path, metadata), TENSORS: {"tensors": index}}


def _config(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")
    own = {name.removeprefix(f"{architecture}."): value for name, value in metadata.items()}
    if architecture not in ARCHITECTURES or own.get("expert_count") or "token_embd.weight" not in tensors:
        raise UsageError(
            f"{path} has the architecture {architecture!r}. From GGUF, pardec reads dense {', '.join(ARCHITECTURES)}; "
            "name the model's safetensors release, and add --quantize."
        )
    config = {field: own[key] for field, key in FIELDS.items() if key in own}
    head_size = config.setdefault("head_dim", own.get("embedding_length", 0) // own.get("attention.head_count", 1))
    rope = {"rope_type": "default", "partial_rotary_factor": own.get("rope.dimension_count", head_size) / head_size}
    if (scaling := own.get("rope.scaling.type", "linear")) != "none" and own.get("rope.scaling.factor"):
        original = own.get("rope.scaling.original_context_length", own.get("context_length"))
        rope |= {
            "rope_type": scaling,
            "factor": own["rope.scaling.factor"],
            "original_max_position_embeddings": original,
        }
    if "rope_freqs.weight" in tensors:
        rope["frequency_divisors"] = tensors["rope_freqs.weight"].data.tolist()
    pieces = metadata.get("tokenizer.ggml.tokens", [])
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [pieces.index(piece) for piece in TURN_ENDS if piece in pieces]
    return config | {
        "model_type": architecture,
        "vocab_size": int(tensors["token_embd.weight"].shape[1]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": rope,
        "eos_token_id": [token for token in dict.fromkeys(ends) if token is not None],
    }
