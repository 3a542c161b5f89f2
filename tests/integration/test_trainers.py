"""Under Lightning, accelerate and mmengine, and with OmegaConf's containers. Each test imports its own library."""

import pytest

import optim_gpu as og

pytestmark = pytest.mark.integration
torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")


def line():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("automatic", [True, False])
def test_lightning_clips_under_a_grad_scaler(automatic, tmp_path):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line, self.automatic_optimization = line(), automatic

        def training_step(self, batch):
            loss = 4 * self.line.weight.sum()
            if automatic:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

        def configure_optimizers(self):
            return ours.SGD(self.parameters(), 0.1, **{} if automatic else {"clip_norm": 1, "fused": True})

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1 if automatic else None, plugins=precision, **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader([0, 0]))
    assert module.line.weight.item() == pytest.approx(0.8)


def test_accelerate_learns_of_a_skipped_step():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    model, opt = accelerator.prepare(model := line(), ours.Adam(model.parameters(), 0.1))
    for factor in (1, torch.inf, 1):
        opt.zero_grad()
        accelerator.backward(model.weight.sum() * factor)
        opt.step()
        assert opt.step_was_skipped == (factor != 1)
    assert model.weight.item() == pytest.approx(0.8)


def test_mmengines_factors_are_refused_or_left_to_it():
    from mmengine.optim import build_optim_wrapper

    config = {"optimizer": {"type": ours.SGD, "lr": 0.1}, "paramwise_cfg": {"custom_keys": {"bias": {"lr_mult": 0.1}}}}
    with pytest.raises(ValueError, match="lr_mult=None"):
        build_optim_wrapper(torch.nn.Linear(1, 1), config)
    config["optimizer"]["lr_mult"] = None
    wrapper = build_optim_wrapper(model := torch.nn.Linear(1, 1), config)
    before = model.bias.item()
    wrapper.update_params(model.bias.sum())
    assert model.bias.item() == pytest.approx(before - 0.01, abs=1e-6)


def test_omegaconfs_lists_and_dicts(tmp_path):
    import numpy as np
    from omegaconf import OmegaConf

    options = {"betas": [0.5, 0.75], "bounds": [0, None], "lr_mult": {"weight": 2}}
    config = OmegaConf.create(options)
    expected = og.Adam(params := {"weight": np.ones(1), "bias": np.ones(1)}, **options).config()
    assert og.Adam(params, **config).config() == expected
    listed = {"type": "adam", **options, "param_groups": [{"params": ["bias"], "betas": [0, 0]}]}
    assert og.from_config(OmegaConf.create(listed), params).config() == og.from_config(listed, params).config()

    torch.save(ours.Adam(line().named_parameters(), **config).state_dict(), tmp_path / "opt")
    assert torch.load(tmp_path / "opt", weights_only=True)["param_groups"][0]["betas"] == (0.5, 0.75)

    config = OmegaConf.create({"beta": 0.5, "betas": ["${beta}", 0.75]})
    for config.beta in (0.5, 0.25):
        og.adam_step(np.ones(1), np.ones(1), moment := np.zeros(1), np.zeros(1), step=1, betas=config.betas)
        assert moment == 1 - config.beta
