"""Rule × format × options against the float64 model: every pair of the three, and under `thorough` the full table."""

from itertools import product

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model, reals
from ..support import LAYOUTS, Placed, assert_close, budget, everything, host, normal, ulps
from ..table import AROUND, PAIRED_CASES, every_paired_case

STEPS = 6
#: The numbers behind FISTA's `done`, which test_fista.py checks.
PROGRESS = ("k", "residual", "first_residual", "least_residual", "least_k", "converged", "done")
#: The weights' dtype, options, and the error that rounding may cause, as a share of how far the weights moved.
FORMATS = {
    "float64": ("float64", {}, 0),
    "compensated": ("float16", {}, 0),
    "16 bits": ("bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16"}, 0.1),
    "int8": ("float32", {"state_dtype": "int8"}, 0.1),
}
#: Options, and the layouts of the weights and of the gradients.
OPTIONS = {
    "plain": ({"weight_decay": 0.1, "maximize": True, "lr_mult": 0.8}, "c", "c"),
    "around": (AROUND | {"skip_nonfinite": True, "zero_grad": True}, "offset", "misaligned"),
    "transposed": ({"clip_norm": 30, "clip_scope": "array"}, "c", "fortran"),
    "rates": ({"rates": True, "ema_decay": 0.5}, "fortran", "gaps"),
}


def possible(case, options):
    """Without what the rule refuses."""
    refused = {"state_dtype": ("ASGD", "Adafactor", "RowwiseAdagrad", "FISTA"), "bounds": ("ScheduleFreeAdamW",)}
    refused["rates"] = ("FTRL", "ScheduleFreeAdamW", "FISTA")
    return {name: value for name, value in options.items() if case.rule not in refused.get(name, ())}


def table():
    """Each rule takes another diagonal of format × options."""
    for (r, rule), (f, format), (o, options) in product(*map(enumerate, (PAIRED_CASES, FORMATS, OPTIONS))):
        marks = [] if (r + f) % len(OPTIONS) == o else [pytest.mark.thorough, pytest.mark.exhaustive]
        yield pytest.param(PAIRED_CASES[rule], format, options, marks=marks, id=f"{rule}-{format}-{options}")


def placed(xp, values, layout):
    how = {"order": (1, 0)} if layout == "fortran" else {"steps": (2, 3)} if layout == "gaps" else LAYOUTS[layout]
    return Placed(xp, values, **how)


@pytest.mark.parametrize(("case", "format", "options"), list(table()))
@pytest.mark.sampled("(rprop|adafactor|muon|prodigy).*-plain", ci="adafactor|muon|fista|rowwise|-plain")
def test_a_rule_follows_the_model(xp, case, format, options):
    (dtype, stored, share), (options, layout, grad_layout) = FORMATS[format], OPTIONS[options]
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    real, rng, shape = "float64" if dtype == np.float64 else "float32", np.random.default_rng(0), (70, 136)
    # Six stochastic roundings add an ulp of noise to a bfloat16 weight, which must be small beside any rule's steps.
    options, start = possible(case, options), (normal(rng, shape) / (4 if format == "16 bits" else 2)).astype(dtype)
    rates = {"rates": rng.uniform(0.5, 1, shape[1]).astype(real)} if options.pop("rates", False) else {}
    model, param = Model(case.but(**options, **rates), start), placed(xp, start, layout)
    options |= possible(case, stored) | ({"lr_mult": xp.array(rates["rates"])} if rates else {})
    opt = case.optimizer(param.array, **options, **{"ns_dtype": real} if "Muon" in case.rule else {})
    for step in range(STEPS + 1):
        values = ((normal(rng, shape) + 0.5) * options.get("grad_scale", 1)).astype(dtype)
        if step == 2 and options.get("skip_nonfinite"):
            values[3, 4] = np.inf
        elif model.t < STEPS:
            model.step(values)
        else:
            break
        opt.step((grad := placed(xp, values, grad_layout)).array)
        assert (grad.read() == (0 if options.get("zero_grad") else values)).all()
    param.read()
    if share:
        error, moved = (np.linalg.norm(reals(x) - model.param) for x in (opt.full_precision(0), start))
        assert error < share * moved
        return
    assert_close(opt.full_precision(0), model.param, STEPS)
    assert {*opt.state[0]} - {"step", "remainder", *PROGRESS * (case.rule == "FISTA")} == {*model.state}
    for name, expected in model.state.items():
        assert_close(opt.state[0][name], expected, STEPS, real)


@pytest.mark.parametrize(("name", "option"), [(name, x) for name, case in PAIRED_CASES.items() for x in case.options])
def test_each_option_changes_the_result_by_far_more_than_the_tolerance(name, option):
    """Otherwise a backend could ignore it, and pass the test above."""
    case, results = PAIRED_CASES[name], []
    for options in (case.options, {key: value for key, value in case.options.items() if key != option}):
        rng = np.random.default_rng(0)
        opt = getattr(og, case.rule)(param := normal(rng, (70, 136), "float64") / 2, backend="numpy", **options)
        for _ in range(STEPS):
            opt.step(normal(rng, param.shape) + 0.5)
        results.append(opt.state[0].get("ax", param))
    assert ulps(*results, "float32") > 100 * budget(STEPS)


def shapes_for(case):
    """With an empty array, and for the rules that take them, other numbers of axes."""
    return [(5, 8), (0, 3), (8, 5), (5, 8), *[(7,), (), (2, 3, 4)] * ("Muon" not in case.rule)]


def new_optimizer(xp, case, **options):
    rng = np.random.default_rng(0)
    params = [xp.array(normal(rng, shape, "float64")) for shape in shapes_for(case)]
    return case.optimizer([{"params": params[:2]}, {"params": params[2:], "lr_mult": 0.5}], **options)


def run(xp, opt, steps, shapes):
    for step in steps:
        rng = np.random.default_rng(step)
        grads = [xp.array(normal(rng, shape, "float64") + 1) for shape in shapes]
        opt.step([None if at == step else grad for at, grad in enumerate(grads)])


@every_paired_case
def test_a_run_resumes_to_the_bit_from_a_file_and_its_configuration(xp, case, tmp_path):
    pytest.importorskip("safetensors")
    run(xp, opt := new_optimizer(xp, case), range(3), shapes := shapes_for(case))
    opt.save(path := tmp_path / "saved")
    resumed = og.from_config(opt.config(), [x.copy() for group in opt.param_groups for x in group["params"]])
    resumed.load(path)
    for each in (opt, resumed):
        run(xp, each, range(3, 6), shapes)
    assert everything(opt)[0] == everything(resumed)[0]
    assert everything(opt)[1]["state"] == everything(resumed)[1]["state"]


@every_paired_case
def test_after_a_reset_it_steps_like_a_new_optimizer(xp, case):
    run(xp, opt := new_optimizer(xp, case), range(3), shapes := shapes_for(case))
    opt.reset()
    fresh = og.from_config(opt.config(), [x.copy() for group in opt.param_groups for x in group["params"]])
    for each in (opt, fresh):
        run(xp, each, range(3, 6), shapes)
    assert everything(opt)[0] == everything(fresh)[0]


@every_paired_case
def test_replace_gives_each_row_the_state_of_its_source_or_a_fresh_one(xp, case):
    rng, rows = np.random.default_rng(0), [3, -1, 3, 0]
    opt = case.optimizer(param := xp.array(normal(rng, (5, 8), "float64")))
    opt.step(xp.array(normal(rng, (5, 8), "float64")))
    before, new = {name: host(x) for name, x in opt.state[0].items()}, param[xp.array(rows)] + 1
    opt.replace(0, new, rows)
    for name, old in before.items():
        expected = old[rows] if old.shape[:1] == (5,) else old
        if old.shape[:1] == (5,):
            expected[1] = host(new)[1] if name in ("ax", "z", "p0", "x") else 0.5 * (name in ("accumulator", "sum"))
        assert np.array_equal(host(opt.state[0][name]), expected)
    opt.step(xp.ones_like(new))
    assert np.isfinite(host(new)).all()


@every_paired_case
def test_a_function_steps_like_its_class(xp, case):
    if case.rule in ("Prodigy", "FISTA"):
        with pytest.raises(ValueError, match=f"{case.rule} needs its class"):
            og.step_function(getattr(og, case.rule)._rule)
        return
    run(xp, opt := new_optimizer(xp, case), [9], shapes := shapes_for(case))
    if case.rule != "Rprop":  # whose rate has only started its step sizes
        for group in opt.param_groups:
            group["lr_mult"] = 1.0
    params = [x.copy() for group in opt.param_groups for x in group["params"]]
    state = {name: [x[name].copy() if name in x else None for x in opt.state.values()] for name in case.states}
    grads = [xp.full(shape, 0.5) for shape in shapes]
    opt.step(grads)
    case = case.but(retroactive_lr=False) if case.rule == "FTRL" else case
    case.function(params[1:], grads[1:], {name: arrays[1:] for name, arrays in state.items()}, step=2)
    case.function(params[0], grads[0], {name: arrays[0] for name, arrays in state.items()}, step=2)
    for found, expected in zip(params, (x for group in opt.param_groups for x in group["params"]), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["rprop", "asgd", "ademamix", "ftrl", "rowwiseadagrad"])
@pytest.mark.sampled("rowwise")
def test_rows_and_masks_step_only_their_rows(xp, name):
    case, rng, shape = PAIRED_CASES[name].but(weight_decay=0.1), np.random.default_rng(0), (9, 12)
    params = [xp.array(start := normal(rng, shape)), xp.array(start)]
    opt, model = case.optimizer(params), Model(case, start)
    for _ in range(STEPS):
        indices, values, dense = rng.integers(0, 8, 5), (4 * normal(rng, (5, 12))).round() / 4, np.zeros(shape, "f")
        np.add.at(dense, indices, values)
        mask = xp.array(np.isin(np.arange(9), indices))
        opt.step([og.Rows(xp.array(indices), xp.array(values)), og.Masked(xp.array(dense), mask)])
        model.step_rows(indices, values)
    for key, param in enumerate(params):
        assert (host(param)[8] == start[8]).all()
        assert_close(param, model.param, STEPS)
        for state, expected in model.state.items():
            assert_close(opt.state[key][state], expected, STEPS, "float32")
