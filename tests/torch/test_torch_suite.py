"""The option sets and error inputs with which torch tests its own optimizers."""

import copy
import re
import warnings

import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, in_torch, parameters, run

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


@in_torch
def test_every_error_input_is_refused_or_is_a_listed_difference(name):
    inputs = INFO[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(inputs) > 5
    for each in inputs:
        given = each.optimizer_error_input
        params = parameters("cpu") if given.params is None else given.params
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
