"""Runs one other decoder for the `compare_` scripts, in a process of its own: a JSON request in, a JSON record out."""

import itertools
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

Emit = Callable[[list[int]], None]
Generate = Callable[[list[int], int, int, Emit], None]  # prompt, limit, draft length

# By default, OpenVINO rounds activations and the KV cache, which changes the tokens.
UNROUNDED = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def transformers_decoder(setup: dict[str, Any]) -> tuple[str, Generate]:
    import torch
    import transformers

    torch.set_num_threads(setup["threads"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def load(name: str) -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        # Greedy and nothing else, whatever the checkpoint suggests.
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=setup["end_tokens"] or None, pad_token_id=0
        )
        return model

    model = load(setup["model"])
    assistant = load(setup["draft"]) if setup["mode"] == "draft" else None

    def generate(prompt: list[int], limit: int, draft_length: int, emit: Emit) -> None:
        class Streamer:
            calls = itertools.count()

            def put(self, tokens: Any) -> None:
                if next(self.calls):  # the first call echoes the prompt
                    emit(tokens.flatten().tolist())

            def end(self) -> None:
                pass

        options: dict[str, Any] = {"prompt_lookup_num_tokens": draft_length} if setup["mode"] == "lookup" else {}
        if assistant is not None:
            assistant.generation_config.num_assistant_tokens = draft_length
            assistant.generation_config.num_assistant_tokens_schedule = "constant"
            options["assistant_model"] = assistant
        tokens = torch.tensor([prompt])
        model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, streamer=Streamer(), **options
        )

    return f"transformers {transformers.__version__}, torch {torch.__version__}, float32", generate


def llama_cpp_decoder(setup: dict[str, Any]) -> tuple[str, Generate]:
    import llama_cpp
    import numpy as np
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    def load(path: str, **options: Any) -> Any:
        threads = {"n_threads": setup["threads"], "n_threads_batch": setup["threads"]}
        return llama_cpp.Llama(path, n_ctx=setup["context"], flash_attn=True, verbose=False, **threads, **options)

    greedy: dict[str, Any] = {"temp": 0.0, "repeat_penalty": 1.0}
    model = load(setup["model"], logits_all=setup["mode"] != "plain")  # verifying needs every position's logits
    small = load(setup["draft"]) if setup["mode"] == "draft" else None

    def generate(prompt: list[int], limit: int, draft_length: int, emit: Emit) -> None:
        model.reset()
        if setup["mode"] == "lookup":
            model.draft_model = LlamaPromptLookupDecoding(3, draft_length)
        if small is not None:
            small.reset()
            small.eval(prompt)  # counts as prefill; later calls reuse the cached prefix
            model.draft_model = lambda text: np.fromiter(
                itertools.islice(small.generate(text.tolist(), **greedy), draft_length), np.intc
            )
        for token in itertools.islice(model.generate(prompt, **greedy), limit):
            emit([token])
            if token in setup["end_tokens"]:
                break

    return f"llama-cpp-python {llama_cpp.__version__}, {os.path.basename(setup['model'])}", generate


def openvino_decoder(setup: dict[str, Any]) -> tuple[str, Generate]:
    import numpy as np
    import openvino
    import openvino_genai as genai

    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": setup["threads"], **(UNROUNDED if setup["is_exact"] else {})}
    if setup["mode"] == "lookup":
        options["prompt_lookup"] = True
    if setup["mode"] == "draft":
        options["draft_model"] = genai.draft_model(setup["draft"], "CPU")
    pipeline = genai.LLMPipeline(setup["model"], "CPU", **options)

    def generate(prompt: list[int], limit: int, draft_length: int, emit: Emit) -> None:
        streamed: list[int] = []

        class Streamer(genai.StreamerBase):
            def write(self, tokens: Any) -> Any:
                emit(burst := tokens if isinstance(tokens, list) else [tokens])
                streamed.extend(burst)
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        config = genai.GenerationConfig(max_new_tokens=limit, stop_token_ids=set(setup["end_tokens"]))
        if setup["mode"] != "plain":
            config.num_assistant_tokens = draft_length
        if setup["mode"] == "lookup":
            config.max_ngram_size = 3
        tokens = pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config, Streamer()).tokens[0]
        if len(tokens) > len(streamed):  # the end token is not always streamed
            emit(list(tokens[len(streamed) :]))

    return f"OpenVINO GenAI {genai.__version__}, {os.path.basename(setup['model'])}", generate


DECODERS = {"transformers": transformers_decoder, "llama.cpp": llama_cpp_decoder, "openvino": openvino_decoder}


def timed(generate: Generate, prompt: list[int], limit: int, draft_length: int) -> dict[str, Any]:
    """Prefill lasts until the first tokens appear, and decoding counts those after them."""
    bursts: list[tuple[float, list[int]]] = []
    began = time.perf_counter()
    generate(prompt, limit, draft_length, lambda tokens: bursts.append((time.perf_counter(), tokens)))
    tokens = [token for _, burst in bursts for token in burst][:limit]
    return {
        "token_ids": tokens,
        "prompt_tokens": len(prompt),
        "decode_tokens": max(0, len(tokens) - len(bursts[0][1])),
        "prefill_seconds": bursts[0][0] - began,
        "first_token_seconds": bursts[0][0] - began,
        "decode_seconds": bursts[-1][0] - bursts[0][0],
        "peak_bytes": peak_bytes(),
    }


def openvino_job(setup: dict[str, Any]) -> dict[str, Any]:
    """Times continuous batching on all prompts, after one short answer."""
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs = setup["batch_size"]
    scheduler.dynamic_split_fuse = False  # with it, max_num_seqs has no effect
    scheduler.max_num_batched_tokens = setup["context"]
    options = {"INFERENCE_NUM_THREADS": setup["threads"], **UNROUNDED}
    pipeline = genai.ContinuousBatchingPipeline(setup["model"], scheduler, "CPU", options)
    ends = set(setup["end_tokens"])
    prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in setup["prompts"]]
    configs = [genai.GenerationConfig(max_new_tokens=limit, stop_token_ids=ends) for limit in setup["limits"]]
    pipeline.generate(prompts[:1], [genai.GenerationConfig(max_new_tokens=2)])
    began = time.perf_counter()
    results = pipeline.generate(prompts, configs)
    return {"seconds": time.perf_counter() - began, "outputs": [result.m_generation_ids[0] for result in results]}


def peak_bytes() -> int:
    try:  # Linux's getrusage would report the parent's peak from before this process began
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not reach the pipe
    setup = json.loads(sys.stdin.readline())
    try:
        if "prompts" in setup:
            print(json.dumps(openvino_job(setup)), file=replies, flush=True)
            return
        version, generate = DECODERS[setup["program"]](setup)
        print(json.dumps({"version": version}), file=replies, flush=True)
        for line in sys.stdin:
            print(json.dumps(timed(generate, **json.loads(line))), file=replies, flush=True)
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies, flush=True)


if __name__ == "__main__":
    main()
