"""`MuonAdamW` as the class that Trainer and Lightning's fine-tuning callback build and extend."""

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
