"""Weights and state that are replaced, moved or dropped between steps."""

import gc
import weakref

import pytest
import torch

import optim_gpu.torch as ours

from ..support import assert_close
from .support import assert_agree, bits, flat, give_gradients, pair, parameters, run, weights


def _replace_state(opt, param):
    opt.state[param] = {name: 2 * value for name, value in opt.state[param].items()}


def _replace_parameter(opt, param):
    """As when a point cloud is pruned."""
    entry, new = opt.state.pop(param), torch.nn.Parameter(param.detach()[:3].clone())
    opt.state[new] = {name: value[:3] if value.ndim else value for name, value in entry.items()}
    opt.param_groups[0]["params"][0] = new


EDITS = {
    "data": lambda opt, p: setattr(p, "data", p.data * 2),
    "strides": lambda opt, p: setattr(p, "data", p.data.as_strided((5, 32), (1, 5))),
    "shared memory": lambda opt, p: p.share_memory_(),
    "state's data": lambda opt, p: setattr(opt.state[p]["exp_avg"], "data", torch.ones_like(p)),
    "state in place": lambda opt, p: (opt.state[p]["exp_avg"].zero_(), opt.state[p]["step"].add_(5)),
    "state's tensor": lambda opt, p: opt.state[p].update(exp_avg=torch.ones_like(p), step=torch.tensor(9.0)),
    "entry": _replace_state,
    "cleared entry": lambda opt, p: opt.state[p].clear(),
    "cleared state": lambda opt, p: opt.state.clear(),
    "parameter": _replace_parameter,
    "frozen": lambda opt, p: p.requires_grad_(False),
    "options": lambda opt, p: opt.param_groups[0].update(betas=[0.5, 0.6], maximize=True, weight_decay=0.5),
    "amsgrad": lambda opt, p: (
        opt.param_groups[0].update(amsgrad=True),
        [entry.update(max_exp_avg_sq=torch.ones_like(entry["exp_avg"])) for entry in opt.state.values()],
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_users_change_between_steps_is_seen(edit, device):
    run(*(both := pair("Adam", device, lr=0.1)), steps=3)
    for opt in both:
        EDITS[edit](opt, weights(opt)[0])
    run(*both, steps=range(3, 6))
    assert_agree(*both, 6)
    assert_close(*(flat(opt.state[p]["exp_avg"] for p in weights(opt)) for opt in both), 6)


@pytest.mark.parametrize("has_private_check", [True, False])
@pytest.mark.parametrize("edit", ["data", "strides", "state's data"])
def test_without_the_compiled_scans_changes_are_still_seen(monkeypatch, edit, has_private_check):
    monkeypatch.setattr("optim_gpu.torch.device.scans_for", lambda *_: None)
    if not has_private_check:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    test_what_users_change_between_steps_is_seen(edit, "cpu")


def test_state_is_still_watched_if_torch_has_other_structs(monkeypatch):
    monkeypatch.setattr("optim_gpu.torch.tracking._offset_word", lambda: None)
    test_what_users_change_between_steps_is_seen("state's data", "cpu")


def test_a_weight_that_is_negated_lazily_at_its_address_is_refused():
    run(opt := ours.Adam(params := parameters("cpu")), steps=3)
    params[0].data = params[0].data._neg_view()
    with pytest.raises(TypeError, match="not lazily conjugated or negated"):
        opt.step()


def test_state_follows_a_model_that_changes_its_dtype_and_format(device):
    model = torch.nn.Conv2d(3, 4, 2, device=device)
    run(opt := ours.Adam(model.parameters()), steps=1)
    before = opt.state[model.weight]["exp_avg"].clone()
    model.to(torch.float64, memory_format=torch.channels_last)
    model.weight.grad.zero_()
    opt.step()
    moment = opt.state[model.weight]["exp_avg"]
    assert moment.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(moment, before.double() * 0.9)


def test_tensors_that_no_longer_fit_are_refused_before_a_write(device):
    run(opt := ours.Adam(params := parameters(device)), steps=2)
    before, grad = bits(opt), params[1].grad
    grad.data = grad.data[:5]
    with pytest.raises(ValueError, match=r"gradient of parameter 1: expected shape \(33,\)"):
        opt.step()
    run(ours.SGD(params, 0), steps=1)
    params[1].grad.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="gradient of parameter 1: expected a strided tensor with memory"):
        opt.step()
    give_gradients(opt, 0)
    assert bits(opt) == before
    params[1].data, params[1].grad = params[1].data[:5], None
    with pytest.raises(ValueError, match=r"exp_avg of parameter 1: expected .* shape \(5,\)"):
        opt.step()
    assert bits(opt)[0] == before[0]


def test_it_keeps_no_memory_that_the_caller_has_dropped(device):
    run(opt := ours.Adam(params := parameters(device)), steps=3)
    storages = [weakref.ref(x.untyped_storage()) for x in (params[0], params[0].grad, opt.state[params[0]]["exp_avg"])]
    opt.zero_grad()
    params[0].data, opt.state[params[0]]["exp_avg"] = params[0].data.clone(), torch.zeros_like(params[0])
    gc.collect()
    assert [each() for each in storages] == [None] * 3


def _shared(entry):
    for tensor in entry.values():
        tensor.share_memory_()


def _recounted(entry):
    entry["step"].data = torch.full_like(entry["step"], 7)


def _transposed(entry):
    entry.update({name: entry[name].t() for name in ("exp_avg", "exp_avg_sq")})


def _regrown(entry):
    entry["exp_avg"].untyped_storage().resize_(2**20)


@pytest.mark.parametrize("change", [_shared, _recounted, _transposed, _regrown])
def test_state_that_moves_or_becomes_a_view_is_followed(change):
    both = [module.Adam(parameters("cpu", shapes=[(4, 4)]), 0.1) for module in (ours, torch.optim)]
    run(*both, steps=2)
    for opt in both:
        change(opt.state[weights(opt)[0]])
    run(*both, steps=range(2, 5))
    assert_agree(*both, 5)
    assert len({int(opt.state[weights(opt)[0]]["step"]) for opt in both}) == 1


def test_state_that_moves_within_its_storage_is_followed():
    both = [module.SGD(parameters("cpu", shapes=[(4,)]), 0.1, 0.9) for module in (ours, torch.optim)]
    for opt in both:
        run(opt, steps=1)
        buffer, memory = opt.state[weights(opt)[0]]["momentum_buffer"], torch.arange(8.0)
        for step, half in enumerate(memory.chunk(2), 1):
            buffer.data = half
            run(opt, steps=[step])
    assert_agree(*both, 3)


def test_a_step_leaves_a_copy_on_write_of_its_state_alone():
    run(opt := ours.Adam(params := parameters("cpu")), steps=2)
    moment = opt.state[params[0]]["exp_avg"]
    before, lazy = moment.clone(), moment._lazy_clone()
    run(opt, steps=[2])
    assert torch.equal(lazy, before)
    assert not torch.equal(moment, before)


def test_a_released_parameter_and_foreign_entries_do_not_stop_the_rest(device):
    run(*(both := pair("Adam", device)), steps=1)
    for opt in both:
        opt.state["epoch"], released = 5, weights(opt)[0]
        kept, released.grad, released.data = released.data, None, released.new_empty(0)
        opt.step()
        released.data = kept
    run(*both, steps=[1])
    assert_agree(*both, 3)


def test_a_new_storage_at_the_old_address_is_noticed():
    both = [module.SGD(parameters("cpu", shapes=[(4, 4)]), 0.1, 0.9) for module in (ours, torch.optim)]
    for opt in both:
        run(opt, steps=1)
        buffer = opt.state[weights(opt)[0]]["momentum_buffer"]
        memory = buffer.numpy().copy()
        for step, array in enumerate((memory, memory.T), 1):
            buffer.data = torch.from_numpy(array)
            run(opt, steps=[step])
    assert_agree(*both, 3)
