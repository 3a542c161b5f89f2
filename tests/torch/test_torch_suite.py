"""The option sets and error inputs with which torch tests its own optimizers."""

import copy
import re
import warnings

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours

from .support import (
    IN_TORCH,
    assert_agree,
    flat,
    give_gradients,
    in_torch,
    needs_the_pinned_torch,
    parameters,
    run,
    weights,
)

pytest.importorskip("expecttest")
from torch.testing._internal import common_optimizers as suite

INFO = {info.optim_cls.__name__: info for info in suite.optim_db}
#: What torch refuses only because one of its implementations cannot do it. docs/torch.md lists them.
ACCEPTED = "capturable=False and foreach=True|both floats or both Tensors"


@in_torch
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_every_option_set_gives_torchs_result(name, dtype, device):
    # Those for CUDA add capturable=True and tensors as options.
    inputs = INFO[name].optim_inputs_func(device="cuda", dtype=dtype)
    inputs += suite._get_optim_inputs_including_global_cliquey_kwargs(device, dtype, INFO[name], ("differentiable",))
    for options in (each.kwargs for each in inputs):
        opt = getattr(ours, name)(parameters(device, dtype), **copy.deepcopy(options))
        plain = {key: value for key, value in options.items() if key not in ("capturable", "foreach", "fused")}
        plain |= {"lr": float(plain["lr"])} if "lr" in plain else {}
        plain |= {"betas": tuple(map(float, plain["betas"]))} if "betas" in plain else {}
        theirs = getattr(torch.optim, name)(parameters(device, dtype), **plain)
        run(opt, theirs, steps=7)
        assert_agree(opt, theirs, 7, "float32" if name == "NAdam" else None)  # torch's mu_product is a float32.


OTHERS = ["Rprop", "ASGD", "Adafactor", "Muon", "SparseAdam"]


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_every_option_set_of_the_other_classes_gives_torchs_result(name, dtype, device):
    needs_the_pinned_torch(name == "Muon")
    if dtype.is_complex and not INFO[name].supports_complex:
        with pytest.raises(RuntimeError, match="does not support complex"):
            run(getattr(ours, name)(parameters(device, dtype, [(2, 2)])), steps=1)
        return
    inputs, shapes = (
        INFO[name].optim_inputs_func(device="cuda", dtype=dtype),
        [(5, 32), (33, 4), (7,)][: 3 - (name == "Muon")],
    )
    inputs += suite._get_optim_inputs_including_global_cliquey_kwargs(device, dtype, INFO[name], ("differentiable",))
    for options in (each.kwargs for each in inputs):
        opt = getattr(ours, name)(parameters(device, dtype, shapes), **copy.deepcopy(options))
        plain = {
            key: float(x) if key == "lr" else x for key, x in options.items() if key not in ("capturable", "foreach")
        }
        theirs, start = getattr(torch.optim, name)(parameters(device, dtype, shapes), **plain), flat(weights(opt))
        for step in range(7):
            for each in (opt, theirs):
                give_gradients(each, step)
                for param in weights(each) if name == "SparseAdam" else ():
                    param.grad = param.grad.to_sparse()
                each.step()
        if name == "Muon":  # torch multiplies in bfloat16.
            expected = flat(weights(theirs))
            assert np.linalg.norm(flat(weights(opt)) - expected) < 0.03 * np.linalg.norm(expected - start)
        else:
            assert_agree(opt, theirs, 7, "float32" if name == "ASGD" else None)  # torch's eta is a float32.


@pytest.mark.parametrize("name", [*IN_TORCH, *OTHERS])
def test_every_error_input_is_refused_or_is_a_listed_difference(name):
    needs_the_pinned_torch(name == "Muon")
    inputs = INFO[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(inputs) > 5
    for each in inputs:
        given = each.optimizer_error_input
        params = parameters("cpu", shapes=[(2, 3)]) if given.params is None else given.params
        if each.error_on == suite.OptimizerErrorEnum.STEP_ERROR:
            opt = getattr(ours, name)(params, **given.kwargs)
            with pytest.raises(each.error_type, match=each.error_regex):
                opt.step()
            continue
        if re.search(ACCEPTED, each.error_regex):
            run(opt := getattr(ours, name)(params, **given.kwargs), steps=1)
            assert opt.state[params[0]]["step"] == 1
            continue
        # A value's message is ours, and names its option. A tensor that is listed twice is an error.
        kind = ValueError if each.error_type is UserWarning else each.error_type
        message = "each tensor once" if each.error_type is UserWarning else "|".join(given.kwargs) or each.error_regex
        with warnings.catch_warnings(action="ignore"), pytest.raises(kind, match=message):
            getattr(ours, name)(params, **given.kwargs)


@in_torch
def test_its_schedulers(name, device):
    for makers in INFO[name].scheduler_inputs:
        both = [getattr(module, name)(parameters(device), lr=0.01) for module in (ours, torch.optim)]
        for opt in both:
            schedulers = [make(opt) for make in makers]
            for step in range(12):
                run(opt, steps=[step])
                for each in schedulers:
                    each.step(*[1.0] * isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau))
        assert_agree(*both, 12)
