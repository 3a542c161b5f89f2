"""Combined and Schedule-Free under trainers, and our classes beside their authors' own."""

import copy

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")

from ..torch.support import assert_agree, parameters, run, through_a_file, weights  # noqa: E402

ROWS = [[(3 * row + at) % 16 for at in range(8)] for row in range(12)]


def small_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=2, n_head=2))


def assert_resumes(train, folder):
    straight, resumed = small_gpt2(), small_gpt2()
    losses = train(straight, ROWS, str(folder))
    assert train(resumed, ROWS, str(folder), str(folder / "checkpoint-3")) == losses
    assert all(map(torch.equal, straight.parameters(), resumed.parameters()))
    assert not any(map(torch.equal, straight.parameters(), small_gpt2().parameters()))


def test_muon_and_adamw_resume_under_hugging_faces_trainer(tmp_path):
    import muon_trainer

    assert_resumes(muon_trainer.train, tmp_path)


@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "Prodigy", "Adafactor"])
def test_so_do_the_rules_with_modes_and_shared_state(name, tmp_path, monkeypatch):
    import muon_trainer

    class InItsPlace(getattr(ours, name)):
        def __init__(self, groups, **_):
            super().__init__(groups)

    monkeypatch.setattr(muon_trainer, "MuonAdamW", InItsPlace)
    assert_resumes(muon_trainer.train, tmp_path)


def test_lightning_trains_and_resumes_a_combined_optimizer(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.line = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            return self.line(torch.ones(2)).square().sum()

        def configure_optimizers(self):
            opt = ours.Combined(ours.Muon([self.line.weight], 0.1), ours.AdamW([self.line.bias], 0.1), clip_norm=0.1)
            return [opt], [ours.lr_scheduler.StepLR(opt, 1, 0.5)]

    def fit(epochs, **resume):
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=epochs, **quiet)
        trainer.fit(module := Module(), torch.utils.data.DataLoader([0, 0]), **resume)
        trainer.save_checkpoint(tmp_path / str(epochs))
        return [param.tolist() for param in module.parameters()]

    assert fit(1) != fit(3) == fit(3, ckpt_path=tmp_path / "1")


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True}])
def test_prodigy_steps_as_prodigyopt_does(options):
    import prodigyopt

    both = [module.Prodigy(parameters("cpu", torch.float64)[:2], d0=0.01, **options) for module in (ours, prodigyopt)]
    for _ in range(40):
        run(*both, steps=[0])
    assert_agree(*both, 40)
    assert float(both[0].param_groups[0]["d"]) == pytest.approx(both[1].param_groups[0]["d"])
    assert both[1].param_groups[0]["d"] > 0.01


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_run_of_schedulefree_goes_on_here(mode):
    import schedulefree

    theirs = schedulefree.AdamWScheduleFree(parameters("cpu", torch.float64), 0.1, weight_decay=0.1, warmup_steps=5)
    theirs.train()
    run(theirs, steps=3)
    getattr(theirs, mode)()
    (opt := ours.ScheduleFreeAdamW(copy.deepcopy(weights(theirs)))).load_state_dict(through_a_file(theirs.state_dict()))
    for each in (opt, theirs):
        each.train()
        run(each, steps=range(3, 8))
        each.eval()
    assert_agree(opt, theirs, 8)


@pytest.mark.parametrize("options", [{"betas": (0, 0.9), "d_coef": 0}, {"use_bias_correction": True}])
def test_a_run_of_prodigyopt_goes_on_here(options):
    import prodigyopt

    params = parameters("cpu", torch.float64)[:2]
    torch.nn.init.zeros_(params[1])
    theirs = prodigyopt.Prodigy(params, d0=0.01, weight_decay=0.1, decouple=False, **options)
    run(theirs, steps=[0] * 30)
    (opt := ours.Prodigy(copy.deepcopy(params))).load_state_dict(through_a_file(theirs.state_dict()))
    run(opt, theirs, steps=[0] * 5)
    assert_agree(opt, theirs, 5)
