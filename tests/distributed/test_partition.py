import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ..mpi import skip_without_mpi

skip_without_mpi()
from optim_gpu.distributed.exchange import divide, paired  # noqa: E402


@given(st.lists(st.tuples(st.integers(0, 3000), st.booleans()), min_size=1, max_size=30), st.integers(1, 9))
def test_pieces_cover_each_array_once_and_share_each_kind_evenly(arrays, ranks):
    sizes, kinds = zip(*arrays, strict=True)
    pieces = divide(dict(enumerate(sizes)), kinds, ranks)
    for at, size in enumerate(sizes):
        own = sorted(piece for each in pieces for piece in each if piece.param == at)
        assert [index for _, start, stop in own for index in range(start, stop)] == [*range(size)]
        assert not any(start % 16 for _, start, _ in own)
    for each in pieces:
        assert len({piece.param for piece in each}) == len(each)
        for kind in (False, True):
            held = sum(stop - start for at, start, stop in each if kinds[at] == kind)
            assert abs(held - sum(size for size, other in arrays if other == kind) / ranks) <= 16


@given(st.integers(0, 60), st.integers(0, 60), st.permutations(range(4)))
def test_any_run_of_a_strided_array_is_found(start, length, axes):
    array = np.arange(120).reshape(3, 1, 5, 8)[..., ::2].transpose(axes)
    run = np.full(min(length, 60 - start), -1)
    for source, target in paired(array, start, run):
        assert np.shares_memory(source, array) or not run.size
        target[...] = source
    assert run.tolist() == array.ravel()[start:][:length].tolist()
