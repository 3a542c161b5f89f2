"""Input that is huge, nested or cyclic gets a short error, and gets it soon."""

import time

import numpy as np
import pytest

import optim_gpu as og

from ..support import everything


def nested(depth=40):
    """As YAML's anchors make it: small in memory, and with 2**depth leaves."""
    value = 0.5
    for _ in range(depth):
        value = [value, value]
    return value


def within_itself(container, key):
    container[key] = container
    return container


def configured(mapping):
    return og.from_config({"type": "adam", **mapping}, np.ones(1))


NAMES = ["betas", "lr", "eps", "amsgrad", "bounds", "lr_mult", "seed", "convention", "state_dtype", "grad_scale"]
ODD = {"nested": nested(), "long": [0.5] * 100_000, "text": "x " * 100_000, "huge": -(10**400)}
CALLS = {
    "parameters in a cycle": lambda: og.SGD(within_itself({"w": np.ones(1)}, "again")),
    "a list in a cycle": lambda: og.SGD(within_itself([np.ones(1), None], 1)),
    "gradients in a cycle": lambda: og.SGD({"a": {"b": np.ones(1)}}).step(within_itself({}, "a")),
    "a schedule in a cycle": lambda: configured({"lr": within_itself({"type": "warmup", "steps": 1}, "schedule")}),
    "spaces": lambda: og.create("adam", np.ones(1), " " * 100_000 + "lr"),
    "spaces in a value": lambda: og.create("adam", np.ones(1), "lr=1" + " " * 100_000 + "="),
    "many keys": lambda: configured({f"key{n}": 1 for n in range(100)}),
    "a long key": lambda: configured({"x" * 100_000: 1}),
    "a long parameter's key": lambda: configured({"lr_mult": {"x" * 100_000: 1}}),
    **{
        f"nested {name}": lambda name=name: configured({name: nested()})
        for name in ("type", "param_groups", "differentiable", "beta1")
    },
}


def assert_refused_briefly(call):
    start = time.process_time()
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    assert len(str(caught.value)) < 1000
    assert time.process_time() - start < 5


@pytest.mark.parametrize("case", CALLS)
def test_an_odd_structure(case):
    assert_refused_briefly(CALLS[case])


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("name", NAMES)
def test_an_odd_value_wherever_options_are_read(name, kind):
    opt, odd = og.Adam(np.ones(1)), {name: ODD[kind]}
    saved = opt.state_dict()
    (saved if name == "grad_scale" else saved["param_groups"][0]).update(odd)
    assert_refused_briefly(lambda: configured(odd))
    assert_refused_briefly(lambda: og.Adam(np.ones(1), **odd))
    assert_refused_briefly(lambda: setattr(opt, name, ODD[kind]))
    assert_refused_briefly(lambda: opt.load_state_dict(saved))


def test_spaces_around_a_property_are_dropped():
    assert og.create("adam", np.ones(1), f"{' ' * 800}lr{' ' * 800}={' ' * 800}0.5{' ' * 800}").lr == 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, x) for name in ("d", "d_max") for x in (0, -1, float("inf"), "1", None)),
        *(pytest.param(name, 10**400, id=f"{name}-huge") for name in ("d", "d_max", "d_numerator", "k")),
    ],
)
def test_a_shared_number_that_no_step_could_use_is_refused_at_the_load(name, value):
    (opt := og.Prodigy(np.ones(1))).step(np.ones(1))
    before, saved = everything(opt), opt.state_dict()
    saved["global_state"][name] = value
    with pytest.raises(ValueError, match=rf"global_state\['{name}'\].{{,200}}$"):
        opt.load_state_dict(saved)
    assert everything(opt) == before
