"""What NVRTC is given. Versions 12.0 to 12.6.20 reset the locale, after which CuPy can write only ASCII."""

import os
import subprocess
import sys

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, ones

RULE = """template <class T> struct Mine {  // w ← w − 2·α·g
  T lr;
  template <class Options> INLINE void prepare(const Options& options, Tick tick) { lr = tick.lr; }
  INLINE T operator()(T grad) const { return 2 * lr * grad; }
};"""
IN_THE_C_LOCALE = """
import locale, pathlib, sys
import cupy, optim_gpu as og
from optim_gpu.backends.cuda.kernels import write_kernel

locale.setlocale(locale.LC_ALL, "C")
class Mine(og.Optimizer, rule=og.Rule("Mine", lr=0.25, cuda=pathlib.Path(sys.argv[1]))): ...
Mine(w := cupy.ones(3, "float32")).step(cupy.ones(3, "float32"))
write_kernel().compile()
print(w.tolist())
"""


def test_a_rule_with_comments_in_any_alphabet_steps_in_the_c_locale(cupy, tmp_path):
    (file := tmp_path / "règle.cuh").write_text(RULE, encoding="utf-8")
    empty_cache = os.environ | {"CUPY_CACHE_DIR": str(tmp_path), "PYTHONUTF8": "0"}
    printed = subprocess.check_output([sys.executable, "-c", IN_THE_C_LOCALE, file], env=empty_cache, text=True)
    assert printed == "[0.5, 0.5, 0.5]\n"


def test_an_error_names_a_file_in_any_alphabet(cupy, tmp_path):
    (file := tmp_path / "règle-α.cuh").write_text(RULE.replace("2 * lr", "unknown"), encoding="utf-8")

    class Mine(og.Optimizer, rule=og.Rule("Mine", lr=1, cuda=file)): ...

    with pytest.raises(og.BuildError, match=r"règle-α\.cuh\(4\)"):
        Mine(ones(cupy)).step(ones(cupy))


@pytest.mark.kernel_family
def test_stochastic_rounding_has_numpys_bits_with_and_without_dp2a(cupy):
    """sm_60 lacks that instruction."""
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    results = []
    for xp in (cupy, np):
        opt = og.SGD(param := ones(xp, 4096, bfloat16), 2**-10, rounding="stochastic", seed=1)
        opt.step(ones(xp, 4096, bfloat16))
        results.append(host(param).astype(float))
    assert (results[0] == results[1]).all()
    assert results[0].mean() == pytest.approx(1 - 2**-10, abs=1e-4)
