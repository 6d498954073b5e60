"""SmolVLM's encoder, whose states take the place of the image tokens' embeddings in the prompt."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pardec.models.blocks.primitives import Linear
from pardec.models.cache import ImageStates
from pardec.models.config import ModelConfig
from pardec.models.encoders.encoder import Encoder, Source
from pardec.models.encoders.sequences import run_body
from pardec.models.transformer import Transformer

CHANNELS = 3


class ImageEncoder(Encoder):
    """A vision transformer reads each tile alone, and a projection joins squares of its states into one embedding.

    Attributes:
        body: The vision transformer, with a position for each patch.
        tile_size: The side of a tile in pixels.
        patch_size: The side of a patch in pixels.
        square: The side, in patches, of what becomes one token.
        image_token: The id that holds such a token's place in the prompt.
    """

    kind = "image"

    body: ModelConfig
    tile_size: int
    patch_size: int
    square: int
    image_token: int

    @property
    def tokens_per_tile(self) -> int:
        return self.body.context // self.square**2

    @nn.compact
    def __call__(
        self, decoder: Transformer, source: Source, tokens: Int[Array, "B S"], empty: ImageStates
    ) -> ImageStates:
        def encode_tile(module: ImageEncoder, _: None, tile: Array, is_live: Array) -> tuple[None, Array]:
            return None, module.encode_tile(decoder, tile, is_live)

        batch, count = source.inputs.shape[:2]
        tiles = source.inputs.reshape(-1, *source.inputs.shape[2:])
        live = jnp.arange(count) < source.length[:, None]
        # One at a time, so that memory does not grow with their number.
        each_tile = nn.scan(encode_tile, variable_broadcast="params", split_rngs={"params": False})
        states = each_tile(self, None, tiles, live.ravel())[1].reshape(batch, -1, decoder.config.hidden_size)

        is_image = tokens[:, : empty.is_image.shape[1]] == self.image_token
        ranks = is_image.cumsum(1) - 1
        is_image &= ranks < source.length[:, None] * self.tokens_per_tile
        return ImageStates(jnp.take_along_axis(states, ranks[..., None], 1, mode="clip"), is_image)

    def encode_tile(
        self, decoder: Transformer, tile: Float[Array, "CHANNELS height width"], is_live: Bool[Array, ""]
    ) -> Float[Array, "tokens E"]:
        kernels = decoder.kernels
        size = self.patch_size
        side = self.tile_size // size
        patches = tile[:, : side * size, : side * size].reshape(CHANNELS, side, size, side, size)
        patches = patches.transpose(1, 3, 0, 2, 4).reshape(1, side * side, -1)
        live = jnp.broadcast_to(is_live, patches.shape[:2])
        embedded = Linear(self.body.hidden_size, use_bias=True, name="patch_embedding")(patches, kernels, live)
        states, _ = run_body(self.body, decoder, embedded, live)

        squares = states.reshape(side // self.square, self.square, side // self.square, -1).swapaxes(1, 2)
        joined = squares.reshape(1, self.tokens_per_tile, -1)
        connector = Linear(decoder.config.hidden_size, name="connector")
        return connector(joined, kernels, live[:, : self.tokens_per_tile])[0]

    @nn.nowrap
    def empty(self, decoder: Transformer, batch: int, capacity: int) -> ImageStates:
        shape = (batch, max(capacity, 1))
        return ImageStates(jnp.zeros((*shape, decoder.config.hidden_size)), jnp.zeros(shape, bool))

    @nn.nowrap
    def blank(self) -> Source:
        return Source(np.zeros((1, CHANNELS, self.tile_size, self.tile_size), np.float32), np.int32(1))  # type: ignore[arg-type]
