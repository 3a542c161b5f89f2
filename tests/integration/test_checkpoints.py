"""Checkpoints of bitsandbytes, torchao and optimi, and those that pass through torch's own checkpointers."""

import sys
from pathlib import Path

import pytest

from ..distributed.test_launch import PYTEST, run_together

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
torch = pytest.importorskip("torch")
ours = pytest.importorskip("optim_gpu.torch")


def stepped(make, dtype=torch.float32, steps=3, model=None, **options):
    model = model or torch.nn.Linear(64, 128, bias=False, dtype=dtype)
    opt = make(model.parameters(), lr=0.01, **options)
    for step in range(steps):
        model.weight.grad = torch.randn(128, 64, generator=torch.Generator().manual_seed(step), dtype=dtype)
        opt.step()
    return model, opt


def test_the_momentum_of_bitsandbytes_is_not_silently_lost():
    import bitsandbytes

    _, theirs = stepped(bitsandbytes.optim.SGD, momentum=0.9)
    _, opt = stepped(ours.SGD, steps=0, momentum=0.9)
    with pytest.raises(ValueError, match=r"found the unknown \['.*without \['momentum_buffer'\]"):
        opt.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_torchaos_low_bit_state_loads(kind, state_dtype):
    import torchao.optim

    with torch.compiler.set_stance("force_eager"):
        source, theirs = stepped(getattr(torchao.optim, kind))
    model, opt = stepped(ours.AdamW, steps=0, state_dtype=state_dtype)
    opt.load_state_dict(theirs.state_dict())
    opt.state_dtype = None  # The next step decodes the state.
    opt.step()
    assert opt.state[model.weight]["step"] == 3
    for name in ("exp_avg", "exp_avg_sq"):
        expected = theirs.state[source.weight][name].dequantize()
        assert torch.allclose(opt.state[model.weight][name], expected, rtol=2**-3 if state_dtype else 0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("Adam", {}), ("Adam", {"decouple_lr": True}), ("RAdam", {}), ("Lion", {})],
)
def test_optimis_run_goes_on(name, options):
    import optimi

    source, theirs = stepped(getattr(optimi, name), steps=9, betas=(0.75, 0.9), weight_decay=0.01, **options)
    model, opt = stepped(getattr(ours, name), steps=0)
    model.load_state_dict(source.state_dict())
    opt.load_state_dict(theirs.state_dict())
    opt.load_state_dict(opt.state_dict())
    model.weight.grad, source.weight.grad = torch.ones(2, 128, 64).unbind()
    opt.step(), theirs.step()
    assert torch.allclose(model.weight, source.weight, atol=1e-6)


@pytest.mark.parametrize("planner", ["ours", "torch's"])
def test_distributed_checkpoint_loads_torchs_bfloat16_run(planner, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    from optim_gpu.torch.checkpoint import LoadPlanner

    source, theirs = stepped(torch.optim.AdamW, torch.bfloat16)
    dcp.save(get_optimizer_state_dict(source, theirs), checkpoint_id=tmp_path)
    model, opt = stepped(ours.AdamW, torch.bfloat16, steps=0, clip_norm=1.0)
    state = get_optimizer_state_dict(model, opt)
    planner = LoadPlanner() if planner == "ours" else dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(model, opt, state)
    entry = opt.state[model.weight]
    assert (entry["step"], entry["remainder"].any(), opt.clip_norm) == (3, False, 1)
    assert torch.equal(entry["exp_avg_sq"], theirs.state[source.weight]["exp_avg_sq"].float())


@pytest.mark.parametrize("form", ["today's", "flattened", "the first release's"])
def test_distributed_checkpoint_carries_int8_state(form, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api

    source, first = stepped(ours.AdamW, state_dtype="int8")
    model, opt = stepped(ours.AdamW, steps=0, state_dtype="int8")
    options = api.StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    saved, state = (api.get_optimizer_state_dict(*each, options=options) for each in ((source, first), (model, opt)))
    if form == "the first release's":
        for entry in (*saved["state"].values(), *state["state"].values()):
            entry.update({name: x["int8_codes"] for name, x in entry.items() if isinstance(x, dict)})
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    api.set_optimizer_state_dict(model, opt, state, options=options)
    assert all(torch.equal(opt.state[model.weight][name], x) for name, x in first.state[source.weight].items())


def test_fsdp1_on_two_ranks(tmp_path):
    command = [sys.executable, *PYTEST, Path(__file__).with_name("on_fsdp1.py")]
    output = run_together([(command, {"RANK": str(at), "WORLD_SIZE": "2"}) for at in range(2)], tmp_path)
    assert output.count(" passed") == 2
