"""Everything in kernels/ but the GPU's drivers is also host C++."""

import shutil
import subprocess

import numpy as np
import pytest

from optim_gpu.backends.source import KERNELS, assemble
from optim_gpu.plan import Variant
from optim_gpu.rule import settle

from ..model import Model
from ..support import assert_close
from ..table import CASES

MAIN = """
extern "C" int printf(const char*, ...);
const double inf = __builtin_inf();
struct Plain {
  template <class S> static void read(const char* at, S (&x)[1]) { x[0] = *(const S*)at; }
  template <class S> static void write(char* at, const S (&x)[1]) { *(S*)at = x[0]; }
};
int main() {
  double x[V::kOperands] = {0.5, 2};
  char* at[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) at[k] = (char*)&x[k];
  for (int t = 1; t <= 3; ++t) {
    og::Step<V> step;
    step.prepare(V::Options{%s}, {%r, double(t), t == 1});
    step.apply<1, Plain>(at);
  }
  printf("%%.17g", x[og::kParam]);
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("name", ["sgd-all", "rmsprop-momentum", "adam-all", "adadelta-all", "adagrad-all"])
def test_a_step_compiles_and_runs_on_the_host(tmp_path, name):
    case = CASES[name]
    rule = case.optimizer(np.ones(1))._engine.state.rule
    settings = settle(rule, {key: value for key, value in case.options.items() if key != "lr"})
    stored = ("float64", "float64", None, *("float64" if needed else None for needed in settings.needs))
    source = assemble(Variant(rule, "float64", stored, False, False, "dense"), "step.cuh")
    source += MAIN % (", ".join(map(repr, settings.numbers)), case.options["lr"] * settings.options.lr_mult)
    program = tmp_path / "step"
    subprocess.run(["c++", "-std=c++17", "-xc++", "-", "-o", program], input=source, text=True, check=True)
    model = Model(case, 2.0)
    for _ in range(3):
        model.step(0.5)
    assert_close(np.float64(subprocess.check_output([program], text=True)), model.param, 3)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("header", ["verdict.cuh", "coalesce.cuh"])
def test_the_other_portable_headers_compile_on_the_host(header):
    source = f'#include "{KERNELS / header}"'
    assert subprocess.run(["c++", "-std=c++17", "-xc++", "-fsyntax-only", "-"], input=source, text=True).returncode == 0
