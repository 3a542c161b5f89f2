"""What test_launch.py runs on every rank. Each rank can make all ranks' gradients, and so a plain run to compare."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import optim_gpu as og
from optim_gpu.arrays.dtypes import computed, named
from optim_gpu.distributed import Sharded, exchange, ranks

from ..support import assert_close, everything, host, normal
from ..surface import OPTIONS, SIZE, Subject, every_check, run_check
from ..table import AROUND, CASES, each_claim, with_options

COMM = MPI.COMM_WORLD
RANK, COUNT = COMM.rank, COMM.size
LAST = RANK == COUNT - 1
SHAPES = {"table": (13, 9, 5), "empty": (0, 3), "bias": (7,), "number": (), "tail": (90,)}


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    """So that arrays span several rounds."""
    monkeypatch.setattr(exchange, "BUFFER_BYTES", 700)
    monkeypatch.setattr(ranks, "_MOST", 1000)


@pytest.fixture
def path(request):
    return Path(os.environ["SHARED_FOLDER"], request.node.name)


def weights(xp, dtype="float32"):
    rng = np.random.default_rng(0)
    return {name: xp.asarray(normal(rng, shape, named(dtype))) for name, shape in SHAPES.items()}


def gradients(params, step, rank):
    """Their sums are exact in any order."""
    rng = np.random.default_rng([step, rank])
    return {
        key: np.asarray((normal(rng, x.shape, computed(x.dtype)) * 32).round() / 4, x.dtype)
        for key, x in params.items()
    }


def run(xp, params, steps, sharded=None, plain=None, count=COUNT, edit=lambda grads, rank: grads):
    for step in steps:
        each = [edit(gradients(params, step, rank), rank) for rank in range(count)]
        if sharded:
            sharded.step({key: xp.asarray(grad) for key, grad in each[RANK % count].items()})
        if plain:
            sums = {key: sum(grads[key].astype(computed(params[key].dtype)) for grads in each) for key in each[0]}
            plain.step({key: xp.asarray(_divided(total, count)) for key, total in sums.items()})


def _divided(total, count):
    reals = np.array(total, ndmin=1).view(total.real.dtype) / count
    return reals.view(total.dtype).reshape(total.shape)


def flat(arrays):
    return np.concatenate([host(each).ravel() for each in arrays.values()])


def assert_same_everywhere(params):
    assert len({*COMM.allgather(b"".join(host(each).tobytes() for each in params.values()))}) == 1


def assert_same(sharded, params, plain, twins):
    assert all(host(params[key]).tobytes() == host(twins[key]).tobytes() for key in params)
    assert everything(sharded)[1] == everything(plain)[1]


@pytest.mark.sampled("lamb|nadam")
@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("all")])
@pytest.mark.parametrize("scope", ["global", "array"])
def test_it_equals_one_process_on_the_averaged_gradients(xp, name, scope):
    case = CASES[name].but(**AROUND, skip_nonfinite=True, clip_scope=scope)
    sharded = Sharded(getattr(og, case.rule), params := weights(xp), **case.options)
    run(xp, params, range(4), sharded, plain := case.optimizer(twins := weights(xp)))
    assert_close(flat(params), flat(twins), 4)
    assert float(sharded.grad_norm) == pytest.approx(float(plain.grad_norm), rel=1e-12)
    assert_same_everywhere(params)


@each_claim("`Sharded`")
@pytest.mark.sampled("Prodigy")
def test_each_rule_equals_one_process_across_a_checkpoint_or_is_refused(xp, rule, works, path):
    case, params = with_options(rule), weights(xp, "float64")
    if not works:
        with pytest.raises(ValueError, match=f"{rule} needs (whole rows or matrices|a maximum)"):
            Sharded(getattr(og, rule), params["table"][0], **case.options)
        return
    sharded = Sharded(getattr(og, rule), params, **case.options)
    run(xp, params, range(2), sharded, plain := case.optimizer(twins := weights(xp, "float64")))
    sharded.save(path)
    (sharded := Sharded(getattr(og, rule), params, **case.options)).load(path)
    run(xp, params, range(2, 4), sharded, plain)
    assert_close(flat(params), flat(twins), 4)
    assert_same_everywhere(params)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float16", {}),
        ("bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16", "seed": 3}),
        ("bfloat16", {"state_dtype": "int8", "ema_decay": 0.5}),
        ("complex128", {}),
    ],
)
def test_formats_have_the_bits_of_one_process_and_so_do_checkpoints(xp, dtype, options, path):
    sharded = Sharded(og.NAdam, params := weights(xp, dtype), **options)
    run(xp, params, range(3), sharded, plain := og.NAdam(twins := weights(xp, dtype), **options))
    assert_same(sharded, params, plain, twins)
    for name in (None, "exp_avg", "mu_product"):
        assert (host(sharded.full_precision("table", name)) == host(plain.full_precision("table", name))).all()

    sharded.save(path)
    (plain := og.NAdam(twins)).load(path)
    fewer = COMM.Split(RANK // (count := COUNT - 1))
    if count > RANK:
        (sharded := Sharded(og.NAdam, params, fewer)).load(path)
        run(xp, params, range(3, 5), sharded, plain, count)
        assert_same(sharded, params, plain, twins)
    fewer.Free()


def test_a_plain_optimizers_state_loads(xp):
    run(xp, twins := weights(xp), range(2), plain=(plain := og.Adam(twins, 0.1)))
    sharded = Sharded(og.Adam, params := {key: each.copy() for key, each in twins.items()})
    sharded.load_state_dict(plain.state_dict())
    run(xp, params, range(2, 4), sharded, plain)
    assert_same(sharded, params, plain, twins)


def test_groups_schedules_layouts_and_absent_gradients(xp):
    def make(kind):
        params = weights(xp) | {"wide": xp.ones((40, 4))[::2, ::-1], "late": xp.ones(50, "float32")}
        params["table"] = params["table"].transpose(2, 0, 1).copy().transpose(1, 2, 0)
        first = {key: params[key] for key in SHAPES}
        groups = [{"params": first, "lr_mult": {"bias": 3}}, {"params": {"wide": params["wide"]}, "momentum": 0}]
        return params, kind(groups, lr=og.schedules.linear(0.5, 0.1, 4), momentum=0.9, dampening=0.5)

    (params, sharded), (twins, plain) = make(lambda *x, **options: Sharded(og.SGD, *x, **options)), make(og.SGD)
    for step, left_out in enumerate([{"late", "bias"}, {"late", "table"}, {*params}, set(), {"wide"}]):
        for opt, arrays in ((sharded, params), (plain, twins)):
            arrays["table"] *= 2
            if step == 3:
                opt.add_param_group({"params": {"late": arrays["late"]}, "weight_decay": 0.5})
                opt.param_groups[1]["momentum"] = 0.5

        def edit(grads, rank, left_out=left_out):
            return {key: grad.T.copy().T for key, grad in grads.items() if key not in left_out}

        run(xp, params, [step], sharded, plain, edit=edit)
    assert_same(sharded, params, plain, twins)


def test_one_ranks_overflow_skips_the_step_on_all_and_zeroes_the_gradients(xp):
    params, grads, scaler = weights(xp), weights(xp), og.LossScaler(8)
    sharded = Sharded(og.LAMB, params, grads=grads, grad_scale=scaler, zero_grad=True)
    grads["tail"][-1] = np.inf if RANK == 0 else 0
    sharded.step()
    assert (bool(sharded.skipped), float(scaler.scale), sharded.state["bias"]["step"]) == (True, 4, 0)
    assert (flat(params) == flat(weights(xp))).all()
    assert not flat(grads).any()


def test_16_bit_gradients_are_summed_in_float32(xp):
    w = xp.zeros(40, "float16")
    Sharded(og.SGD, w, lr=2**-10).step(xp.full(40, 61440, "float16"))
    assert host(w).tolist() == [-60] * 40


def test_each_rank_holds_its_share_of_the_state(xp):
    params = [xp.ones(size, "float32") for size in (3, 9000, 1, 40)]
    sharded = Sharded(og.SGD, [{"params": params, "momentum": 0.9}, {"params": xp.ones(5000, "float32")}])
    sharded.step([xp.ones_like(each) for each in params] + [None])
    assert abs(sum(sharded.state[at]["momentum_buffer"].size for at in range(4)) - 9044 / COUNT) <= 16


def test_a_new_group_is_checked_against_a_checkpoints_options(xp):
    sharded = Sharded(og.SGD, w := xp.zeros(40, "float32"), momentum=0.9)
    undamped = sharded.state_dict()
    sharded.load_state_dict(og.SGD(w.copy(), 0.5, dampening=0.5).state_dict())
    with pytest.raises(ValueError, match="dampening: expected 0 with nesterov"):
        sharded.add_param_group({"params": xp.ones(5), "nesterov": True})
    sharded.step(xp.ones_like(w))
    assert host(w).tolist() == [-0.5] * 40
    (sharded := Sharded(og.SGD, w, dampening=0.5)).load_state_dict(undamped)
    sharded.add_param_group({"params": xp.ones(5), "nesterov": True})


def test_small_groups_that_are_added_one_by_one_go_round_the_ranks(backend):
    sharded = Sharded(og.SGD, np.ones(16))
    for _ in range(COUNT - 1):
        sharded.add_param_group({"params": np.ones(16)})
    assert sum(group["params"][0].size for group in sharded.param_groups) == 16


class Counting(MPI.Intracomm):
    calls = Counter()  # noqa: RUF012

    def __getattribute__(self, name):
        Counting.calls[name] += 1
        return super().__getattribute__(name)


def test_the_collectives_do_not_grow_with_the_arrays(xp):
    found = []
    for count in (1, 96):
        params = [xp.ones(3072 // count, "float32") for _ in range(count)]
        sharded = Sharded(og.LAMB, params, Counting(COMM), clip_norm=1)
        Counting.calls.clear()
        sharded.step([xp.ones_like(each) for each in params])
        found.append(dict(Counting.calls))
    assert found[0] == found[1]
    assert found[0]["Reduce_scatter_block"] >= 4 * 3072 / exchange.BUFFER_BYTES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": np.ones(41)}, r"parameter 0: expected the same on every rank, found \(0, \(40,\)"),
        ({"params": [np.ones(40), np.ones(1)]}, "the groups' sizes: expected the same"),
        ({"optimizer": og.AdamW}, "optimizer: expected the same on every rank"),
        ({"optimizer": "Adam"}, "optimizer: expected a class"),
        ({"eps": 0.1}, r"eps of param_groups\[0\]: expected the same on every rank, found 1e-08 on rank 0 and 0.1"),
        ({"grad_scale": 2}, "grad_scale: expected the same"),
        ({"eps": -1}, "eps: expected a finite number"),
    ],
)
def test_ranks_that_are_made_differently_all_raise(backend, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sharded(**{"optimizer": og.Adam, "params": np.ones(40)} | (change if LAST else {}))


def test_one_ranks_fault_raises_on_all_and_changes_nothing(xp, path):
    sharded = Sharded(og.Adam, params := weights(xp), clip_norm=1)
    run(xp, params, [0], sharded)
    sharded.save(path)
    run(xp, params, [1], sharded)
    before, good = everything(sharded), weights(xp)
    for bad, message in [
        (xp.ones(8), r"gradient of parameter 'bias': expected shape \(7,\)"),
        (xp.ones(7, int), "gradient of parameter 'bias': expected float16"),
        (None, r"without a gradient: expected the same on every rank, found \[\] on rank 0 and \['bias'\]"),
        (og.Rows(xp.zeros(1, int), xp.ones(1)), "'bias': expected a dense one, since Sharded cannot divide Rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sharded.step(good | {"bias": bad} if LAST else good)
    for lr, message in [(0.5, "lr of param_groups"), (lambda step: 1 / 0, "division by zero")]:
        sharded.lr = lr if LAST else 1e-3
        with pytest.raises((ValueError, RuntimeError, ZeroDivisionError), match=message):
            sharded.step(good)
    with pytest.raises(ValueError, match="lr: expected"):
        sharded.lr = -1 if LAST else 1e-3
    sharded.lr = 1e-3
    with pytest.raises(ValueError, match="parameter 5: expected the same"):
        sharded.add_param_group({"params": xp.ones(3 + LAST)})
    with pytest.raises(FileNotFoundError):
        sharded.load(path.with_name("missing") if LAST else path)
    with pytest.raises(FileNotFoundError):
        sharded.save(path.with_name("missing") / "file")
    other = og.Adam(weights(xp) | {"table": xp.ones((9, 13, 5), "float32")})
    with pytest.raises(ValueError, match=r"parameter 'table': expected shape \(13, 9, 5\)"):
        sharded.load_state_dict(other.state_dict())
    assert everything(sharded) == before
    sharded.step(good)
    assert_same_everywhere(params)


class ReachingTheGpu(MPI.Intracomm):
    """Stands in for a CUDA-aware MPI, and insists on GPU arrays for the weights and gradients."""

    def Reduce_scatter_block(self, blocks, own):
        super().Reduce_scatter_block(blocks.get(), here := own.get())
        own.set(here)

    def Allgather(self, in_place, blocks):
        super().Allgather(in_place, here := blocks.get())
        blocks.set(here)


def test_an_aware_mpi_gets_the_gpus_arrays(xp):
    comm = COMM if xp is np else ReachingTheGpu(COMM)
    sharded = Sharded(og.Adam, params := weights(xp), comm, cuda_aware=True)
    run(xp, params, range(2), sharded, plain := og.Adam(twins := weights(xp)))
    assert_same(sharded, params, plain, twins)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_gradients_near_the_largest_value_have_their_mean(xp, dtype):
    largest = {"float16": 2.0**15, "float64": 2.0**1023}.get(dtype, 2.0**127)
    param = xp.asarray(np.zeros(40, named(dtype)))
    Sharded(og.SGD, param, lr=2**-10).step(xp.asarray(np.full(40, largest, named(dtype))))
    assert (host(param).astype("float64") == -largest / 2**10).all()


def test_options_are_attributes_and_a_load_can_keep_them(xp, path):
    sharded, plain = Sharded(og.SGD, params := weights(xp), momentum=0.5), og.SGD(twins := weights(xp), momentum=0.5)
    run(xp, params, range(1), sharded, plain)
    sharded.save(path)
    for opt in (sharded, plain):
        opt.weight_decay, opt.grad_scale, opt.lr_mult = 0.5, 4, {"bias": 2}
        opt.load(path, options=False)
    with pytest.raises(ValueError, match="momentum: expected"):
        sharded.momentum = -1 if LAST else 0.5
    run(xp, params, range(1, 3), sharded, plain)
    assert sharded.weight_decay == 0.5
    assert_same(sharded, params, plain, twins)


def test_a_damaged_array_that_one_rank_reads_stops_all(xp, path):
    sharded = Sharded(og.Adam, params := weights(xp))
    run(xp, params, range(1), sharded)
    sharded.save(path)
    if RANK == 0:
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    run(xp, params, range(1, 2), sharded)
    before = everything(sharded)
    with pytest.raises(ValueError, match="checksum"):
        sharded.load(path)
    assert everything(sharded) == before


def test_moduli_and_bounds_by_key_are_divided_and_arrays_are_refused(xp):
    options = {"lr": 0.1, "complex_mode": "modulus", "bounds": (None, {"table": 0.5})}
    params, twins = weights(xp, "complex64"), weights(xp, "complex64")
    sharded, plain = Sharded(og.Adam, params, **options), og.Adam(twins, **options)
    run(xp, params, range(2), sharded, plain)
    sharded.load_state_dict(plain.state_dict())
    run(xp, params, [2], sharded, plain)
    assert_same(sharded, params, plain, twins)
    with pytest.raises(ValueError, match="Sharded cannot divide an array"):
        Sharded(og.SGD, weights(xp), lr_mult=xp.ones(()))
    with pytest.raises(ValueError, match="Sharded cannot divide Rows or Masked"):
        sharded.step({"bias": og.Masked(xp.ones(7, "complex64"), xp.ones(7, bool))})


@every_check
def test_it_has_the_methods_of_every_optimizer(xp, check, path):
    params = {name: xp.zeros(SIZE, "float32") for name in "ab"}
    opt = Sharded(og.SGD, params, **OPTIONS, clip_norm=100)
    run_check(check, Subject(opt, params, {"replace", "release_graphs"}, xp.array), path)


@pytest.mark.parametrize("rule", [og.ScheduleFreeAdamW, og.ASGD])
def test_the_average_reaches_every_rank_also_in_weights_with_gaps(xp, rule):
    params, twins = weights(xp), weights(xp)
    params["table"] = xp.asfortranarray(params["table"])
    sharded, plain = Sharded(rule, params, lr=0.1), rule(twins, lr=0.1)
    run(xp, params, range(3), sharded, plain)
    before = flat(params)
    with sharded.averaged(), plain.averaged():
        assert (flat(params) == flat(twins)).all()
    assert (flat(params) == before).all()


@pytest.mark.parametrize("drop", ["reset", "load"])
def test_prodigys_numerator_shrinks_with_the_state_that_all_ranks_drop(xp, drop):
    params, twins = weights(xp, "float64"), weights(xp, "float64")
    sharded, plain = Sharded(og.Prodigy, params), og.Prodigy(twins)
    run(xp, params, range(4), sharded, plain)
    saved = plain.state_dict()
    saved["params"]["tail"]["shape"] = [91]
    for opt in (sharded, plain):
        assert (opt.reset("tail") if drop == "reset" else opt.load_state_dict(saved, strict=False)) in (None, ["tail"])
    found, expected = (opt.state_dict()["global_state"] for opt in (sharded, plain))
    assert found == pytest.approx(expected, rel=1e-9)
    assert expected != saved["global_state"]
    with pytest.raises(ValueError, match="rows: expected None"):
        sharded.reset("tail", [0])


def test_subclasses_keep_their_effect(xp):
    class Undecayed(og.SGD):
        def add_param_group(self, group, **more):
            super().add_param_group({**group, "weight_decay": 0}, **more)

    class Halved(Sharded):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.lr = 0.5

    opt = Halved(Undecayed, weights(xp), lr=1, weight_decay=0.1)
    opt.add_param_group({"params": {"new": xp.ones(3)}})
    assert [(group["lr"], group["weight_decay"]) for group in opt.param_groups] == [(0.5, 0.1), (1, 0)]
