"""Steps of the torch classes in CUDA graphs."""

import gc

import pytest
import torch

import optim_gpu.torch as ours

from ..support import assert_close
from .support import flat, give_gradients, parameters

SHAPES = [(5, 32), (33,), (3, 7)]


def capture(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph


class Twins:
    """An optimizer on a GPU after its warm-up, and one on the host that only takes ordinary steps."""

    def __init__(self, put, name="AdamW", shapes=SHAPES, **options):
        self.put, self.rates = put, (put(torch.tensor(0.1), 0), torch.tensor(0.1))
        self.twins = parameters("cpu", shapes=shapes)
        self.params = [put(each, 0) for each in self.twins]
        self.opt, self.plain = (
            getattr(ours, name)(
                [{"params": params[:1], "lr": 0.05}, {"params": params[1:]}], lr, capturable=True, **options
            )
            for params, lr in zip((self.params, self.twins), self.rates, strict=True)
        )
        self.steps = 0
        self.step()

    def new_gradients(self):
        for param in self.params:
            param.grad = self.put(torch.zeros(param.shape), 0)
        return [param.grad for param in self.params]

    def step(self, graph=None, buffers=None):
        """With a graph, the gradients are written into the buffers that it was captured with."""
        give_gradients(self.plain, self.steps)
        for twin, buffer in zip(self.twins, buffers or self.new_gradients(), strict=True):
            twin.grad = None if buffer is None else twin.grad
            if buffer is not None:
                buffer.copy_(twin.grad)
        graph.replay() if graph else self.opt.step()
        self.plain.step()
        self.steps += 1

    def assert_agree(self):
        assert_close(flat(self.params), flat(self.twins), self.steps)
        assert [int(self.opt.state[p]["step"]) for p in self.params] == [
            int(self.plain.state[p]["step"]) for p in self.twins
        ]


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"clip_norm": 1.0}), ("NAdam", {}), ("LAMB", {})])
def test_replays_follow_a_tensor_rate_and_gradients_that_no_step_has_seen(name, options, put, trace):
    both = Twins(put, name, **options)
    buffers = both.new_gradients()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), trace() as counts:
        both.opt.step()
    assert (counts.syncs, counts.allocated_bytes, counts.modules_loaded) == (0, 0, 0)
    both.assert_agree()  # A capture takes no step.
    for _ in range(3):
        for rate in both.rates:
            rate.mul_(0.5)
        both.step(graph, buffers)
    both.assert_agree()
    assert not options or float(both.opt.grad_norm) == pytest.approx(float(both.plain.grad_norm), rel=1e-12)


def test_each_graph_keeps_its_gradients_and_numbers_beside_ordinary_steps(put):
    both, graphs = Twins(put), []
    for decay in (0.5, 0.25):
        both.opt.weight_decay = decay
        buffers = both.new_gradients()
        if decay == 0.25:
            buffers[1] = both.params[1].grad = None
        graphs.append((decay, capture(both.opt.step), buffers))
    for decay, graph, buffers in [*graphs, (0.25, None, None), graphs[0], (0.25, None, None), graphs[1]]:
        both.plain.weight_decay = decay
        both.step(graph, buffers)
    both.assert_agree()


def test_a_graph_carries_tables_that_take_several_launches(put):
    both = Twins(put, shapes=[(2,)] * 200)
    buffers = both.new_gradients()
    graph = capture(both.opt.step)
    both.step()
    both.step(graph, buffers)
    both.assert_agree()


def test_a_graph_outlives_the_engine_that_it_was_captured_with(put):
    both = Twins(put, clip_norm=1.0)
    buffers = both.new_gradients()
    graph = capture(both.opt.step)
    for opt in (both.opt, both.plain):
        opt.state["note"] = "calls for new engines"
    both.step()
    gc.collect()
    torch.cuda.empty_cache()
    both.step(graph, buffers)
    both.assert_agree()


def test_replays_advance_the_count_of_a_state_dict(put):
    both = Twins(put)
    buffers = both.new_gradients()
    graph = capture(both.opt.step)
    saved = both.opt.state_dict()
    both.step(graph, buffers)
    assert saved["state"][0]["step"].item() == 2


def test_one_warm_up_is_enough_after_a_load_and_a_state_dict(put):
    both = Twins(put)
    both.opt.load_state_dict(both.opt.state_dict())
    both.opt.state_dict()
    both.step()
    buffers = both.new_gradients()
    both.step(capture(both.opt.step), buffers)
    both.assert_agree()


def _transposed(both):
    both.params[0].grad = both.put(torch.ones(32, 5).t(), 0)


def _tensor_betas(both):
    both.opt.param_groups[0]["betas"] = both.put(torch.tensor(0.5), 0), 0.9


REFUSED = {
    "other state": lambda both: both.opt.state.clear(),
    "another switch": lambda both: both.opt.param_groups[0].update(amsgrad=True),
    "another layout": _transposed,
    "a rate on the CPU": lambda both: both.opt.param_groups[0].update(lr=torch.tensor(0.05)),
    "a tensor that is read on the host": _tensor_betas,
}


@pytest.mark.parametrize("change", REFUSED.values(), ids=REFUSED.keys())
def test_a_capture_that_needs_a_new_plan_or_a_wait_is_refused(change, put):
    change(both := Twins(put))
    with pytest.raises(RuntimeError, match="CUDA graph"):
        capture(both.opt.step)
    assert_close(flat(both.params), flat(both.twins))


@pytest.mark.parametrize("devices", [(0,), (0, -1), (0, 1)])
def test_a_first_step_and_one_on_several_devices_are_refused(devices, put):
    opt = ours.SGD(params := [put(torch.zeros(3), device) for device in devices], 1)
    for param, device in zip(params, devices, strict=True):
        param.grad = put(torch.ones(3), device)
    if warm := len(devices) > 1:
        opt.step()
    with pytest.raises(RuntimeError, match="only on one GPU" if warm else "only after an ordinary one"):
        capture(opt.step)
    assert (flat(params) == -int(warm)).all()


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_muons_replays_step_in_memory_of_the_graphs_own(name, put, trace):
    both = Twins(put, name, [(4, 9), (6, 5), (4, 9)], ns_dtype="float32", ns_steps=2, skip_nonfinite=True)
    buffers = both.new_gradients()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), trace() as counts:
        both.opt.step()
    assert counts.syncs == 0
    for _ in range(2):
        both.step(graph, buffers)
        both.params[0].grad = None  # An ordinary step then puts other addresses into the tables that the graph shares.
        both.step(buffers=[None, *buffers[1:]])
        gc.collect()
    both.assert_agree()


def test_a_combined_shares_its_norm_within_a_graph(put):
    def made(device):
        matrix, vector = (put(each, device) for each in parameters("cpu", shapes=[(4, 5), (7,)]))
        members = ours.Muon([matrix], 0.1, ns_dtype="float32", ns_steps=1), ours.AdamW([vector], 0.1, eps=0.1)
        matrix.grad, vector.grad = matrix.clone(), vector.clone()
        (opt := ours.Combined(*members, clip_norm=0.5)).step()
        return opt, [matrix, vector]

    (opt, params), (plain, twins) = made(0), made(-1)
    graph = capture(opt.step)
    for _ in range(2):
        for each in (*params, *twins):
            each.grad[0] += 3
        graph.replay()
        plain.step()
    assert_close(flat(params), flat(twins), 3)
    assert float(opt.grad_norm) == pytest.approx(float(plain.grad_norm))
