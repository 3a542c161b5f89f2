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
    "LAMB": _ADAM | {"eps": 1e-6, "trust_ratio": True},
    "Rprop": {"lr": 1e-2, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50)},
    "ASGD": {"lr": 1e-2, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
    "Adafactor": {"lr": 1e-2, "beta2_decay": -0.8, "d": 1, "relative_step": True, "decoupled_weight_decay": True},
    "Muon": {"lr": 1e-3, "momentum": 0.95, "nesterov": True, "ns_coefficients": (3.4445, -4.775, 2.0315), "ns_steps": 5}
    | {"eps": 1e-7, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "ScheduleFreeAdamW": _ADAM | {"lr": 2.5e-3, "weight_lr_power": 2},
    "Prodigy": _ADAM
    | {
        "lr": 1,
        "bias_correction": False,
        "d0": 1e-6,
        "d_coef": 1,
        "growth_rate": np.inf,
        "decoupled_weight_decay": True,
    },
    "AdEMAMix": _ADAM | {"betas": (0.9, 0.999, 0.9999), "alpha": 5, "decoupled_weight_decay": True},
    "FTRL": {"lr": 1e-3, "lr_power": -0.5, "initial_accumulator_value": 0.1, "decoupled_weight_decay": True},
    "RowwiseAdagrad": {"lr": 1e-2, "eps": 1e-10},
    "LARS": {"lr": 1, "momentum": 0.9, "trust_coefficient": 1e-3, "trust_ratio": True},
    "FISTA": {"lr": 1e-3, "restart": True},
    "Yogi": _ADAM | {"lr": 1e-2, "eps": 1e-3},
}
DEFAULTS["NorMuon"] = DEFAULTS["Muon"] | {"beta2": 0.95}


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
        self.param, self.state, self.t, self.last_lr = reals(param), {}, 0, None

    def step(self, grad, norm=None, **changes):
        """`norm` is that of all gradients, if there are others, and `rates` an array as lr_mult. Returns the step."""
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
        self.undecayed = self.param
        decay = lr * o["weight_decay"] * o.get("rates", 1) * (self.rule != "Prodigy")
        if o["decoupled_weight_decay"] and not o["cautious_weight_decay"]:
            self.param = self.param * (1 - decay)
        elif not o["decoupled_weight_decay"] and self.rule not in ("LAMB", "ScheduleFreeAdamW"):
            g = g + o["weight_decay"] * self.param
        update = getattr(self, self.rule.lower())(g, lr, o) * o.get("rates", 1)
        if o["cautious_weight_decay"]:
            self.param = self.param * (1 - decay * (update * self.param >= 0))
        bounds = None if self.rule == "FISTA" else o["bounds"]
        self.param = np.clip(self.param - update, *(bounds or (-np.inf, np.inf)))
        if "kept" in o:
            self.param[o["kept"]] = self.undecayed[o["kept"]]
        if self.rule == "ASGD":
            self.average("ax", self.param, 1 - self.state.get("mu", 1))
            self.keep("mu", 1 / max(1, self.t - o["t0"]))
        if "ema_decay" in o:
            self.average("ema", self.param, o["ema_decay"], start=self.param)
        return update

    def step_rows(self, indices, values, norm=None):
        """A dense step, of which only the selected rows are kept. The averages follow all rows."""
        grad, touched = np.zeros_like(self.param), np.isin(np.arange(len(self.param)), indices)
        np.add.at(grad, indices, reals(values))
        state = dict(self.state)
        self.step(grad, norm, kept=~touched)
        starts = dict.fromkeys(("square_avg", "sum", "accumulator"), self.options["initial_accumulator_value"])
        for name, values in [(name, x) for name, x in self.state.items() if np.ndim(x) and name not in ("ema", "ax")]:
            values[~touched] = np.broadcast_to(state.get(name, starts.get(name, 0)), values.shape)[~touched]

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
        return lr * u * (norms[0] / norms[1] if o["trust_ratio"] and all(norms) else 1)

    def rprop(self, g, lr, o):
        low, high = o["bounds"] or (-np.inf, np.inf)
        g = np.where(np.where(g > 0, self.param <= low, self.param >= high), 0, g)
        turn, size = np.sign(g) * np.sign(self.state.get("prev", 0)), self.state.get("step_size", 0)
        factor = np.select([turn < 0, turn > 0], o["etas"], 1)
        size = self.keep("step_size", np.clip(np.where(size == 0, lr, size) * factor, *o["step_sizes"]))
        return size * np.sign(self.keep("prev", np.where(turn < 0, 0, g)))

    def asgd(self, g, lr, o):
        eta = self.state.get("eta", lr)
        self.keep("eta", lr / (1 + o["lambd"] * lr * self.t) ** o["alpha"])
        return eta * (o["lambd"] * self.param + g)

    def adafactor(self, g, lr, o):
        """The tests state eps, whose default depends on the dtype."""
        rho, (eps1, eps2) = 1 - self.t ** o["beta2_decay"], o["eps"]
        if g.ndim > 1:
            rows = self.average("row_var", (g**2).mean(-1, keepdims=True), rho)
            columns = self.average("col_var", (g**2).mean(-2, keepdims=True), rho)
            v = rows * columns / np.maximum(rows.mean(-2, keepdims=True), eps1)
        else:
            v = self.average("variance", g**2, rho)
        u = g / np.sqrt(np.maximum(v, eps1**2))
        alpha = max(eps2, _rms(self.undecayed)) * min(lr, self.t**-0.5) if o["relative_step"] else lr
        return alpha * u / max(1, _rms(u) / o["d"])

    def muon(self, g, lr, o):
        return lr * _muons_factor(*g.shape, o) * self.orthogonalised(g, o)

    def normuon(self, g, lr, o):
        x = self.orthogonalised(g, o)
        n = x / (np.sqrt(self.average("second_momentum_buffer", (x**2).mean(1, keepdims=True), o["beta2"])) + 1e-10)
        return lr * _muons_factor(*g.shape, o) * n * (np.linalg.norm(x) / np.linalg.norm(n) if n.any() else 0)

    def orthogonalised(self, g, o):
        """The iteration acts on each singular value alone."""
        m = self.average("momentum_buffer", g, o["momentum"])
        x = (1 - o["momentum"]) * g + o["momentum"] * m if o["nesterov"] else m
        left, s, right = np.linalg.svd(x / max(np.linalg.norm(x), o["eps"]), full_matrices=False)
        table = np.reshape(o["ns_coefficients"], (-1, 3))
        for at in range(o["ns_steps"]):
            s = sum(each * s ** (2 * n + 1) for n, each in enumerate(table[min(at, len(table) - 1)]))
        return (left * s) @ right

    def schedulefreeadamw(self, g, lr, o):
        """In the paper's form, where the weights lie between z and the average x."""
        lr, beta = lr * min(1, self.t / max(o["warmup_steps"], 1)), o["betas"][0]
        weight = self.t ** o["r"] * self.keep("lr_max", max(self.state.get("lr_max", 0), lr)) ** o["weight_lr_power"]
        share = weight / self.keep("weight_sum", self.state.get("weight_sum", 0) + weight)
        v, z = self.average("exp_avg_sq", g**2, o["betas"][1]), self.state.get("z", self.param)
        x = (self.param - (1 - beta) * z) / beta
        u = g / (np.sqrt(v / self.corrections(o)[1]) + o["eps"]) + o["weight_decay"] * self.param
        z = self.keep("z", z - lr * u)
        return self.param - ((1 - beta) * z + beta * (x + share * (z - x)))

    def prodigy(self, g, lr, o):
        """As the optimizer's only parameter."""
        d, beta3, (c1, c2) = self.state.get("d", o["d0"]), o["beta3"] or o["betas"][1] ** 0.5, self.corrections(o)
        rate, first, (m, v) = d * lr * c2**0.5 / c1, self.state.setdefault("p0", self.param), self.moments(d * g, o)
        gain = d / o["d0"] * (d if o["safeguard_warmup"] else rate)
        s = self.keep("s", beta3 * self.state.get("s", 0) + gain * g)
        progress = beta3 * self.state.get("d_numerator", 0) + d / o["d0"] * rate * (g * (first - self.param)).sum()
        estimate = o["d_coef"] * self.keep("d_numerator", progress) / abs(s).sum()
        most = self.keep("d_max", max(self.state.get("d_max", o["d0"]), estimate))
        d = self.keep("d", min(most, (max(d, estimate) if d == o["d0"] else d) * o["growth_rate"]))
        self.keep("k", self.t)
        decay = o["weight_decay"] * self.param * o["decoupled_weight_decay"]
        return rate * (
            decay * (not o["cautious_weight_decay"] or m * self.param >= 0) + m / (np.sqrt(v) + d * o["eps"])
        )

    def ademamix(self, g, lr, o):
        (m, v), (c1, c2, _), (beta1, _, beta3) = self.moments(g, o), self.corrections(o), o["betas"]
        alpha, part = (min(1, self.t / max(o[name], 1)) for name in ("t_alpha", "t_beta3"))
        s = self.average("exp_avg_slow", g, np.exp(1 / ((1 - part) / np.log(beta1) + part / np.log(beta3))))
        return lr * (m / c1 + o["alpha"] * alpha * s) / (np.sqrt(v / c2) + o["eps"])

    def ftrl(self, g, lr, o):
        """The paper's, with σ from the last rate. z is put in line with a weight that something else has moved."""
        n, k = self.state.get("accumulator", o["initial_accumulator_value"]), -o["lr_power"]
        before = (n**k + o["beta"]) / (lr if o["retroactive_lr"] else self.last_lr or lr) + 2 * o["l2"]
        after = (self.keep("accumulator", n + g**2) ** k + o["beta"]) / lr + 2 * o["l2"]
        z, self.last_lr = self.state.get("linear", 0), lr
        if not o["retroactive_lr"]:
            fitting = np.where(self.param == 0, np.clip(z, -o["l1"], o["l1"]), -o["l1"] * np.sign(self.param))
            z = fitting - before * self.param
        z = self.keep("linear", z + g + 2 * o["l2_shrinkage"] * self.param - (after - before) * self.param)
        return self.param - (np.clip(z, -o["l1"], o["l1"]) - z) / after

    def rowwiseadagrad(self, g, lr, o):
        mean = (g**2).mean(tuple(range(1, g.ndim)), keepdims=True)
        s = self.keep("sum", self.state.get("sum", o["initial_accumulator_value"]) + mean)
        return lr / (1 + (self.t - 1) * o["lr_decay"]) * g / _root(s, o)

    def lars(self, g, lr, o):
        norms = np.linalg.norm(self.undecayed.ravel()), np.linalg.norm(g.ravel())
        scaled = o["trust_ratio"] and all(norms)
        u = lr * g * (o["trust_coefficient"] * norms[0] / (norms[1] + o["eps"]) if scaled else 1)
        b = self.keep("momentum_buffer", o["momentum"] * self.state.get("momentum_buffer", 0) + u)
        return o["momentum"] * b + u if o["nesterov"] else b

    def fista(self, g, lr, o):
        """As the optimizer's only parameter."""
        z, last, t = self.param, self.state.get("x", self.param), self.state.get("t", 1)
        v, later = z - lr * g, (1 + np.sqrt(1 + 4 * t**2)) / 2
        x = np.clip(np.sign(v) * np.maximum(abs(v) - lr * o["l1"], 0), *(o["bounds"] or (-np.inf, np.inf)))
        self.keep("t", 1 if o["restart"] and ((z - x) * (x - last)).sum() > 0 else later)
        return z - (self.keep("x", x) + (t - 1) / later * (x - last))

    def yogi(self, g, lr, o):
        v = self.state.get("v", 0)
        v = self.keep("v", v - (1 - o["betas"][1]) * np.sign(v - g**2) * g**2)
        return lr * self.average("m", g, o["betas"][0]) / (np.sqrt(v) + o["eps"])


def _rms(x):
    return np.sqrt((x**2).mean())


def _root(v, o):
    return np.sqrt(v + o["eps"]) if o["eps_in_sqrt"] else np.sqrt(v) + o["eps"]


def _muons_factor(rows, columns, o):
    return 0.2 * max(rows, columns) ** 0.5 if o["adjust_lr_fn"] == "match_rms_adamw" else max(1, rows / columns) ** 0.5
