"""What the check covers: its parts, their stages, and the paths through the library that each stage tries."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

_SIMULATED = "simulator"
_UNTIMED = "simulator, untimed"
_OVER_GLOO = "simulator, over gloo only"
_NOWHERE = "no run is on record"


class CodePath(NamedTuple):
    """A row of the report. A test or a measurement belongs to the first path that fits it."""

    name: str
    pattern: str = ""  #: for a test's file, or a measurement's name
    label: str = ""  #: a marker or a fixture that the test must have
    without_card: str = _SIMULATED  #: where it has run, until a card's report has it
    quick: str = ""  #: --tiny runs the first test with this in its name


class Stage(NamedTuple):
    timed: bool  #: it takes measurements, instead of running tests
    paths: list[CodePath]
    end: float  #: seconds after the part's start. Time that a stage leaves over goes to the next
    patience: float  #: seconds after which a case counts as hanging
    workers: int = 1  #: at most. Tests spend most of their time compiling


def _speed(of: str, pattern: str, without_card: str = _UNTIMED) -> CodePath:
    return CodePath(f"speed of {of}", pattern, without_card=without_card)


_FIRST_TESTS = [
    CodePath("every kernel family", label="kernel_family"),
    CodePath("CUDA graphs", "graph"),
    CodePath("one-rank NCCL with FSDP2, offloading and a distributed checkpoint", "nccl", without_card=_OVER_GLOO),
    CodePath("torch's CUDA tensors", "^tests/torch/"),
    CodePath("races, busy streams and the driver", label="card", without_card=_NOWHERE),
]
_LEAST_KNOWN_TIMINGS = [
    _speed("int8 and bfloat16 state", "^formats (float32|.* state)$|^formats, large .* state$"),
    _speed("the torch AdamW, also with int8 state, clipping and a graph", r"^torch \w+ AdamW"),
    _speed("Muon and Adafactor", "^muon|^references.* Adafactor$"),
]
_FIRST_TIMINGS = [
    CodePath("memory and speed of step_in_backward", "^in backward", without_card=_UNTIMED),
    _speed("the whole step", "^(large|resnet50) whole"),
    _speed("plain steps", "^(large|resnet50) "),
    _speed("the other formats", "^formats"),
    _speed("transposed gradients and other layouts", "^(transposed|layouts) "),
    _speed("sparse rows", "^(many |repeated )?rows "),
    _speed("masks, rates for each element and moduli", "^fitting "),
    _speed("L-BFGS", "^solvers "),
]
_HUGE_TESTS = [CodePath("arrays beyond 2³¹ elements", label="slow", without_card=_NOWHERE)]
_OTHER_TESTS = [
    CodePath("MPI ranks on one machine", "^tests/distributed/", quick="benchmark"),
    CodePath("a second GPU", label="two_gpus"),
    CodePath("L-BFGS and minimize", "^tests/solvers/"),
    CodePath("checkpoints", "checkpoint"),
    CodePath("16-bit and int8 formats", "formats|precision"),
    CodePath("sparse rows", "sparse"),
    CodePath("masks, options for each element, moduli and changing models", "masks|per_parameter|modulus|editing"),
    CodePath("scaling, clipping, bounds and the average", "whole_step|norm|scaler"),
    CodePath("row and column state, Muon, Prodigy, FISTA and Combined", "margins|pairs|muon|prodigy|fista|combined"),
    CodePath("each rule, convention and layout", "rules/|conventions|function|layouts|routes"),
    CodePath("the other GPU tests"),
]
_OTHER_TIMINGS = [
    _speed("GPT-2 and small arrays", "^(gpt2|small) "),
    _speed("the rest of optim_gpu.torch", "^torch "),
    _speed("the other rules beside their references", "^references"),
    _speed("bitsandbytes and torchao", "^peers", _NOWHERE),
    _speed("the host's work", "^(host|habits) "),
    _speed("start-up", "^start"),
    _speed("checkpoints", "^checkpoint "),
    _speed("other launch sizes", "^sweep "),
]

#: A part's last stage ends early enough to stop its workers and write the report within 8 minutes.
PARTS = {
    1: [
        Stage(False, _FIRST_TESTS, 200, 90, workers=12),
        Stage(True, _LEAST_KNOWN_TIMINGS, 400, 90),
        Stage(True, _FIRST_TIMINGS, 450, 60),
    ],
    2: [Stage(False, _HUGE_TESTS, 120, 60), Stage(False, _OTHER_TESTS, 450, 240, workers=12)],
    3: [Stage(True, _OTHER_TIMINGS, 450, 150)],
}


def paths_of(part: int) -> list[CodePath]:
    return [path for stage in PARTS[part] for path in stage.paths]


def path_of(name: str, timed: bool, labels: Collection[str] = ()) -> CodePath:
    paths = (path for stages in PARTS.values() for stage in stages if stage.timed == timed for path in stage.paths)
    return next(path for path in paths if re.search(path.pattern, name) and path.label in ("", *labels))
