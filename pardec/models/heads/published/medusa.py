"""Reads Medusa's heads: alone, as Medusa-1 saves them, or from among the weights of a Medusa-2 model."""

import itertools

from pardec.models.heads.published.source import Source
from pardec.models.heads.stored import StoredHead


def read_medusa(source: Source) -> StoredHead:
    source.require(source.fields, {"medusa_num_layers": (1,)})
    if "hidden_size" in source.fields and "model_type" in source.fields:
        source.read_tensors(prefix="medusa_head.")
    if not source.tensors:
        source.read_tensors(["medusa_lm_head.safetensors"], "medusa_lm_head.pt")
    # The authors' configs name fewer heads than their files hold, and their code overrides that too.
    heads = next(count for count in itertools.count(1) if not source.has(f"{count}.1"))
    hidden_size = source.base.config.hidden_size
    vocab_size = source.base.config.vocab_size
    if source.has("0.1"):
        source.require_fit(*source.tensors["0.1.weight"].shape[::-1])
    for ahead in range(heads):
        names = {f"{ahead}.block": f"{ahead}.0.linear", f"{ahead}.output": f"{ahead}.1"}
        source.take(names, dict(zip(names, [(hidden_size, hidden_size), (vocab_size, hidden_size)], strict=True)))
    return source.head("medusa", {"width": hidden_size, "heads": heads})
