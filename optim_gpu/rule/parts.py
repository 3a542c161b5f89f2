"""The parts of a rule's declaration, and what its formula is given. docs/rules.md shows them in use."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

#: Checked option values, by attribute.
Options: TypeAlias = SimpleNamespace


class Tick(NamedTuple):
    """What a formula is told about one parameter at one step."""

    lr: float  #: lr_mult included
    step: float  #: counted from 1
    first: bool  #: no step has used the rule's state yet
    # The next two are the engine's.
    first_average: bool = False  #: no step has used the weights' average yet
    factor: float = 1.0  #: unscales and clips the gradient
    # These are set for a rule that takes its parameters as matrices.
    ndim: int = 0
    size: int = 0
    rows: int = 0
    columns: int = 0
    dtype: str = "float64"  #: what the step computes in, which a struct knows as T


class State(NamedTuple):
    """What a rule keeps between steps. By default it is an array of its parameter's shape."""

    name: str
    needed_by: str | None = None  #: the option that calls for it when true; None if always needed
    start: float | str = 0.0  #: its first value, the option that holds it, or "param" for a copy of the weights
    scalar: bool = False  #: the same as per="array"
    kept_if_passed: bool = False  #: a function updates it even when no option calls for it
    #: It has a number for each element, row or column; one for each parameter; or one for the whole optimizer.
    per: Literal["element", "row", "column", "array", "optimizer"] = "element"
    kept_for: Callable[[tuple[int, ...]], bool] | None = None  #: the shapes that have this row or column state
    with_mean: bool = False  #: the formulas also get this row state's mean over its matrix
    only_summed: bool = False  #: it keeps its first values, and only `terms` reads it
    #: For a number of the whole optimizer: a state whose Σ|x| it keeps its ratio to, when some of that is dropped.
    proportional_to: str | None = None

    @property
    def is_factored(self) -> bool:
        return self.per in ("row", "column")

    def is_kept(self, shape: tuple[int, ...]) -> bool:
        return self.kept_for is None or bool(self.kept_for(tuple(shape)))

    def first_value(self, options: Options) -> float:
        """Return the number that the state is filled with. One that starts as the weights is copied later."""
        if self.start == "param":
            return 0.0
        return float(getattr(options, self.start) if isinstance(self.start, str) else self.start)


class Sums(NamedTuple):
    """Sums that a rule needs before it can step. `terms` gives each element's share, and `adapt` gets the results."""

    number: int  #: how many there are
    reads: Sequence[str] = ()  #: what `terms` takes after the gradient: "param", and states, in their declared order
    over: Literal["array", "all"] = "array"
    norms: bool = False  #: the results are the terms' Euclidean norms, which neither overflow nor underflow


class Transform(NamedTuple):
    """A function of whole matrices, which the rule's steps pass through before they are subtracted."""

    #: Takes a stack of equally shaped matrices and the values of `options`, and returns a stack of that shape.
    function: Callable[..., Any]
    options: Sequence[str] = ()
    #: The option that names the stack's dtype. None there means float16 on a GPU, and the compute type on a CPU.
    dtype: str | None = None
    #: Sums over each matrix of the result: `result_terms` gives each element's share, and `adapt_result` gets them.
    sums: Sums | None = None


#: The state that every rule can have.
AVERAGE = State("ema", needed_by="ema_decay", start="param")
#: The name of what compensated weights lost, and the ending that names the scales of int8 state.
REMAINDER, SCALES = "remainder", "_scale"


_PACKAGE = Path(__file__).resolve().parents[1]
#: Inside the package once it is installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


class Source(NamedTuple):
    """A rule's CUDA source and where it was written, so that a compiler's errors can point there."""

    text: str
    file: str
    line: int = 1
    built_in: bool = False

    @classmethod
    def of(cls, cuda: str | os.PathLike[str] | None, name: str) -> Source:
        """Read a file, or find where the text stands in a caller's file. For None the text is empty."""
        if cuda is None:
            return cls("", "")
        if isinstance(cuda, os.PathLike):
            built_in = (path := Path(cuda)).parent == KERNELS / "rules"
            file = f"kernels/rules/{path.name}" if built_in else str(path)
            return cls(path.read_text(encoding="utf-8"), file, 1, built_in)
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            code = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
            if (at := code.find(cuda)) >= 0:
                return cls(cuda, frame.f_code.co_filename, 1 + code.count("\n", 0, at))
        return cls(cuda, f"<cuda of {name}>")
