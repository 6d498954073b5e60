"""What a compiler says of the decoding loop, for a device that is not at hand."""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from pardec.core.strategy import Strategy
from pardec.evaluation import hlo, lowering
from pardec.evaluation.untrained import suitable_masking
from pardec.kernels.mesh import padded_batch
from pardec.kernels.target import loops_wait
from pardec.kernels.xla import Kernels
from pardec.models.config import ModelConfig
from pardec.runtime.memory import GIB
from pardec.runtime.settings import Settings


def program_bytes(program: jax.stages.Compiled) -> int:
    """Returns what one device holds while the program runs."""
    memory: Any = program.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def report_loops(
    config: ModelConfig,
    kernels: Kernels,
    strategies: Sequence[Strategy],
    batch_size: int,
    capacity: int,
    settings: Settings,
    device_bytes: float,
) -> bool:
    """Prints a table, and returns whether every program fits the device, and no step copies the cache or a weight."""
    size = padded_batch(kernels.mesh, batch_size)
    large = lowering.large_shapes(config, kernels, size, capacity)
    is_sound = True
    print("| strategy | program | GiB a device | copies | waits for the host | compile (s) |")
    print("|---|---|--:|--:|--:|--:|")
    for strategy in strategies:
        for name, traced in lowering.trace_loop(config, kernels, strategy, size, capacity, settings).items():
            began = time.perf_counter()
            program, waits = _compiled(traced.lower())
            seconds = time.perf_counter() - began
            copies = hlo.copies(program.as_text() or "", large)
            if suitable_masking(strategy, config).kind == "diffusion":  # a canvas's new keys have the cache's shape
                copies = [each for each in copies if "copy" in each]
            cells = f"{program_bytes(program) / GIB:.2f} | {len(copies)} | {waits} | {seconds:.0f}"
            print(f"| {strategy.name} | {name} | {cells} |", flush=True)
            for copy in copies[:3]:
                print(f"copy in {name}: {copy}", file=sys.stderr)
            is_sound &= not copies and program_bytes(program) <= device_bytes
    return is_sound


def _compiled(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, int]:
    """Returns the program, and the places in it that wait for the host."""
    if not loops_wait():
        return lowered.compile(), 0
    with tempfile.TemporaryDirectory() as folder:
        program = lowered.compile({"xla_dump_to": folder})
        (thunks,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return program, hlo.waiting_loops(program.as_text() or "") + hlo.waiting_branches(thunks.read_text())
