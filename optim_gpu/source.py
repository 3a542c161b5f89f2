"""Where a rule's CUDA source was written, so that a compiler's errors can point there."""

from __future__ import annotations

import inspect
import linecache
import os
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parent
#: Inside the package once it is installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


class Source(NamedTuple):
    text: str
    file: str
    line: int = 1
    built_in: bool = False

    @classmethod
    def of(cls, cuda: str | os.PathLike[str] | None, name: str) -> Source:
        """A file, or text that stands in one of the callers' files. For None the text is empty."""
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
