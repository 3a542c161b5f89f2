"""The work of a warm step, as a simulated device counts it.

The simulator finds loads that a block's threads share through a small hash table. If two loads of a Task
collide there, it counts 2 more bytes an element at some addresses. Another order of Task's fields cures that.
"""

import numpy as np
import pytest

import optim_gpu as og
from bench.harness.workloads import elements, gpt2, resnet50
from bench.scenarios.references import REFERENCES

from ..support import ones
from ..table import AROUND, every_case, every_rule

#: ResNet-50's 161 arrays, the large ones with a sixteenth of their rows.
SHAPES = [(shape[0] // 16, *shape[1:]) if len(shape) > 1 else shape for shape in resnet50()]
ALL_16 = {"rounding": "stochastic", "state_dtype": "bfloat16"}


@pytest.fixture
def bfloat16():
    return pytest.importorskip("ml_dtypes").bfloat16


def arrays(cupy, shapes=SHAPES):
    return [ones(cupy, shape) for shape in shapes]


@every_rule
def test_a_bound_step_over_resnet50(cupy, trace, case):
    params = arrays(cupy)
    opt = case.optimizer([{"params": params[:80]}, {"params": params[80:], "lr": 0.5}], grads=arrays(cupy))
    opt.step()
    with trace() as counts:
        opt.step()
    _, *trial, apply = counts.launches
    assert len(trial) == (not case.elementwise)
    assert (counts.syncs, counts.modules_loaded, counts.uploads, counts.downloads, counts.allocated_bytes) == (0,) * 5
    least = (4 + 8 * (1 + len(case.arrays)) + 16 * len(trial)) * elements(SHAPES)
    assert least <= counts.bytes_moved <= 1.02 * least
    assert sum(launch.bytes_in_16_byte_accesses for launch in counts.launches) >= 0.98 * counts.bytes_moved
    assert apply.name == f"og_{case.rule.lower()}_float32_dense"
    if case.rule == "Adam":
        assert apply.instructions <= 20 * elements(SHAPES)


@pytest.mark.parametrize("rule", REFERENCES)
def test_a_bound_step_of_the_other_rules_over_a_block_of_gpt2(cupy, trace, rule):
    shapes = [(shape[0] // 6, shape[1]) if len(shape) > 1 else shape for shape in gpt2()[2:14]]
    opt = getattr(og, rule)(arrays(cupy, shapes), grads=arrays(cupy, shapes))
    opt.step()
    with trace() as counts:
        opt.step()
    assert len(counts.launches) == REFERENCES[rule].launches
    assert (counts.syncs, counts.modules_loaded, counts.uploads, counts.downloads, counts.allocated_bytes) == (0,) * 5
    assert counts.bytes_moved == pytest.approx(REFERENCES[rule].least_bytes * elements(shapes), rel=0.1)
    assert [launch.spilled_bytes for launch in counts.launches[1:]] == [0] * (len(counts.launches) - 1)
    assert max(counts.launches, key=lambda launch: launch.bytes_written).main_loop.load <= 0.6


def muons_counts(cupy, trace, shapes, rule=og.Muon, absent=0, **options):
    opt = rule([{"params": each} for each in arrays(cupy, shapes)], **options)
    opt.step(grads := arrays(cupy, shapes))
    grads[:absent] = [None] * absent
    opt.step(grads)
    with trace() as counts:
        opt.step(grads)
    assert (counts.syncs, counts.downloads) == (0, 0)
    return counts


def test_muons_launches_grow_with_the_shapes_and_not_with_the_arrays(cupy, trace):
    def launches(shapes, **options):
        return len(muons_counts(cupy, trace, shapes, **options).launches)

    assert launches([(8, 16)] * 2) == launches([(8, 16)] * 9) < launches([(8, 16), (16, 8)] * 2)
    assert launches([(8, 16)] * 2) == launches([(5, 24, 16)] * 2, flatten=False, split=3)


@pytest.mark.parametrize(("rule", "least_bytes"), [(og.Muon, 32), (og.NorMuon, 34)])
def test_muon_multiplies_in_16_bits_and_spends_nothing_on_a_matrix_without_a_gradient(cupy, trace, rule, least_bytes):
    counts = muons_counts(cupy, trace, [(64, 256), (256, 64), (64, 256), (256, 64)], rule, absent=2)
    assert {each.dtype for each in counts.products} == {"float16"}
    assert sum(each.flops for each in counts.products) == 2 * 60 * 64**3
    own = [each for each in counts.launches if each.name.startswith("og_")]
    assert sum(each.bytes_read + each.bytes_written for each in own) <= 1.1 * least_bytes * 2 * 64 * 256
    assert all(each.main_loop.load <= 0.6 for each in own if each.name.endswith(("dense", "apply_with_margins")))


def test_muon_keeps_no_gpu_memory_between_steps(cupy):
    pool, params = cupy.get_default_memory_pool(), arrays(cupy, [(128, 128)] * 4)
    opt, before = og.Muon(params, grads=arrays(cupy, [(128, 128)] * 4)), pool.used_bytes()
    opt.step()
    assert pool.used_bytes() - before < 1.1 * sum(each.nbytes for each in params)  # the momentum


@every_case
def test_dense_float32_kernels_are_lean(cupy, trace, case):
    param, grad = ones(cupy, 4099), ones(cupy, 4099)
    opt, state = case.optimizer(param), case.new_state(cupy, param)
    opt.step(grad)
    with trace() as counts:
        opt.step(grad)
        case.function(param, grad, state, step=2)
    for launch in counts.launches:
        assert (launch.spilled_bytes, launch.local_accesses) == (0, 0) or launch.name.endswith("prepare")
        assert launch.registers <= 64
        assert launch.float64_instructions == 0 or not launch.name.endswith("dense")
    # The host prepares a function's one launch, unless a number on the device or the user's code is needed.
    assert len(counts.launches) == {"NAdam": 4, "Yogi": 4, "LAMB": 6}.get(case.rule, 3)


def test_new_gradients_cost_one_upload_and_no_wait(cupy, trace):
    opt, first, second = og.Adam(arrays(cupy, [5] * 300)), arrays(cupy, [5] * 300), arrays(cupy, [5] * 300)
    opt.step(first)
    second[7] = None
    with trace() as counts:
        opt.lr = 0.5
        opt.step(second)
    assert (len(counts.launches), counts.uploads, counts.syncs, counts.allocated_bytes) == (2, 1, 0, 0)


def test_no_change_of_value_compiles_or_waits(cupy, trace):
    p, g, m, v = arrays(cupy, [5] * 4)
    opt = og.Adam(ones(cupy, 5), grads=g)
    opt.step()
    og.adam_step(p, g, m, v, step=1)
    with trace() as counts:
        for step in range(1, 101):
            values = {"lr": 1 / step, "betas": (0.5 / step, 0.9), "eps": step, "weight_decay": step % 2 / 10}
            values |= {"maximize": step % 3 == 0, "eps_hat": step % 5 == 0}
            opt.param_groups[0].update(values)
            opt.step()
            og.adam_step(p, g, m, v, step=step, **values)
    assert (len(counts.launches), counts.modules_loaded, counts.syncs) == (300, 0, 0)


def test_a_function_on_one_array_is_one_launch_and_no_upload(cupy, trace):
    p, g, m, v = arrays(cupy, [(30, 7)] * 4)
    with trace() as counts:
        og.adam_step(p, g, m, v, step=1)
    assert (len(counts.launches), counts.uploads, counts.syncs, counts.allocated_bytes) == (1, 0, 0, 0)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0)])
def test_arrays_that_share_any_axis_order_are_dense(cupy, trace, order):
    param, grad = (array.transpose(order) for array in arrays(cupy, [(4, 6, 3, 5)] * 2))
    with trace() as counts:
        og.Adam(param).step(grad)
    assert counts.launches[-1].name.endswith("_dense")


def test_state_takes_no_memory_before_the_first_gradient(cupy):
    params, grad = arrays(cupy, [100_000, 3]), ones(cupy)
    before = cupy.get_default_memory_pool().used_bytes()
    opt = og.Adam(params)
    opt.step([None, grad])
    assert cupy.get_default_memory_pool().used_bytes() - before < 10_000
    assert np.isfinite(params[1].get()).all()


def test_the_whole_adamw_step_is_three_launches_and_44_bytes_an_element(cupy, trace):
    options = {"grad_scale": og.LossScaler(), "clip_norm": 1, "ema_decay": 0.99, "zero_grad": True}
    opt = og.AdamW(arrays(cupy), grads=arrays(cupy), **options)
    opt.step()
    with trace() as counts:
        opt.step()
    assert [launch.name.split("_")[-1] for launch in counts.launches] == ["measure", "prepare", "dense"]
    assert (counts.syncs, counts.uploads, counts.downloads, counts.allocated_bytes) == (0,) * 4
    assert 44 * elements(SHAPES) <= counts.bytes_moved <= 1.02 * 44 * elements(SHAPES)
    assert sum(launch.bytes_in_16_byte_accesses for launch in counts.launches) >= 0.98 * counts.bytes_moved


@every_case
@pytest.mark.sampled("adam-all|lamb-all")
def test_kernels_with_every_option_do_not_spill(cupy, trace, case):
    opt = case.optimizer(ones(cupy, 4099), zero_grad=True, **AROUND)
    with trace() as counts:
        opt.step(ones(cupy, 4099))
    *summing, dense = [each for each in counts.launches if each.name.endswith(("measure", "sums", "dense"))]
    assert [launch.spilled_bytes for launch in summing] == [0] * (1 if case.elementwise else 2)
    assert (dense.spilled_bytes, dense.local_accesses, dense.float64_instructions) == (0, 0, 0)


def test_options_that_need_no_norm_add_no_launch_and_no_value_compiles(cupy, trace):
    p, g, ema = arrays(cupy, [5] * 3)
    options = AROUND | {"clip_norm": None}
    opt = og.SGD(ones(cupy, 5), og.schedules.cosine(1, 9), momentum=lambda step: 1 / (step + 2), grads=g, **options)
    opt.step()
    og.sgd_step(p, g, ema=ema, **options)
    with trace() as counts:
        for step in range(1, 11):
            values = {"clip_value": step, "bounds": (-step, None), "ema_decay": 1 / step}
            opt.param_groups[0].update(values)
            opt.step()
            og.sgd_step(p, g, ema=ema, grad_scale=step, **values)
    assert (len(counts.launches), counts.modules_loaded, counts.syncs) == (30, 0, 0)


@pytest.mark.parametrize("unique", [False, True])
def test_the_work_of_rows_does_not_depend_on_the_table(cupy, trace, unique):
    def work(table_rows):
        opt = og.SGD(cupy.zeros((table_rows, 16), "float32"), clip_norm=1)
        indices = np.random.default_rng(0).permutation(1000) * (table_rows // 1000)
        grads = [og.Rows(cupy.array(indices), ones(cupy, (1000, 16)), unique=unique) for _ in range(2)]
        opt.step(grads[0])
        with trace() as counts:
            opt.step(grads[1])
        assert counts.syncs == 0 or not unique
        return [(launch.name, launch.grid, launch.bytes_written, launch.instructions) for launch in counts.launches]

    assert work(10**7) == work(10**4)


def test_a_changing_number_of_rows_costs_one_upload(cupy, trace):
    opt = og.Adam(ones(cupy, (3000, 4)))
    grads = [og.Rows(cupy.arange(n), ones(cupy, (n, 4)), unique=True) for n in (2049, 2047, 3, 3000, 100)]
    opt.step(grads[0])
    with trace() as counts:
        for grad in grads[1:]:
            opt.step(grad)
    assert (len(counts.launches), counts.uploads, counts.allocated_bytes) == (8, 4, 0)


def test_views_of_flat_buffers_keep_their_wide_accesses(cupy, trace):
    """One odd size puts every later array off a 16-byte boundary."""
    params, grads = (cupy.split(flat, [10, 20_001, 40_003]) for flat in arrays(cupy, [60_000] * 2))
    opt = og.Adam(params, grads=grads)
    opt.step()
    with trace() as counts:
        opt.step()
    assert sum(launch.bytes_in_16_byte_accesses for launch in counts.launches) >= 0.98 * counts.bytes_moved


def last_launch(trace, opt):
    opt.step()
    with trace() as counts:
        opt.step()
    assert (len(counts.launches), counts.syncs, counts.uploads) == (2, 0, 0)
    assert (counts.launches[-1].spilled_bytes, counts.launches[-1].local_accesses) == (0, 0)
    return counts.launches[-1]


@pytest.mark.parametrize(
    ("options", "least", "load", "registers"),
    [({}, 26, 0.3, 72), (ALL_16, 14, 0.55, 72), ({"state_dtype": "int8"}, 12.5, 1, 128)],
    ids=["compensated", "stochastic", "int8"],
)
def test_narrow_formats_are_bound_by_the_least_bytes(cupy, trace, bfloat16, options, least, load, registers):
    params, grads = ([ones(cupy, shape, bfloat16) for shape in SHAPES] for _ in range(2))
    apply = last_launch(trace, og.AdamW(params, grads=grads, **options))
    assert apply.bytes_read + apply.bytes_written <= 1.03 * least * elements(SHAPES)
    assert apply.coalescing >= 0.95
    assert apply.registers <= registers
    assert apply.main_loop.load <= load


def test_a_transposed_gradient_is_read_in_whole_sectors(cupy, trace):
    apply = last_launch(trace, og.AdamW(ones(cupy, (256, 384)), grads=ones(cupy, (384, 256)).T))
    assert apply.coalescing >= 0.95
    assert apply.instructions <= 45 * 256 * 384


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("options", [{}, AROUND | {"zero_grad": True, "clip_norm": None}], ids=["plain", "whole"])
@pytest.mark.sampled("whole-float32")
def test_tiles_do_not_spill(cupy, trace, dtype, options):
    last_launch(trace, og.AdamW(ones(cupy, (64, 64), dtype), grads=ones(cupy, (64, 64), dtype).T, **options))


def test_unique_rows_move_in_wide_accesses(cupy, trace):
    grad = og.Rows(cupy.arange(1000) * 3, ones(cupy, (1000, 64)), unique=True)
    apply = last_launch(trace, og.Adam(ones(cupy, (3000, 64)), grads=grad))
    assert apply.bytes_in_16_byte_accesses >= 0.9 * (apply.bytes_read + apply.bytes_written)
    assert apply.instructions <= 40 * grad.values.size


@pytest.mark.parametrize("width", [3, 45])
@pytest.mark.parametrize("kind", ["mask", "rate"])
def test_narrow_rows_with_a_mask_or_a_rate_each_are_stepped_in_runs(cupy, trace, kind, width):
    shape = (90_000 // width, width)
    grad = og.Masked(ones(cupy, shape), cupy.ones(shape[0], bool)) if kind == "mask" else ones(cupy, shape)
    rate = ones(cupy, (shape[0], 1)) if kind == "rate" else 1
    apply = last_launch(trace, og.Adam(ones(cupy, shape), grads=grad, lr_mult=rate))
    assert apply.instructions <= 45 * 90_000
    assert apply.coalescing >= 0.9


def test_complex_numbers_by_modulus_are_read_in_whole_sectors(cupy, trace):
    param, grad = (ones(cupy, 50_000, "complex64") for _ in range(2))
    assert last_launch(trace, og.Adam(param, grads=grad, complex_mode="modulus")).coalescing >= 0.95


@pytest.mark.parametrize(("rule", "options"), [(og.SGD, {"clip_norm": 1}), (og.LAMB, {}), (og.Adafactor, {})])
def test_norms_take_less_than_one_float64_instruction_for_each_run(cupy, trace, rule, options):
    opt = rule(ones(cupy, (512, 512)), grads=ones(cupy, (512, 512)), **options)
    opt.step()
    with trace() as counts:
        opt.step()
    (summing,) = [launch for launch in counts.launches if launch.name.endswith(("measure", "sums"))]
    assert summing.float64_instructions <= 512 * 512 / 4


def test_no_thread_sums_all_the_repeats_of_a_row(cupy, trace):
    opt = og.Adam(ones(cupy, (9, 64)), clip_norm=1)
    opt.step(grad := og.Rows(cupy.zeros(9000, "int32"), ones(cupy, (9000, 64), "float16")))
    with trace() as counts:
        opt.step(grad)
    assert len(counts.launches) <= 8
    assert counts.downloads == 1
    segments, *later = [each.bytes_read for each in counts.launches if each.name.startswith("og_coalesce")]
    assert segments > 0.99 * grad.values.nbytes  # Each segment has threads of its own.
    assert max(later) < grad.values.nbytes / 4


@pytest.mark.parametrize("options", [{}, ALL_16, {"state_dtype": "int8"}], ids=["compensated", "stochastic", "int8"])
@pytest.mark.parametrize("layout", ["flat gradients", "channels last"])
def test_other_layouts_cost_less_than_twice_the_instructions(cupy, trace, bfloat16, layout, options):
    def made(plain):
        if layout == "channels last" and not plain:
            return ones(cupy, (16, 3, 3, 256), bfloat16).transpose(0, 3, 1, 2)
        return ones(cupy, 16 * 256 * 9 + 1 - plain, bfloat16)[1 - plain :].reshape(16, 256, 3, 3)

    plain = last_launch(trace, og.AdamW(made(True), grads=made(True), **options))
    other = last_launch(trace, og.AdamW(made(layout == "flat gradients"), grads=made(False), **options))
    assert other.instructions < 2 * plain.instructions


def test_a_function_that_rounds_stochastically_is_one_launch(cupy, trace):
    p, g = ones(cupy, 5000, "float16"), ones(cupy, 5000)
    with trace() as counts:
        og.sgd_step(p, g, step=1, rounding="stochastic")
    assert (len(counts.launches), counts.uploads) == (1, 0)
