"""Every rule and option set.

A row of CASES is enrolled in each test that takes `case`. One of PAIRED_CASES is tried in rules/test_pairs.py, which
compiles far fewer kernels. Both are tried against the manual's table of features.
"""

from pathlib import Path
from typing import NamedTuple

import pytest

import optim_gpu as og
import yogi

_NAMES = {name: getattr(og, name) for name in og.__all__} | vars(yogi)


class Case(NamedTuple):
    rule: str
    options: dict
    states: tuple

    def optimizer(self, params, **more):
        return _NAMES[self.rule](params, **self.options | more)

    def function(self, param, grad, state, **more):
        _NAMES[f"{self.rule.lower()}_step"](param, grad, **state, **self.options | more)

    def but(self, **options):
        return self._replace(options=self.options | options)

    def new_state(self, xp, param):
        start = self.options.get("initial_accumulator_value", 0)
        start *= 1 + 1j if param.dtype.kind == "c" else 1
        state = {name: xp.full_like(param, start if name in ("square_avg", "sum") else 0) for name in self.arrays}
        return state | {name: xp.ones(()) for name in self.states if name not in state}

    @property
    def arrays(self):
        """The state that has its parameter's shape."""
        return tuple(name for name in self.states if name != "mu_product")

    @property
    def elementwise(self):
        return self.rule != "LAMB"


BUFFER, SQUARE, MOMENTS = ("momentum_buffer",), ("square_avg",), ("exp_avg", "exp_avg_sq")
L2 = {"weight_decay": 0.1, "maximize": True, "lr_mult": 0.5}
DECOUPLED = {"weight_decay": 0.2, "decoupled_weight_decay": True}
ADAPTIVE = {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.1}

# Every value is away from its default, and eps is large enough for its place to matter.
CASES = {
    "sgd": Case("SGD", {}, ()),
    "sgd-l2": Case("SGD", {"lr": 0.1, **L2}, ()),
    "sgd-dampened": Case("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}, BUFFER),
    "sgd-nesterov": Case("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}, BUFFER),
    "sgd-all": Case("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "lr_in_momentum": True, **DECOUPLED}, BUFFER),
    "rmsprop": Case("RMSprop", {}, SQUARE),
    "rmsprop-momentum": Case("RMSprop", {"lr": 0.03, "rho": 0.8, "eps": 0.1, "momentum": 0.7, **L2}, SQUARE + BUFFER),
    "rmsprop-centered": Case("RMSprop", {"lr": 0.03, "rho": 0.9, "eps": 0.1, "centered": True}, (*SQUARE, "grad_avg")),
    "rmsprop-all": Case(
        "RMSprop",
        {"lr": 0.03, "rho": 0.8, "eps": 0.1, "momentum": 0.7, "centered": True, "eps_in_sqrt": True}
        | {"lr_in_momentum": True, "initial_accumulator_value": 0.5, **DECOUPLED},
        (*SQUARE, *BUFFER, "grad_avg"),
    ),
    "adam": Case("Adam", {}, MOMENTS),
    "adam-l2": Case("Adam", {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.1, **L2}, MOMENTS),
    "adam-uncorrected": Case("Adam", {"lr": 0.02, "bias_correction": False}, MOMENTS),
    "adam-all": Case(
        "Adam",
        {"lr": 0.1, "betas": (0.7, 0.8), "eps": 0.1, "amsgrad": True, "eps_hat": True, **DECOUPLED},
        (*MOMENTS, "max_exp_avg_sq"),
    ),
    "adamw": Case("AdamW", {}, MOMENTS),
    "adamw-amsgrad": Case(
        "AdamW", {"lr": 0.1, "betas": (0.7, 0.8), "amsgrad": True, **L2}, (*MOMENTS, "max_exp_avg_sq")
    ),
    "adadelta": Case("Adadelta", {}, (*SQUARE, "acc_delta")),
    "adadelta-all": Case("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, **L2}, (*SQUARE, "acc_delta")),
    "adagrad": Case("Adagrad", {}, ("sum",)),
    "adagrad-decayed": Case(
        "Adagrad", {"lr": 0.1, "eps": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5, **L2}, ("sum",)
    ),
    "adagrad-all": Case("Adagrad", {"lr": 0.1, "eps": 0.1, "eps_in_sqrt": True, **DECOUPLED}, ("sum",)),
    "adamax": Case("Adamax", {}, ("exp_avg", "exp_inf")),
    "adamax-all": Case("Adamax", {**ADAPTIVE, **L2}, ("exp_avg", "exp_inf")),
    "nadam": Case("NAdam", {}, (*MOMENTS, "mu_product")),
    "nadam-all": Case("NAdam", {**ADAPTIVE, "momentum_decay": 0.5, **DECOUPLED}, (*MOMENTS, "mu_product")),
    "radam": Case("RAdam", {}, MOMENTS),
    "radam-all": Case("RAdam", {**ADAPTIVE, **DECOUPLED}, MOMENTS),
    "lion": Case("Lion", {}, ("exp_avg",)),
    "lion-all": Case("Lion", {"lr": 0.1, "betas": (0.7, 0.9), **L2, "decoupled_weight_decay": False}, ("exp_avg",)),
    "lamb": Case("LAMB", {}, MOMENTS),
    "lamb-all": Case("LAMB", {**ADAPTIVE, **L2}, MOMENTS),
    "yogi": Case("Yogi", {}, ("m", "v")),
}

PAIRED_CASES = {
    "rprop": Case("Rprop", {"lr": 0.03, "etas": (0.6, 1.5), "step_sizes": (0.015, 0.06)}, ("prev", "step_size")),
    "asgd": Case("ASGD", {"lr": 0.1, "lambd": 0.5, "alpha": 0.6, "t0": 1}, ("ax", "eta", "mu")),
    "adafactor": Case(
        "Adafactor", {"lr": 0.6, "beta2_decay": -0.5, "eps": (0.3, 1.5), "d": 1.02}, ("row_var", "col_var", "variance")
    ),
    # Rounding errors grow by the first coefficient in each of the iteration's steps.
    "muon": Case(
        "Muon",
        {"lr": 0.3, "momentum": 0.7, "nesterov": False, "ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3}
        | {"adjust_lr_fn": "match_rms_adamw"},
        BUFFER,
    ),
    "normuon": Case(
        "NorMuon",
        {"lr": 0.3, "momentum": 0.7, "beta2": 0.6, "ns_coefficients": ((2, -1.5, 0.5), (1.5, -0.5, 0)), "ns_steps": 3},
        (*BUFFER, "second_momentum_buffer"),
    ),
    "schedulefreeadamw": Case(
        "ScheduleFreeAdamW",
        {**ADAPTIVE, "warmup_steps": 3, "r": 0.5, "weight_lr_power": 1},
        ("z", "exp_avg_sq", "lr_max", "weight_sum"),
    ),
    "prodigy": Case(
        "Prodigy",
        {"lr": 0.5, "betas": (0.7, 0.9), "beta3": 0.6, "eps": 0.1, "bias_correction": True, "safeguard_warmup": True}
        | {"d0": 0.1, "d_coef": 8, "growth_rate": 1.2},
        (*MOMENTS, "s", "p0"),
    ),
    "ademamix": Case(
        "AdEMAMix",
        {**ADAPTIVE, "betas": (0.5, 0.9, 0.95), "alpha": 2, "t_alpha": 3, "t_beta3": 4},
        (*MOMENTS, "exp_avg_slow"),
    ),
    "ftrl": Case(
        "FTRL",
        {"lr": 0.5, "initial_accumulator_value": 0.5, "l1": 0.5, "l2": 0.2, "l2_shrinkage": 0.1, "beta": 0.3},
        ("accumulator", "linear"),
    ),
    "rowwiseadagrad": Case(
        "RowwiseAdagrad",
        {"lr": 0.1, "eps": 0.1, "lr_decay": 0.2, "eps_in_sqrt": True, "initial_accumulator_value": 0.5},
        ("sum",),
    ),
    "lars": Case("LARS", {"lr": 0.5, "momentum": 0.7, "nesterov": True, "trust_coefficient": 0.1, "eps": 2}, BUFFER),
    "fista": Case("FISTA", {"lr": 0.1, "l1": 0.5}, ("x",)),
}

#: The options around the rule, each tight enough to act on standard normal gradients that were scaled by 8.
AROUND = {"grad_scale": 8, "clip_norm": 6, "clip_value": 0.5, "bounds": (-1.25, 1.5), "ema_decay": 0.75}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
#: Each rule with its defaults, for what does not depend on options.
every_rule = pytest.mark.parametrize("case", [CASES[name] for name in CASES if "-" not in name], ids=lambda c: c.rule)
every_paired_case = pytest.mark.parametrize("case", PAIRED_CASES.values(), ids=PAIRED_CASES.keys())


def _features():
    lines = (Path(__file__).parents[1] / "docs/choosing.md").read_text(encoding="utf-8").splitlines()
    first = next(at for at, line in enumerate(lines) if line.startswith("| feature |")) + 2
    features = {}
    for line in lines[first : lines.index("", first)]:
        feature, lacking = (cell.strip() for cell in line.split("|")[1:3])
        features[feature] = dict.fromkeys(map(str, og.OptimizerType), True) | dict.fromkeys(lacking.split(", "), False)
    return features


#: The manual's table: by feature and rule, whether it works or is refused.
FEATURES = _features()


def with_options(rule):
    """A rule's last case, whose options are away from their defaults."""
    return [case for case in (*CASES.values(), *PAIRED_CASES.values()) if case.rule == rule][-1]


def each_claim(feature):
    return pytest.mark.parametrize(("rule", "works"), FEATURES[feature].items(), ids=FEATURES[feature].keys())


def halves(state):
    """A function's state, for the two parts of an array that is cut at 20."""
    return {name: [x[:20], x[20:]] if x.ndim else [x, x.copy()] for name, x in state.items()}
