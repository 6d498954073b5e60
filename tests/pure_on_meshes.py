"""Runs `pardec.generate` on four devices, for test_pure.py. It prints each case that gives one device's tokens."""

import jax
import numpy as np
from fakes import tiny_model
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from test_wrap import SIZES, example

import pardec
from pardec.kernels import choose_kernels
from pardec.kernels.mesh import make_mesh
from pardec.models.tiny import tiny_transformer

TOKENS = np.arange(20).reshape(4, 5)
LENGTHS = np.array([5, 1, 3, 4])


def decode(model, params, tokens=TOKENS):
    return np.asarray(jax.jit(lambda *traced: pardec.generate(model, *traced, LENGTHS).tokens)(params, tokens))


linen = example("linen")
expected = decode(linen["model"], linen["params"])
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("rows", "weights"), (kind, kind))
    params = jax.device_put(linen["params"], NamedSharding(mesh, PartitionSpec("weights")))
    tokens = jax.device_put(TOKENS, NamedSharding(mesh, PartitionSpec("rows")))
    model = pardec.wrap(linen["gpt"].apply, params, **SIZES)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(decode(model, model.params, tokens), expected)
    print(kind.name)
np.testing.assert_array_equal(decode(model, params, tokens), expected)
assert model.generate(TOKENS[0], "autoregressive", max_new_tokens=16).token_ids == expected[0].tolist()

kernels = choose_kernels("xla", mesh=make_mesh("data=2,model=2", 2))
sizes = {"vocab_size": 24, "context": 128, "end_tokens": (), "kernels": kernels}
loaded = pardec.LanguageModel(lambda: tiny_transformer(kernels), model.tokenizer, **sizes)
np.testing.assert_array_equal(decode(loaded, loaded.params), decode(tiny_model("xla"), tiny_model("xla").params))
print("loaded")
