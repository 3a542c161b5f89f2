"""`MuonAdamW` as the class that Trainer, timm and Lightning's fine-tuning callback build and extend."""

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")

from ..torch.test_muon_adamw import HIDDEN, assert_same, loss_of, muons, network  # noqa: E402
from .test_rules import ROWS, small_gpt2  # noqa: E402


def trainer_of(model, folder, *optimizer):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(str(folder), max_steps=2, weight_decay=0.3, report_to="none", use_cpu=True)
    dataset = [{"input_ids": row, "labels": row} for row in ROWS]
    return Trainer(model, arguments, train_dataset=dataset, optimizer_cls_and_kwargs=optimizer)


@pytest.mark.parametrize("keeps_groups", [True, False])
def test_trainer_builds_it(keeps_groups, tmp_path):
    model = small_gpt2()
    options = {"module" if keeps_groups else "model": model}  # Trainer passes the latter in place of its groups.
    (trainer := trainer_of(model, tmp_path, ours.MuonAdamW, options)).train()
    opt = trainer.optimizer.optimizer
    assert muons(opt, model) == [name for name, x in model.named_parameters() if ".h." in name and x.ndim == 2]
    assert [group["weight_decay"] for group in opt.param_groups] == ([0.3, 0] if keeps_groups else [0.1])
    assert all(opt.state[param]["step"] == 2 for param in model.parameters())


def test_trainers_groups_alone_are_refused(tmp_path):
    with pytest.raises(ValueError, match="module=model"):
        trainer_of(small_gpt2(), tmp_path, ours.MuonAdamW, {}).create_optimizer()


def test_lightnings_callback_adds_groups_and_resumes(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import BaseFinetuning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return loss_of(self.net)

        def configure_optimizers(self):
            return ours.MuonAdamW([x for x in self.parameters() if x.requires_grad], 0.1, module=self, clip_norm=0.1)

    class Thawing(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[:4])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 2:  # Lightning restores the groups on a resume, but leaves their layers frozen.
                self.make_trainable(module.net[2:4])
            if layers := {1: module.net[2:4], 3: module.net[:2]}.get(epoch):
                self.unfreeze_and_add_param_group(layers, optimizer, lr=0.01 * epoch)

    def fit(epochs, **resume):
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[Thawing()], **quiet)
        trainer.fit(module := Module(), torch.utils.data.DataLoader([0, 0]), **resume)
        trainer.save_checkpoint(tmp_path / str(epochs))
        return module.net, trainer.optimizers[0]

    fit(2)
    (straight, _), (resumed, opt) = fit(5), fit(5, ckpt_path=tmp_path / "2")
    assert_same(resumed, straight)
    assert muons(opt, resumed) == HIDDEN
    assert [(group["lr"], len(group["params"])) for group in opt.param_groups] == [(0.1, 2), (0.01, 4), (0.03, 3)]
    assert [int(opt.state[resumed[at].weight]["step"]) for at in (4, 3, 1)] == [10, 8, 4]


@pytest.fixture
def timm():
    """It is no part of the extra, since it needs a torchvision that was built for the installed torch."""
    return pytest.importorskip("timm")


@pytest.mark.parametrize("options", [{}, {"layer_decay": 0.5}, {"fallback_list": ["blocks.0.*"]}])
def test_timms_registry_builds_it(timm, options):
    from timm.optim._optim_factory import OptimInfo, default_registry
    from timm.scheduler import CosineLRScheduler

    default_registry.register(OptimInfo("muonadamw", ours.MuonAdamW, has_momentum=True, has_betas=True, has_eps=True))
    model = timm.models.VisionTransformer(img_size=8, patch_size=4, num_classes=3, embed_dim=8, depth=2, num_heads=2)
    options = {"lr": 0.1, "weight_decay": 0.05, "betas": (0.8, 0.9), **options}
    opt = timm.optim.create_optimizer_v2(model, "muonadamw", module=model, **options)
    theirs = timm.optim.create_optimizer_v2(model, "adamw", **options)
    for each in (opt, theirs):
        CosineLRScheduler(each, 10).step(3)
    assert [(x["lr"], x["weight_decay"]) for x in opt.param_groups] == [
        (x["lr"], x["weight_decay"]) for x in theirs.param_groups
    ]
    model(torch.randn(2, 3, 8, 8)).square().sum().backward()
    opt.step()
    blocks = "blocks.1." if "fallback_list" in options else "blocks."
    expected = [name for name, x in model.named_parameters() if name.startswith(blocks) and x.ndim == 2]
    assert [name for name, x in model.named_parameters() if "momentum_buffer" in opt.state[x]] == expected


@pytest.mark.parametrize("rule", ["LAMB", "LARS"])
def test_trust_ratio_false_is_what_timm_does_without_weight_decay(timm, rule):
    found, expected = network().double(), network().double()

    def groups(model, **flag):
        matrices, vectors = ([x for x in model.parameters() if x.ndim == ndim] for ndim in (2, 1))
        return [{"params": matrices, "weight_decay": 1e-30}, {"params": vectors, "weight_decay": 0, **flag}]

    if rule == "LAMB":
        theirs = timm.optim.Lamb(groups(expected), lr=0.1, max_grad_norm=None)
    else:
        theirs = timm.optim.Lars(groups(expected), lr=0.1, momentum=0.9, eps=0)
    for model, opt in ((found, getattr(ours, rule)(groups(found, trust_ratio=False), lr=0.1)), (expected, theirs)):
        for _ in range(4):
            opt.zero_grad()
            loss_of(model).backward()
            opt.step()
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-12)
