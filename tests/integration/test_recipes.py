"""Runs docs/recipes.md as it is written, and compares each recipe with what it stands in for."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")

from ..distributed.test_launch import PYTEST, run_together  # noqa: E402
from ..test_manual import run_recipe  # noqa: E402
from .test_rules import ROWS, small_gpt2  # noqa: E402


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def batches():
    return [(torch.randn(8, 4), torch.randn(8, 4)) for _ in range(3)]


def test_trainer_steps_only_pefts_adapters():
    dataset = [{"input_ids": row, "labels": row} for row in ROWS]
    recipe = run_recipe("Trainer with PEFT", model=small_gpt2(), dataset=dataset)
    opt = recipe["trainer"].optimizer.optimizer
    stepped = {name: param for name, param in recipe["model"].named_parameters() if param in opt.state}
    assert stepped
    assert all("lora_" in name and param.any() for name, param in stepped.items())
    assert all(opt.state[param]["exp_avg"].dtype == torch.int8 for param in stepped.values())
    assert (opt.param_groups[0]["initial_lr"], opt.param_groups[0]["weight_decay"]) == (2e-4, 0.01)


def test_trainer_keeps_its_own_rate_and_betas_from_a_class_that_it_is_given():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", learning_rate=0.5, adam_beta1=0.5, adam_beta2=0.5, adam_epsilon=0.5)
    trainer = Trainer(small_gpt2(), arguments, optimizer_cls_and_kwargs=(ours.AdamW, {}))
    trainer.create_optimizer()
    assert (trainer.optimizer.lr, trainer.optimizer.betas, trainer.optimizer.eps) == (1e-3, (0.9, 0.999), 1e-8)


def test_lightning_gives_the_weights_of_torchs_clipping_and_adamw():
    model, data = torch.nn.Linear(4, 4), batches()
    expected = copy.deepcopy(model)
    run_recipe("Lightning", model=model, batches=torch.utils.data.DataLoader(data, batch_size=None))
    opt = torch.optim.AdamW(expected.parameters(), lr=1e-2)
    for x, y in 3 * data:
        opt.zero_grad()
        torch.nn.functional.mse_loss(expected(x), y).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        opt.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_fsdp2_and_zero_on_two_ranks(tmp_path):
    command = [sys.executable, *PYTEST, Path(__file__).with_name("on_two_ranks.py")]
    variables = [{"RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""} for rank in range(2)]
    assert run_together([(command, each) for each in variables], tmp_path).count("2 passed") == 2


@pytest.mark.parametrize(("rule", "options"), [("AdamW", {"ema_decay": 0.5}), ("ScheduleFreeAdamW", {})])
def test_an_exported_average_has_its_own_batch_statistics(rule, options):
    model, data = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), batches()
    opt = getattr(ours, rule)(model.parameters(), lr=0.1, **options)
    for x, y in data:
        opt.zero_grad()
        (model(x) - y).square().mean().backward()
        opt.step()
    before = copy.deepcopy(model.state_dict())
    run_recipe("Exporting an EMA", model=model, opt=opt, batches=data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    saved = torch.load("average.pt")
    assert not torch.equal(saved["0.weight"], model[0].weight)
    with opt.averaged():
        assert torch.equal(saved["0.weight"], model[0].weight)
        outputs = model[0](torch.cat([x for x, _ in data]))
    torch.testing.assert_close(saved["1.running_mean"], outputs.mean(0))


def arrays(rng, dtype):
    return [rng.standard_normal(shape).astype(dtype) for shape in ((3, 4), 4)]


@pytest.mark.parametrize(("solver", "name"), [("adam", "AdamOptimizer"), ("sgd", "SGDOptimizer")])
def test_scikit_learns_steps(solver, name):
    from sklearn.neural_network import _stochastic_optimizers

    rng = np.random.default_rng(0)
    expected = arrays(rng, "float64")
    found = copy.deepcopy(expected)
    theirs = getattr(_stochastic_optimizers, name)(expected, learning_rate_init=1e-3)
    opt = run_recipe("scikit-learn's conventions", params=found)["solvers"][solver]
    for step in range(10):
        if step == 5:  # lr_in_momentum shows only when the rate changes,
            opt.lr = theirs.learning_rate = theirs.learning_rate_init = 2e-4
        grads = [1e-6 * grad for grad in arrays(rng, "float64")]  # and eps_hat only with small gradients.
        theirs.update_params(expected, grads)
        opt.step(grads)
    for mine, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=1e-14)


@pytest.mark.parametrize("size", [1e-7, 1], ids=["near eps", "clipped"])
def test_thincs_steps(size):
    from thinc.api import Adam

    rng = np.random.default_rng(0)
    expected = arrays(rng, "float32")
    found = copy.deepcopy(expected)
    theirs, opt = Adam(L2=0.01), run_recipe("thinc's conventions", params=found)["opt"]
    for _ in range(10):
        grads = [size * grad for grad in arrays(rng, "float32")]
        for at, grad in enumerate(grads):
            expected[at], left = theirs((at, "W"), expected[at], grad.copy())
            assert not left.any()
        opt.step(grads)
        assert not any(grad.any() for grad in grads)
    for mine, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=2e-6)
