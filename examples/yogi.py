"""A rule of your own: Yogi (Zaheer et al., 2018), without bias correction, as in the paper."""

from typing import Any

import numpy as np

import optim_gpu as og

CUDA = """
template <class T>
struct Yogi {
  T lr, take1, take2, eps;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr, take1 = 1 - options.betas[0], take2 = 1 - options.betas[1], eps = options.eps;
  }

  INLINE T operator()(T grad, T& m, T& v) const {
    m += take1 * (grad - m);
    v -= take2 * grad * grad * sign(v - grad * grad);
    return lr * m / (sqrt(v) + eps);
  }
};
"""


def formula(options: Any, tick: Any) -> Any:
    def step(grad: Any, m: Any, v: Any) -> Any:
        m += (1 - options.betas[0]) * (grad - m)
        v -= (1 - options.betas[1]) * grad * grad * np.sign(v - grad * grad)
        return tick.lr * m / (np.sqrt(v) + options.eps)

    return step


OPTIONS = {"betas": (0.9, 0.999), "eps": 1e-3}
RULE = og.Rule("Yogi", lr=1e-2, options=OPTIONS, states=["m", "v"], cuda=CUDA, formula=formula, needs_step=False)
yogi_step = og.step_function(RULE)


class Yogi(og.Optimizer, rule=RULE):
    """Adam whose second moment moves by addition, and so forgets a large gradient slowly."""


if __name__ == "__main__":
    w = np.full(3, 2.0)
    opt = Yogi(w, lr=0.05, clip_norm=1.0)
    for _ in range(300):
        opt.step(2 * (w - [1, 2, 3]))
    print(f"The minimum is at {w.round(3)}, found on the {opt.backend} backend.")
