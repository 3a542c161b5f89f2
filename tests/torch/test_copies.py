"""State that starts as the weights, through what torch's checkpointer and a caller do before the first real step."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import optim_gpu.torch as ours

from .support import bits, through_a_file

COPIES = {
    "z": lambda params: ours.ScheduleFreeAdamW(params, 0.1),
    "p0": lambda params: ours.Prodigy(params),
    "ema": lambda params: ours.Adam(params, 0.1, ema_decay=0.99),
}
every_copy = pytest.mark.parametrize("name", COPIES)


def made(name, device):
    net = torch.nn.ParameterDict({"w": torch.full((3, 2), -3.0, device=device)})
    return net, net["w"], COPIES[name](net.parameters())


def step(opt, param, grad):
    param.grad = torch.full_like(param, grad)
    opt.step()


@every_copy
@pytest.mark.parametrize(
    "between", ["nothing", "its own dict", "a copy of its dict", "a warmup", "new engines", "a deepcopy", "a file"]
)
def test_a_model_that_is_loaded_after_get_state_dict_counts_as_the_first(device, name, between):
    net, param, opt = made(name, device)
    get_state_dict(net, opt)  # It steps at a learning rate of 0.
    if between == "a deepcopy":
        net, param, opt = copy.deepcopy((net, param, opt))
    if between == "a file":
        saved, opt = through_a_file(opt.state_dict()), COPIES[name]([param])
        opt.load_state_dict(saved)
    net.load_state_dict({"w": torch.full((3, 2), 5.0)})
    if "dict" in between:
        opt.load_state_dict((copy.deepcopy if "copy" in between else dict)(opt.state_dict()))
    if between == "a warmup":
        lr, opt.lr = opt.lr, 0.0
        step(opt, param, 0)
        opt.lr = lr
    if between == "new engines":
        opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(1, device=device))]})
    if name != "p0":
        with opt.averaged():
            assert (param == 5).all()
    for _ in range(3):
        step(opt, param, -1 if name == "p0" else 0)
    assert (opt.state[param][name] == 5).all()
    assert torch.allclose(param, torch.tensor(5.000015 if name == "p0" else 5.0), rtol=0, atol=2e-6)


@every_copy
@pytest.mark.parametrize("in_place", [False, True])
def test_a_copy_that_a_checkpoint_brings_stays(device, name, in_place):
    net, param, opt = made(name, device)
    get_state_dict(net, opt)
    saved = opt.state_dict() if in_place else copy.deepcopy(opt.state_dict())
    saved["state"][0][name].fill_(7)
    saved["state"][0]["step"].fill_(1)
    if not in_place:
        opt.load_state_dict(saved)
    step(opt, param, 0)
    assert (opt.state[param][name] > 6).all()


@every_copy
def test_a_run_of_one_step_resumes_on_a_model_with_the_same_first_weights(name):
    (net, param, opt), (twin, resumed, other) = made(name, "cpu"), made(name, "cpu")
    step(opt, param, 1)
    weights, saved = copy.deepcopy(get_state_dict(net, opt))
    set_state_dict(twin, other, model_state_dict=weights, optim_state_dict=saved)
    for _ in range(9):
        step(opt, param, 1), step(other, resumed, 1)
    assert bits(opt) == bits(other)


def test_rows_are_reset_in_and_outside_inference_mode():
    _, param, opt = made("ema", "cpu")
    step(opt, param, 1)
    with torch.inference_mode():
        opt.reset(param, [0])
    opt.reset(param, [1])
    param.data.fill_(5)
    step(opt, param, 0)
    assert (opt.state[param]["ema"][:, 0] == 5).tolist() == [True, True, False]


@every_copy
def test_a_copy_that_a_step_has_taken_outlives_the_engines(device, name):
    net, param, opt = made(name, device)
    get_state_dict(net, opt)
    step(opt, param, 0)
    param.data.fill_(5)
    opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(1, device=device))]})
    step(opt, param, 0)
    assert (opt.state[param][name] < -2).all()


@every_copy
@pytest.mark.parametrize("how", ["all", "rows", "new rows", "rows, then saved"])
def test_weights_that_are_written_after_a_reset_count_as_the_first(device, name, how):
    _, param, opt = made(name, device)
    step(opt, param, 1)
    if how == "new rows":
        opt.replace(param, param := torch.nn.Parameter(param.detach().clone()), [0, -1, 2])
    else:
        opt.reset() if how == "all" else opt.reset(param, [1])
    param.data[1] = 5
    if how == "rows, then saved":
        saved, opt = through_a_file(opt.state_dict()), COPIES[name]([param])
        opt.load_state_dict(saved)
    step(opt, param, 0)
    assert (param[1] == 5).all()
    assert (opt.state[param][name][1] == 5).all()

    param.data[1] = 9  # It was taken once.
    opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(1, device=device))]})
    step(opt, param, 0)
    assert (opt.state[param][name][1] < 6).all()


@pytest.mark.parametrize("how", ["reset", "pruned"])
def test_prodigys_estimate_does_not_jump_when_state_is_dropped(device, how):
    params = [torch.nn.Parameter(torch.ones(size, device=device)) for size in (64, 16)]
    opt = ours.Prodigy(params)
    for _ in range(10):
        params[0].grad = torch.ones_like(params[0])
        step(opt, params[1], 1e-3)
    before = float(opt.param_groups[0]["d"])
    if how == "reset":
        opt.reset(params[0])
    else:
        opt.replace(params[0], new := torch.nn.Parameter(torch.ones(0, device=device)), [])
        params[0] = new
    params[0].grad = torch.full_like(params[0], 1e-3)
    step(opt, params[1], 1e-3)
    assert before <= float(opt.param_groups[0]["d"]) < 3 * before


def test_prodigys_estimate_does_not_jump_when_state_is_dropped_by_hand():
    opt = ours.Prodigy(params := [torch.nn.Parameter(torch.ones(size)) for size in (100, 1)])
    for _ in range(10):
        params[0].grad = torch.ones(100)
        step(opt, params[1], 1)
    before, params[0].grad = float(opt.param_groups[0]["d"]), None
    del opt.state[params[0]]
    for call in (opt.step, opt.step, lambda: opt.reset(params[1])):
        with pytest.raises(ValueError, match=r"d_numerator .*replace.*reset"):
            call()
    opt.state.clear()
    step(opt, params[1], 1e-3)
    assert float(opt.param_groups[0]["d"]) == before


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("as_attribute", [False, True])
def test_prodigys_estimate_follows_d0_until_a_step_has_advanced_it(steps, as_attribute):
    (_, param, opt), (_, twin, _) = made("p0", "cpu"), made("p0", "cpu")
    for _ in range(steps):
        step(opt, param, 1)
    if steps:
        opt.reset()
    if as_attribute:
        opt.d0 = 1e-3
    else:
        opt.param_groups[0]["d0"] = 1e-3
    param.data.copy_(twin)
    step(opt, param, 1), step(fresh := ours.Prodigy([twin], d0=1e-3), twin, 1)
    assert bits(opt) == bits(fresh)
    assert opt.param_groups[0]["d"] == 1e-3


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda params: ours.SGD(params, 0.1, ema_decay=0.99), [0.98219, 0.98026]),
        (lambda params: ours.ASGD(params, 0.1, t0=0, lambd=0), [0.77867, 0.75457]),
        (lambda params: ours.ScheduleFreeAdamW(params, 0.1), [1, 1]),
    ],
    ids=["ema", "asgd", "schedule-free"],
)
def test_a_sparse_embedding_is_averaged_in_all_rows(make, expected):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(50, 1), freeze=False, sparse=True)
    opt = make(table.parameters())
    for number in range(2000):
        opt.zero_grad()
        ((table(torch.tensor([number % 50])) - 1) ** 2 / 2).sum().backward()
        opt.step()
    with opt.averaged():
        assert table.weight[[0, -1], 0].tolist() == pytest.approx(expected, abs=2e-3 if expected[0] == 1 else 1e-5)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda params: ours.SGD(params, momentum=0.5), "lr_in_momentum", True),
        (ours.FTRL, "l1", 0.5),
        (ours.Prodigy, "d0", 0.5),
    ],
)
@pytest.mark.parametrize("between", ["nothing", "a load", "a deepcopy", "replace"])
def test_an_option_that_shapes_state_changes_only_after_a_reset(make, name, value, between):
    opt = make([param := torch.nn.Parameter(torch.ones(2))])
    step(opt, param, 1)
    if between == "a load":
        opt.load_state_dict(opt.state_dict())
    if between == "a deepcopy":
        param, opt = copy.deepcopy((param, opt))
    if between == "replace":
        opt.replace(param, param := torch.nn.Parameter(torch.ones(2)))
    param.grad = torch.ones(2)
    before, opt.param_groups[0][name] = bits(opt), value
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name}: expected it to stay"):
            opt.step()
    assert bits(opt) == before
    opt.reset()
    opt.step()
    assert opt.state[param]["step"] == 1


@pytest.mark.parametrize("how", ["file", "in place", "centered later"])
def test_state_that_stays_wider_than_int8_resumes(device, how):
    params = [torch.nn.Parameter(torch.arange(40.0, device=device)) for _ in range(2)]
    opt, twin = (ours.RMSprop([x], momentum=0.5, centered=how != "centered later", state_dtype="int8") for x in params)
    step(opt, params[0], 3)
    step(twin, params[1], 1)
    opt.centered = True
    step(opt, params[0], 2)
    params[1].data.copy_(params[0])
    if how == "in place":
        torch.utils._pytree.tree_map(torch.Tensor.copy_, twin.state_dict()["state"], opt.state_dict()["state"])
    else:
        twin.load_state_dict(through_a_file(opt.state_dict()))
    step(opt, params[0], 1), step(twin, params[1], 1)
    assert bits(opt) == bits(twin)
    assert opt.state[params[0]]["square_avg"].dtype == torch.float32
