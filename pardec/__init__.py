"""Parallel decoding of language models in JAX."""

from pardec.errors import UsageError
from pardec.generation import LanguageModel, Stream, load
from pardec.results import Generation
from pardec.settings import Settings
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.jacobi import Jacobi
from pardec.strategies.lookahead import Lookahead
from pardec.strategies.lookup import Lookup
from pardec.strategies.merged import Merged
from pardec.strategies.recycling import Recycling

__version__ = "0.1.0"

__all__ = [
    "Autoregressive",
    "Generation",
    "Jacobi",
    "LanguageModel",
    "Lookahead",
    "Lookup",
    "Merged",
    "Recycling",
    "Settings",
    "Stream",
    "UsageError",
    "load",
]
