"""With timm. It needs a torchvision that was built for the installed torch, which `make test-cuda` has."""

import pytest

pytestmark = [pytest.mark.timm, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")

from ..test_manual import run_recipe  # noqa: E402
from .test_muon_adamw import loss_of, network  # noqa: E402


@pytest.fixture
def timm():
    pytest.importorskip("timm.optim")  # timm itself does not import it.
    return pytest.importorskip("timm")


@pytest.mark.parametrize("options", [{}, {"layer_decay": 0.5}, {"fallback_list": ["blocks.0.*"]}])
def test_timms_registry_builds_it(timm, options):
    from timm.scheduler import CosineLRScheduler

    model = timm.models.VisionTransformer(img_size=8, patch_size=4, num_classes=3, embed_dim=8, depth=2, num_heads=2)
    assert isinstance(run_recipe("timm's registry", model=model)["opt"], ours.MuonAdamW)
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
