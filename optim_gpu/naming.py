"""Matches the names that people type, and says in errors which one was meant and where."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

#: What other frameworks call our options. `beta1` and `beta2` are the halves of `betas`.
ALIASES = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "use_nesterov": "nesterov",
    "b1": "beta1",
    "b2": "beta2",
}


@contextmanager
def errors_naming(place: str) -> Iterator[None]:
    """Says where a refusal arose."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):  # a schedule's own
            raise
        raise type(error)(f"{place}: {error}").with_traceback(error.__traceback__) from None


def squeezed(word: object) -> str:
    """A name without what people vary: case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", folded(str(word)))


def folded(text: str) -> str:
    """Also mends what editors and documents put for a space or a minus sign."""
    return " ".join(text.split()).replace("\N{MINUS SIGN}", "-").lower()


def suggestion(name: object, known: Iterable[str | int]) -> str:
    """The end of an error message: the known name nearest to a wrong one, if any is near."""
    import difflib

    names = {each: each for each in known if isinstance(each, str)}
    names = {alias: ours for alias, ours in ALIASES.items() if ours in names} | names
    names = {spelling.lower(): ours for spelling, ours in names.items()}
    typed = str(name).lower()
    swapped = [spelling for spelling in names if sorted(spelling) == sorted(typed)]  # which difflib underrates
    nearest = difflib.get_close_matches(typed, swapped or names, n=1, cutoff=0 if swapped else 0.6)
    return f"; did you mean {names[nearest[0]]!r}?" if nearest else ""
