"""What a checkpoint carries, by every route: a dict, a file, a deep copy and a pickle."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes

from ..support import DTYPES, LAYOUTS, Placed, everything, host, normal, ones
from ..table import AROUND, CASES, every_case

pytestmark = pytest.mark.filterwarnings("ignore:.*the saved options replace")  # test_load_options.py tests it.

pytest.importorskip("safetensors")


@pytest.fixture(params=["dict", "file"])
def carry(request, tmp_path):
    def through_a_file(source, target):
        source.save(tmp_path / "opt")
        target.load(tmp_path / "opt")

    return (
        through_a_file
        if request.param == "file"
        else lambda source, target: target.load_state_dict(source.state_dict())
    )


@every_case
@pytest.mark.sampled("sgd-dampened|nadam-all", ci="-all")
def test_a_resumed_run_equals_the_unbroken_one(xp, case, carry):
    """The first step is skipped, one parameter starts late, and the scale is about to grow."""
    rng = np.random.default_rng(0)
    grads = [{"a": normal(rng, 5) * 8, "b": normal(rng, (2, 3)) * 8} for _ in range(6)]
    grads[0]["a"][0] = np.inf
    del grads[0]["b"], grads[1]["b"]

    def make(params):
        options = AROUND | {"grad_scale": og.LossScaler(8, interval=2), "lr": og.schedules.cosine(0.1, 7)}
        return case.optimizer(params, **options)

    def run(stop):
        opt = make(params := {"a": ones(xp, 5), "b": ones(xp, (2, 3))})
        for step, each in enumerate(grads):
            if step == stop:
                params = {name: array.copy() for name, array in reversed(params.items())}
                carry(opt, opt := make(dict(reversed(params.items()))))
            opt.step({name: xp.array(grad) for name, grad in each.items()})
        return everything(opt)

    unbroken = run(None)
    assert all(run(stop) == unbroken for stop in range(5))


@pytest.mark.parametrize("dtype", DTYPES)
def test_state_crosses_between_backends_and_layouts(xp, dtype, carry):
    rng, names = np.random.default_rng(0), [*LAYOUTS, "c", "c"]
    grads = [normal(rng, shape, dtype) for shape in [*[(3, 5, 7)] * len(LAYOUTS), (), (2, 0, 3)]]

    def make(xp, shift):
        layouts = [*np.roll(names[:-2], shift), "c", "c"]
        return og.Adam([Placed(xp, grad, **LAYOUTS[name]).array for grad, name in zip(grads, layouts, strict=True)])

    (source := make(np, 0)).step(grads)
    carry(source, there := make(xp, 1))
    carry(there, back := make(np, 2))
    for key, state in source.state.items():
        for opt in (there, back):
            assert all(host(opt.state[key][name]).tobytes() == host(state[name]).tobytes() for name in state)


def test_a_large_permuted_array_keeps_its_order(xp, carry):
    values = np.arange(70 * 80 * 90, dtype="float32").reshape(70, 80, 90)
    source, target = (og.SGD(Placed(xp, values, order).array, momentum=0.5) for order in ((1, 2, 0), (2, 0, 1)))
    source.step(xp.array(values))
    carry(source, target)
    assert (host(target.state[0]["momentum_buffer"]) == values).all()


def test_any_name_survives(carry):
    names = ["", "0", "__metadata__", "a.exp_avg", "a", "a/b\\c", 'q"\n\0', "ü🙂", "\ud800", "x" * 1000, "step"]
    source, target = (
        og.Adam([{"params": {name: np.ones(1) for name in order}}, {"params": np.ones(1)}], lr_mult={"0": 2, 11: 3})
        for order in (names, names[::-1])
    )
    source.step([np.full(1, at + 1.0) for at in range(12)])
    carry(source, target)
    assert [target.state[key]["exp_avg"][0] for key in source.state] == pytest.approx(np.arange(1, 13) / 10)


def test_counts_keep_all_their_bits(xp, carry):
    source, target = og.Adam(ones(xp)), og.Adam(ones(xp))
    source.state[0]["step"] = 2**53 + 1
    carry(source, target)
    target.step(ones(xp))
    assert target.state[0]["step"] == 2**53 + 2


def test_a_state_dict_is_a_copy_on_the_host_and_is_not_kept(xp):
    opt = og.Adagrad(ones(xp))
    opt.step(ones(xp))
    saved = opt.state_dict()
    for _ in range(2):
        opt.step(ones(xp))
        opt.load_state_dict(saved)
    assert type(saved["state"][0]["sum"]) is np.ndarray
    assert saved["state"][0]["sum"].tolist() == host(opt.state[0]["sum"]).tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["sgd-dampened", "rmsprop-all"])
def test_what_a_checkpoint_lacks_is_reset_in_place(xp, carry, name):
    fresh, used = (CASES[name].optimizer(params, ema_decay=0.5) for params in (ones(xp), ones(xp)))
    used.step(ones(xp))
    arrays = dict(used.state[0])
    used.param_groups[0]["params"][0][...] = 1
    carry(fresh, used)
    assert (host(arrays["ema"]) == 1).all()
    for opt in (fresh, used):
        opt.step(ones(xp))
    assert everything(used) == everything(fresh)
    assert all(used.state[0][name] is arrays[name] for name in arrays if name != "step")


def test_options_are_carried_into_the_same_dicts_and_to_later_groups(xp, carry):
    def groups(**own):
        return [{"params": ones(xp)}, {"params": ones(xp), **own}]

    options = {"convention": "keras", "clip_norm": 2, "grad_scale": 4, "skip_nonfinite": True, "lr_mult": {1: 2}}
    source = og.Adam(groups(amsgrad=True, bounds=(-np.inf, 0.999)), **options)
    source.param_groups[0]["lr"] = 0.5
    held = (target := og.Adam(groups(), eps=1, clip_value=0.1)).param_groups[1]
    carry(source, target)
    for opt, group in ((source, source.param_groups[1]), (target, held)):
        group["maximize"] = True
        opt.add_param_group({"params": ones(xp)})
        opt.step([ones(xp) * 16] * 3)
    assert everything(target) == everything(source)
    carry(og.Adam([*groups(), {"params": ones(xp)}]), target)
    assert (target.grad_norm, target.config()["grad_scale"]) == (None, None)


def test_a_live_schedule_stays_and_arrays_are_written_in_place(xp, carry):
    source = og.SGD(ones(xp), xp.array(0.25), momentum=lambda step: 0.5, grad_scale=8)
    lr, scale, schedule = xp.ones(1, "float32"), xp.ones(()), lambda step: 0.9
    carry(source, target := og.SGD(ones(xp), lr, momentum=schedule, grad_scale=scale))
    assert (target.lr is lr, target.param_groups[0]["momentum"] is schedule) == (True, True)
    assert (lr.item(), scale.item()) == (0.25, 8)


@pytest.mark.parametrize(("saved", "live"), [(lambda step: 1, 0.5), (1, lambda step: 0.5)])
def test_a_schedule_on_one_side_only_gives_a_warning_and_the_live_rate_stays(carry, saved, live):
    target = og.SGD(np.ones(1), live)
    with pytest.warns(UserWarning, match="only one of the two runs has a schedule or scaler for lr"):
        carry(og.SGD(np.ones(1), saved), target)
    assert target.lr == 0.5


def test_a_rate_array_that_only_later_groups_will_use_is_restored(carry):
    source, target = (og.SGD([{"params": np.ones(1), "lr": 1}], np.array(lr)) for lr in (0.25, 0.5))
    carry(source, target)
    target.add_param_group({"params": np.ones(1)})
    assert target.param_groups[1]["lr"] == 0.25


def test_factors_with_numpy_keys_are_carried_into_the_dict_that_the_caller_holds(carry):
    source, target = (og.SGD(np.ones(1), 1, lr_mult={np.int64(0): factor}) for factor in (2, 3))
    held = target.param_groups[0]["lr_mult"]
    carry(source, target)
    held[0] *= 2
    target.step(np.ones(1))
    assert target.param_groups[0]["params"][0] == -3


def test_state_that_was_reset_starts_from_the_weights_and_options_of_its_first_step(xp, carry):
    fresh, used = (og.Adagrad(ones(xp, (2, 1)), ema_decay=0.5) for _ in range(2))
    used.step(ones(xp, (2, 1)))
    carry(fresh, used)
    for opt in (fresh, used):
        opt.param_groups[0]["params"][0][...] = opt.param_groups[0]["initial_accumulator_value"] = 3
    assert everything(used) == everything(fresh)
    for opt in (fresh, used):
        opt.step(og.Rows(xp.array([0]), ones(xp, (1, 1))))
    assert everything(used) == everything(fresh)


def test_state_that_is_assigned_after_a_reset_holds(carry):
    (opt := og.Adagrad(np.ones(1))).step(np.ones(1))
    carry(og.Adagrad(np.ones(1)), opt)
    opt.state[0]["sum"] = np.full(1, 5.0)
    opt.step(np.ones(1))
    assert opt.state[0]["sum"] == 6


def test_a_scaler_takes_the_saved_scale_and_rates_in_place(xp, carry):
    scaler = og.LossScaler()
    target, scale = og.SGD(ones(xp), grad_scale=scaler), scaler.scale
    with pytest.warns(UserWarning, match="scaler for grad_scale"):
        carry(og.SGD(ones(xp)), target)
    assert (scale.item(), target.config()["skip_nonfinite"]) == (65536, True)
    carry(og.SGD(ones(xp), grad_scale=og.LossScaler(4, growth=3, interval=1)), target)
    target.step(ones(xp))
    assert (scaler.scale is scale, scale.item()) == (True, 12)


def pair(xp, a=3, dtype="float32"):
    return {"a": ones(xp, a), "b": ones(xp, 3, dtype)}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda xp: og.AdamW(pair(xp)), "expected a checkpoint of Adam, found one of 'AdamW'"),
        (
            lambda xp: og.Adam(pair(xp, (3, 1))),
            r"'a': expected float32 of shape \(3,\), found float32 of shape \(3, 1\)",
        ),
        (lambda xp: og.Adam(pair(xp, dtype="float64")), "'b': expected float32 .*found float64"),
        (lambda xp: og.Adam({"a": ones(xp)}), "found no 'b'"),
        (lambda xp: og.Adam(pair(xp) | {"c": ones(xp)}), "found also 'c'"),
        (lambda xp: og.Adam([{"params": {"a": ones(xp)}}, {"params": {"b": ones(xp)}}]), "param_groups: expected 1"),
        (lambda xp: og.Adam(pair(xp), grad_scale=og.LossScaler()), "expected a LossScaler"),
    ],
)
def test_another_optimizers_checkpoint_changes_nothing(xp, carry, source, cause):
    target = og.Adam(pair(xp), xp.array(0.5))
    target.step(pair(xp))
    before = everything(target)
    with pytest.raises(ValueError, match=cause):
        carry(source(xp), target)
    assert everything(target) == before


def places(record, path=()):
    """The path to every value inside a checkpoint."""
    for key in record if isinstance(record, dict) else range(len(record)) if isinstance(record, list) else ():
        yield (*path, key)
        yield from places(record[key], (*path, key))


@pytest.mark.parametrize("junk", ["junk", -1, [[]], {"x": 1}, np.ones(7, "float32")], ids=repr)
def test_junk_anywhere_is_a_value_error_that_changes_nothing(junk):
    def make():
        return og.Adam(pair(np), np.array(0.5), grad_scale=og.LossScaler(), betas=(0.5, 0.5))

    (source := make()).step(pair(np))
    source.lr[...] = 0.25
    target = make()
    before, saved = everything(target), source.state_dict()
    for *parents, last in places(saved):
        if last == "unused" or (*parents, last) == ("defaults", "lr"):  # neither is read whole here
            continue
        damaged = record = copy.deepcopy(saved)
        for key in parents:
            record = record[key]
        record[last] = junk
        with pytest.raises(ValueError, match=r"^state_dict: "):
            target.load_state_dict(damaged)
        assert everything(target) == before


def test_half_a_state_is_refused():
    (opt := og.Adam(np.ones(1))).step(np.ones(1))
    saved = opt.state_dict()
    del saved["state"][0]["exp_avg_sq"]
    with pytest.raises(ValueError, match="expected a whole state"):
        opt.load_state_dict(saved)


def test_a_rate_array_that_cannot_take_the_saved_rates_is_refused(carry):
    source = og.SGD([{"params": np.ones(1), "lr": 1}, {"params": np.ones(1), "lr": 2}])
    for lr, cause in ((np.ones(1), "share an array"), (np.broadcast_to(1.0, 1), "read-only")):
        with pytest.raises(ValueError, match=cause):
            carry(source, og.SGD([{"params": np.ones(1)}, {"params": np.ones(1)}], lr))


def test_a_graph_replays_from_loaded_state_but_not_with_other_options(cupy, carry):
    def make(**options):
        return og.Adam(ones(cupy), cupy.array(0.1), grads=ones(cupy), grad_scale=og.LossScaler(1), **options)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, target = make(), make()
        target.step()
        stream.begin_capture()
        target.step()
        graph = stream.end_capture()
        source.lr[...] = 0.01
        source.step(-ones(cupy))
        target.param_groups[0]["params"][0][...] = source.param_groups[0]["params"][0]
        carry(source, target)
        for step in (graph.launch, target.step, graph.launch):
            step()
            source.step()
        with pytest.raises(ValueError, match="captured"):
            carry(make(eps=1), target)
        (weights, saved), (expected_weights, expected) = everything(target), everything(source)
        assert (weights, saved) == (expected_weights, expected | {"calls": 2})  # A replay is no call.


@pytest.mark.parametrize("order", [None, (2, 0, 1)])
def test_a_checkpoint_takes_one_copy_on_the_host_and_none_on_the_device(xp, tmp_path, order):
    param = Placed(xp, np.ones((100, 200, 200), "float32"), order).array
    opt = og.SGD(param, momentum=0.5)
    opt.step(param.copy(order="K"))
    taken = []
    if xp is not np:
        xp.cuda.set_allocator(taken.append)
    try:
        for action in (opt.save, opt.load):
            peak = peak_bytes(partial(action, tmp_path / "opt"))
            assert peak < 1.15 * param.nbytes
    finally:
        if xp is not np:
            xp.cuda.set_allocator(xp.get_default_memory_pool().malloc)
    assert not taken


class Trainer:
    """Holds everything that an optimizer may refer to, itself included."""

    def __init__(self, xp):
        self.params, self.grads, self.scaler, self.lr = pair(xp), pair(xp), og.LossScaler(2, interval=2), xp.array(0.1)
        groups = [{"params": {"a": self.params["a"]}, "lr": self.lr}, {"params": {"b": self.params["b"]}}]
        options = {"grad_scale": self.scaler, "clip_norm": 1, "lr_mult": {"b": 2}, "ema_decay": 0.5}
        self.opt = og.AdamW(groups, self.schedule, grads=self.grads, **options)
        self.opt.note = "mine"

    def schedule(self, step):
        return float(self.lr) / (1 + step)

    def train(self):
        self.lr *= 0.5
        self.grads["a"] += self.scaler.scale
        self.opt.step()
        return [host(each).tobytes() for each in (*self.params.values(), self.scaler.scale)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("earlier", [0, 3])
def test_a_copy_steps_the_copied_arrays_as_the_original_would(xp, duplicate, earlier):
    original, untouched = Trainer(xp), Trainer(xp)
    for _ in range(earlier):
        original.train(), untouched.train()
    twin = duplicate(original)
    twin.opt.param_groups[1]["lr_mult"]["b"] = 2
    found = [twin.train() for _ in range(3)]
    assert found == [original.train() for _ in range(3)] == [untouched.train() for _ in range(3)]
    assert (type(twin.opt), twin.opt.note) == (og.AdamW, "mine")


def test_a_shallow_copy_is_refused():
    with pytest.raises(TypeError, match="cannot be copied without its weights"):
        copy.copy(og.Adam(np.ones(1)))


def test_a_load_forgets_the_last_steps_outcome(xp):
    saved = (opt := og.SGD(ones(xp), skip_nonfinite=True)).state_dict()
    opt.step(ones(xp) * np.inf)
    opt.load_state_dict(saved)
    assert (bool(opt.skipped), float(opt.grad_norm)) == (False, 0)
