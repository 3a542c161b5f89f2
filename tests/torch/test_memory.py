"""State that is offloaded, resized, moved or dropped, and tensors that have no memory of their own."""

import weakref
from functools import partial

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import optim_gpu.torch as ours

from ..support import without_collector
from .support import bits, give_gradients, in_torch, parameters, run, stateful, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def offload(tensors):
    """Frees their memory, and returns what brings it back."""
    copies = [(tensor, tensor.clone()) for tensor in tensors]
    for tensor, _ in copies:
        tensor.untyped_storage().resize_(0)

    def reload():
        for tensor, copy in copies:
            tensor.untyped_storage().resize_(copy.nbytes)
            tensor.copy_(copy)

    return reload


@pytest.mark.parametrize("through_state_dict", [False, True])
def test_state_may_be_offloaded_between_steps(through_state_dict, device):
    opt = ours.Adam(params := [torch.ones(n, device=device) for n in (1, 2, 3)], 0.1)
    for _ in range(2):
        for param in params:
            param.grad = torch.ones_like(param)
        opt.step()
        state = opt.state_dict()["state"] if through_state_dict else opt.state
        offload([tensor for entry in state.values() for tensor in entry.values()])()
    assert torch.cat(params).tolist() == pytest.approx([0.8] * 6)


@pytest.mark.parametrize("name", ["step", "exp_avg", "exp_avg_scale", "mu_product", "ema", "remainder"])
def test_offloaded_state_stops_only_the_step_that_needs_it(name, device):
    opt, alone = (ours.NAdam(parameters(device, torch.bfloat16), state_dtype="int8", ema_decay=0.5) for _ in range(2))
    run(opt, alone, steps=1)
    reload = offload([opt.state[weights(opt)[0]][name]])
    saved = opt.state_dict()
    for needs_it in (opt.step, lambda: alone.load_state_dict(saved)):
        with pytest.raises(TypeError, match=f"{name} of parameter 0: .*storage was freed"):
            needs_it()
    for each in (opt, alone):
        weights(each)[0].grad = None
        each.step()
    reload()
    run(opt, alone, steps=1)
    assert bits(opt) == bits(alone)


def test_a_storage_that_is_too_small_is_refused():
    run(opt := ours.Adam(params := parameters("cpu")), steps=1)
    opt.state[params[0]]["exp_avg"].untyped_storage().resize_(8)
    with pytest.raises(TypeError, match="exp_avg of parameter 0"):
        opt.step()


def test_a_norm_that_was_moved_is_not_written_at_its_old_address():
    opt = ours.SGD([w := torch.ones(1)], clip_norm=9)
    for size in (1.0, 2.0):
        w.grad = torch.full((1,), size)
        opt.step()
        assert opt.grad_norm.share_memory_() == size


def test_dropping_an_optimizer_frees_its_state_without_the_garbage_collector(device):
    run(ours.Adam(parameters(device)), steps=1)  # torch's first step imports modules, whose frames make cycles.
    with without_collector():
        run(opt := ours.Adam(params := parameters(device), clip_norm=1), steps=2)
        opt.load_state_dict(opt.state_dict())
        run(opt, steps=2)
        moment = weakref.ref(opt.state[params[0]]["exp_avg"])
        del opt
        assert moment() is None


def test_a_parameter_may_be_swapped_as_a_module_converts_it():
    run(opt := ours.SGD(params := [torch.ones(2)], 1, ema_decay=0.5), steps=1)
    torch.utils.swap_tensors(params[0], torch.zeros(2))
    params[0].grad = torch.ones(2)
    opt.step()
    assert params[0].tolist() == [-1, -1]


DROPS = {
    "cleared": lambda opt, w: opt.state.clear(),
    "deleted": lambda opt, w: opt.state.__delitem__(w),
    "popped": lambda opt, w: opt.state.pop(w),
    "an entry assigned": lambda opt, w: opt.state.__setitem__(w, {k: x.clone() for k, x in opt.state[w].items()}),
    "updated": lambda opt, w: opt.state.update({w: {}}),
    "all assigned": lambda opt, w: setattr(opt, "state", {}),
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS.keys())
@pytest.mark.parametrize("wrap", [lambda opt: opt, ours.Combined])
def test_state_that_is_dropped_is_freed_before_the_next_step(drop, wrap):
    run(ours.Adam(parameters("cpu")), steps=1)
    with without_collector():
        run(opt := wrap(ours.Adam(params := parameters("cpu"))), steps=2)
        moment = weakref.ref(opt.state[params[0]]["exp_avg"])
        drop(opt, params[0])
        assert moment() is None


def test_logged_norms_skips_and_estimates_keep_their_values(device):
    opt, w = ours.Prodigy(params := [torch.ones(1, device=device)], skip_nonfinite=True), params[0]
    log, expected = [], []
    for size in (1, 2, torch.inf, 3, 4):
        w.grad = torch.full_like(w, size)
        opt.step()
        opt.state_dict()
        log.append((opt.grad_norm, opt.skipped, opt.param_groups[0]["d"]))
        expected.append([x.item() for x in log[-1]])
    assert [[x.item() for x in each] for each in log] == expected
    assert expected[-1][2] > expected[0][2]


RESIZES = {
    "pruned": lambda x: x[torch.tensor([0, 2, 3])],
    "pruned by one": lambda x: x[1:].clone(),
    "padded": lambda x: torch.cat([x, torch.zeros(5, 3, device=x.device, dtype=torch.bfloat16)]),
}


def resize_by_hand(opt, resize, names=("exp_avg", "exp_avg_sq"), resize_weights=None):
    listed = opt.param_groups[0]["params"]
    entry, listed[0] = opt.state.pop(listed[0]), torch.nn.Parameter((resize_weights or resize)(listed[0].detach()))
    entry.update({name: resize(entry[name]) for name in names or entry.keys() - {"step"}})
    opt.state[listed[0]] = entry
    return listed[0]


@pytest.mark.parametrize("resize", RESIZES.values(), ids=RESIZES.keys())
@pytest.mark.parametrize("saved_at_once", [False, True])
def test_remainders_start_afresh_when_splatting_code_resizes_the_moments(resize, saved_at_once, device):
    run(opt := ours.Adam(parameters(device, torch.bfloat16, [(10, 3)]), 0.01), steps=2)
    param = resize_by_hand(opt, resize)
    expected = ours.Adam([twin := torch.nn.Parameter(param.detach().clone())], 0.01)
    expected.state[twin] = {name: opt.state[param][name].clone() for name in ("step", "exp_avg", "exp_avg_sq")}
    if saved_at_once:
        opt.load_state_dict(opt.state_dict())
    run(opt, expected, steps=2)
    assert bits(opt) == bits(expected)


@pytest.mark.parametrize("resize", [*RESIZES.values(), lambda x: x.flip(0)], ids=[*RESIZES, "reordered"])
@pytest.mark.parametrize("options", [{"ema_decay": 0.5}, {"state_dtype": "int8"}])
def test_moments_that_leave_the_average_or_their_scales_behind_are_refused(resize, options):
    run(opt := ours.Adam(parameters("cpu", torch.float32, [(10, 3)]), 0.01, **options), steps=2)
    resize_by_hand(opt, lambda x: resize(x).to(x.dtype))
    give_gradients(opt, 2)
    before = bits(opt)
    for call in (opt.step, opt.state_dict):
        with pytest.raises(ValueError, match=r"opt\.replace"):
            call()
    assert bits(opt) == before


def test_a_new_parameter_with_zeroed_moments_keeps_its_average():
    run(opt := ours.Adam(params := parameters("cpu", shapes=[(4, 3)]), ema_decay=1), steps=1)
    average = opt.state[params[0]]["ema"].clone()
    param = resize_by_hand(opt, torch.zeros_like, resize_weights=torch.ones_like)
    run(opt, steps=1)
    assert torch.equal(opt.state[param]["ema"], average)


@pytest.mark.parametrize("stepped", [False, True])
def test_the_average_of_a_row_whose_state_is_padded_with_zeros_starts_from_its_weights(stepped, device):
    opt = ours.Adam([w := torch.ones(2, 3, device=device)], 0.5, ema_decay=0.5)
    w.grad = torch.ones_like(w)
    opt.step(), opt.step()
    pad = partial(torch.nn.functional.pad, pad=(0, 0, 0, 1))
    w = resize_by_hand(opt, pad, names=None, resize_weights=partial(pad, value=7))
    if stepped:
        opt.lr, w.grad = 0, torch.zeros_like(w)
        opt.step()
    with opt.averaged():
        assert w[:, 0].tolist() == pytest.approx([0.125 if stepped else 0.25] * 2 + [7], abs=1e-6)


def test_floats_that_replace_int8_codes_are_refused_unless_they_are_zeros():
    run(opt := ours.SGD(params := parameters("cpu"), 0, 1.0, state_dtype="int8"), steps=1)
    entry = opt.state[params[0]]
    entry["momentum_buffer"] = entry["momentum_buffer"] * 0.5
    with pytest.raises(ValueError, match="expected floats, or int8 codes"):
        opt.step()
    entry["momentum_buffer"], opt.lr = torch.zeros_like(params[0]), 1
    params[0].data.zero_(), params[0].grad.fill_(0.5)
    opt.step()
    assert (params[0] == -0.5).all()


@in_torch
def test_parameters_on_the_meta_device_get_torchs_state(name):
    both = [
        getattr(x, name)([torch.ones(2, 3, device="meta"), torch.ones(2)], **stateful(name))
        for x in (ours, torch.optim)
    ]
    for opt in both:
        for step in range(2):
            give_gradients(opt, step)
            opt.step()
            both[0].load_state_dict(both[0].state_dict())
    mine, theirs = (opt.state[weights(opt)[0]] for opt in both)
    assert {key: x.shape for key, x in mine.items()} == {"step": ()} | {key: x.shape for key, x in theirs.items()}
    assert (mine["step"], all(x.is_meta for key, x in mine.items() if key != "step")) == (2, True)
    assert torch.allclose(*(weights(opt)[1] for opt in both))


@pytest.mark.parametrize("which", ["parameter", "gradient"])
def test_a_subclass_without_memory_is_refused_by_name(which):
    def make(wrapped):
        return TwoTensor(torch.ones(2), torch.ones(2)) if wrapped else torch.ones(2)

    opt = ours.SGD([w := make(which == "parameter")])
    w.grad = make(True)
    with pytest.raises(TypeError, match=rf"{which} .*0: .*the subclass TwoTensor"):
        opt.step()


def test_the_average_of_a_parameter_that_was_never_stepped_says_why_it_is_missing():
    opt = ours.SGD([w := torch.ones(1)], ema_decay=0.5)
    with pytest.raises(KeyError, match="no 'ema': state is made at a parameter's first gradient"):
        opt.state[w]["ema"]
    assert type(opt.state_dict()["state"][0]) is dict


@pytest.mark.parametrize(("before", "after"), [((4, 3), (0, 3)), ((4, 2), (4,)), ((4,), (4, 2))])
def test_any_other_shape_counts_as_resized(before, after):
    run(opt := ours.Adam(params := parameters("cpu", torch.bfloat16, [before]), ema_decay=0.5), steps=1)
    params[0].data, entry = params[0].new_ones(after), opt.state[params[0]]
    entry.update(exp_avg=torch.ones(after), exp_avg_sq=torch.ones(after))
    with pytest.raises(ValueError, match=r"ema of parameter 0: .*replace"):
        opt.state_dict()
    del entry["ema"]
    run(opt, steps=1)
    assert (entry["ema"].shape, entry["remainder"].shape, entry["step"]) == (after, (*after, 2), 2)
