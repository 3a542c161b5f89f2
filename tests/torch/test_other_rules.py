"""The torch classes of the rules in PAIRED_CASES, and the rest of `torch.optim`'s names."""

import copy
import importlib

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours

from ..support import assert_close
from ..table import every_paired_case
from .support import bits, flat, give_gradients, needs_the_pinned_torch, parameters, run, through_a_file, weights

SHAPES = [(5, 32), (32, 5), (33,), (), (2, 3, 4)]


def made(module, name, device, dtype=torch.float32, **options):
    return getattr(module, name)(parameters(device, dtype, SHAPES[: 2 if "Muon" in name else None]), **options)


def test_every_public_name_of_torch_optim_is_here():
    passed = {name for name in torch.optim.__all__ if getattr(ours, name) is getattr(torch.optim, name)}
    assert passed - {"swap_in_optimizer_params_and_state"} == {"LBFGS", "lr_scheduler", "swa_utils"}
    assert {*torch.optim.__all__} <= {*ours.__all__}
    assert importlib.import_module("optim_gpu.torch.lr_scheduler") is torch.optim.lr_scheduler


@every_paired_case
def test_it_steps_like_the_array_class_and_resumes_to_the_bit(device, case):
    opt = made(
        ours,
        case.rule,
        device,
        torch.float64,
        **case.options | ({"ns_dtype": "float64"} if "Muon" in case.rule else {}),
    )
    plain = case.optimizer(arrays := [param.detach().cpu().numpy().copy() for param in weights(opt)])
    run(opt, steps=2)
    resumed = getattr(ours, case.rule)(copy.deepcopy(weights(opt)))
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    run(opt, resumed, copied := copy.deepcopy(opt), steps=range(2, 5))
    assert bits(opt) == bits(resumed) == bits(copied)
    for step in range(5):
        give_gradients(opt, step)
        plain.step([param.grad.cpu().numpy() for param in weights(opt)])
    assert_close(flat(weights(opt)), np.concatenate([x.ravel() for x in arrays]), 5)


@every_paired_case
def test_replace_and_reset_do_what_they_do_on_arrays(device, case):
    opt = made(
        ours,
        case.rule,
        device,
        torch.float64,
        **case.options | ({"ns_dtype": "float64"} if "Muon" in case.rule else {}),
    )
    plain, rows = case.optimizer([param.detach().cpu().numpy().copy() for param in weights(opt)]), [4, -1, 0]
    for step in range(6):
        if step == 2:
            opt.replace(old := weights(opt)[0], new := old.detach()[rows] + 1, rows)
            plain.replace(0, new.cpu().numpy().copy(), rows)
            opt.reset(weights(opt)[1], [3]), plain.reset(1, [3])
        if step == 4:
            opt.reset(), plain.reset()
        run(opt, steps=[step])
        plain.step([param.grad.cpu().numpy() for param in weights(opt)])
    assert_close(flat(weights(opt)), np.concatenate([x.ravel() for x in plain.param_groups[0]["params"]]), 6)


def sparse_run(opt, steps, sparse_dim):
    for step in steps:
        give_gradients(opt, step)
        for param in weights(opt):
            shown = torch.rand(param.shape[:sparse_dim], generator=torch.Generator().manual_seed(step)) < step % 3 / 3
            param.grad[~shown] = 0
            param.grad = param.grad.to_sparse(sparse_dim)
        opt.step()


def stepped(opt, steps):
    sparse_run(opt, steps, 1) if "Sparse" in type(opt).__name__ else run(opt, steps=steps)
    return opt


@pytest.mark.parametrize("name", ["Rprop", "ASGD", "Adafactor", "Muon", "SparseAdam"])
@pytest.mark.parametrize("modules", [(ours, torch.optim), (torch.optim, ours)], ids=["to torch", "from torch"])
def test_checkpoints_swap_with_torchs(device, name, modules):
    needs_the_pinned_torch(name == "Muon")

    def new(module, **options):
        return getattr(module, name)(parameters(device, shapes=SHAPES[: 2 if name == "Muon" else 3]), **options)

    first, second = stepped(new(modules[0], lr=0.1), range(3)), new(modules[1])
    second.load_state_dict(through_a_file(first.state_dict()))
    for param, source in zip(weights(second), weights(first), strict=True):
        param.data.copy_(source)
    start, found, expected = flat(weights(first)), *(flat(weights(stepped(x, range(3, 6)))) for x in (second, first))
    if name == "Muon":  # torch multiplies in bfloat16.
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected - start)
    else:
        assert_close(found, expected, 3)


@pytest.mark.parametrize("name", ["Rprop", "ASGD"])
def test_after_only_a_skipped_step_torch_starts_afresh(device, name):
    give_gradients(opt := made(ours, name, device, skip_nonfinite=True), 0)
    weights(opt)[0].grad[0] = torch.nan
    opt.step()
    (theirs := made(torch.optim, name, device)).load_state_dict(through_a_file(opt.state_dict()))
    run(opt, theirs, steps=2)
    assert_close(flat(weights(opt)), flat(weights(theirs)), 2)


@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_sparse_adam_moves_only_what_a_gradient_has_and_counts_an_empty_one(device, sparse_dim):
    both = [module.SparseAdam(parameters(device, shapes=SHAPES[:2]), 0.1, eps=0.1) for module in (ours, torch.optim)]
    for opt in both:
        sparse_run(opt, range(6), sparse_dim)
    assert_close(flat(weights(both[0])), flat(weights(both[1])), 6)


def test_an_embeddings_sparse_gradient_takes_row_wise_adagrad_as_its_dense_one_does(device):
    make = torch.nn.Embedding.from_pretrained
    tables = [make(torch.ones(9, 4, device=device), False, sparse=sparse) for sparse in (False, True)]
    for table in tables:
        (table(torch.tensor([3, 5, 3], device=device)) * torch.arange(4, device=device)).sum().backward()
        (opt := ours.RowwiseAdagrad(table.parameters())).step()
    assert opt.state[table.weight]["sum"].tolist() == [[{3: 14, 5: 3.5}.get(row, 0)] for row in range(9)]
    assert tables[0].weight.tolist() == tables[1].weight.tolist()


def test_prodigys_estimate_is_in_every_group_and_may_be_edited(device):
    x, y = (torch.zeros(2, device=device) for _ in range(2))
    opt = ours.Prodigy([x], d0=0.5, use_bias_correction=True, decouple=False)
    assert (opt.param_groups[0]["d"], opt.bias_correction, opt.decoupled_weight_decay) == (0.5, True, False)
    x.grad = y.grad = torch.ones(2, device=device)
    for _ in range(9):
        opt.step()
    opt.add_param_group({"params": y})
    assert float(opt.param_groups[1]["d"]) > 0.5
    opt.param_groups[0].update(d=0.125, d_max=0.125, d_coef=0)
    opt.step()
    assert [(float(group["d"]), float(group["k"])) for group in opt.param_groups] == [(0.125, 10)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_schedule_frees_modes_return_to_the_bit(device, dtype):
    run(opt := made(ours, "ScheduleFreeAdamW", device, dtype, lr=0.3), steps=3)
    before = bits(opt)
    with opt.averaged():
        average = bits(opt)
    opt.eval(), opt.eval()
    assert bits(opt) == average != before
    for call in (opt.step, opt.reset, opt.averaged().__enter__):
        with pytest.raises(RuntimeError, match=r"train\(\)"):
            call()
    opt.train(), opt.train()
    assert bits(opt) == before


def test_schedule_free_resumes_from_a_checkpoint_taken_in_eval_mode(device):
    run(opt := made(ours, "ScheduleFreeAdamW", device, lr=0.3), steps=3)
    opt.eval()
    resumed = ours.ScheduleFreeAdamW(copy.deepcopy(weights(opt)))
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    resumed.train(), opt.train()
    run(opt, resumed, steps=range(3, 5))
    assert_close(flat(weights(resumed)), flat(weights(opt)), 3)


def test_a_group_may_have_prodigyopts_names(device):
    (x := torch.ones(1, device=device)).grad = torch.ones(1, device=device)
    ours.Prodigy([{"params": [x], "use_bias_correction": True}], d0=0.1).step()
    assert x.item() == pytest.approx(0.9)


def test_muons_products_ignore_the_callers_modes(device):
    opt, plain = (made(ours, "Muon", device, lr=1, ns_dtype="float32") for _ in range(2))
    for step, mode in enumerate([torch.inference_mode(), torch.autocast(device), torch.enable_grad()]):
        give_gradients(opt, step)
        with mode:
            opt.step()
    run(plain, steps=3)
    assert bits(opt) == bits(plain)


def test_schedule_free_trains_on_from_weights_that_were_edited_in_eval_mode(device):
    run(opt := made(ours, "ScheduleFreeAdamW", device, lr=0.3), steps=3)
    opt.eval()
    (param := weights(opt)[0]).detach().fill_(2)
    opt.train(), opt.eval()
    assert_close(flat([param]), np.full(param.numel(), 2, "float32"), 3)


def test_a_reset_reaches_the_tensor_that_holds_prodigys_estimate(device):
    run(opt := made(ours, "Prodigy", device, d0=0.5), steps=[0] * 9)
    assert (d := opt.state_dict()["param_groups"][0]["d"]) > 0.5
    opt.reset()
    assert d == opt.param_groups[0]["d"] == 0.5


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_full_precision_decodes_state(device, state_dtype):
    run(opt := made(ours, "AdamW", device, state_dtype=state_dtype), steps=1)
    moment = opt.full_precision(param := weights(opt)[0], "exp_avg")
    torch.testing.assert_close(moment, 0.1 * param.grad, rtol=0.13 if state_dtype else 1e-6, atol=0)
    assert moment.data_ptr() != opt.state[param]["exp_avg"].data_ptr()
    with pytest.raises(ValueError, match=r"name: expected one of \['exp_avg', 'exp_avg_sq'\], found 'ema'"):
        opt.full_precision(param, "ema")
