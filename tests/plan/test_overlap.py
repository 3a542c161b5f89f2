import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optim_gpu as og

from ..support import host, ones, view


@pytest.mark.parametrize("twin", [lambda w: w, lambda w: w.T, lambda w: w[2, 2:], lambda w: w[::-1]])
def test_tied_weights_are_refused(xp, twin):
    w = ones(xp, (3, 3))
    with pytest.raises(ValueError, match=r"parameter 0: .*overlaps parameter 1"):
        og.Adam([w, twin(w)])
    with pytest.raises(ValueError, match=r"param\[0\]: .*overlaps param\[1\]"):
        og.sgd_step([w, twin(w)], [ones(xp, (3, 3)), ones(xp, twin(w).shape)])
    assert (host(w) == 1).all()


@pytest.mark.parametrize("split", [lambda b: [b[:2], b[2:]], lambda b: [b[::2], b[1::2]], lambda b: list(b.T)])
def test_disjoint_views_of_one_buffer_are_accepted(xp, split):
    buffer, grads = ones(xp, (4, 300)), ones(xp, (4, 300))
    og.Adam(split(buffer), lr=0.1, zero_grad=True).step(split(grads))
    assert host(buffer) == pytest.approx(0.9)
    assert not host(grads).any()


def test_a_broadcast_target_is_refused(xp):
    wide = view(xp, ones(xp, 1), (3,), "float32", 0, (0,))
    for call in (
        lambda: og.SGD(wide),
        lambda: og.adagrad_step(ones(xp), ones(xp), wide),
        lambda: og.SGD(ones(xp), zero_grad=True).step(wide),
    ):
        with pytest.raises(ValueError, match="overlaps itself"):
            call()


def test_a_later_gradient_of_the_same_layout_is_checked_too(xp):
    a, b, g = ones(xp), ones(xp), ones(xp)
    opt = og.Adam([a, b], lr=0.1)
    opt.step([g, g])
    for alias, name in ((a, "parameter 0"), (opt.state[0]["exp_avg"], "exp_avg of parameter 0")):
        with pytest.raises(ValueError, match=f"{name}: .*overlaps gradient of parameter 1"):
            opt.step([g, alias])
    opt.param_groups[0]["zero_grad"] = True
    opt.step([ones(xp), ones(xp)])
    with pytest.raises(ValueError, match=r"gradient of parameter 0: .*overlaps gradient of parameter 1"):
        opt.step([g, g])
    assert host(a) == pytest.approx(0.8)


@st.composite
def views(draw, shape):
    strides = tuple(draw(st.sampled_from([0, 2, 4, 8, 12, 16, 24, 48, -4, -8, -24])) for _ in shape)
    return shape, "float32", 300 + 2 * draw(st.integers(0, 40)), strides


def bytes_of(shape, _, offset, strides):
    return [offset + int(np.dot(index, strides)) + byte for index in np.ndindex(*shape) for byte in range(4)]


@settings(max_examples=600)
@given(st.data(), st.lists(st.lists(st.integers(0, 3), max_size=2).map(tuple), min_size=1, max_size=2), st.booleans())
def test_a_step_is_refused_exactly_if_a_written_byte_is_shared(data, shapes, zero_grad):
    params, grads = ([data.draw(views(shape)) for shape in shapes] for _ in range(2))
    written = [byte for each in params + grads * zero_grad for byte in bytes_of(*each)]
    read = {byte for each in grads * (not zero_grad) for byte in bytes_of(*each)}
    shared = len(set(written)) < len(written) or bool(read & set(written))
    memory, elsewhere = np.zeros(800, np.uint8), [np.zeros(800, np.uint8) for _ in grads]
    p, g = ([view(np, memory, *each) for each in arrays] for arrays in (params, grads))

    def warm():
        opt = og.SGD(p, zero_grad=zero_grad)
        opt.step([view(np, other, *each) for other, each in zip(elsewhere, grads, strict=True)])
        opt.step(g)

    for call in (warm, lambda: og.sgd_step(p, g, zero_grad=zero_grad)):
        if shared:
            with pytest.raises(ValueError, match="overlaps"):
                call()
        else:
            call()


def test_among_many_later_gradients_two_that_are_zeroed_may_not_overlap(xp):
    opt, grads = og.SGD([ones(xp) for _ in range(6)], zero_grad=True), [ones(xp) for _ in range(6)]
    opt.step(grads)
    with pytest.raises(ValueError, match=r"gradient of parameter 0: .*overlaps gradient of parameter 5"):
        opt.step([*grads[:5], grads[0]])


def test_a_later_gradient_may_not_overlap_weights_that_enclose_others(xp):
    buffer = ones(xp, 10)
    (opt := og.SGD([buffer[::9], buffer[1:3]])).step([ones(xp, 2), ones(xp, 2)])
    with pytest.raises(ValueError, match=r"parameter 0: .*overlaps gradient of parameter 1"):
        opt.step([ones(xp, 2), buffer[8:]])


def test_update_out_may_be_the_gradient_only_in_the_same_layout(xp):
    grad = ones(xp, (3, 3))
    with pytest.raises(ValueError, match=r"update_out: .*overlaps grad"):
        og.sgd_step(None, grad, update_out=grad.T)
