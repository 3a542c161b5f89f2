"""What every optimizer has, for arrays or torch: one set of methods, and options as attributes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, ClassVar, NoReturn, Self

from .arrays.descriptors import is_array
from .engine.per_parameter import PerParameter
from .options.names import hint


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
        """Nothing tells a base class when a subclass's constructor ends, so that one is marked at its first use."""
        owner = next(each for each in cls.__mro__ if "__init__" in vars(each))
        if type(vars(owner)["__init__"]) is not _Constructor:
            owner.__init__ = _Constructor(vars(owner)["__init__"])  # type: ignore[misc]
        inherited: Any = super().__new__
        made: Self = inherited(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)
        return made

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._option_names():
            return self._option(name)
        inherited = super()  # A later base may have an answer, and otherwise gives the usual error.
        return getattr(inherited, "__getattr__", inherited.__getattribute__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._assign(name, value)

    def _assign(self, name: str, value: Any) -> None:
        is_ordinary = name in self.__dict__ or name.startswith("_") or id(self) in _Constructor.running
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


class _Constructor:
    """Stands for a class's `__init__`, and records which instances it is constructing. The class shows the original."""

    running: ClassVar[set[int]] = set()  #: by their ids

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = getattr(type(self._original), "__get__", None)
        method = bind(self._original, instance, owner) if bind else self._original
        if not isinstance(instance, HasOptions) or id(instance) in self.running:
            return method

        @wraps(method, updated=())
        def construct(*args: Any, **kwargs: Any) -> None:
            self.running.add(id(instance))
            try:
                method(*args, **kwargs)
            finally:
                self.running.discard(id(instance))

        return construct


@lru_cache(maxsize=256)
def _option_meant(name: str, options: tuple[str, ...]) -> str:
    """Name the option that was meant, if any. It is cached, since GradScaler sets attributes in every step."""
    return advice if (advice := hint(name, options)).startswith("; did you mean") else ""


class _Refusal:
    def __init__(self, reason: str) -> None:
        self._reason, self.__doc__ = reason, f"Raises TypeError, since {reason}."

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: OptimizerBase | None, owner: type) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise TypeError(f"{self._name}: {owner.__name__} refuses it, since {self._reason}")

        # A subclass may have the name from another of its bases.
        return self if instance is None else getattr(super(OptimizerBase, instance), self._name, refuse)


def refused(reason: str = "it is not available for this kind of optimizer") -> Any:
    """Declare a method that a kind of optimizer cannot have. Calling it raises a TypeError with this reason."""
    return _Refusal(reason)


class OptimizerBase(HasOptions):
    """The base of `Optimizer`, `Combined`, `Sharded` and the torch classes.

    Each has these methods as `optim_gpu.Optimizer` describes them, or refuses one by name. Each also has
    `param_groups`, `state`, `lr`, `grad_norm`, `skipped` and `backend`.
    """

    step = refused()
    zero_grad = refused()
    add_param_group = refused()
    replace = refused()
    reset = refused()
    release_graphs = refused()
    averaged = refused()
    full_precision = refused()
    config = refused()
    state_dict = refused()
    load_state_dict = refused()
    save = refused()
    load = refused()


def check_assignable(name: str, value: Any, by_group: Sequence[Any]) -> None:
    """Refuse an assignment that would wipe out a difference between groups, whose values are `by_group`.

    ``opt.lr *= 0.5`` reads the first group's, and would give all groups half of that. A dict by key says itself
    how they differ.
    """
    by_key = any(each.dicts for each in PerParameter.among({name: value}))
    if not by_key and not all(is_same(by_group[0], each) for each in by_group):
        raise ValueError(
            f"{name}: expected the same value in all groups, since an assignment sets them all; found that they "
            f"differ. Set {name!r} in each of param_groups"
        )


def is_same(value: Any, other: Any) -> bool:
    """Whether two values of an option are equal. An array is the same only as itself."""
    if value is other:
        return True
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(is_same, value, other))
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return value.keys() == other.keys() and all(is_same(value[key], other[key]) for key in value)
    return not (is_array(value) or is_array(other)) and bool(value == other)


#: The options that a `Combined` has for all its optimizers.
COMBINED_OPTIONS = ("clip_norm", "skip_nonfinite", "grad_scale")


def check_member_agrees(name: str, own: object, shared: object, number: int) -> None:
    """Refuse one of the `COMBINED_OPTIONS` that an optimizer has for itself."""
    if own is not None and own is not False and own is not shared and (type(own) is not float or own != shared):
        raise ValueError(f"{name}: expected it as an option of Combined, found it in optimizers[{number}]")


def stepped_alone(name: str) -> RuntimeError:
    return RuntimeError(f"step: this {name} shares its norm or scale in a Combined, so step that instead")
