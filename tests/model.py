"""The documented formulas in plain float64. It shares no code or default with the package."""

import numpy as np

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "bias_correction": True}
DEFAULTS = {
    "SGD": {"lr": 1e-3},
    "RMSprop": {"lr": 1e-2, "rho": 0.99, "eps": 1e-8},
    "Adam": _ADAM,
    "AdamW": _ADAM | {"weight_decay": 0.01, "decoupled_weight_decay": True},
    "Adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6},
    "Adagrad": {"lr": 1e-2, "eps": 1e-10},
    "Adamax": _ADAM | {"lr": 2e-3},
    "NAdam": _ADAM | {"lr": 2e-3, "momentum_decay": 4e-3},
    "RAdam": _ADAM,
    "Lion": {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 1e-3, "decoupled_weight_decay": True},
    "LAMB": _ADAM | {"eps": 1e-6},
    "Yogi": _ADAM | {"lr": 1e-2, "eps": 1e-3},
}


class _Zeros(dict):
    def __missing__(self, key):
        return 0


def reals(array):
    """A float64 copy on the host, with a last axis of two for a complex array."""
    array = np.asarray(array.get() if hasattr(array, "get") else array)
    return np.array(np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array, np.float64)


class Model:
    """Follows one parameter."""

    def __init__(self, case, param):
        self.rule, self.options = case.rule, _Zeros({"lr_mult": 1} | DEFAULTS[case.rule] | case.options)
        self.param, self.state, self.t = reals(param), {}, 0

    def step(self, grad, norm=None, **changes):
        """`norm` is that of all gradients, if there are others. Returns the rule's step."""
        o = _Zeros(self.options | changes)
        self.t += 1
        g, lr = reals(grad) / (o["grad_scale"] or 1), o["lr"] * o["lr_mult"]
        if o["clip_norm"]:
            norm = np.sqrt((g**2).sum()) if norm is None or o["clip_scope"] == "array" else norm
            g = g * min(1, o["clip_norm"] / (norm + 1e-6))
        if o["clip_value"]:
            g = np.clip(g, -o["clip_value"], o["clip_value"])
        if o["maximize"]:
            g = -g
        if o["decoupled_weight_decay"]:
            self.param = self.param * (1 - lr * o["weight_decay"])
        elif self.rule != "LAMB":
            g = g + o["weight_decay"] * self.param
        update = getattr(self, self.rule.lower())(g, lr, o)
        self.param = np.clip(self.param - update, *(o["bounds"] or (-np.inf, np.inf)))
        if "ema_decay" in o:
            self.average("ema", self.param, o["ema_decay"], start=self.param)
        return update

    def step_rows(self, indices, values, norm=None):
        """A dense step, of which only the selected rows are kept."""
        grad, touched = np.zeros_like(self.param), np.isin(np.arange(len(self.param)), indices)
        np.add.at(grad, indices, reals(values))
        param, state = self.param, dict(self.state)
        self.step(grad, norm)
        self.param[~touched] = param[~touched]
        starts = {"ema": param} | dict.fromkeys(("square_avg", "sum"), self.options["initial_accumulator_value"])
        for name in self.state.keys() - {"mu_product"}:
            self.state[name][~touched] = np.broadcast_to(state.get(name, starts.get(name, 0)), grad.shape)[~touched]

    def keep(self, name, value):
        self.state[name] = value
        return value

    def average(self, name, x, rho, start=0):
        return self.keep(name, rho * self.state.get(name, start) + (1 - rho) * x)

    def moments(self, g, o):
        return self.average("exp_avg", g, o["betas"][0]), self.average("exp_avg_sq", g**2, o["betas"][1])

    def corrections(self, o):
        """1 − βᵗ as a geometric sum, which has no cancellation."""
        return [(1 - b) * sum(b**i for i in range(self.t)) if o["bias_correction"] else 1 for b in o["betas"]]

    def sgd(self, g, lr, o):
        if not o["momentum"]:
            return lr * g
        g, lr = (lr * g, 1) if o["lr_in_momentum"] else (g, lr)
        b = self.state.get("momentum_buffer")
        b = self.keep("momentum_buffer", g if b is None else o["momentum"] * b + (1 - o["dampening"]) * g)
        return lr * (g + o["momentum"] * b if o["nesterov"] else b)

    def rmsprop(self, g, lr, o):
        v = self.average("square_avg", g**2, o["rho"], o["initial_accumulator_value"])
        if o["centered"]:
            v = np.maximum(v - self.average("grad_avg", g, o["rho"]) ** 2, 0)
        d = g / _root(v, o)
        d, lr = (lr * d, 1) if o["lr_in_momentum"] else (d, lr)
        if o["momentum"]:
            d = self.keep("momentum_buffer", o["momentum"] * self.state.get("momentum_buffer", 0) + d)
        return lr * d

    def adam(self, g, lr, o):
        m, v = self.moments(g, o)
        if o["amsgrad"]:
            v = self.keep("max_exp_avg_sq", np.maximum(self.state.get("max_exp_avg_sq", 0), v))
        c1, c2 = self.corrections(o)
        return lr * (m / c1) / (np.sqrt(v / c2) + (o["eps"] / np.sqrt(c2) if o["eps_hat"] else o["eps"]))

    adamw = adam

    def adadelta(self, g, lr, o):
        v = self.average("square_avg", g**2, o["rho"])
        d = g * np.sqrt((self.state.get("acc_delta", 0) + o["eps"]) / (v + o["eps"]))
        self.average("acc_delta", d**2, o["rho"])
        return lr * d

    def adagrad(self, g, lr, o):
        s = self.keep("sum", self.state.get("sum", o["initial_accumulator_value"]) + g**2)
        return lr / (1 + (self.t - 1) * o["lr_decay"]) * g / _root(s, o)

    def adamax(self, g, lr, o):
        u = self.keep("exp_inf", np.maximum(o["betas"][1] * self.state.get("exp_inf", 0), abs(g) + o["eps"]))
        return lr / self.corrections(o)[0] * self.average("exp_avg", g, o["betas"][0]) / u

    def nadam(self, g, lr, o):
        m, v = self.moments(g, o)
        mu, later = (o["betas"][0] * (1 - 0.96 ** (t * o["momentum_decay"]) / 2) for t in (self.t, self.t + 1))
        product = self.keep("mu_product", self.state.get("mu_product", 1) * mu)
        mixed = (1 - mu) * g / (1 - product) + later * m / (1 - product * later)
        return lr * mixed / (np.sqrt(v / self.corrections(o)[1]) + o["eps"])

    def radam(self, g, lr, o):
        (m, v), (c1, c2), most = self.moments(g, o), self.corrections(o), 2 / (1 - o["betas"][1]) - 1
        if (r := most - 2 * self.t * o["betas"][1] ** self.t / c2) <= 5:
            return lr / c1 * m
        k = np.sqrt((r - 4) * (r - 2) * most / ((most - 4) * (most - 2) * r)) * np.sqrt(c2) / (np.sqrt(v) + o["eps"])
        return lr / c1 * m * k

    def lion(self, g, lr, o):
        direction = np.sign(o["betas"][0] * self.state.get("exp_avg", 0) + (1 - o["betas"][0]) * g)
        self.average("exp_avg", g, o["betas"][1])
        return lr * direction

    def lamb(self, g, lr, o):
        u = self.adam(g, 1, o) + o["weight_decay"] * self.param
        norms = np.linalg.norm(self.param), np.linalg.norm(u)
        return lr * u * (norms[0] / norms[1] if all(norms) else 1)

    def yogi(self, g, lr, o):
        v = self.state.get("v", 0)
        v = self.keep("v", v - (1 - o["betas"][1]) * np.sign(v - g**2) * g**2)
        return lr * self.average("m", g, o["betas"][0]) / (np.sqrt(v) + o["eps"])


def _root(v, o):
    return np.sqrt(v + o["eps"]) if o["eps_in_sqrt"] else np.sqrt(v) + o["eps"]
