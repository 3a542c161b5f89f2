"""Results and pickles of earlier releases."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from .fixtures import results, version_1_pickles
from .support import assert_close

FIXTURES = Path(results.__file__).parent
RECORDED = [line.split() for line in (FIXTURES / "results.txt").read_text().splitlines()]


@pytest.mark.parametrize(("rule", "name", "kind", "digest"), RECORDED)
def test_results_on_numpy_keep_their_bits(rule, name, kind, digest):
    assert results.digest(results.run(np, "numpy", rule, name, kind)) == digest


def test_pickles_of_the_first_release_load_and_go_on():
    optimizers, others = pickle.loads((FIXTURES / "version_1.pickle").read_bytes())
    expected, expected_others = version_1_pickles.objects()
    assert others == expected_others
    for opt, twin in zip(optimizers, expected, strict=True):
        opt.step(), twin.step()
        assert (type(opt), opt.config(), opt.weight_decay) == (type(twin), twin.config(), twin.weight_decay)
        assert_close(opt.state["w"]["ema"], twin.state["w"]["ema"], 2)
