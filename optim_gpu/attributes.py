"""Lets options be read and set as attributes, as in ``opt.weight_decay = 0.1``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection
from typing import Any

from .naming import hint


class FixedOptionError(AttributeError, ValueError):
    """An assignment to an option that only the constructor takes."""

    @classmethod
    def of(cls, name: str, advice: str = "pass it to the constructor") -> FixedOptionError:
        return cls(f"{name}: it is fixed at construction, and cannot be assigned; {advice}")


class OptionAttributes:
    """A name stays an ordinary attribute if the class has it, or if a subclass's constructor assigns it."""

    def _option_names(self) -> Collection[str]:
        """Empty until the object is built."""
        raise NotImplementedError

    def _get_option(self, name: str) -> Any:
        raise NotImplementedError

    def _set_option(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name in self._option_names():
            return self._get_option(name)
        return getattr(super(), "__getattr__", super().__getattribute__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or name.startswith("_") or not (options := self._option_names()):
            pass
        elif hasattr(type(self), name):
            if name in options and isinstance(value, bool) and callable(getattr(type(self), name)):
                raise AttributeError(f"{name}: that is a method; set the option {name!r} in each of param_groups")
        elif self._is_being_constructed():
            pass
        elif name in options:
            return self._set_option(name, value)
        elif (advice := hint(name, options)).startswith("; did you mean"):
            warnings.warn(f"{name!r} is no option, so assigning it has no effect on the steps{advice}", stacklevel=2)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._option_names()})

    def _is_being_constructed(self) -> bool:
        """Nothing tells a base class when a subclass's constructor ends, so it is looked for among the callers."""
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            code = frame.f_code
            if code.co_name == "__init__" and code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is self:
                return True
        return False
