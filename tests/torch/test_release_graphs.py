"""`release_graphs` in the torch classes."""

import pytest
import torch

import optim_gpu.torch as ours

from .test_graphs import Twins, capture


def weight_with_gradient(put):
    weight = put(torch.zeros(3), 0)
    weight.grad = -torch.ones_like(weight)
    return weight


@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
def test_steps_and_a_new_graph_go_on_from_the_replays(put, name):
    twins = Twins(put, name)
    for _ in range(2):
        buffers = twins.new_gradients()
        twins.step(capture(twins.opt.step), buffers)
        twins.opt.release_graphs()
        twins.step()
        twins.assert_agree()


def test_it_frees_the_tables_and_ends_what_a_graph_needs(put):
    opt = ours.Combined(member := ours.Prodigy([weight := weight_with_gradient(put)]))
    opt.step()
    capture(opt.step).replay()
    assert member.state_dict()["state"][0]["step"].is_cuda
    held = torch.cuda.memory_allocated()
    opt.release_graphs()
    assert torch.cuda.memory_allocated() < held
    assert not member.state_dict()["state"][0]["step"].is_cuda
    before = float(shown := member.param_groups[0]["d"])
    for _ in range(5):
        opt.step()
    assert float(shown) == before < float(member.param_groups[0]["d"])
    assert member.state[weight]["step"] == 7


def test_an_average_that_only_replays_have_moved_is_kept(put):
    opt = ours.SGD([weight := weight_with_gradient(put)], lr=1, ema_decay=0.5)
    opt.step()
    graph = capture(opt.step)
    opt.reset()
    graph.replay(), graph.replay()
    opt.release_graphs()
    opt.step()
    assert (weight.tolist(), opt.state[weight]["ema"].tolist()) == ([4] * 3, [3.25] * 3)  # A replay began it at 2.


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_it_is_refused_during_a_capture(put):
    opt = ours.SGD([weight := weight_with_gradient(put)], lr=1)
    opt.step()
    graph = capture(opt.step)
    with pytest.raises(RuntimeError, match="release_graphs: expected it outside"):
        capture(opt.release_graphs)
    graph.replay()
    assert weight.tolist() == [2] * 3
