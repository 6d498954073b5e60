"""Tells apart the transformations that JAX is tracing."""

try:
    from jax.extend.core import get_opaque_trace_state as trace_level
except ImportError:  # an older JAX, as Colab may have
    from jax.core import get_opaque_trace_state as trace_level

__all__ = ["trace_level"]
