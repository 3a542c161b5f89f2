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
    """What a rule keeps between steps. By default it is an array of its parameter's shape.

    Parameters
    ----------
    name
        Its key in ``opt.state``, and its argument in a step function.
    needed_by
        The option that turns it on, such as `amsgrad`. The struct takes a `bool` template argument for each such state.
        While it is off, the struct gets a dummy and NumPy gets None.
    start
        Its first value, the option that holds it, or ``"param"`` for a copy of the weights in full precision. The copy
        is taken at the first step with a learning rate above 0, or at the very first if the rule's default `lr` is 0.
    scalar
        The same as ``per="array"``: one float64 for each parameter. `prepare` gets it as a last ``double&``, and the
        NumPy formula as a 0-d array. A skipped step leaves it alone.
    kept_if_passed
        A step function updates it even when no option calls for it.
    per
        What it has one number for.
    kept_for
        For row and column state, says which shapes have it. Elsewhere the struct gets 0, and NumPy None.
    with_mean
        For row state: `terms` and the step also get its mean over the matrix, as their last argument.
    only_summed
        It keeps its first values, and only `terms` reads it.
    proportional_to
        For a number of the whole optimizer: a state's name. When a part of that is reset or pruned, the number shrinks
        as its Σ|x| does.
    """

    name: str
    needed_by: str | None = None
    start: float | str = 0.0
    scalar: bool = False
    kept_if_passed: bool = False
    per: Literal["element", "row", "column", "array", "optimizer"] = "element"
    kept_for: Callable[[tuple[int, ...]], bool] | None = None
    with_mean: bool = False
    only_summed: bool = False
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
