"""What every optimizer has, for arrays or torch: one set of methods, and options as attributes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, NoReturn, Self

from .arrays.descriptors import is_array
from .engine.per_parameter import PerParameter
from .options.checks import hint


class HasOptions:
    """Lets options be read and set as attributes, as in ``opt.weight_decay = 0.1``.

    A name that the class has, or that a subclass's constructor assigns, is an ordinary attribute.
    """

    #: Whether assigning to a misspelled option, or to another library's name for one, only warns.
    _takes_other_attributes = False

    def _option_names(self) -> Sequence[str]:
        """The options that are attributes. It is empty until the object can answer for them."""
        raise NotImplementedError

    def _option(self, name: str) -> Any:
        raise NotImplementedError

    def _set_option(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Nothing tells a base class when a subclass's constructor ends, so that one is wrapped at its first use."""
        if "_marked_constructor" not in vars(cls) or vars(cls)["_marked_constructor"] is not cls.__init__:
            cls.__init__ = cls._marked_constructor = _marking_its_end(cls)  # type: ignore[method-assign]
        return super().__new__(cls)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._option_names():
            return self._option(name)
        inherited = super()  # A later base may have an answer, and otherwise gives the usual error.
        return getattr(inherited, "__getattr__", inherited.__getattribute__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._assign(name, value)

    def _assign(self, name: str, value: Any) -> None:
        is_ordinary = name in self.__dict__ or name.startswith("_") or "_constructing" in self.__dict__
        options = () if is_ordinary else self._option_names()
        if options and hasattr(type(self), name):
            if name in options and isinstance(value, bool) and callable(getattr(type(self), name)):
                raise AttributeError(f"{name}: that is a method; set the option {name!r} in each of param_groups")
        elif name in options:
            return self._set_option(name, value)
        elif options and (advice := _option_meant(name, tuple(options))):
            message = f"{name!r} is no option, so assigning it has no effect on the steps{advice}"
            if not self._takes_other_attributes:
                raise AttributeError(message)
            warnings.warn(message, stacklevel=3)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._option_names()})


def _marking_its_end(cls: Any) -> Callable[..., None]:
    """The class's constructor, during which an instance has the attribute `_constructing`."""
    own = vars(cls).get("__init__")

    @wraps(cls.__init__)
    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        is_outermost = "_constructing" not in vars(self)
        vars(self)["_constructing"] = True
        try:
            own(self, *args, **kwargs) if own else super(cls, self).__init__(*args, **kwargs)
        finally:
            if is_outermost:
                vars(self).pop("_constructing", None)

    return construct


@lru_cache(maxsize=256)
def _option_meant(name: str, options: tuple[str, ...]) -> str:
    """Name the option that was meant, if any. It is cached, since GradScaler sets attributes in every step."""
    return advice if (advice := hint(name, options)).startswith("; did you mean") else ""


def refused(name: str, reason: str = "it is not available for this kind of optimizer") -> Callable[..., Any]:
    """A method that a kind of optimizer cannot have."""

    def method(self: object, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{name}: {type(self).__name__} refuses it, since {reason}")

    method.__name__, method.__doc__ = name, f"Raises TypeError, since {reason}."
    return method


class OptimizerBase(HasOptions):
    """The base of `Optimizer`, `Combined`, `Sharded` and the torch classes.

    Each has these methods as `optim_gpu.Optimizer` describes them, or refuses one by name. Each also has
    `param_groups`, `state`, `lr`, `grad_norm`, `skipped` and `backend`.
    """

    step = refused("step")
    zero_grad = refused("zero_grad")
    add_param_group = refused("add_param_group")
    replace = refused("replace")
    reset = refused("reset")
    averaged = refused("averaged")
    full_precision = refused("full_precision")
    config = refused("config")
    state_dict = refused("state_dict")
    load_state_dict = refused("load_state_dict")
    save = refused("save")
    load = refused("load")


def check_assignable(name: str, value: Any, by_group: Sequence[Any]) -> None:
    """Refuse an assignment that would wipe out a difference between groups, whose values are `by_group`.

    ``opt.lr *= 0.5`` reads the first group's, and would give all groups half of that. A dict by key says itself
    how they differ.
    """
    by_key = any(each.dicts for each in PerParameter.among({name: value}))
    if not by_key and not all(_is_same(by_group[0], each) for each in by_group):
        raise ValueError(
            f"{name}: expected the same value in all groups, since an assignment sets them all; found that they "
            f"differ. Set {name!r} in each of param_groups"
        )


def _is_same(value: Any, other: Any) -> bool:
    """An array is the same only as itself."""
    if value is other:
        return True
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(_is_same, value, other))
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return value.keys() == other.keys() and all(_is_same(value[key], other[key]) for key in value)
    return not (is_array(value) or is_array(other)) and bool(value == other)


#: The options that a `Combined` has for all its optimizers.
COMBINED_OPTIONS = ("clip_norm", "skip_nonfinite", "grad_scale")


def check_member_agrees(name: str, own: object, shared: object, number: int) -> None:
    """Refuse one of the `COMBINED_OPTIONS` that an optimizer has for itself."""
    if own is not None and own is not False and own is not shared and (type(own) is not float or own != shared):
        raise ValueError(f"{name}: expected it as an option of Combined, found it in optimizers[{number}]")


def stepped_alone(name: str) -> RuntimeError:
    return RuntimeError(f"step: this {name} shares its norm or scale in a Combined, so step that instead")
