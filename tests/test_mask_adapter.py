"""An adapter on masks alone: against transformers with gated LoRA, and trained and decoded as a user would."""

import dataclasses
import shutil
import types

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from training_runs import PROMPTS, config_of
from transformers import AutoModelForCausalLM

import pardec
from pardec.models.mask_adapter import EMBEDDING, MASK_ADAPTER, with_adapter
from pardec.models.masking import Masking
from pardec.strategies.verified_blocks import Chain, VerifiedBlocks
from pardec.training import train
from pardec.training.config import checked

THEIR_NAMES = {
    "query": "q",
    "key": "k",
    "value": "v",
    "attention_output": "o",
    "gate": "gate",
    "up": "up",
    "down": "down",
}


@pytest.fixture(scope="module")
def trained(chat_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    keys = {"tuning": "masks", "lora_rank": 8, "steps": 150, "model_learning_rate": 0.02}
    config = config_of(chat_folder, folder, objective="causal_masks", options={"block": 3, "groups": 12}, **keys)
    return folder / "run", train(config, folder / "run")


def test_verified_blocks_give_the_untuned_models_output_in_fewer_passes(trained, chat_folder):
    workdir, held_out = trained
    base, model = pardec.load(chat_folder), pardec.load(workdir)
    assert held_out["tokens_per_pass"] > 2 and not held_out["collapse"]
    assert model.masking.acceptance[0] == pytest.approx(held_out["accuracy"], abs=1e-3)
    assert list(model.masking.acceptance) == sorted(model.masking.acceptance, reverse=True)
    for temperature in (0.0, 0.7):
        options = {"max_new_tokens": 16, "temperature": temperature}
        expected = base.generate(PROMPTS[0], "autoregressive", **options)
        result = model.generate(PROMPTS[0], **options)
        assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
    # The default price comes from timing the machine, so acceptance is checked at stated ones.
    for price, least in ((0.0, 2), (0.05, 1.3)):
        result = model.generate(PROMPTS[0], pardec.SetBlock(verified=True, price=price), max_new_tokens=16)
        assert result.tokens_per_pass > least
    with pytest.raises(pardec.UsageError, match="Use set_block:verified=true"):
        model.generate(PROMPTS[0], "set_block")


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_logits_and_gradient_are_those_of_transformers_with_gated_lora(trained, kernels):
    folder = trained[0] / "model"
    network = with_adapter(pardec.load(folder, kernels=kernels).engine.model, folder / MASK_ADAPTER)  # not quantized
    tokens = np.array([[5, 6, 7, -1, 8, -1, -1, 9]])
    is_mask = torch.tensor(tokens < 0)[..., None]
    stored = {name: torch.tensor(x.astype(np.float32)) for name, x in load_file(folder / MASK_ADAPTER).items()}
    reference = AutoModelForCausalLM.from_pretrained(folder)
    for name in (name for name in stored if name.endswith(".a")):
        layer, ours, _ = name.split(".")
        modules = reference.model.layers[int(layer)].named_modules()
        (module,) = (each for path, each in modules if path.endswith(f".{THEIR_NAMES[ours]}_proj"))
        update = stored[f"{layer}.{ours}.b"] @ stored[name]
        module.register_forward_hook(lambda _, x, y, update=update: y + is_mask * (x[0] @ update.T))
    embeddings = stored[EMBEDDING].requires_grad_()
    inputs = reference.model.embed_tokens(torch.tensor(tokens.clip(0)))
    inputs[0, [3, 5, 6]] = embeddings
    expected = reference(inputs_embeds=inputs).logits
    expected[0, -1, 0].backward()

    def last_logit(embeddings):
        model = dataclasses.replace(network, embeddings=embeddings)
        ids = np.where(tokens < 0, network.vocab_size, tokens)
        logits = model.logits(model(ids, np.arange(8)[None], np.tri(8, dtype=bool)[None], model.empty_cache(1, 4))[0])
        return logits[0, -1, 0], logits

    gradient, logits = jax.jit(jax.grad(last_logit, has_aux=True))(network.embeddings)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
    np.testing.assert_allclose(gradient, embeddings.grad, atol=1e-3 * embeddings.grad.abs().max().item())


def test_an_adapter_that_is_missing_damaged_foreign_or_newer_is_refused(trained, tmp_path):
    path = shutil.copytree(trained[0] / "model", tmp_path / "model") / MASK_ADAPTER
    arrays = load_file(path)
    changes = {
        "Upgrade pardec": lambda: save_file(arrays, path, {"format_version": "2"}),
        "another model": lambda: save_file(arrays | {"9.up.a": arrays["0.up.a"]}, path, {"format_version": "1"}),
        "unreadable or incomplete": lambda: path.write_bytes(path.read_bytes()[:-9]),
        "Copy the whole folder": path.unlink,
    }
    for message, change in changes.items():
        change()
        with pytest.raises(pardec.UsageError, match=message):
            pardec.load(path.parent)


@pytest.mark.parametrize(
    ("skips_padding", "slope", "plan"),
    [(False, 0, (3, 0)), (False, 0.02, (2, 0)), (False, 1, (1, 0)), (True, 0.1, (3, 0.25)), (True, 0, (3, 0.01))],
)
def test_the_blocks_are_sized_by_acceptance_and_cost(skips_padding, slope, plan):
    machine = types.SimpleNamespace(
        masking=Masking("set_block", 0, shifted=True, block=3, acceptance=(0.6, 0.3, 0.1)),
        skips_padding=skips_padding,
        costs=lambda widths: [1 + slope * (width - 1) for width in widths],
    )
    planned = pardec.SetBlock(verified=True).planned(machine)
    assert (planned.block, planned.price) == plan


@pytest.mark.parametrize(
    ("chances", "drafted", "masks"),
    [((0, 0, 0), 0, [2, 0, 0, 0]), ((0.99, 0.98, 0.97), 3, [0, 0, 0, 2]), ((0.9, 0.5, 0.1), 2, [0, 2, 2, 0])],
)
def test_masks_follow_the_nodes_at_which_the_chain_is_likely_to_end(chances, drafted, masks):
    masking = Masking("set_block", 0, shifted=True, block=3, acceptance=(0.6, 0.3, 0.1))
    state = Chain(np.array([[5, 6, 7]]), np.array([chances], np.float32))
    proposal, _ = VerifiedBlocks(3, price=0.11).propose(state, types.SimpleNamespace(masking=masking, done=[0]), None)
    assert proposal.tree.valid.sum() == 1 + drafted
    assert proposal.probes.mask[0].diagonal().reshape(4, 3).sum(1).tolist() == masks


@pytest.mark.parametrize(
    ("objective", "keys"),
    [
        ("set_block", {"tuning": "masks", "options": {"block": 4, "copies": 2, "all_masked": 0.5}}),
        ("causal_masks", {"tuning": "masks", "lora_rank": 0, "model_learning_rate": 0.1, "options": {"groups": 12}}),
        ("causal_masks", {"tuning": "lora", "options": {"groups": 12, "teacher_temperature": 0.0, "mask_token": 7}}),
    ],
)
@pytest.mark.full
def test_other_forms_of_masks_learn_and_verify(chat_folder, tmp_path, objective, keys):
    config = config_of(chat_folder, tmp_path, objective=objective, steps=150, **{"model_learning_rate": 0.02} | keys)
    train(config, tmp_path / "run")
    plain = pardec.load(chat_folder if keys["tuning"] == "masks" else tmp_path / "run")
    result = pardec.load(tmp_path / "run").generate(PROMPTS[0], "set_block:verified=true,block=3", max_new_tokens=16)
    assert result.token_ids == plain.generate(PROMPTS[0], "autoregressive", max_new_tokens=16).token_ids
    assert result.tokens_per_pass > 1.1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective": "consistency", "tuning": "masks"}, "is for set_block and causal_masks"),
        ({"objective": "set_block", "tuning": "lora", "lora_rank": 0}, "would learn nothing"),
    ],
)
def test_a_config_that_cannot_adapt_masks_is_refused(keys, message):
    with pytest.raises(pardec.UsageError, match=message):
        checked(keys)
