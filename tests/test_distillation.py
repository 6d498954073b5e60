"""A draft model learns from its target: beforehand, and between prompts."""

import shutil
import types

import jax
import numpy as np
import pytest
import scipy.special
from checkpoints import save_chat_model
from fakes import next_logits, tiny_model
from safetensors.numpy import load_file, save_file
from training_runs import NEW_TOKENS, PROMPTS, config_of

import pardec
from pardec.training import OnlineDistillation, train
from pardec.training.features import Example
from pardec.training.objectives.distillation import DistillationObjective, tvd_plus_plus
from pardec.training.objectives.objective import Networks
from pardec.training.online import rejections


@pytest.fixture(scope="module")
def draft(chat_folder, tmp_path_factory):
    """The target with noise in its layers."""
    folder = shutil.copytree(chat_folder, tmp_path_factory.mktemp("draft") / "model")
    rng = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if "mlp" in name):
        tensors[name] = tensors[name] + rng.normal(0, tensors[name].std(), tensors[name].shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def config_for(draft, target, folder, options=(), **changes):
    options = {"target": str(target), "teacher_temperature": 0.5, **dict(options)}
    keys = {"objective": "distillation", "tuning": "lora", "optimizer": "adamw", "model_learning_rate": 0.005}
    return config_of(draft, folder, options=options, **keys | changes)


def decoded(model):
    results = list(model.generate_many(PROMPTS, "draft_chain", batch_size=4, max_new_tokens=NEW_TOKENS))
    return [each.token_ids for each in results], sum(each.passes for each in results)


@pytest.mark.parametrize("loss", ["kl", pytest.param("tvd++", marks=pytest.mark.full)])
def test_a_distilled_draft_is_accepted_more_often(chat_folder, draft, tmp_path, loss):
    held_out = train(config_for(draft, chat_folder, tmp_path, {"loss": loss}, steps=100), tmp_path / "run")
    expected, before = decoded(pardec.load(chat_folder, draft=draft))
    tokens, after = decoded(pardec.load(draft=tmp_path / "run"))  # which knows its target
    assert tokens == expected and after < 0.6 * before
    assert held_out["tokens_per_pass"] == sum(map(len, tokens)) / after


def test_the_loss_is_the_divergence_of_the_two_models_on_the_answer():
    model, text = tiny_model("xla"), np.array([3, 1, 4, 1, 5, 9, 2, 6])
    objective = DistillationObjective(teacher_temperature=0.5)
    batch = objective.batch([Example(text, np.arange(8) > 4)], (10, 4), None)
    loss, metrics = jax.jit(lambda net: objective.losses(Networks(net, None, None, net), batch))(model.engine.model)
    logits = next_logits(model, text.tolist())[4:7].astype(np.float64)
    p, q = scipy.special.softmax(2 * logits, 1), scipy.special.softmax(logits, 1)
    assert loss == pytest.approx(scipy.special.rel_entr(p, q).sum(1).mean(), rel=1e-3)
    assert metrics["acceptance_rate"] == pytest.approx(np.minimum(p, q).sum(1).mean(), rel=1e-3)


def test_tvd_plus_plus_has_the_policy_gradient_of_the_standardised_reward():
    logits, target_logits = np.random.default_rng(0).normal(size=(2, 1, 3, 7))
    p, q = scipy.special.softmax(target_logits, 2), scipy.special.softmax(logits, 2)
    reward = p > q
    mean = np.average(reward, weights=q)
    advantage = (reward - mean) / np.sqrt(np.average((reward - mean) ** 2, weights=q))
    scores = np.eye(7) - q[..., None, :]  # the gradient of each log q(x)
    gradient = jax.grad(lambda logits: tvd_plus_plus(p, jax.nn.softmax(logits), np.ones((1, 3), bool)).sum())(logits)
    np.testing.assert_allclose(gradient, -np.einsum("bax,baxv->bav", q * advantage, scores), atol=1e-6)


def test_online_the_draft_improves_between_prompts_and_the_answers_stay(chat_folder, draft, tmp_path):
    online = OnlineDistillation(config_for(draft, chat_folder, tmp_path, batch_size=1), tmp_path / "draft")
    results = [online.generate(PROMPTS[0], max_new_tokens=NEW_TOKENS) for _ in range(30)]
    plain = online.model.generate(PROMPTS[0], "autoregressive", max_new_tokens=NEW_TOKENS)
    assert all(each.token_ids == plain.token_ids for each in results)
    assert online.updates > 3 and results[-1].passes < 0.7 * results[0].passes
    assert decoded(pardec.load(chat_folder, draft=tmp_path / "draft")) == decoded(online.model)
    with pytest.raises(pardec.UsageError, match="Name a new folder"):
        OnlineDistillation(config_for(draft, chat_folder, tmp_path), tmp_path / "draft")


def test_online_reads_a_config_from_a_path_as_train_does(tmp_path):
    (tmp_path / "config.py").write_text("def get_config():\n    return {'objective': 'medusa'}\n")
    with pytest.raises(pardec.UsageError, match="Only a pretrained draft model learns online"):
        OnlineDistillation(tmp_path / "config.py", tmp_path / "draft")


def test_a_chain_that_is_accepted_whole_has_no_rejection():
    result = types.SimpleNamespace(token_passes=[1, 2, 2, 2, 3, 3, 4])
    assert rejections(result, depth=2).tolist() == [0, 5]


def test_a_target_with_other_tokens_or_an_encoder_is_refused(draft, t5, tmp_path):
    other = save_chat_model(tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"a":', '"aa":'))
    for number, (target, message) in enumerate([(other, "tokenizers differ"), (t5, "no causal model of text")]):
        with pytest.raises(pardec.UsageError, match=message):
            train(config_for(draft, target, tmp_path), tmp_path / str(number))
