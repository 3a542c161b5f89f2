"""The example of stepping during the backward pass, on a tiny GPT-2."""

import re

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

from .test_rules import ROWS, small_gpt2  # noqa: E402


def test_both_ways_learn_alike_and_their_peaks_are_printed(tmp_path, capsys):
    import in_backward

    small_gpt2().save_pretrained(tmp_path)
    in_backward.compare(str(tmp_path), torch.tensor(ROWS[:1]))
    ordinary, early = re.findall(r"([\d.]+) bytes a parameter; losses (.*)", capsys.readouterr().out)
    assert ordinary[1] == early[1]
    assert len({*early[1].split()}) == in_backward.STEPS
    assert float(ordinary[0]) > 6.25  # That is the weights, their gradients and the state.
