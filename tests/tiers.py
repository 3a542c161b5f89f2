"""Sorts the tests into those of `make test`, the `thorough` ones that CI adds, and the `exhaustive` rest."""

import re

#: Without a GPU, these take long: they start processes, repeat a step many times, or compile many kernels.
_LONG = (
    "tests/backends/test_(sizes|native_cache|native_layouts)",
    "tests/bench/test_(bench|gpu_check|memory)",
    "tests/distributed/test_(launch|muon_)",
    "tests/engine/test_(mishaps|sequences)",
    "tests/plan/test_routes",
    "tests/solvers/test_bench",
    "tests/test_(examples|packaging)",
    "tests/torch/test_(copies|exchange|mishaps|released|torch_suite)",
    r"test_a_backend_follows_the_model_and_numpy_in_every_layout\[numpy",
    "test_a_compiled_model_and_a_compiled_loop_train",
    "test_a_step_keeps_no_memory_and_stays_within_its_limit",
    "test_averages_under_rows_are_those_of_dense_steps",
    "test_each_option_changes_the_result_by_far_more_than_the_tolerance",
    "test_eps_does_not_underflow_in_float16",
    "test_float16_is_closer_to_float64_than_the_plain_iteration_in_bfloat16",
    "test_rows_that_take_turns_are_averaged_at_every_step",
    "test_second_moments_decay",
    "test_the_bits_do_not_depend_on_the_threads",
    "test_the_code_on_the_torch_pages_runs",
)
#: A native kernel takes a second to compile. Of the tests on every backend, a quick run has these on the native one.
_NATIVE = ("tests/backends/", "tests/solvers/", "tests/rules/test_(parity|known_values)")


def _is_among(item, patterns):
    return bool(re.search("|".join(patterns), item.nodeid))


def markers_for(item):
    if not item.path.name.startswith("test_"):  # a doctest, or a rank's part of a test that has its tier
        return []
    sampled = item.get_closest_marker("sampled")
    is_in_sample = not sampled or re.search(sampled.args[0], item.callspec.id)
    if item.get_closest_marker("gpu"):
        if is_in_sample:
            return []
        in_ci = sampled.kwargs.get("ci", "")
        return ["thorough"] if in_ci is not None and re.search(in_ci, item.callspec.id) else ["thorough", "exhaustive"]
    if _is_among(item, _LONG):
        return ["thorough"]
    if hasattr(item, "callspec") and item.callspec.params.get("backend") == "native":
        is_quick = item.get_closest_marker("kernel_family") or (is_in_sample and _is_among(item, _NATIVE))
        return [] if is_quick else ["thorough"]
    return []
