"""Reads the heads that a model's own makers trained: Qwen3.5's MTP layer, and Gemma 4's assistant."""

import copy
import dataclasses

import numpy as np

from pardec.models.blocks.experts import Experts
from pardec.models.checkpoint import Checkpoint
from pardec.models.families import gemma4
from pardec.models.families.family import Stored
from pardec.models.families.hybrid import GatedAttention
from pardec.models.heads.head import VOCABULARY
from pardec.models.heads.layer import attention_sizes, layer_shapes
from pardec.models.heads.published.source import Source, layer_names
from pardec.models.heads.stored import StoredHead
from pardec.models.parameters import list_parameters
from pardec.models.transformer import Transformer

JOIN = {"join": "fc", "token_norm": "pre_fc_norm_embedding", "state_norm": "pre_fc_norm_hidden"}
ASSISTANT_NAMES = {"join": "pre_projection", "next_state": "post_projection", "final_norm": "model.norm"}


def has_mtp_layer(base: Checkpoint) -> bool:
    """Fine-tunes often keep the config's field and drop the tensors, so only those count."""
    is_qwen = any(isinstance(each, GatedAttention) for each in base.config.attentions)
    return is_qwen and base.lists("mtp.fc.weight")


def read_mtp_layer(base: Checkpoint) -> StoredHead:
    """Under the prefix `mtp.` lies a model of one full-attention layer, without embedding and LM head."""
    block = next(each for each in base.config.layers if isinstance(each.mixer, GatedAttention))
    hidden_size = base.config.hidden_size
    modules = {**base.family.modules, **{ours: Stored(theirs) for ours, theirs in JOIN.items()}}
    inner = copy.copy(base)
    inner.adapter = None
    inner.family = dataclasses.replace(base.family, modules=modules, prefixes=("mtp.", "model.mtp."))
    parameters = list_parameters(Transformer(dataclasses.replace(base.config, layers=(block,))))
    shapes = {(each.module, each.tensor): each.shape for each in parameters if each.module not in ("embedding", "head")}
    shapes |= {(module, "weight"): (hidden_size,) for module in JOIN}
    shapes["join", "weight"] = (hidden_size, 2 * hidden_size)

    arrays: dict[str, np.ndarray] = {VOCABULARY: np.arange(base.config.vocab_size)}
    for (module, tensor), shape in shapes.items():
        values = inner.weights(module, tensor, shape, 0)
        arrays[f"{module}.{tensor}"] = 1 + values.astype(np.float32) if module.endswith("norm") else values
    assert isinstance(block.mixer, GatedAttention)
    sizes = {"width": hidden_size, "epsilon": base.config.norm.epsilon, "taps": (), "normed_state": True}
    if isinstance(experts := block.feed_forward, Experts):
        sizes["experts"] = (experts.num_experts, experts.per_token, experts.intermediate_size)
    return StoredHead("mtp", sizes | attention_sizes(block.mixer), arrays)


def read_assistant(source: Source) -> StoredHead:
    fields = source.fields
    base = source.base.config
    unshared = {**(fields.get("text_config") or {}), "model_type": "gemma4_text", "num_kv_shared_layers": 0}
    config = source.architecture(unshared, fields.get("backbone_hidden_size", 1536))
    hidden_size = config.hidden_size
    source.read_tensors()
    shapes = {
        "join": (hidden_size, 2 * base.hidden_size),
        "next_state": (base.hidden_size, hidden_size),
        "final_norm": (hidden_size,),
    }
    source.take(ASSISTANT_NAMES, shapes)
    table = source.tensor("model.embed_tokens.weight", (config.vocab_size, hidden_size))
    source.arrays["output.weight"] = source.tensor("lm_head.weight", table.shape) if source.has("lm_head") else table

    layers = []
    for number, (attention, block) in enumerate(zip(config.attentions, config.layers, strict=True)):
        own = layer_shapes(attention, hidden_size, block.feed_forward.intermediate_size)
        own |= dict.fromkeys(("attention_norm", "attention_output_norm", "mlp_output_norm"), (hidden_size,))
        shapes = {f"{number}.{name}": own[name] for name in own if name not in ("key", "value", "key_norm")}
        source.take(layer_names(f"{number}.", f"model.layers.{number}.", gemma4.MODULES), shapes)
        source.arrays[f"{number}.layer_scalar"] = source.tensor(f"model.layers.{number}.layer_scalar", (1,))
        target_layer = _last_like(source, attention.window, attention.head_size)
        layers.append(attention_sizes(attention) | {"source": target_layer})

    sizes = {"width": hidden_size, "epsilon": config.norm.epsilon, "layers": layers}
    if fields.get("use_ordered_embeddings"):
        count = fields.get("num_centroids", 2048)
        source.take({"centroids": "masked_embedding.centroids"}, {"centroids": (count, hidden_size)})
        ordering = source.tensor("masked_embedding.token_ordering", (config.vocab_size,))
        source.arrays["members"] = ordering.reshape(count, -1)
        sizes["clusters"] = fields.get("centroid_intermediate_top_k", 32)
    return source.head("assistant", sizes | {"activation": config.layers[0].feed_forward.activation})


def _last_like(source: Source, window: int | None, head_size: int) -> int:
    """Returns the target's last layer of that type that has keys and values of its own."""
    for layer, block in reversed(list(enumerate(source.base.config.layers))):
        mixer = block.mixer
        if not isinstance(mixer, gemma4.NormedValueAttention):
            continue
        if bool(mixer.window) == bool(window) and mixer.head_size == head_size:
            return layer
    cause = f"it reads a KV cache that {source.base.files.name} does not have"
    raise source.refusal(cause, "Give --model the Gemma 4 that its model card names.")
