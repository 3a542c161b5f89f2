"""The rules that have no hand-written form here, beside their references: eager ones in torch, and optax's compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import optim_gpu as og

from ..harness.machine import Machine, optional
from ..harness.timing import Step
from ..harness.workloads import Shape, random
from . import ceiling
from .contenders import UNBOUND, tensor_of

EAGER, COMPILED = "eager reference", "optax, compiled"


class Reference(NamedTuple):
    launches: int  #: the targets for a bound float32 step on a GPU
    least_bytes: int
    eager: str = ""  #: its module and class
    optax: str = ""  #: its name there, which for Adafactor has a somewhat different formula
    least_speed: float = 2.5  #: over the fastest eager form
    elementwise: bool = False
    allowance: float = 1e-3  #: by which a step may differ from the eager one, as a share of its length


REFERENCES = {
    "Rprop": Reference(2, 28, "torch.optim:Rprop", "rprop", elementwise=True),
    "ASGD": Reference(2, 20, "torch.optim:ASGD", elementwise=True),
    "ScheduleFreeAdamW": Reference(2, 28, "schedulefree:AdamWScheduleFree", "schedule_free_adamw", elementwise=True),
    "AdEMAMix": Reference(2, 36, optax="ademamix", elementwise=True),
    "FTRL": Reference(2, 28, elementwise=True),
    "LARS": Reference(3, 28, optax="lars"),
    "RowwiseAdagrad": Reference(3, 16, "torchrec.optim.rowwise_adagrad:RowWiseAdagrad"),
    # On a CPU, torch's float32 norm of GPT-2's largest array is 0.3% short.
    "Adafactor": Reference(6, 25, "torch.optim:Adafactor", "adafactor", least_speed=3, allowance=1e-2),
    "Prodigy": Reference(4, 52, "prodigyopt:Prodigy", "prodigy", least_speed=3),
    "FISTA": Reference(3, 20, elementwise=True),
}


def checked_contenders(rule: str, shapes: list[Shape], machine: Machine) -> dict[str, Step]:
    """Each has its own arrays, since some references overwrite their gradients."""
    xp, reference = machine.xp, REFERENCES[rule]
    params, grads = random(xp, shapes), gradients(xp, shapes)
    opt = getattr(og, rule)(params)
    steps: dict[str, Step] = {UNBOUND: partial(opt.step, grads)}
    steps[UNBOUND]()
    start = random(xp, shapes)
    for name, make in _in_torch(machine, rule, reference).items():
        tensors = tensors_with_gradients(machine, rule, shapes)
        other = make(tensors)
        getattr(other, "train", lambda: None)()
        other.step()
        check_step(
            name,
            reference.allowance,
            [tensor_of(machine.torch, x) for x in start],
            tensors,
            params,
            machine,
        )
        steps[name] = other.step
    if not machine.on_gpu and reference.optax and optional("optax"):
        steps[COMPILED] = _compiled(reference.optax, start, grads)
    if not machine.on_gpu and reference.elementwise:  # It does not come after torch, whose threads spin for a while.
        steps = {ceiling.NAME: ceiling.read_and_write(opt, grads, trial=False), **steps}
    return steps


def gradients(xp: Any, shapes: list[Shape]) -> list[Any]:
    return [xp.ascontiguousarray(xp.flip(each)) for each in random(xp, shapes)]


def tensors_with_gradients(machine: Machine, rule: str, shapes: list[Shape]) -> list[Any]:
    """TorchRec takes only tables of two axes."""
    tensors = []
    for pair in zip(random(machine.xp, shapes), gradients(machine.xp, shapes), strict=True):
        param, param_grad = (
            tensor_of(machine.torch, x.reshape(len(x), -1) if rule == "RowwiseAdagrad" else x) for x in pair
        )
        param.grad = param_grad
        tensors.append(param)
    return tensors


def missing_library(machine: Machine, eager: str) -> str:
    """What the machine lacks for an eager reference, if there is one."""
    module = eager.partition(":")[0]
    if module and not machine.torch:
        return "torch on this device"
    return module.partition(".")[0] if module and not optional(module) else ""


def _in_torch(machine: Machine, rule: str, reference: Reference) -> dict[str, Callable[[list[Any]], Any]]:
    module, _, name = reference.eager.partition(":")
    if not module or missing_library(machine, reference.eager):
        return {}
    make = getattr(optional(module), name)
    if rule in ("Prodigy", "RowwiseAdagrad"):
        return {EAGER: make}
    return {f"{EAGER}, {form}": partial(make, foreach=form == "foreach") for form in ("loop", "foreach")}


def check_step(
    name: str, share: float, start: list[Any], found: list[Any], expected: list[Any], machine: Machine
) -> None:
    """After one step, the two may be apart by a share of its length, and by the weights' rounding."""
    for first, theirs, ours in zip(start, found, (tensor_of(machine.torch, x) for x in expected), strict=True):
        error, size = float((theirs.view_as(ours) - ours).norm()), float((ours - first).norm())
        if not error <= share * size + 2**-22 * float(first.norm()):
            raise AssertionError(f"{name} is off by {error:.3g} in a step of {size:.3g}")


def _compiled(name: str, params: list[Any], grads: list[Any]) -> Step:
    """A jitted optax step that reuses the buffers of its weights and state. Its result is not checked."""
    jax, optax = optional("jax"), optional("optax")
    opt = (getattr(optax, name, None) or getattr(optax.contrib, name))(1e-3)
    weights, given = ([jax.numpy.array(each) for each in arrays] for arrays in (params, grads))
    carried = [weights, jax.tree.map(jax.numpy.array, opt.init(weights))]

    def update(weights: Any, state: Any, grads: Any) -> Any:
        updates, state = opt.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        carried[:] = jax.block_until_ready(compiled(*carried, given))

    return step
