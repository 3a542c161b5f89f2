"""Matches names as people type them, and suggests in errors what was meant."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from ..errors import shown


class Counterpart(NamedTuple):
    """Our name for something that another library calls otherwise."""

    ours: str | None
    note: str = ""  #: how it differs, or what to do instead
    accepted: bool = False  #: a configuration may use it for ours


def _same(ours: str, *names: str) -> dict[str, Counterpart]:
    return dict.fromkeys(names, Counterpart(ours, accepted=True))


def _like(ours: str | None, *names: str, note: str = "") -> dict[str, Counterpart]:
    return dict.fromkeys(names, Counterpart(ours, note))


#: `beta1` and `beta2` are the halves of `betas`, which only a configuration can give apart.
OTHER_NAMES = {
    **_same("lr", "learning_rate"),
    **_same("eps", "epsilon"),
    **_same("nesterov", "use_nesterov"),
    **_same("beta1", "b1"),
    **_same("beta2", "b2"),
    **_same("beta3", "b3"),
    **_same("bfloat16", "bf16", "torch.bfloat16"),
    **_same("float16", "fp16", "half", "torch.float16"),
    **_same("float32", "fp32", "f32", "torch.float32"),
    **_same("int8", "8bit", "torch.int8"),
    **_same("torch", "pytorch"),
    **_same("tensorflow", "tf"),
    **_like("lr", "base_lr", "step_size"),
    **_like("betas", "beta1", "beta2", "adam_beta1", "adam_beta2"),
    **_like("eps", "adam_epsilon"),
    **_like("rho", "rms_decay"),
    **_like("weight_decay", "wd", "weight_decay_rate"),
    **_like("decoupled_weight_decay", "adam_w_mode", "adamw_mode", "decouple_wd", "weight_decouple"),
    **_like("bias_correction", "correct_bias"),
    **_like("clip_norm", "max_grad_norm", "max_norm", "clip_grad_norm", "global_clipnorm", "gradient_clipping"),
    **_like("clip_norm", "grad_clip", "clip_grad", "gradient_clip_val", note="clip_value limits each element instead"),
    **_like("clip_norm", "clipnorm", note="Keras's limits each array, as clip_scope='array' does"),
    **_like("clip_value", "clip_grad_value"),
    **_like("grad_scale", "loss_scale", "loss_scale_factor"),
    **_like("ema_decay", "ema_momentum", "use_ema", note="a number there turns the average on"),
    **_like("state_dtype", "optim_bits", "mu_dtype", "momentum_dtype", note="it may be 'bfloat16' or 'int8'"),
    **_like("rounding", "kahan_sum", "master_weights", note="its default, 'compensated', already loses no update"),
    **_like("rounding", "bf16_stochastic_round", "stochastic_rounding", note="write rounding='stochastic'"),
    **_like(None, "decay", note="it may mean rho, weight_decay or a falling lr: write one of those"),
    **_like(None, "lr_decay", "lr_min", "min_lr", "warmup_steps", note="a schedule varies the learning rate"),
    **_like(None, "fused", "foreach", "capturable", note="every step is fused, so leave it out"),
}


def squeezed(word: object) -> str:
    """Normalize a name: drop its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", folded(word if isinstance(word, str) else shown(word)))


def folded(text: str) -> str:
    """Lower the case, and replace Unicode spaces and minus signs with ASCII ones."""
    return " ".join(text.split()).replace("\N{MINUS SIGN}", "-").lower()


def spellings(known: Collection[str], aliases: Mapping[str, str] = {}) -> dict[str, str]:
    """Map each squeezed spelling that a configuration may use to its known name."""
    accepted = {name: each.ours for name, each in OTHER_NAMES.items() if each.accepted} | dict(aliases)
    others = {squeezed(name): ours for name, ours in accepted.items() if ours and ours in known}
    return others | {squeezed(name): name for name in known}


def hint(name: object, known: Collection[str], aliases: Mapping[str, str] = {}) -> str:
    """Return "; did you mean ...?" for an error message, or "" unless it is sure what was meant.

    A name that is merely similar often means something else, and would accept the value.
    """
    typed, table = squeezed(name), {squeezed(each): row for each, row in OTHER_NAMES.items()}
    table |= {squeezed(each): Counterpart(ours) for each, ours in aliases.items()}
    table |= {
        squeezed(each): Counterpart(each) for each in known if not (isinstance(name, str) and name in OTHER_NAMES)
    }
    near = [table[typed]] if typed in table else [row for each, row in table.items() if _is_typo(typed, each)]
    if len({row.ours for row in near}) != 1:
        return ""
    ours, note, _ = near[0]
    if ours and ours not in known:
        ours = aliases.get(ours) or OTHER_NAMES.get(ours, Counterpart(None)).ours
        if ours not in known:
            return ""
    return f"; did you mean {ours!r}?{note and f' ({note})'}" if ours else f"; {note}"


def _is_typo(typed: str, name: str) -> bool:
    """Whether `typed` is `name` with one letter left out, or two swapped. A long name may also gain or change one."""
    start = _common_prefix(typed, name)
    end = _common_prefix(typed[start:][::-1], name[start:][::-1])
    found, expected = typed[start : len(typed) - end], name[start : len(name) - end]
    if not (found + expected).isalpha():
        return False
    swapped = len(found) == 2 and found == expected[::-1]
    return swapped or (len(expected) <= 1 and len(found) <= (len(name) > 5))


def _common_prefix(a: str, b: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, a, b)))


def no_option(owner: str, name: object, known: Collection[str], aliases: Mapping[str, str] = {}) -> str:
    """Return the message for an unknown option, with what was meant if that is sure, and else the nearest name."""
    advice = hint(name, known, aliases) or _nearest_name(name, known)
    return f"{owner} has no option {shown(name)}{advice}"


def _nearest_name(name: object, known: Collection[str]) -> str:
    import difflib

    names = {squeezed(each): each for each in known}
    nearest = difflib.get_close_matches(squeezed(name), names, n=1)
    if not nearest:
        return "; help() on the class lists the options"
    return f"; the nearest name is {names[nearest[0]]!r}, which may mean something else"


def key_hint(key: object, known: Iterable[str | int]) -> str:
    """Return advice for an error message about an unknown parameter name or index."""
    import difflib

    keys = list(known)
    names = [each for each in keys if isinstance(each, str)]
    if keys and not names and isinstance(key, str):
        return "; these parameters have no names: pass a dict, or in torch named_parameters() with distinct names"
    if names and len(names) == len(keys) and isinstance(key, int):
        return f"; these parameters go by name, such as {names[0]!r}"
    nearest = difflib.get_close_matches(key if isinstance(key, str) else shown(key), names, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
