"""GradScaler."""

import copy

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, needs_the_pinned_torch, parameters, run, weights


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return self.forwarded(name)

    def forwarded(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"zero_grad": True}, {"clip_norm": 9}])
def test_a_wrapper_that_forwards_reads_takes_the_unscaled_step(options):
    opt, scaler = ours.SGD([w := torch.ones(1, requires_grad=True)], 0.1, **options), torch.amp.GradScaler("cpu")
    scaler.scale(w.sum()).backward()
    scaler.step(Forwarding(opt))
    assert w.item() == pytest.approx(0.9)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
@pytest.mark.parametrize("fused", [None, False, True])
def test_the_step_unscales_when_torchs_would(name, fused):
    needs_the_pinned_torch(name == "Adagrad")
    opt, theirs = (getattr(module, name)([torch.ones(1)], fused=fused) for module in (ours, torch.optim))
    assert opt._step_supports_amp_scaling == copy.deepcopy(opt)._step_supports_amp_scaling == bool(fused)
    assert getattr(theirs, "_step_supports_amp_scaling", False) == bool(fused)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"fused": True, "clip_norm": 100.0}])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_it_equals_torch(options, unscale_first, device):
    make = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    both = [ours.SGD(parameters(device), **make, **options), torch.optim.SGD(parameters(device), **make)]
    for opt in both:
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
        for factor in (np.inf, 1, 2, np.nan, 1):
            opt.zero_grad()
            scaler.scale(sum((param * param).sum() for param in weights(opt)) * factor).backward()
            if unscale_first:
                scaler.unscale_(opt)
            grad = weights(opt)[0].grad.clone()
            scaler.step(opt)
            scaler.update()
            if opt is both[0] and options:
                assert factor != 1 or torch.equal(weights(opt)[0].grad, grad)
                assert "clip_norm" not in options or bool(opt.skipped) != np.isfinite(factor)
        assert scaler.get_scale() == 512
    assert_agree(*both, 3)
    assert both[0].state[weights(both[0])[0]]["step"] == 3
    assert not {"grad_scale", "found_inf"} & {*dir(both[0])}
    run(*both, steps=1)
    assert_agree(*both, 4)


def test_a_skipped_step_still_zeroes_the_gradients(device):
    w, scaler = torch.ones(1, device=device, requires_grad=True), torch.amp.GradScaler(device)
    opt = ours.SGD([w], 0.1, zero_grad=True)
    for factor in (np.inf, 1):
        scaler.scale(w.sum() * factor).backward()
        scaler.step(opt), scaler.update()
    assert w.item() == pytest.approx(0.9)


def test_a_scale_that_has_fallen_to_zero_goes_on_skipping():
    opt = ours.SGD([w := torch.ones(1, requires_grad=True)], fused=True)
    (scaler := torch.amp.GradScaler("cpu", init_scale=0)).scale(w * np.inf).backward()
    scaler.step(opt)
    assert w.item() == 1


def test_float16_weights_are_unscaled_in_the_step(device):
    w = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    (scaler := torch.amp.GradScaler(device, init_scale=1024)).scale(w.float().sum()).backward()
    scaler.step(ours.SGD([w], 0.25))
    assert w.item() == 0.75


@pytest.mark.parametrize("combined", [False, True])
def test_a_step_that_the_scaler_never_calls_counts_as_skipped(combined, device):
    w, scaler, log = torch.ones(1, device=device, requires_grad=True), torch.amp.GradScaler(device, 4), []
    opt = ours.Combined(ours.SGD([w]), clip_norm=9) if combined else ours.SGD([w], clip_norm=9)
    for size in (torch.inf, 2, torch.inf, 3):
        opt.zero_grad()
        scaler.scale(w.sum() * size).backward()
        scaler.step(opt), scaler.update()
        log.append((opt.grad_norm, opt.skipped))
    assert log == [(torch.inf, True), (2, False), (torch.inf, True), (3, False)]
