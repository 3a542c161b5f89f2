"""Reads options as people type them. Text is only matched: none is evaluated, and none outlives the checks."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from ..arrays.descriptors import is_array
from ..errors import errors_naming, shown
from ..options import OUTSIDE_GROUPS, SHARED
from ..options.checks import items_of
from ..options.names import OTHER_NAMES, folded, hint, no_option, spellings, squeezed
from ..rule import Rule
from ..scaler import LossScaler
from . import SCHEDULES

Pairs: TypeAlias = Iterable[tuple[Any, Any]]

_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOTHING = ("none", "null", "~")
_CLASSES: dict[str, Callable[..., Any]] = {**SCHEDULES, "LossScaler": LossScaler}
#: Names that a configuration may not use for ours, however alike they look.
_TRAPS = ("clipnorm", "decay")
_MOST = 20  #: schedules within one another
_SHOWN = 10  #: problems in one message


class Refusals(list[Exception]):
    """Gathers all that is wrong with a configuration, so that one message can list it."""

    @contextmanager
    def gathered(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            self.append(error)

    def raise_any(self) -> None:
        if len(self) > 1:
            raise ValueError("\n- ".join([f"the configuration has {len(self)} problems:", *map(str, self[:_SHOWN])]))
        if self:
            raise self[0]


def choice(what: str, word: object, known: Iterable[str]) -> str:
    """Return the known name of which `word` is a spelling."""
    names = list(known)
    by_spelling = spellings(sorted(names, key=lambda name: name == word))  # Exact ones win.
    if not isinstance(word, str) or squeezed(word) not in by_spelling:
        message = f"{what}: expected one of {', '.join(names)}, found {shown(word)}{hint(word, names)}"
        raise (ValueError if isinstance(word, str) else TypeError)(message)
    return by_spelling[squeezed(word)]


def by_name(
    pairs: Pairs, known: Collection[str], owner: str, refusals: Refusals, aliases: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Return the values under the known names that their keys spell. Other keys go to `refusals`."""
    names, found, keys = spellings(known, aliases), dict[str, Any](), dict[str, Any]()
    for key, value in pairs:
        if (word := folded(str(key))) in _TRAPS and word not in known:
            advice = hint(word, known) or f"; {OTHER_NAMES[word].note}"
            refusals.append(ValueError(f"{key}: expected a name with one meaning{advice}"))
        elif (name := names.get(squeezed(key))) is None:
            refusals.append(ValueError(no_option(owner, key, known, aliases)))
        elif name in found:
            refusals.append(
                ValueError(f"{name}: expected it once, found it as {shown(keys[name])} and as {shown(key)}")
            )
        else:
            found[name], keys[name] = value, key
    return found


def take_type(mapping: Mapping[Any, Any], known: Iterable[str], owner: str) -> tuple[str, Pairs]:
    """Return the known name under "type", and the other items."""
    types = [value for key, value in mapping.items() if squeezed(key) == "type"]
    if len(types) != 1:
        raise ValueError(f"{owner}: expected one key 'type' ({', '.join(known)}), found the keys {shown([*mapping])}")
    return choice("type", types[0], known), [item for item in mapping.items() if squeezed(item[0]) != "type"]


def read_option(rule: Rule, name: str, value: Any) -> Any:
    """Convert a value to the form that a constructor takes. The constructor checks it."""
    option = SHARED[name] if name in OUTSIDE_GROUPS else rule.all_options.get(name)
    default = option and option.default
    if isinstance(default, bool):
        return read_flag(name, value)
    if isinstance(value, str) and folded(value) in _NOTHING:
        return None
    if option and option.kind:
        return read_flag(name, value) if option.kind == bool | None else _read_nested(name, value)
    if name == "seed":
        is_digits = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,20}\s*", value)
        return int(value) if is_digits else read_count(name, value)  # A float could not hold every seed.
    if option and option.words:
        return choice(name, value, option.words) if isinstance(value, str) else value
    if name == "bounds" or isinstance(default, tuple):
        read = _read_by_key if name == "bounds" else _read_scheduled
        return _read_list(name, value, read, pair=default is None or len(default) == 2)
    return (_read_by_key if name in rule.per_parameter else _read_scheduled)(name, value)


def _read_scheduled(name: str, value: Any) -> Any:
    return _read_object(name, value) if isinstance(value, Mapping) else read_number(name, value)


def _read_nested(name: str, value: Any) -> Any:
    """Read a word, a number, or lists of numbers or of such lists."""
    if isinstance(value, Mapping):
        return _read_object(name, value)
    if not isinstance(value, str):
        return read_count(name, value) if items_of(value) is None else _read_list(name, value, _read_nested)
    if (text := folded(value))[:1].isalpha():
        return re.sub(r"[-\s]", "_", text)
    if len(rows := re.findall(r"[(\[][^()\[\]]*[)\]]", text)) > 1 or re.match(r"[(\[]\s*[(\[]", text):
        return _read_list(name, rows, _read_nested)
    return _read_list(name, text, _read_nested) if re.search(r"[\s,(\[]", text) else read_count(name, text)


def _is_schedule(value: Any) -> bool:
    """Whether a value is a schedule's dict. A dict by key may have a "type" too, but with a number under it."""
    kinds = [kind for key, kind in value.items() if squeezed(key) == "type"] if isinstance(value, Mapping) else []
    return any(isinstance(kind, str) and squeezed(kind) in map(squeezed, SCHEDULES) for kind in kinds)


def read_flag(name: str, value: Any) -> Any:
    if type(value) is int or isinstance(value, str):
        if folded(str(value)) not in _FLAGS:
            raise ValueError(f"{name}: expected true or false, found {shown(value)}")
        return _FLAGS[folded(str(value))]
    return value


def read_number(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = folded(value).replace(".inf", "inf")  # as YAML has it
    if text in _NOTHING:
        return None
    if text.isascii():
        with suppress(ValueError):
            return float(text)
    if re.fullmatch(r"[-+\d.e]*(,[-+\d.e ]+)+", text):
        raise ValueError(
            f"{name}: expected one number, found {shown(value)}, whose comma is ambiguous: "
            "write a point for decimals, and nothing between thousands"
        )
    raise ValueError(f"{name}: expected a number such as 0.001 or 1e-3, found {shown(value)}")


def read_count(name: str, value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}\.\d{3}", folded(value)):
        raise ValueError(
            f"{name}: expected a whole number, found {shown(value)}, whose point is ambiguous: leave it out"
        )
    number = read_number(name, value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _read_list(name: str, value: Any, read: Callable[[str, Any], Any], pair: bool = False) -> Any:
    if isinstance(value, str):
        text = folded(value)
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        items = re.split(r"\s*,\s*" if "," in inner else r"\s+", inner.strip()) if inner else []
        # "1,000, 2,000" and "0,9 0,99" may hold two numbers or four.
        if (pair and len(items) != 2) or (re.search(r"\d,\d", inner) and " " in inner.strip()):
            raise ValueError(
                f"{name}: expected {'two ' * pair}numbers between commas, with points for decimals; "
                f"found {shown(value)}"
            )
        value = items
    if (listed := items_of(value)) is not None:
        return tuple(read(f"{name}[{at}]", each) for at, each in enumerate(listed))
    return value


def _read_by_key(name: str, value: Any) -> Any:
    """Read an `lr_mult` or a bound. JSON has no integer keys, so numbers by position come as pairs."""
    if is_array(value) or _is_schedule(value) or not (isinstance(value, Mapping) or items_of(value) is not None):
        return _read_scheduled(name, value)
    pairs: list[Any] = list(value.items()) if isinstance(value, Mapping) else [items_of(pair) or () for pair in value]
    keyed = all(len(pair) == 2 and isinstance(pair[0], str | int) for pair in pairs)
    if not keyed or len(dict(pairs)) < len(pairs):
        what = "bound" if name.startswith("bounds") else "factor"
        raise ValueError(f"{name}: expected a number, or [key, {what}] pairs with each key once; found {shown(value)}")
    return {key: read_number(f"{name}[{shown(key)}]", item) for key, item in pairs}


def _read_object(name: str, mapping: Mapping[Any, Any], depth: int = 1) -> Any:
    """Make a schedule or a loss scaler from its dict."""
    if depth > _MOST:
        raise ValueError(f"expected at most {_MOST} schedules within one another, found more, or one within itself")
    kind, pairs = take_type(mapping, _CLASSES if name == "grad_scale" else SCHEDULES, name)
    signature = inspect.signature(_CLASSES[kind])
    with errors_naming(name):
        given = by_name(pairs, signature.parameters, kind, refusals := Refusals())
        refusals.raise_any()
        signature.bind(**given)
        return _CLASSES[kind](**{field: _read_field(field, value, depth) for field, value in given.items()})


def _read_field(field: str, value: Any, depth: int) -> Any:
    if isinstance(value, Mapping):
        return _read_object(field, value, depth + 1)
    read = read_count if field in ("steps", "interval", "boundaries") else read_number
    if field in ("boundaries", "values"):
        return _read_list(field, value, read)
    return read_flag(field, value) if field == "staircase" else read(field, value)
