"""Every strategy's whole loop lowers for TPUs and GPUs. That checks primitives and block shapes without a device."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from optional import HAS_TRITON

import pardec
from pardec.evaluation import lowering
from pardec.kernels.attention.choice import Attention
from pardec.kernels.xla import Kernels
from pardec.runtime.settings import Settings

PLATFORMS = {
    "tpu": ("pallas_tpu", "tpu_custom_call", ("TPU v5 lite", 1, "tpu")),
    "cuda": ("pallas_gpu", "triton", ("NVIDIA L4", None, "cuda")),
}
SCRIPTS = Path(__file__).parents[1] / "scripts"
STRATEGIES = [pytest.param(strategy, id=strategy.name) for strategy in lowering.accelerator_strategies()]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("architecture", [pytest.param("SmolLM2-360M", marks=pytest.mark.full), "Llama-3-8B"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_loop_lowers(platform, architecture, strategy):
    attention, custom_call, described = PLATFORMS[platform]
    known = len(dataclasses.fields(jax.sharding.AbstractDevice))  # an older JAX has no platform
    device = jax.sharding.AbstractDevice(*described[:known])
    if platform == "cuda" and not HAS_TRITON:  # what auto then picks
        attention = "xla"
    is_small = architecture == "SmolLM2-360M"
    kernels = Kernels(dtype="float32" if is_small else "bfloat16", attention=Attention(attention))
    settings = Settings(temperature=0.8, top_p=0.9) if is_small else Settings()
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        config = lowering.architecture(architecture, layers=2)
        # A whole canvas is one pass, and the kernels take passes of up to 256.
        capacity = 256 if isinstance(strategy, pardec.Diffusion | pardec.Daedal | pardec.Lrd) else 2048
        for program in lowering.trace_loop(config, kernels, strategy, 1 + is_small, capacity, settings).values():
            text = program.lower(lowering_platforms=(platform,)).as_text()
            assert (custom_call in text and "pardec_attend" in text) == (attention != "xla")
            assert "callback" not in text


def test_copies_of_a_cache_are_found_in_any_order_of_axes():
    program = """
      %copy.1 = bf16[1,5,64,8192]{3,2,1,0:T(8,128)(2,1)} copy(%p)
      %copy-start.2 = (bf16[5,8192,64]{2,1,0:T(8,128)(2,1)S(1)}, bf16[5,8192,64]{2,1,0}, u32[]{:S(2)}) copy-start(%p)
      %copy.3 = bf16[1,5,128,64]{3,2,1,0} copy(%p)
      %bitcast.4 = bf16[1,5,64,8192]{3,2,1,0} bitcast(%copy.1)
      %copy.5 = bf16[8192,2048]{1,0} copy(%p)
    """
    assert [line.split()[0] for line in lowering.copies(program, (1, 5, 8192, 64))] == ["%copy.1", "%copy-start.2"]


def test_the_timing_script_checks_an_interpreted_kernel():
    sizes = ["--tokens=3", "--cached=70", "--heads=2", "--kv_heads=1", "--layers=2", "--repeats=1"]
    command = [
        sys.executable,
        SCRIPTS / "time_attention.py",
        f"--attention=pallas_{'gpu' if HAS_TRITON else 'tpu'}",
        *sizes,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    error, _, _, _, target = done.stdout.splitlines()[-1].strip("|").split("|")[3:]
    assert 0 < float(error) < 1e-4
    assert not target.strip(), "an interpreter's time says nothing"
