"""Muon and NorMuon: their formulas, how parameters become matrices, and the batches in which those are stepped."""

import copy
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.backends import transforming
from optim_gpu.rules.newton_schulz import TABLES

from ..model import Model
from ..support import assert_close, host, normal, ones
from ..table import PAIRED_CASES, Case

both_rules = pytest.mark.parametrize("case", [PAIRED_CASES["muon"], PAIRED_CASES["normuon"]], ids=["muon", "normuon"])


@pytest.mark.parametrize(
    ("name", "expected", "limits"),
    [
        ("jordan", [0.722876, 1.119204], (0.68, 1.13)),
        ("you", [1.018629, 1.005632], (0.98, 1.03)),
        ("polar_express", [0.946788, 0.878287], (0.86, 1.14)),
    ],
)
def test_each_table_gives_its_papers_values(name, expected, limits):
    for width in (2, 4):  # the plain form, and the Gram form
        og.Muon(w := np.zeros((2, width)), lr=1, ns_coefficients=name).step(np.eye(2, width) * [[3], [4]])
        assert -w.diagonal() == pytest.approx(expected, abs=1e-6)
    values = np.linspace(0.01, 1, 300).reshape(-1, 1, 1)
    options = {"momentum": 0, "eps": 1, "flatten": False, "ns_coefficients": name}
    og.Muon(w := np.zeros(values.shape), lr=1, **options).step(values)
    assert (-w.max().round(2), -w.min().round(2)) == limits


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 5, 6, 9])
@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (9, 4)], ids=str)
def test_a_tables_last_triple_repeats_in_either_form(shape, steps):
    case, grad = (
        Case("Muon", {"ns_coefficients": TABLES["you"][:3], "ns_steps": steps}, ()),
        np.random.default_rng(0).random(shape),
    )
    case.optimizer(w := np.zeros(shape)).step(grad)
    (model := Model(case, np.zeros(shape))).step(grad)
    assert w == pytest.approx(model.param, rel=1e-8, abs=1e-12)


def test_normuon_gives_its_check_values(xp):
    og.NorMuon(w := xp.zeros((3, 2)), lr=1, ns_dtype="float64").step(xp.arange(1.0, 7).reshape(3, 2))
    expected = [[-0.392166, 0.481044], [0.108113, 0.611154], [0.576097, 0.230889]]
    assert -host(w) / 1.5**0.5 == pytest.approx(np.array(expected), abs=1e-6)


def test_normuon_leaves_a_row_or_a_matrix_of_zeros_alone(xp):
    opt = og.NorMuon(params := [xp.zeros((2, 3)), xp.zeros((2, 3))], ns_dtype="float64")
    opt.step([xp.zeros((2, 3)), xp.array([[0.0, 0, 0], [1, 2, 3]])])
    assert [(host(each) == 0).all(1).tolist() for each in params] == [[True, True], [True, False]]
    assert np.isfinite(host(params[1])).all()


#: Each has a shape, options, and the index of each matrix.
CUTS = {
    "convolution": ((6, 2, 3, 4), {}, [...]),
    "flattened": ((6, 2, 8), {"flatten": True}, [...]),
    "experts": ((3, 4, 8), {"flatten": False}, [0, 1, 2]),
    "qkv": ((12, 8), {"split": 3}, np.s_[:4, 4:8, 8:]),
    "grouped-qkv": ((12, 8), {"split": [8, 2, 2]}, np.s_[:8, 8:10, 10:]),
    "gated-experts": (
        (2, 1, 4, 8),
        {"flatten": False, "split": 2},
        [np.s_[e, 0, r : r + 2] for e in (0, 1) for r in (0, 2)],
    ),
}


def as_matrix(array):
    return array.reshape(len(array), -1)


def unequal_gradient(rng, shape, places, dtype):
    """Its matrices differ in size by more than float16 could hold."""
    grad = normal(rng, shape, dtype)
    for number, place in enumerate(places):
        grad[place] *= 1e-5 if number % 2 else 1e5
    return grad


@both_rules
@pytest.mark.parametrize("cut", CUTS)
def test_each_matrix_of_a_parameter_steps_as_a_parameter_of_its_own(xp, case, cut):
    rng, (shape, options, places) = np.random.default_rng(0), CUTS[cut]
    param = xp.array(start := normal(rng, shape, "float64"))
    opt, models = (
        case.optimizer(param, ns_dtype="float64", **options),
        [Model(case, as_matrix(start[x])) for x in places],
    )
    for _ in range(3):
        opt.step(xp.array(grad := unequal_gradient(rng, shape, places, "float64")))
        for model, place in zip(models, places, strict=True):
            model.step(as_matrix(grad[place]))
    assert opt.state[0]["step"] == 3
    for model, place in zip(models, places, strict=True):
        assert_close(as_matrix(host(param)[place]), model.param, 3)
        for name, expected in model.state.items():
            assert_close(as_matrix(host(opt.state[0][name])[place]), expected, 3)


@pytest.mark.kernel_family
def test_float16_products_take_matrices_of_unequal_sizes_in_one_parameter(xp):
    shape, options, places = CUTS["experts"]
    grad = unequal_gradient(np.random.default_rng(0), shape, places, "float32")
    og.NorMuon(param := xp.zeros(shape, "float32"), ns_dtype="float16", **options).step(xp.array(grad))
    for place in places:
        (model := Model(Case("NorMuon", {}, ()), np.zeros(shape[1:]))).step(grad[place])
        assert np.linalg.norm(host(param)[place] - model.param) < 0.01 * np.linalg.norm(model.param)


def test_the_shared_options_still_go_by_the_whole_parameter(xp):
    rng, (shape, options, places) = np.random.default_rng(0), CUTS["grouped-qkv"]
    case = PAIRED_CASES["normuon"].but(clip_norm=0.5, ema_decay=0.5, bounds=(-1, None), cautious_weight_decay=True)
    start, rates = normal(rng, shape, "float64"), rng.random((shape[0], 1))
    param, models = xp.array(start, order="F"), [Model(case, start[place]) for place in places]
    more = {"clip_scope": "array", "lr_mult": xp.array(rates), "zero_grad": True, "skip_nonfinite": True}
    opt = case.optimizer(param, ns_dtype="float64", **options | more)
    for _ in range(3):
        opt.step(spoilt := xp.full(shape, np.nan))
        opt.step(given := xp.array(grad := normal(rng, shape, "float64")))
        assert [host(each).any() for each in (given, spoilt)] == [False, False]
        for model, place in zip(models, places, strict=True):
            model.step(grad[place], np.linalg.norm(grad), rates=rates[place])
    assert opt.state[0]["step"] == 3
    for model, place in zip(models, places, strict=True):
        assert_close(host(param)[place], model.param, 3)
        assert_close(host(opt.state[0]["ema"])[place], model.state["ema"], 3)


def test_split_changes_no_bit_of_compact_state(xp):
    def stepped(**options):
        opt = og.NorMuon(param := ones(xp, (6, 24), "float16"), 0.05, state_dtype="int8", ns_dtype="float32", **options)
        for seed in range(2):
            opt.step(xp.array(normal(np.random.default_rng(seed), (6, 24), "float16")))
        return [host(each) for each in (opt.full_precision(0, "momentum_buffer"), opt.full_precision(0), param)]

    (whole, *_), (parts, master, param) = stepped(), stepped(split=[2, 4])
    assert (whole == parts).all()
    exact = og.NorMuon(expected := np.ones((6, 24)), 0.05, split=[2, 4])
    for seed in range(2):
        exact.step(normal(np.random.default_rng(seed), (6, 24), "float16").astype(float))
    assert np.linalg.norm(master - expected) < 0.03 * np.linalg.norm(1 - expected)
    assert (master != param).any()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 4, 4), {}, "flatten=True for one matrix"),
        ((4,), {"flatten": True}, "expected a matrix"),
        ((4, 4), {"flatten": "yes"}, "flatten: expected True or False"),
        ((4, 4), {"split": 3}, "split: expected parts of the 4 rows of parameter 0"),
        ((4, 4), {"split": [1, 2]}, "split: expected parts of the 4 rows"),
        ((4, 4), {"split": [4, 0]}, r"split\[1\]: expected an integer from 1"),
        ((4, 4), {"split": 0}, "split: expected an integer from 1"),
        ((4, 4), {"split": "2"}, "split: expected a number of equal parts"),
        ((4, 4), {"split": True}, "split: expected a number of equal parts"),
        ((4, 4), {"split": 2, "state_dtype": "int8"}, "scales would span its matrices"),
        ((4, 4), {"ns_coefficients": "polar-express"}, "did you mean 'polar_express'"),
        ((4, 4), {"ns_coefficients": [[1, 2, 3], [1, 2]]}, r"ns_coefficients\[1\]: expected 3 numbers"),
        ((4, 4), {"ns_coefficients": []}, "expected 3 numbers"),
    ],
)
def test_options_that_make_no_matrices_are_refused(shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.Muon(np.ones(shape, "float32"), **options)


def test_an_edit_is_checked_against_the_parameters():
    opt = og.NorMuon(np.ones((4, 4)), split=2)
    with pytest.raises(ValueError, match="split: expected parts of the 4 rows"):
        opt.split = 3
    with pytest.raises(ValueError, match="split: expected parts of the 3 rows"):
        opt.replace(0, np.ones((3, 4)), rows=[0, 1, 2])
    with pytest.raises(og.errors.FixedOptionError):
        opt.flatten = False


def test_split_and_the_coefficients_may_change_between_steps():
    grad, params = np.random.default_rng(0).normal(size=(4, 6)), [np.zeros((4, 6)), np.zeros((4, 6))]
    options = {"momentum": 0, "weight_decay": 0}
    opt = og.Muon(params[0], ns_coefficients=(lambda step: 2 + step, -1.5, 0.5), **options)
    for step in range(2):
        opt.step(grad)
        og.muon_step(params[1], grad, 0 * grad, ns_coefficients=(2 + step, -1.5, 0.5), **options)
    opt.ns_coefficients, opt.split = "you", [1, 3]
    opt.step(grad)
    og.muon_step(params[1], grad, 0 * grad, ns_coefficients=np.array(TABLES["you"]), split=[1, 3], **options)
    assert (params[0] == params[1]).all()


@pytest.mark.parametrize("coefficients", ["polar_express", [[2, -1.5, 0.5], [1.5, -0.5, 0]]])
def test_a_run_resumes_from_a_file_a_pickle_and_a_config(coefficients, tmp_path):
    shape, grad = (2, 4, 6), np.random.default_rng(0).normal(size=(2, 4, 6))
    opt = og.NorMuon(param := np.zeros(shape), flatten=False, split=[1, 3], ns_coefficients=coefficients)
    opt.step(grad)
    opt.save(path := tmp_path / "opt.safetensors")
    loaded = og.from_config(json.loads(json.dumps(opt.config())), param.copy())
    loaded.load(path)
    runs = opt, loaded, pickle.loads(pickle.dumps(opt)), copy.deepcopy(opt)
    for each in runs:
        each.step(grad**2)
    assert all((each.param_groups[0]["params"][0] == param).all() for each in runs)
    with pytest.raises(ValueError, match="second_momentum_buffer of parameter 0: expected float64 of shape"):
        og.NorMuon(param, flatten=True).load(path, options=False)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("ns_coefficients", " Polar-Express", "polar_express"),
        ("ns_coefficients", "(2, -1.5, 0.5)", (2, -1.5, 0.5)),
        ("ns_coefficients", "[(2, -1.5, 0.5), (1.5, -5e-1, 0)]", ((2, -1.5, 0.5), (1.5, -0.5, 0))),
        ("ns_coefficients", ["2 -1.5 0.5", ["1.5", "-0.5", 0]], ((2, -1.5, 0.5), (1.5, -0.5, 0))),
        ("split", "2", 2),
        ("split", 2.0, 2),
        ("split", "[1, 3]", (1, 3)),
        ("split", "1, 3", (1, 3)),
        ("split", "None", None),
        ("flatten", "No", False),
        ("flatten", "null", None),
    ],
)
def test_a_config_may_have_them_as_people_type_them(name, typed, meant):
    assert getattr(og.from_config({"type": "muon", name: typed}, np.ones((4, 4))), name) == meant


@both_rules
def test_the_size_of_the_batches_changes_no_bit(xp, case, monkeypatch):
    def stepped(limit):
        monkeypatch.setattr(transforming, "CPU_MEMORY", limit)
        monkeypatch.setattr(transforming, "GPU_MEMORY", limit)
        rng, shapes = np.random.default_rng(0), [(4, 9), (5, 5)] * 5
        opt = case.optimizer(params := [xp.zeros(shape) for shape in shapes], ns_dtype="float64")
        for step in range(3):
            opt.step([None if at == step else xp.array(rng.normal(size=x)) for at, x in enumerate(shapes)])
        return [host(param).tolist() for param in params]

    assert stepped(1) == stepped(4000) == stepped(1 << 20)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("shape", [(256, 256), (256, 400)], ids=str)
def test_a_step_keeps_no_memory_and_stays_within_its_limit(backend, shape, monkeypatch):
    monkeypatch.setattr(transforming, "CPU_MEMORY", limit := 8 << 20)
    params = [np.zeros(shape, "float32") for _ in range(20)]
    opt = og.NorMuon(params, backend=backend, grads=[np.eye(*shape, dtype="float32") for _ in params])
    opt.step()
    tracemalloc.start()
    opt.step()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert limit / 2 < peak < limit
    assert kept < params[0].nbytes / 2


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("decay", [0, 0.5, 1, 2, "rank 1"])
def test_float16_is_closer_to_float64_than_the_plain_iteration_in_bfloat16(name, decay):
    """A flat spectrum has one singular value, whose error is a matter of luck. So this takes several sizes."""
    pytest.importorskip("ml_dtypes")
    rng, errors = np.random.default_rng(0), []
    for ranks in (np.arange(1.0, size) for size in range(20, 60, 4)):
        left, right = (np.linalg.qr(rng.normal(size=(aspect * len(ranks), len(ranks))))[0] for aspect in (1, 4))
        grad = (left * (ranks == 1 if decay == "rank 1" else ranks**-decay)) @ right.T
        results = [np.zeros(grad.shape) for _ in range(3)]
        for result, dtype in zip(results, ("float64", "float16", "bfloat16"), strict=True):
            og.Muon(result, ns_coefficients=name, ns_dtype=dtype).step(grad)
        errors.append([np.linalg.norm(each - results[0]) for each in results[1:]])
    in_float16, in_bfloat16 = np.mean(errors, 0)
    assert in_float16 < in_bfloat16 / 2


def test_each_matrix_of_a_stack_follows_its_own_group_and_may_sit_out(xp):
    rng, case = np.random.default_rng(0), PAIRED_CASES["muon"]
    shapes, groups = [(4, 6), (4, 6), (6, 4), (4, 6), (1, 5)], [{}, {"ns_steps": 1}, {}, {"adjust_lr_fn": None}, {}]
    starts = [normal(rng, shape, "float64") for shape in shapes]
    params, models = (
        list(map(xp.array, starts)),
        [Model(case.but(**own), x) for own, x in zip(groups, starts, strict=True)],
    )
    opt = case.optimizer([own | {"params": x} for own, x in zip(groups, params, strict=True)], ns_dtype=np.float64)
    for step in range(4):
        grads = [None if at == step else normal(rng, shape, "float64") for at, shape in enumerate(shapes)]
        opt.step([grad if grad is None else xp.array(grad) for grad in grads])
        for model, grad in zip(models, grads, strict=True):
            if grad is not None:
                model.step(grad)
    for param, model in zip(params, models, strict=True):
        assert_close(param, model.param, 4)


@pytest.mark.parametrize(("ns_dtype", "share"), [(None, 0.01), ("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("size", [1e-6, 1e25])
def test_16_bit_products_take_gradients_of_any_size(xp, ns_dtype, share, size):
    if ns_dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    grad, model = normal(np.random.default_rng(0), (24, 40)) * size, Model(Case("Muon", {}, ()), np.zeros((24, 40)))
    og.Muon(param := xp.zeros((24, 40), "float32"), ns_dtype=ns_dtype).step(xp.array(grad))
    model.step(grad)
    assert np.linalg.norm(host(param) - model.param) < share * np.linalg.norm(model.param)


def test_muon_refuses_what_is_no_matrix(xp):
    opt = og.Muon(param := ones(xp, (2, 2)))
    for call in (
        lambda: og.Muon([param, ones(xp)]),
        lambda: opt.add_param_group({"params": ones(xp, (2, 2, 2))}),
        lambda: opt.replace(0, ones(xp)),
        lambda: og.muon_step(ones(xp), ones(xp), ones(xp)),
    ):
        with pytest.raises(ValueError, match="only supports 2D"):
            call()
    with pytest.raises(ValueError, match="update_out: expected None"):
        og.muon_step(param, *ones(xp, (2, 2, 2)), update_out=param.copy())


def test_a_library_that_cannot_multiply_is_found_before_anything_is_written(xp, monkeypatch):
    monkeypatch.setattr("optim_gpu.rules.newton_schulz.multiply", lambda *_: __import__("no_cublas"))
    opt = og.Muon(param := ones(xp, (2, 2)))
    with pytest.raises(ImportError):
        opt.step(param + 1)
    assert (opt.state[0]["step"], host(opt.state[0]["momentum_buffer"]).any(), host(param).min()) == (0, False, 1)


def test_muons_coefficients_may_have_any_sign():
    og.Muon(w := np.zeros((1, 1)), lr=1, ns_coefficients=(-1, 2, -3), ns_steps=1).step(np.ones((1, 1)))
    assert w.item() == pytest.approx(2)


def test_muon_divides_a_tiny_momentum_by_eps(xp):
    og.muon_step(w := xp.zeros((1, 1)), xp.ones((1, 1)), xp.zeros((1, 1)), lr=1, momentum=0, ns_steps=0, eps=4)
    assert w.item() == -0.25


def test_gradients_that_come_and_go_need_no_new_program(monkeypatch):
    opt = og.Muon([np.zeros((2, 3)) for _ in range(3)])
    opt.step([np.ones((2, 3))] * 3)
    monkeypatch.delattr(transforming, "Batch")
    for absent in range(3):
        opt.step([None if at == absent else np.ones((2, 3)) for at in range(3)])
    assert [opt.state[at]["step"] for at in range(3)] == [3] * 3
