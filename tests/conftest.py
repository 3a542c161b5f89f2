import os
import re
import sys
from collections import Counter
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from optim_gpu import backends, function
from optim_gpu.arrays import scan
from optim_gpu.arrays.layouts import HOST
from optim_gpu.backends.native.compiler import compiler
from optim_gpu.engine import arguments
from optim_gpu.engine.checks import Targets
from optim_gpu.errors import BuildError
from optim_gpu.frontend.groups import ParamGroup
from optim_gpu.plan import Plan
from optim_gpu.threads import set_num_threads

from .tiers import markers_for

pytest.register_assert_rewrite("tests.support")

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    lenient = {"deadline": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, database=None, max_examples=60, **lenient)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, where a test finds no GPU")
    parser.addoption("--require-simulator", action="store_true", help="fail wherever a GPU test is skipped")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A test file that imports a missing library is skipped, so that the rest runs wherever NumPy does."""
    report = yield
    libraries = "hypothesis|matplotlib|ml_dtypes|safetensors|sklearn|torch"
    if report.failed and (missing := re.search(f"No module named '({libraries})'", report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: needs {missing[1]}")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        if "cupy" in fixtures:
            item.add_marker("gpu")
        if "cuda" in fixtures:
            item.add_marker("cuda_torch")
        if "trace" in fixtures:
            item.add_marker("simulator")
        for marker in markers_for(item):
            item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("--require-simulator"):
        report.outcome, report.longrepr = "failed", f"A GPU test may not be skipped here. {report.longrepr[2]}"
    return report


@cache
def _why_no_gpu():
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "CuPy sees no GPU"
    except Exception as error:
        return f"no GPU: {error}"


@pytest.fixture(scope="session")
def cupy(request):
    if reason := _why_no_gpu():
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(reason)
    import cupy

    return cupy


@cache
def _why_not_native():
    """A compiler that is there but fails is no reason to skip."""
    try:
        compiler(os.environ.get("CXX", ""))
    except BuildError as error:
        return str(error)


@pytest.fixture
def native():
    if reason := _why_not_native():
        pytest.skip(reason)


@pytest.fixture(params=["numpy", "native", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Runs one test body on each backend, which it makes the automatic choice for its arrays."""
    if request.param != "numpy":
        request.getfixturevalue("cupy" if request.param == "cuda" else "native")
    return request.param


@pytest.fixture
def xp(request, backend):
    return request.getfixturevalue("cupy") if backend == "cuda" else np


@pytest.fixture(autouse=True)
def _default_threads_afterwards():
    yield
    set_num_threads(None)


@pytest.fixture(autouse=True)
def _seeded():
    """A new layer's weights would else depend on the process, and on the tests that it ran before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def _clear_caches():
    arguments._checked_arrays.cache_clear()
    arguments._checked_lists.cache_clear()
    function._shortcuts.clear()


@pytest.fixture(autouse=True)
def _numpy_where_called_for(request):
    """As on a machine without a compiler."""
    asked = "backend" in request.fixturenames and request.getfixturevalue("backend")
    if asked != "numpy" and not _why_not_native():
        yield
        return
    choose = backends.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            backends,
            "choose",
            lambda name, at, rule: choose("numpy" if name is None and at == HOST else name, at, rule),
        )
        patch.setattr(scan, "compiled", None)
        _clear_caches()
        yield
    _clear_caches()


@pytest.fixture
def trace(cupy):
    """Counts launches, bytes and waits, which only the simulated device can do."""
    return pytest.importorskip("cudasim", reason="only a simulated device counts its work").trace


@pytest.fixture
def capture(cupy):
    """Records a call on the test's own stream, and returns the graph."""
    with cupy.cuda.Stream(non_blocking=True) as stream:

        def record(call):
            stream.begin_capture()
            try:
                call()
            finally:
                graph = stream.end_capture()
            return graph

        yield record
        stream.synchronize()


@pytest.fixture
def two_gpus(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def work(monkeypatch):
    """Counts the repairs that cost more than a write into a table."""
    counted = Counter()

    def count(owner, name, **amounts):
        usual = getattr(owner, name)

        def counting(*arguments):
            counted.update({what: amount(*arguments) for what, amount in amounts.items()})
            return usual(*arguments)

        monkeypatch.setattr(owner, name, counting)

    count(Plan, "moved", **{"plans": lambda *_: 1, "arrays planned": lambda plan, grads: len(grads)})
    count(ParamGroup, "check", **{"groups checked": lambda *_: 1})
    count(Targets, "check_exactly", **{"exact overlap checks": lambda *_: 1})
    return counted
