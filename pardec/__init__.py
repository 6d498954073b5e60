"""Parallel decoding of language models in JAX. docs/api.md lists what is public; `pardec.training` has the rest."""

from pardec.core.options import option
from pardec.core.ranking import argmax, top_k
from pardec.core.row import Row
from pardec.core.strategy import Chunk, Step, Strategy
from pardec.drafting.beam import beam_tree
from pardec.drafting.drafter import Drafter, Outcome
from pardec.drafting.tree import Tree
from pardec.drafting.verification import Verdict
from pardec.errors import UsageError
from pardec.evaluation.bench.match import benchmark
from pardec.evaluation.bench.report import Benchmark
from pardec.evaluation.checker.report import Report, check_strategy
from pardec.evaluation.trace.page import Trace, trace
from pardec.runtime.language_model import LanguageModel, Stream
from pardec.runtime.loading import load
from pardec.runtime.registry import register
from pardec.runtime.results import Generation
from pardec.strategies.apd import Apd
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.blockwise import Blockwise
from pardec.strategies.daedal import Daedal
from pardec.strategies.diffusion import Diffusion
from pardec.strategies.eagle import Eagle
from pardec.strategies.heads import HeadDrafter
from pardec.strategies.hydra import Hydra
from pardec.strategies.jacobi import Jacobi
from pardec.strategies.lookahead import Lookahead
from pardec.strategies.lookup import Lookup
from pardec.strategies.lrd import Lrd
from pardec.strategies.medusa import Medusa
from pardec.strategies.merged import Merged
from pardec.strategies.recycling import Recycling
from pardec.strategies.set_block import SetBlock
from pardec.strategies.speculation.auto import Auto
from pardec.strategies.speculation.self_speculative import SelfSpeculative
from pardec.strategies.speculation.speculative import Speculative
from pardec.unmasking.policies import Predictions, policy

__version__ = "0.1.0"

__all__ = [
    "Apd",
    "Auto",
    "Autoregressive",
    "Benchmark",
    "Blockwise",
    "Chunk",
    "Daedal",
    "Diffusion",
    "Drafter",
    "Eagle",
    "Generation",
    "HeadDrafter",
    "Hydra",
    "Jacobi",
    "LanguageModel",
    "Lookahead",
    "Lookup",
    "Lrd",
    "Medusa",
    "Merged",
    "Outcome",
    "Predictions",
    "Recycling",
    "Report",
    "Row",
    "SelfSpeculative",
    "SetBlock",
    "Speculative",
    "Step",
    "Strategy",
    "Stream",
    "Trace",
    "Tree",
    "UsageError",
    "Verdict",
    "argmax",
    "beam_tree",
    "benchmark",
    "check_strategy",
    "load",
    "option",
    "policy",
    "register",
    "top_k",
    "trace",
]
