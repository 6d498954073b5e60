"""An NNX model of your own that leaves attention to pardec, and so gets its KV cache and kernels."""

from flax import nnx

import pardec


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.RMSNorm(64, rngs=rngs)
        self.qkv = nnx.LinearGeneral(64, (3, 4, 16), rngs=rngs)
        self.output = nnx.LinearGeneral((4, 16), 64, axis=(-2, -1), rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(64, rngs=rngs)
        self.up = nnx.Linear(64, 256, rngs=rngs)
        self.down = nnx.Linear(256, 64, rngs=rngs)

    def __call__(self, x, attend):
        queries, keys, values = self.qkv(self.attention_norm(x)).transpose(2, 0, 1, 3, 4)
        x += self.output(attend(queries, keys, values))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Gpt(nnx.Module):
    """To train it, pass `functools.partial(jax.nn.dot_product_attention, is_causal=True)` as `attend`."""

    def __init__(self, rngs):
        self.tokens = nnx.Embed(32, 64, rngs=rngs)
        self.positions = nnx.Embed(128, 64, rngs=rngs)
        self.first = Layer(rngs)
        self.second = Layer(rngs)
        self.head = nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, tokens, positions, attend):
        x = self.tokens(tokens) + self.positions(positions)
        return self.head(self.second(self.first(x, attend), attend))


graph, params = nnx.split(Gpt(nnx.Rngs(0)))


def apply(params, tokens, positions, attend):
    return nnx.merge(graph, params)(tokens, positions, attend)


model = pardec.wrap(apply, params, vocab_size=32, context=128, cached=True)

if __name__ == "__main__":
    result = model.generate([5, 9, 2], "jacobi+lookup", max_new_tokens=32)
    print(result.token_ids, f"in {result.passes} passes")
