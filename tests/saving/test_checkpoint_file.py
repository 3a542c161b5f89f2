"""The safetensors file: its format, how it is written, and what is wrong with a bad one."""

import errno
import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes
from optim_gpu.saving import file as checkpoint_file

from ..fixtures import version_1
from ..support import assert_close, everything, host

safetensors = pytest.importorskip("safetensors")
files = pytest.importorskip("safetensors.numpy")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def stepped(size=3):
    opt = og.Adam(np.ones(size, "float32"))
    opt.step(np.ones(size, "float32"))
    return opt


@pytest.fixture
def path(tmp_path):
    stepped().save(path := tmp_path / "opt.safetensors")
    return path


def contents(path):
    with safetensors.safe_open(path, "np") as file:
        return file.get_tensors(), file.metadata()


def test_any_reader_sees_the_version_the_rule_and_the_state(path):
    tensors, metadata = contents(path)
    assert (metadata["format_version"], metadata["type"]) == ("1", "Adam")
    assert tensors["0.exp_avg"] == pytest.approx([0.1] * 3)
    assert os.listdir(path.parent) == [path.name]


def test_version_1_loads_whole_and_goes_on(xp):
    loaded, run = version_1.optimizer(xp), version_1.saved_run(xp)
    with pytest.warns(UserWarning, match="replace amsgrad=False by True"):
        loaded.load(Path(version_1.__file__).with_suffix(".safetensors"))
    assert host(loaded.state["w"]["exp_avg"]).ravel().tolist() == [0.75 * grad / 4 for grad in range(6)]
    assert host(loaded.state["größe/0"]["exp_avg_sq"]) == 0.4375 + 1.75j
    for ours, theirs in zip(loaded.param_groups, run.param_groups, strict=True):
        for param, saved in zip(ours["params"], theirs["params"], strict=True):
            param[...] = saved
    for opt in (loaded, run):
        opt.step(version_1.gradients(xp) | {5: xp.ones(1)})
    assert loaded.config() == run.config()
    assert (loaded.config()["grad_scale"]["scale"], loaded.lr) == (16, 0.05)
    for key, state in run.state.items():
        assert (set(loaded.state[key]), loaded.state[key]["step"]) == (set(state), state["step"])
        for name in set(state) - {"step"}:
            assert_close(loaded.state[key][name], state[name], 3)


def test_version_1_keeps_the_meaning_of_its_codes_remainders_and_noise(xp):
    pytest.importorskip("ml_dtypes")
    loaded, run = version_1.narrow_optimizer(xp), version_1.narrow_optimizer(xp, saved=True)
    loaded.load(Path(version_1.__file__).with_name("version_1_narrow.safetensors"))
    run.step([xp.array(version_1.NARROW_GRAD)] * 3)
    assert everything(loaded)[1] == everything(run)[1]
    assert host(loaded.full_precision("int8", "momentum_buffer")) == pytest.approx(version_1.NARROW_GRAD, rel=1 / 16)


def refused(path, cause):
    target = stepped()
    target.step(np.ones(3, "float32"))
    before = everything(target)
    with pytest.raises(ValueError, match=cause) as caught:
        target.load(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert everything(target) == before


def test_a_file_that_is_cut_anywhere_or_is_something_else_is_refused(path):
    whole = path.read_bytes()
    for data in (*(whole[:size] for size in range(0, len(whole), 13)), whole[:-1], whole + b"\0", b"\xff" * 99):
        path.write_bytes(data)
        refused(path, "expected a whole safetensors file")


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({}, {"format_version": "2", "optimizer": "anything"}, "found 2, from a newer optim_gpu"),
        ({}, {"format_version": "one"}, "expected format version 1, found 'one'"),
        ({}, {"format_version": None}, "a safetensors file without 'format_version'"),
        ({}, {"type": None}, "expected a checkpoint of Adam"),
        ({}, {"optimizer": None}, "under 'optimizer'"),
        ({}, {"optimizer": "{"}, "damaged text"),
        ({}, {"optimizer": "[" * 100_000}, "recursion|damaged"),
        ({}, {"optimizer": "[]"}, "under 'params'"),
        ({"0.exp_avg": None}, {}, "found no '0.exp_avg'"),
        ({"1.exp_avg": np.ones(3, "float32")}, {}, "found also '1.exp_avg'"),
        ({"0.exp_avg_sq": np.ones(3, "int32")}, {}, "exp_avg_sq of parameter 0: expected float32 .*found I32"),
    ],
)
def test_a_changed_file_is_refused(path, tensors, metadata, cause):
    tensors, metadata = (
        {name: value for name, value in (old | new).items() if value is not None}
        for old, new in zip(contents(path), (tensors, metadata), strict=True)
    )
    files.save_file(tensors, path, metadata)
    refused(path, cause)


def test_any_flipped_bit_is_refused_or_changes_no_value(path):
    whole, target = path.read_bytes(), stepped()
    before, data = everything(target), len(whole) - 24
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        if at >= data:
            refused(path, r"expected '0.exp_avg(_sq)?' to match its checksum")
        with suppress(ValueError):
            target.load(path)
        assert everything(target) == before, at


def test_an_edited_file_loads_without_its_checksums(path):
    tensors, metadata = contents(path)
    files.save_file(tensors | {"0.exp_avg": np.full(3, 7, "float32")}, path, metadata)
    refused(path, "remove 'crc32'")
    del metadata["crc32"]
    files.save_file(tensors | {"0.exp_avg": np.full(3, 7, "float32")}, path, metadata)
    (opt := stepped()).load(path)
    assert opt.state[0]["exp_avg"].tolist() == [7] * 3


def test_a_file_that_shrinks_while_it_is_read_leaves_a_new_optimizer_as_it_was(path):
    target = og.Adam(np.ones(3, "float32"))
    before = everything(target)
    with pytest.raises(OSError, match="reading failed halfway"), checkpoint_file.opened(path) as saved:  # noqa: PT012
        os.truncate(path, path.stat().st_size - 1)
        target.load_state_dict(saved)
    assert everything(target) == before


@pytest.mark.parametrize("order", "CF")
def test_long_arrays_load_whole_in_any_order_and_are_checked_to_their_last_byte(path, order):
    grad = np.random.default_rng(0).random((301, 499), "float32")
    (saved := og.Adam(np.ones_like(grad))).step(grad)
    saved.save(path)
    target = og.Adam(np.ones_like(grad, order=order))
    for _ in ("into new state", "into state that exists"):
        target.load(path)
        assert all((target.state[0][name] == saved.state[0][name]).all() for name in ("exp_avg", "exp_avg_sq"))
        target.step(grad)

    whole, before = path.read_bytes(), everything(target)
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ValueError, match="to match its checksum"):
        target.load(path)
    assert everything(target) == before


def test_a_load_takes_no_copy_of_an_array(path):
    (opt := stepped(10**6)).save(path)
    assert peak_bytes(lambda: opt.load(path)) < 10**6


def test_sizes_are_checked_before_memory_is_taken(path):
    tensors, metadata = contents(path)
    files.save_file(tensors | {"0.exp_avg_sq": np.zeros(10**7, "float32")}, path, metadata)
    peak = peak_bytes(lambda: refused(path, r"expected float32 of shape \(3,\), found float32 of shape \(10000000,\)"))
    assert peak < 10**6


def test_the_header_is_strict_json(tmp_path):
    og.SGD(np.ones(1), clip_norm=np.inf).save(path := tmp_path / "opt")
    header = json.loads(contents(path)[1]["optimizer"], parse_constant=pytest.fail)
    assert header["defaults"] == {"clip_norm": "inf"}


def test_wrong_paths_give_the_usual_errors(tmp_path):
    for action in (stepped().load, stepped().save):
        with pytest.raises(FileNotFoundError, match=r"nowhere.opt"):
            action(tmp_path / "nowhere" / "opt")
        with pytest.raises(OSError, match=tmp_path.name):
            action(tmp_path)
        with pytest.raises(TypeError):
            action(1)


def test_a_rate_that_would_not_load_is_not_saved(path):
    opt, before = og.Adam(np.ones(1), lr := np.ones(1)), path.read_bytes()
    lr[0] = np.nan
    with pytest.raises(ValueError, match="lr: expected"):
        opt.save(path)
    assert path.read_bytes() == before


@posix
def test_permissions_and_links_are_as_after_an_ordinary_write(tmp_path):
    path, link, earlier = tmp_path / ("n" * 255), tmp_path / "latest", os.umask(0o027)
    try:
        stepped().save(path)
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    link.symlink_to(path)
    stepped(5).save(str(link))
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode), contents(path)[0]["0.exp_avg"].size) == (
        True,
        0o604,
        5,
    )
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="expected a regular file"):
        stepped().save(pipe)


LIMITED = """
import resource, signal, sys, numpy as np, optim_gpu as og, safetensors.numpy
(opt := og.Adam(np.ones(10**5), backend="numpy")).step(np.ones(10**5))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
try:
    opt.save(sys.argv[1])
except OSError as error:
    sys.exit(error.errno)
"""


@posix
@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["no room", "killed"])
def test_a_save_that_stops_halfway_leaves_the_earlier_file(path, handler):
    before = path.read_bytes()
    code = subprocess.run([sys.executable, "-c", LIMITED, path, handler], cwd=Path(og.__file__).parents[1]).returncode
    assert code == (errno.EFBIG if handler == "SIG_IGN" else -signal.SIGXFSZ)
    assert path.read_bytes() == before
    assert handler == "SIG_DFL" or os.listdir(path.parent) == [path.name]


def test_a_file_is_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    synced, target = [], tmp_path / "file"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.exists())))
    og.SGD(np.ones(3)).save(target)
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
