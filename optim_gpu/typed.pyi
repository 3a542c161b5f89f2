# Written by `make stubs` from the rules. Do not edit it.
# ruff: noqa

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, Literal

from numpy import dtype

from . import schedules as schedules
from .engine.arguments import Arrays
from .frontend.keys import Grads, Params
from .options import Schedule
from .errors import BuildError as BuildError
from .combined import Combined as Combined
from .solvers import LBFGS as LBFGS
from .scaler import LossScaler as LossScaler
from .arrays import Masked as Masked
from .optimizer import Optimizer as Optimizer
from .rules import OptimizerType as OptimizerType
from .arrays import Rows as Rows
from .rule import Rule as Rule
from .rule import State as State
from .rule import Sums as Sums
from .rule import Transform as Transform
from .products import batched_product as batched_product
from .factory import create as create
from .factory import from_config as from_config
from .threads import get_num_threads as get_num_threads
from .solvers import minimize as minimize
from .threads import set_num_threads as set_num_threads
from .function import step_function as step_function

__all__: list[str] = ['ASGD', 'AdEMAMix', 'Adadelta', 'Adafactor', 'Adagrad', 'Adam', 'AdamW', 'Adamax', 'BuildError',
    'Combined', 'FISTA', 'FTRL', 'LAMB', 'LARS', 'LBFGS', 'Lion', 'LossScaler', 'Masked', 'Muon', 'MuonAdamW', 'NAdam',
    'NorMuon', 'Optimizer', 'OptimizerType', 'Prodigy', 'RAdam', 'RMSprop', 'Rows', 'RowwiseAdagrad', 'Rprop', 'Rule',
    'SGD', 'ScheduleFreeAdamW', 'State', 'Sums', 'Transform', 'adadelta_step', 'adafactor_step', 'adagrad_step',
    'adam_step', 'adamax_step', 'adamw_step', 'ademamix_step', 'asgd_step', 'batched_product', 'create', 'from_config',
    'ftrl_step', 'get_num_threads', 'lamb_step', 'lars_step', 'lion_step', 'minimize', 'muon_step', 'nadam_step',
    'normuon_step', 'radam_step', 'rmsprop_step', 'rowwiseadagrad_step', 'rprop_step', 'schedulefreeadamw_step',
    'schedules', 'set_num_threads', 'sgd_step', 'step_function']

class ASGD(Optimizer):
    """Averaged SGD (Polyak and Juditsky, 1992): SGD with a falling learning rate, and the mean of its weights.

        p ← (1 − lambd·η)·p − η·g               η starts as lr, and w as 1
        a ← a + w·(p − a)
        η ← lr / (1 + lambd·lr·t)^alpha         w ← 1 / max(1, t − t0)

    Parameters
    ----------
    lambd
        Decays the weights, and the learning rate.
    alpha
        The power by which the learning rate falls.
    t0
        The step at which averaging begins.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``ax`` (a), and the numbers ``eta`` (η) and ``mu`` (w). The formula is torch's, so a new
    learning rate takes effect one step later. ``with opt.averaged():`` puts ``ax`` into the weights.

    References
    ----------
    Acceleration of Stochastic Approximation by Averaging.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.ASGD(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.2])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.01, *, lambd: float | Schedule = 0.0001,
        alpha: float | Schedule = 0.75, t0: float | Schedule = 1000000.0,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class AdEMAMix(Optimizer):
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, much slower momentum.

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        s ← β₃·s + (1 − β₃)·g
        p ← p − lr·(m / c₁ + alpha·s) / (√(v / c₂) + eps)

    Parameters
    ----------
    betas
        Three numbers, each in [0, 1).
    alpha
        The weight of the slow momentum.
    t_alpha
        The steps over which `alpha` rises linearly from 0. With 0 or None there is no warmup.
    t_beta3
        The steps over which the half-life of β₃ rises linearly from that of β₁. With 0 or None there is no warmup.
    eps
        Keeps the denominator above 0.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v) and ``exp_avg_slow`` (s). The formula is optax's, and the
    warmups are the paper's. `weight_decay` is decoupled by default.

    References
    ----------
    The AdEMAMix Optimizer: Better, Faster, Older.
    <https://arxiv.org/abs/2409.03137>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.AdEMAMix(w, lr=0.2).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.7999, 1.2001])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *,
        betas: tuple[float | Schedule, float | Schedule, float | Schedule] | Schedule = (0.9, 0.999, 0.9999),
        alpha: float | Schedule = 5.0, t_alpha: float | Schedule | None = 0.0, t_beta3: float | Schedule | None = 0.0,
        eps: float | Schedule = 1e-08,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012).

        v ← rho·v + (1 − rho)·g²
        d = g·√(u + eps) / √(v + eps)
        u ← rho·u + (1 − rho)·d²
        p ← p − lr·d

    Parameters
    ----------
    rho
        The decay rate of the moving averages, in [0, 1].
    eps
        Keeps the denominator above 0.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``square_avg`` (v) and ``acc_delta`` (u). The learning rate stays out of u.
    TensorFlow and Keras have the same formula, but default to a learning rate of 1e-3.

    References
    ----------
    ADADELTA: An Adaptive Learning Rate Method.
    <https://arxiv.org/abs/1212.5701>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adadelta(w).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9968, 1.0032])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 1.0, *, rho: float | Schedule = 0.9,
        eps: float | Schedule = 1e-06,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018): an adaptive rule that keeps only a row and a column for each matrix.

        R ← ρ·R + (1 − ρ)·the row's mean of g²              ρ = 1 − t^beta2_decay
        C ← ρ·C + (1 − ρ)·the column's mean of g²
        V = R·C / max(mean R, ε₁)                           Below two axes: V ← ρ·V + (1 − ρ)·g²
        u = g / √max(V, ε₁²)
        α = max(ε₂, rms p)·min(lr, 1 / √t)
        p ← (1 − lr·weight_decay)·p − α·u / max(1, rms u / d)

    Parameters
    ----------
    beta2_decay
        How quickly ρ approaches 1: at most 0.
    eps
        ε₁ and ε₂. None as the first is the machine epsilon of the type that the step computes in.
    d
        The limit for the step's root mean square: at least 1.
    relative_step
        With False, α is `lr`. With ``eps=(1e-15, 0)`` too, this is the Adafactor of Hugging Face's Trainer.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``row_var`` (R) and ``col_var`` (C) for the last two axes, or ``variance`` (V) below two axes. The
    form is torch's.

    References
    ----------
    Adafactor: Adaptive Learning Rates with Sublinear Memory Cost.
    <https://arxiv.org/abs/1804.04235>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones((2, 2)), np.array([[1.0, -2.0], [3.0, 1.0]])
    >>> og.Adafactor(w, lr=0.1).step(g)
    >>> w.round(2)
    array([[0.95, 1.15],
           [0.89, 0.95]])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.01, *, beta2_decay: float | Schedule = -0.8,
        eps: tuple[float | Schedule | None, float | Schedule] | Schedule = (None, 0.001), d: float | Schedule = 1.0,
        relative_step: bool = True,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011).

        s ← s + g²
        p ← p − lr / (1 + (t − 1)·lr_decay) · g / (√s + eps)

    Parameters
    ----------
    eps
        Keeps the denominator above 0.
    lr_decay
        How quickly the learning rate falls with the steps.
    eps_in_sqrt
        Divide by ``√(s + eps)``.
    initial_accumulator_value
        The first value of s.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``sum`` (s). The default formula is torch's. Keras and optax have `eps_in_sqrt`, and start
    s at 0.1.

    References
    ----------
    Adaptive Subgradient Methods for Online Learning and Stochastic Optimization.
    <https://jmlr.org/papers/v12/duchi11a.html>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adagrad(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.01, *, eps: float | Schedule = 1e-10,
        lr_decay: float | Schedule = 0.0, eps_in_sqrt: bool = False, initial_accumulator_value: float = 0.0,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), and AMSGrad (Reddi et al., 2018).

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        p ← p − (lr / c₁)·m / (√v / √c₂ + eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    amsgrad
        Use the running maximum of v.
    eps_hat
        Use ``eps / √c₂`` for eps.
    bias_correction
        If False, c₁ = c₂ = 1.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v) and ``max_exp_avg_sq``. The default formula is that of
    torch and optax. TensorFlow and Keras have `eps_hat`.

    References
    ----------
    Adam: A Method for Stochastic Optimization.
    <https://arxiv.org/abs/1412.6980>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adam(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-08,
        amsgrad: bool = False, eps_hat: bool = False, bias_correction: bool = True,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        p ← p − (lr·weight_decay)·p
        p ← p − (lr / c₁)·m / (√v / √c₂ + eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    amsgrad
        Use the running maximum of v.
    eps_hat
        Use ``eps / √c₂`` for eps.
    bias_correction
        If False, c₁ = c₂ = 1.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    This is `Adam`, with its state, but `weight_decay` defaults to 0.01 and `decoupled_weight_decay` to True.

    References
    ----------
    Decoupled Weight Decay Regularization.
    <https://arxiv.org/abs/1711.05101>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.AdamW(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.899, 1.099])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-08,
        amsgrad: bool = False, eps_hat: bool = False, bias_correction: bool = True,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.01, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Adamax(Optimizer):
    """Adamax (Kingma and Ba, 2015): Adam with a decaying maximum for the second moment.

        m ← β₁·m + (1 − β₁)·g
        u ← max(β₂·u, |g| + eps)
        p ← p − lr / (1 − β₁ᵗ) · m / u

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m) and ``exp_inf`` (u). The formula is torch's.

    References
    ----------
    Adam: A Method for Stochastic Optimization, section 7.
    <https://arxiv.org/abs/1412.6980>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adamax(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.002, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-08,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class FISTA(Optimizer):
    """FISTA (Beck and Teboulle, 2009): accelerated proximal gradient descent, for full batches with L1 or bounds.

    It minimizes f(x) + Σ l1·|x| within `bounds`, from the gradients of f alone. Set `lr` to 1 / L, where L is the
    largest curvature of f. Between steps the weights p are extrapolated, and may lie outside the bounds. `finish` puts
    the solution x there, with its exact zeros.

        x⁺ = clamp(soft(p − lr·g, lr·l1), bounds)       soft shrinks towards 0
        residual = max |p − x⁺| / lr
        t⁺ = (1 + √(1 + 4t²)) / 2                       t starts as 1
        p ← x⁺ + (t − 1) / t⁺·(x⁺ − x)

    Parameters
    ----------
    l1
        The factor of the L1 penalty: a number, an array, or a dict of those by key. With
        ``complex_mode="modulus"``, it and the bounds act on a complex number's modulus.
    restart
        Return t to 1 after a step in which Σ (p − x⁺)·(x⁺ − x) > 0, over all arrays (O'Donoghue and Candès, 2015).
    tol
        The run has `converged` when `residual` has fallen to `tol` times the first one.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``x``. All parameters share ``t``, the count ``k`` and the numbers behind `done`, which follow the
    first group's `restart` and `tol`. `done` only reports the last step, and later ones go on. It is true without
    `converged` if no weight moved, if the residual is not finite, or if its least value came at step n and more than
    2n + 1000 have been taken. A weight whose step is not finite returns to its x. After changing the loss, call
    `reset`. It refuses `decoupled_weight_decay`, `state_dtype`, an array as `lr_mult`, `Rows`, `Masked` and shards,
    and has no step function.

    References
    ----------
    A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse Problems.
    <https://doi.org/10.1137/080716542>

    Adaptive Restart for Accelerated Gradient Schemes.
    <https://arxiv.org/abs/1204.3982>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.FISTA(w := np.ones(2), lr=0.5, l1=1)
    >>> while not opt.done:
    ...     opt.step(w - [4, -0.5])
    >>> opt.finish()
    >>> w.round(4), bool(opt.converged)
    (array([3., 0.]), True)
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *, l1: float | Any | Schedule = 0.0,
        restart: bool = True, tol: float | Schedule = 1e-06,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

    def finish(
        self,
    ) -> None:
        """Put the solution x into the weights. Later steps go on from there. Synchronizes with the GPU."""

class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013): an Adagrad for sparse models, whose L1 penalty gives exact zeros.

        n ← n + g²
        q = (nᵏ + beta) / lr + 2·l2             k = −lr_power
        r = −l1·sign(p)                         Where p is 0: r = clamp(z, −l1, l1)
        z ← r + g + 2·l2_shrinkage·p − q·p
        p ← (clamp(z, −l1, l1) − z) / q

    Parameters
    ----------
    lr_power
        How the learning rate falls with the accumulator: at most 0. Any other than -0.5 is slower.
    initial_accumulator_value
        The first value of n.
    l1, l2
        The strengths of the two penalties. They can change during a run only with `retroactive_lr`.
    l2_shrinkage
        An L2 penalty that acts only on the weights that have a gradient.
    beta
        Is added to the denominator, as in the paper.
    retroactive_lr
        Use Keras's ``z ← z + g + 2·l2_shrinkage·p − (n′ᵏ − nᵏ)·p / lr``, where n′ is the new n. The weights then
        follow from z alone: a new learning rate rescales them, and their starting values are forgotten.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``accumulator`` (n) and ``linear`` (z). This is the paper's ``z ← z + g − σ·p``, in which σ is
    the rise in q since the weight's last step, written so that the last q need not be kept. It goes on from trained
    weights, which `l1` and `l2` do not shrink by themselves. A step at a learning rate of 0 changes nothing,
    and `lr_mult` cannot be an array.

    References
    ----------
    Ad Click Prediction: a View from the Trenches.
    <https://research.google.com/pubs/archive/41159.pdf>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros(2)
    >>> og.FTRL(w, lr=0.1, l1=1.5).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.    , 0.0247])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *, lr_power: float | Schedule = -0.5,
        initial_accumulator_value: float = 0.1, l1: float | Schedule = 0.0, l2: float | Schedule = 0.0,
        l2_shrinkage: float | Schedule = 0.0, beta: float | Schedule = 0.0, retroactive_lr: bool = False,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class LAMB(Optimizer):
    """LAMB (You et al., 2020): Adam, with each array's step scaled to its weights' norm.

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        u = (m / c₁) / (√(v / c₂) + eps) + weight_decay·p
        p ← p − lr·u·‖p‖ / ‖u‖                  The ratio is 1 if either norm is 0.

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    trust_ratio
        With False, the ratio ‖p‖ / ‖u‖ is 1, and the step is AdamW's. It is for a group of biases and gains.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m) and ``exp_avg_sq`` (v). The formula is optax's. LAMB refuses
    `decoupled_weight_decay`, `Rows` and `Masked`.

    References
    ----------
    Large Batch Optimization for Deep Learning: Training BERT in 76 minutes.
    <https://arxiv.org/abs/1904.00962>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.LAMB(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-06,
        trust_ratio: bool = True,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class LARS(Optimizer):
    """LARS (You et al., 2017): SGD with momentum, with each array's gradient scaled to its weights' norm.

        u = lr·g·trust_coefficient·‖p‖ / (‖g‖ + eps)        u = lr·g if either norm is 0.
        b ← momentum·b + u
        p ← p − b                                           With Nesterov's momentum: p − momentum·b − u

    Parameters
    ----------
    momentum
        How much of the buffer is kept.
    nesterov
        Use Nesterov's momentum.
    trust_coefficient
        The step's norm as a share of the weights', at a learning rate of 1.
    eps
        Is added to the gradient's norm.
    trust_ratio
        With False, u = lr·g, without `trust_coefficient`. It is for a group of biases and gains.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``momentum_buffer`` (b). The formula is optax's, which has no default learning rate. g includes
    `weight_decay`.

    References
    ----------
    Large Batch Training of Convolutional Networks.
    <https://arxiv.org/abs/1708.03888>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.LARS(w, trust_coefficient=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9368, 1.1265])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 1.0, *, momentum: float | Schedule = 0.9,
        nesterov: bool = False, trust_coefficient: float | Schedule = 0.001, eps: float | Schedule = 0.0,
        trust_ratio: bool = True,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Lion(Optimizer):
    """Lion (Chen et al., 2023): steps by the sign of the momentum.

        p ← p − lr·(sign(β₁·m + (1 − β₁)·g) + weight_decay·p)
        m ← β₂·m + (1 − β₂)·g

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m). As in optax, `weight_decay` defaults to 1e-3 and is decoupled. The sign of 0
    is 0, and that of NaN is NaN.

    References
    ----------
    Symbolic Discovery of Optimization Algorithms.
    <https://arxiv.org/abs/2302.06675>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Lion(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.8999, 1.0999])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.0001, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.99),
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.001, decoupled_weight_decay: bool = True,
        cautious_weight_decay: bool = False, maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Muon(Optimizer):
    """Muon (Jordan et al., 2024): momentum whose matrices are orthogonalised. It is for a model's hidden matrices.

    Embeddings, biases and gains need another rule. `MuonAdamW` gives them to `AdamW`, and `Combined` to any other.

        m ← μ·m + (1 − μ)·g
        X = (1 − μ)·g + μ·m, or m without Nesterov's momentum       X ← X / max(‖X‖, eps)
        ns_steps times: A = X·Xᵀ, and X ← a·X + (b·A + c·A²)·X
        p ← (1 − lr·weight_decay)·p − lr·k·X

    Parameters
    ----------
    momentum, nesterov
        μ, and whether to use Nesterov's momentum.
    ns_coefficients, ns_steps
        a, b and c of the Newton-Schulz iteration, and its number of steps. A list has a triple for each step, and its
        last one repeats. ``"jordan"`` is the default, and ``"you"`` and ``"polar_express"`` are such lists.
    eps
        Keeps the denominator above 0.
    adjust_lr_fn
        For a matrix of r rows and c columns, k is √max(1, r / c) with None or ``"original"``. With
        ``"match_rms_adamw"`` it is 0.2·√max(r, c), which lets Muon take AdamW's learning rate. With
        ``"spectral_unclamped"`` it is √(r / c).
    ns_dtype
        The dtype of the matrix products. None is float16 on a GPU, and the type that the step computes in on a CPU.
    flatten
        For more than two axes. True makes one matrix of ``shape[0]`` rows, as for a convolution. False makes a stack
        of matrices in the last two axes, as for experts. None flattens four or more axes, and refuses three.
    split
        A number of equal parts, or their sizes, along the rows. Each is a matrix of its own, as in a fused QKV.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``momentum_buffer`` (m). The formula is torch's, with a decoupled `weight_decay` of 0.1. A matrix's
    rows are its layer's outputs. CuPy needs cuBLAS for the products, and cannot capture that in a CUDA graph.

    References
    ----------
    Muon: An optimizer for hidden layers in neural networks.
    <https://kellerjordan.github.io/posts/muon/>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros((2, 2))
    >>> og.Muon(w, lr=1).step(np.diag([1.0, -20.0]))
    >>> w.diagonal().round(1)
    array([-0.8,  0.7])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *, momentum: float | Schedule = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] | Literal['jordan', 'you', 'polar_express'] | Schedule = (3.4445, -4.775, 2.0315),
        ns_steps: float | Schedule = 5.0, eps: float | Schedule = 1e-07,
        adjust_lr_fn: Literal['original', 'match_rms_adamw', 'spectral_unclamped'] | None = None,
        ns_dtype: Literal['float16', 'bfloat16', 'float32', 'float64'] | None = None,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.1, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, flatten: bool | None = None,
        split: int | Sequence[int] | None = None, grad_scale: float | Any | LossScaler | Schedule | None = None,
        skip_nonfinite: bool = False, backend: Literal['cuda', 'native', 'numpy'] | None = None,
        grads: Grads | None = None,
    ) -> None: ...

class NAdam(Optimizer):
    """NAdam (Dozat, 2016): Adam with Nesterov's momentum.

        m ← β₁·m + (1 − β₁)·g                   μₜ = β₁·(1 − 0.96^(t·momentum_decay) / 2)
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        P ← P·μₜ
        p ← p − lr·[(1 − μₜ)·g / (1 − P) + μₜ₊₁·m / (1 − P·μₜ₊₁)] / (√(v / c₂) + eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    momentum_decay
        How quickly μ rises from β₁ / 2 to β₁.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v) and ``mu_product`` (P), which is one number and starts
    at 1. The formula is torch's, but P is kept in float64, where torch has float32.

    References
    ----------
    Incorporating Nesterov Momentum into Adam.
    <https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.NAdam(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.8944, 1.1056])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.002, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-08,
        momentum_decay: float | Schedule = 0.004,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class NorMuon(Optimizer):
    """NorMuon (Li et al., 2025): `Muon` that evens out the sizes of its rows' steps.

    With O for Muon's orthogonalised matrix X:

        v ← β₂·v + (1 − β₂)·(each row's mean of O²)
        N = O / (√v + 1e-10)
        p ← (1 − lr·weight_decay)·p − lr·k·N·‖O‖ / ‖N‖

    Parameters
    ----------
    beta2
        β₂.
    momentum, nesterov, ns_coefficients, ns_steps, eps, adjust_lr_fn, ns_dtype, flatten, split
        As for `Muon`.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``momentum_buffer``, and ``second_momentum_buffer`` (v) with a number for each row.

    References
    ----------
    NorMuon: Making Muon more efficient and scalable. <https://arxiv.org/abs/2510.05491>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros((2, 2))
    >>> og.NorMuon(w, lr=1).step(np.diag([1.0, -20.0]))
    >>> w.diagonal().round(2)
    array([-0.73,  0.73])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *, momentum: float | Schedule = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] | Literal['jordan', 'you', 'polar_express'] | Schedule = (3.4445, -4.775, 2.0315),
        ns_steps: float | Schedule = 5.0, eps: float | Schedule = 1e-07,
        adjust_lr_fn: Literal['original', 'match_rms_adamw', 'spectral_unclamped'] | None = None,
        ns_dtype: Literal['float16', 'bfloat16', 'float32', 'float64'] | None = None, beta2: float | Schedule = 0.95,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.1, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, flatten: bool | None = None,
        split: int | Sequence[int] | None = None, grad_scale: float | Any | LossScaler | Schedule | None = None,
        skip_nonfinite: bool = False, backend: Literal['cuda', 'native', 'numpy'] | None = None,
        grads: Grads | None = None,
    ) -> None: ...

class Prodigy(Optimizer):
    """Prodigy (Mishchenko and Defazio, 2024): Adam that finds its own learning rate. Leave `lr` at 1.

        γ = d·lr                                With bias_correction: times √(1 − β₂ᵏ) / (1 − β₁ᵏ)
        m ← β₁·m + (1 − β₁)·d·g
        v ← β₂·v + (1 − β₂)·(d·g)²
        s ← β₃·s + (d / d0)·γ·g                 With safeguard_warmup: d for γ
        N ← β₃·N + (d / d0)·γ·Σ g·(p₀ − p)      The sums are over all arrays.
        h = d_coef·N / Σ|s|                     If d is still d0: d ← max(d, h)
        D ← max(D, h)                           d ← min(D, d·growth_rate)
        p ← (1 − γ·weight_decay)·p − γ·m / (√v + d·eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    beta3
        The decay of N and s. None is √β₂.
    eps
        Keeps the denominator above 0.
    bias_correction
        Correct the moments for their start at 0, as Adam does.
    safeguard_warmup
        Keeps a warmup of `lr` from inflating d.
    d0
        The first estimate d.
    d_coef
        Multiplies the estimates. Tune this, and not `lr`.
    growth_rate
        The most that d is multiplied by in one step.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v), ``s`` and ``p0``, the first weights. All parameters share the
    numbers ``d``, ``d_max`` (D), ``d_numerator`` (N) and ``k``, which follow the first group's options and stay on
    the device. The formula is prodigyopt's: while Σ|s| is 0 the weights and those numbers stay, and an array with a
    learning rate of 0 keeps its state. At β₁ = 0, prodigyopt puts the new d into m, and this keeps the
    formula. When a part of s is reset or pruned, N shrinks with it. There is no step function, since state is shared.

    References
    ----------
    Prodigy: An Expeditiously Adaptive Parameter-Free Learner.
    <https://arxiv.org/abs/2306.06101>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.Prodigy(w := np.ones(2))
    >>> for _ in range(300):
    ...     opt.step(w - [3, -5])
    >>> w.round(2), bool(opt.state[0]["d"] > 0.1)
    (array([ 3., -5.]), True)
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 1.0, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999),
        beta3: float | Schedule | None = None, eps: float | Schedule = 1e-08, bias_correction: bool = False,
        safeguard_warmup: bool = False, d0: float = 1e-06, d_coef: float | Schedule = 1.0,
        growth_rate: float | Schedule = inf,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class RAdam(Optimizer):
    """RAdam (Liu et al., 2020): Adam that damps its early steps, in place of a warm-up.

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        R = 2 / (1 − β₂) − 1                    r = R − 2t·β₂ᵗ / c₂
        k = √[(r − 4)(r − 2)·R / ((R − 4)(R − 2)·r)] · √c₂ / (√v + eps) if r > 5, else 1
        p ← p − (lr / c₁)·m·k

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``exp_avg`` (m) and ``exp_avg_sq`` (v). The formula is torch's.

    References
    ----------
    On the Variance of the Adaptive Learning Rate and Beyond.
    <https://arxiv.org/abs/1908.03265>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.RAdam(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.2])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-08,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013).

        v ← rho·v + (1 − rho)·g²
        b ← momentum·b + g / (√v + eps)
        p ← p − lr·b

    Parameters
    ----------
    rho
        The decay rate of the moving averages, in [0, 1].
    eps
        Keeps the denominator above 0.
    momentum
        At 0 there is no buffer, and b is the last term alone.
    centered
        Keep ``a ← rho·a + (1 − rho)·g``, and use ``max(v − a², 0)`` for v.
    eps_in_sqrt
        Divide by ``√(v + eps)``.
    lr_in_momentum
        Use ``b ← momentum·b + lr·g / (√v + eps)`` and ``p ← p − b``.
    initial_accumulator_value
        The first value of v.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``square_avg`` (v), ``momentum_buffer`` (b) and ``grad_avg`` (a). The default formula is
    torch's. TensorFlow, Keras, optax and Caffe2 have both `eps_in_sqrt` and `lr_in_momentum`.
    torch's name for `rho` is ``alpha``.

    References
    ----------
    Neural Networks for Machine Learning, lecture 6.
    <https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.RMSprop(w, lr=0.01).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.01, *, rho: float | Schedule = 0.99,
        eps: float | Schedule = 1e-08, momentum: float | Schedule = 0.0, centered: bool = False,
        eps_in_sqrt: bool = False, lr_in_momentum: bool = False, initial_accumulator_value: float = 0.0,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each row, as FBGEMM and TorchRec use for embedding tables.

        s ← s + the row's mean of g²
        p ← p − lr / (1 + (t − 1)·lr_decay) · g / (√s + eps)

    Parameters
    ----------
    eps
        Keeps the denominator above 0.
    lr_decay
        How quickly the learning rate falls with the steps.
    eps_in_sqrt
        Divide by ``√(s + eps)``.
    initial_accumulator_value
        The first value of s.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``sum`` (s), of shape (rows, 1). A row is all that lies under one index of the first axis, as for
    `Rows`, and ``sum`` has as many axes as its parameter. Coupled and decoupled `weight_decay` are FBGEMM's modes L2
    and DECOUPLE.

    References
    ----------
    Software-Hardware Co-design for Fast and Scalable Training of Deep Learning Recommendation Models.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.RowwiseAdagrad(table := np.zeros((3, 2)), lr=0.1)
    >>> opt.step(og.Rows(np.array([1]), np.array([[1.0, -7.0]])))
    >>> table[1].round(4), opt.state[0]["sum"].ravel()
    (array([-0.02,  0.14]), array([ 0., 25.,  0.]))
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.01, *, eps: float | Schedule = 1e-10,
        lr_decay: float | Schedule = 0.0, eps_in_sqrt: bool = False, initial_accumulator_value: float = 0.0,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class Rprop(Optimizer):
    """Rprop (Riedmiller and Braun, 1993): a step size for each weight, which grows while its gradient keeps its sign.

        Δ ← clamp(Δ·η, *step_sizes)             η is etas[1] if g·prev > 0, etas[0] if g·prev < 0, else 1
        prev ← 0 if g·prev < 0, else g
        p ← p − Δ·sign(prev)

    Parameters
    ----------
    etas
        The factors by which a step size shrinks and grows.
    step_sizes
        The least and the greatest step size.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``prev`` and ``step_size`` (Δ). The formula is torch's. A step size of 0 has not begun, and takes
    the first learning rate that is not 0. So a schedule is refused, and so is another `lr` before a `reset`. A gradient
    that pushes a weight against its bound counts as 0. Rprop is meant for full batches.

    References
    ----------
    A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP Algorithm.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Rprop(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """

    def __init__(
        self, params: Params, lr: float | Any = 0.01, *,
        etas: tuple[float | Schedule, float | Schedule] | Schedule = (0.5, 1.2),
        step_sizes: tuple[float | Schedule, float | Schedule] | Schedule = (1e-06, 50.0),
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any = 1.0, weight_decay: float | Schedule = 0.0,
        decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False, maximize: bool = False,
        zero_grad: bool = False, rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class SGD(Optimizer):
    """Stochastic gradient descent, with momentum (Polyak, 1964; Sutskever et al., 2013).

        b ← momentum·b + (1 − dampening)·g      but b ← g on the buffer's first use
        p ← p − lr·b

    Parameters
    ----------
    momentum
        At 0 the step is ``lr·g``, and a buffer is neither made nor changed.
    dampening
        In [0, 1]. Refused with `nesterov` or `lr_in_momentum`.
    nesterov
        Step by ``lr·(g + momentum·b)``.
    lr_in_momentum
        Use ``b ← momentum·b + lr·g`` and ``p ← p − b``.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``momentum_buffer``. The default formula is torch's. Keras, Caffe2 and SINGA keep the
    learning rate in the buffer, which gives other results only when it changes.

    References
    ----------
    On the importance of initialization and momentum in deep learning.
    <https://proceedings.mlr.press/v28/sutskever13.pdf>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.SGD(w, lr=0.1, momentum=0.9).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.2])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, *, momentum: float | Schedule = 0.0,
        dampening: float | Schedule = 0.0, nesterov: bool = False, lr_in_momentum: bool = False,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """Schedule-Free AdamW (Defazio et al., 2024): an average of the weights takes the place of a falling learning rate.

    Evaluate and export the model inside ``with opt.averaged():``. Outside, the weights are where gradients are taken.

        γ = lr·min(1, t / warmup_steps)         L ← max(L, γ)
        w = tʳ·L^weight_lr_power                W ← W + w, and c = w / W
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        u = g / (√(v / c₂) + eps) + weight_decay·p
        p ← p + c·(z − p) − γ·(1 − β₁·(1 − c))·u
        z ← z − γ·u                             The average is (p − (1 − β₁)·z) / β₁.

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    warmup_steps
        The steps over which the learning rate rises linearly.
    r, weight_lr_power
        The powers of the step's number and of the learning rate, by which a step counts in the average.
    params, lr, grads
        As for every `Optimizer`, which also lists the shared options.

    Notes
    -----
    The state is ``z``, which starts as the weights, ``exp_avg_sq`` (v), and the numbers ``lr_max`` (L) and
    ``weight_sum`` (W). The formula is that of the schedulefree package. It refuses `decoupled_weight_decay`, since its
    decay is its own, `bounds`, an array as `lr_mult`, `Rows` and `Masked`.

    References
    ----------
    The Road Less Scheduled.
    <https://arxiv.org/abs/2405.15682>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.ScheduleFreeAdamW(w := np.ones(1), lr=0.1)
    >>> for _ in range(2):
    ...     opt.step(np.ones(1))
    >>> with opt.averaged():
    ...     w.round(4)
    array([0.85])
    >>> w.round(4)
    array([0.845])
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.0025, *,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), eps: float | Schedule = 1e-08,
        warmup_steps: float | Schedule = 0.0, r: float | Schedule = 0.0, weight_lr_power: float | Schedule = 2.0,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        weight_decay: float | Schedule = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
        maximize: bool = False, zero_grad: bool = False,
        rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0,
        grad_scale: float | Any | LossScaler | Schedule | None = None, skip_nonfinite: bool = False,
        backend: Literal['cuda', 'native', 'numpy'] | None = None, grads: Grads | None = None,
    ) -> None: ...

def adadelta_step(
    param: Arrays | None, grad: Arrays, square_avg: Arrays, acc_delta: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 1.0, rho: float = 0.9, eps: float = 1e-06,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Adadelta` in place, on arrays or on equally long lists of them.

    The result does not depend on `step`.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, v, u = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adadelta_step(w, g, v, u)
    >>> w.round(4)
    array([0.9968, 1.0032])
    """

def adafactor_step(
    param: Arrays, grad: Arrays, row_var: Arrays | None = None, col_var: Arrays | None = None,
    variance: Arrays | None = None, *, step: int | Any | None = None, lr: float | Any = 0.01, beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 0.001), d: float = 1.0, relative_step: bool = True,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Adafactor` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required. Weights of shape (…, r, c) take `row_var` of shape (…, r, 1) and `col_var`
    of shape (…, 1, c), and others take `variance`. All are C-contiguous. In lists, None fills the gaps.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones((2, 2)), np.array([[1.0, -2.0], [3.0, 1.0]])
    >>> og.adafactor_step(w, g, np.zeros((2, 1)), np.zeros((1, 2)), step=1, lr=0.1)
    >>> w.round(2)
    array([[0.95, 1.15],
           [0.89, 0.95]])
    """

def adagrad_step(
    param: Arrays | None, grad: Arrays, sum: Arrays, *, step: int | Any | None = None, lr: float | Any = 0.01,
    eps: float = 1e-10, lr_decay: float = 0.0, eps_in_sqrt: bool = False, initial_accumulator_value: float = 0.0,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Adagrad` in place, on arrays or on equally long lists of them.

    `lr_decay` requires `step`. So does `initial_accumulator_value`, which zeros in `sum` take at step 1.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, s = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.adagrad_step(w, g, s, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def adam_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, exp_avg_sq: Arrays, max_exp_avg_sq: Arrays | None = None, *,
    step: int | Any | None = None, lr: float | Any = 0.001, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-08, amsgrad: bool = False, eps_hat: bool = False, bias_correction: bool = True,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Adam` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required unless ``bias_correction=False``.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adam_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def adamax_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, exp_inf: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 0.002, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Adamax` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m, u = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adamax_step(w, g, m, u, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def adamw_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, exp_avg_sq: Arrays, max_exp_avg_sq: Arrays | None = None, *,
    step: int | Any | None = None, lr: float | Any = 0.001, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-08, amsgrad: bool = False, eps_hat: bool = False, bias_correction: bool = True,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.01, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `AdamW` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required unless ``bias_correction=False``.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adamw_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.899, 1.099])
    """

def ademamix_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, exp_avg_sq: Arrays, exp_avg_slow: Arrays, *,
    step: int | Any | None = None, lr: float | Any = 0.001, betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0, t_alpha: float | None = 0.0, t_beta3: float | None = 0.0, eps: float = 1e-08,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `AdEMAMix` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.ademamix_step(w, g, *np.zeros((3, 2)), step=1, lr=0.2)
    >>> w.round(4)
    array([0.7999, 1.2001])
    """

def asgd_step(
    param: Arrays, grad: Arrays, ax: Arrays, eta: Arrays, mu: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 0.01, lambd: float = 0.0001, alpha: float = 0.75, t0: float = 1000000.0,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `ASGD` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required. `eta` and `mu` are float32 or float64 arrays of one element for each
    parameter. The first step sets them.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.asgd_step(w, g, w.copy(), np.zeros(1), np.ones(1), step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.2])
    """

def ftrl_step(
    param: Arrays, grad: Arrays, accumulator: Arrays, linear: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 0.001, lr_power: float = -0.5, initial_accumulator_value: float = 0.1, l1: float = 0.0,
    l2: float = 0.0, l2_shrinkage: float = 0.0, beta: float = 0.0, retroactive_lr: bool = True,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `FTRL` in place, on arrays or on equally long lists of them.

    By default it is Keras's.

    Zeros in `accumulator` take `initial_accumulator_value` at ``step=1``. Without `step`, fill it yourself.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.zeros(2), np.array([1.0, -2.0])
    >>> og.ftrl_step(w, g, np.full(2, 0.1), np.zeros(2), lr=0.1, l1=1.5)
    >>> w.round(4)
    array([0.    , 0.0247])
    """

def lamb_step(
    param: Arrays, grad: Arrays, exp_avg: Arrays, exp_avg_sq: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-06, trust_ratio: bool = True,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `LAMB` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.lamb_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def lars_step(
    param: Arrays, grad: Arrays, momentum_buffer: Arrays, *, step: int | Any | None = None, lr: float | Any = 1.0,
    momentum: float = 0.9, nesterov: bool = False, trust_coefficient: float = 0.001, eps: float = 0.0,
    trust_ratio: bool = True,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `LARS` in place, on arrays or on equally long lists of them.

    Each array has its own norms.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.lars_step(w, g, np.zeros(2), trust_coefficient=0.1)
    >>> w.round(4)
    array([0.9368, 1.1265])
    """

def lion_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, *, step: int | Any | None = None, lr: float | Any = 0.0001,
    betas: tuple[float, float] = (0.9, 0.99),
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.001, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Lion` in place, on arrays or on equally long lists of them.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.lion_step(w, g, m, lr=0.1)
    >>> w.round(4)
    array([0.8999, 1.0999])
    """

def muon_step(
    param: Arrays, grad: Arrays, momentum_buffer: Arrays, *, step: int | Any | None = None, lr: float | Any = 0.001,
    momentum: float = 0.95, nesterov: bool = True,
    ns_coefficients: Sequence[Any] | Literal['jordan', 'you', 'polar_express'] = (3.4445, -4.775, 2.0315),
    ns_steps: float = 5.0, eps: float = 1e-07,
    adjust_lr_fn: Literal['original', 'match_rms_adamw', 'spectral_unclamped'] | None = None,
    ns_dtype: Literal['float16', 'bfloat16', 'float32', 'float64'] | None = None,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.1, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, flatten: bool | None = None,
    split: int | Sequence[int] | None = None, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
) -> None:
    """Take one step of `Muon` in place, on arrays or on equally long lists of them.

    Pass all matrices in one call, so that those of one shape share their products.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros((2, 2))
    >>> og.muon_step(w, np.diag([1.0, -20.0]), np.zeros((2, 2)), lr=1)
    >>> w.diagonal().round(1)
    array([-0.8,  0.7])
    """

def nadam_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, exp_avg_sq: Arrays, mu_product: Arrays, *,
    step: int | Any | None = None, lr: float | Any = 0.002, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-08, momentum_decay: float = 0.004,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `NAdam` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required. `mu_product` is a float32 or float64 array of one element for each
    parameter, which starts as 0 or 1.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m, v, product = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2), np.ones(1)
    >>> og.nadam_step(w, g, m, v, product, step=1, lr=0.1)
    >>> w.round(4)
    array([0.8944, 1.1056])
    """

def normuon_step(
    param: Arrays, grad: Arrays, momentum_buffer: Arrays, second_momentum_buffer: Arrays, *,
    step: int | Any | None = None, lr: float | Any = 0.001, momentum: float = 0.95, nesterov: bool = True,
    ns_coefficients: Sequence[Any] | Literal['jordan', 'you', 'polar_express'] = (3.4445, -4.775, 2.0315),
    ns_steps: float = 5.0, eps: float = 1e-07,
    adjust_lr_fn: Literal['original', 'match_rms_adamw', 'spectral_unclamped'] | None = None,
    ns_dtype: Literal['float16', 'bfloat16', 'float32', 'float64'] | None = None, beta2: float = 0.95,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.1, decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, flatten: bool | None = None,
    split: int | Sequence[int] | None = None, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
) -> None:
    """Take one step of `NorMuon` in place, on arrays or on equally long lists of them.

    `second_momentum_buffer` has the weights' shape, with 1 for the axes of the columns.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros((2, 2))
    >>> og.normuon_step(w, np.diag([1.0, -20.0]), np.zeros((2, 2)), np.zeros((2, 1)), lr=1)
    >>> w.diagonal().round(2)
    array([-0.73,  0.73])
    """

def radam_step(
    param: Arrays | None, grad: Arrays, exp_avg: Arrays, exp_avg_sq: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `RAdam` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.radam_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.2])
    """

def rmsprop_step(
    param: Arrays | None, grad: Arrays, square_avg: Arrays, momentum_buffer: Arrays | None = None,
    grad_avg: Arrays | None = None, *, step: int | Any | None = None, lr: float | Any = 0.01, rho: float = 0.99,
    eps: float = 1e-08, momentum: float = 0.0, centered: bool = False, eps_in_sqrt: bool = False,
    lr_in_momentum: bool = False, initial_accumulator_value: float = 0.0,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `RMSprop` in place, on arrays or on equally long lists of them.

    A `momentum_buffer` that is passed is updated even at momentum 0, as in Caffe2. Zeros in `square_avg`
    take `initial_accumulator_value` at ``step=1``.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.rmsprop_step(w, g, v, lr=0.01)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def rowwiseadagrad_step(
    param: Arrays, grad: Arrays, sum: Arrays, *, step: int | Any | None = None, lr: float | Any = 0.01,
    eps: float = 1e-10, lr_decay: float = 0.0, eps_in_sqrt: bool = False, initial_accumulator_value: float = 0.0,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `RowwiseAdagrad` in place, on arrays or on equally long lists of them.

    `lr_decay` requires `step`. So does `initial_accumulator_value`, which zeros in `sum` take at step 1.
    `sum` is C-contiguous.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.zeros((1, 2)), np.array([[1.0, -7.0]])
    >>> og.rowwiseadagrad_step(w, g, np.zeros((1, 1)), lr=0.1)
    >>> w.round(4)
    array([[-0.02,  0.14]])
    """

def rprop_step(
    param: Arrays | None, grad: Arrays, prev: Arrays, step_size: Arrays, *, step: int | Any | None = None,
    lr: float | Any = 0.01, etas: tuple[float, float] = (0.5, 1.2), step_sizes: tuple[float, float] = (1e-06, 50.0),
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `Rprop` in place, on arrays or on equally long lists of them.

    Start `step_size` as zeros, which take `lr`, or fill it yourself.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.rprop_step(w, g, np.zeros(2), np.zeros(2), lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def schedulefreeadamw_step(
    param: Arrays, grad: Arrays, z: Arrays, exp_avg_sq: Arrays, lr_max: Arrays, weight_sum: Arrays, *,
    step: int | Any | None = None, lr: float | Any = 0.0025, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-08, warmup_steps: float = 0.0, r: float = 0.0, weight_lr_power: float = 2.0,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `ScheduleFreeAdamW` in place, on arrays or on equally long lists of them.

    `step` counts from 1, and is required. `z` starts as a copy of the weights. `lr_max` and `weight_sum` are float64
    arrays of one element for each parameter, and start as 0.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.schedulefreeadamw_step(w, g, w.copy(), np.zeros(2), np.zeros(1), np.zeros(1), step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """

def sgd_step(
    param: Arrays | None, grad: Arrays, momentum_buffer: Arrays | None = None, *, step: int | Any | None = None,
    lr: float | Any = 0.001, momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False,
    lr_in_momentum: bool = False,
    convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
    clip_norm: float | None = None, clip_scope: Literal['global', 'array'] = 'global', clip_value: float | None = None,
    bounds: tuple[Any, Any] | None = None, ema_decay: float | None = None, lr_mult: float | Any = 1.0,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, cautious_weight_decay: bool = False,
    maximize: bool = False, zero_grad: bool = False, rounding: Literal['stochastic', 'nearest'] = 'stochastic',
    state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
    complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, grad_scale: float | Any | None = None,
    backend: Literal['cuda', 'native', 'numpy'] | None = None, ema: Arrays | None = None,
    update_out: Arrays | None = None,
) -> None:
    """Take one step of `SGD` in place, on arrays or on equally long lists of them.

    ``step=1`` marks the buffer's first use, which overwrites it. Dampening requires `step`.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g, b = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.sgd_step(w, g, b, lr=0.1, momentum=0.9)
    >>> w.round(4)
    array([0.9, 1.2])
    """

class MuonAdamW(Combined):
    """`Muon` for a model's hidden matrices and `AdamW` for the rest, with one learning rate and one gradient norm.

    A group's ``"use_muon"`` decides. Without it, real matrices go to Muon, unless they have one of the usual names of
    an embedding or the output layer. A matrix without a name needs ``"use_muon"``.

    Parameters
    ----------
    params, lr, weight_decay, grads
        As for every `Optimizer`. A group with parameters of both kinds becomes two in `param_groups`, Muon's first.
    adamw
        Options for AdamW alone, such as ``{"betas": (0.9, 0.95)}``. A group's own come before these.
    **options
        Each goes to the rules that have it. Dicts by key, as `lr_mult`, go by names and not by positions.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> params = {"embedding": np.ones((9, 4)), "hidden": np.ones((4, 4)), "bias": np.ones(4)}
    >>> opt = og.MuonAdamW(params, adamw={"betas": (0.9, 0.95)}, clip_norm=1.0)
    >>> [list(each.state) for each in opt.optimizers]
    [['hidden'], ['embedding', 'bias']]
    """

    def __init__(
        self, params: Params, lr: float | Any | Schedule = 0.001, weight_decay: float | Schedule = 0.1,
        adamw: Mapping[str, Any] | None = None, *, grads: Grads | None = None, momentum: float | Schedule = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] | Literal['jordan', 'you', 'polar_express'] | Schedule = (3.4445, -4.775, 2.0315),
        ns_steps: float | Schedule = 5.0, eps: float | Schedule = ...,
        adjust_lr_fn: Literal['original', 'match_rms_adamw', 'spectral_unclamped'] | None = 'match_rms_adamw',
        ns_dtype: Literal['float16', 'bfloat16', 'float32', 'float64'] | None = None,
        convention: Literal['torch', 'caffe2', 'singa', 'nntrainer', 'tensorflow', 'keras', 'optax'] | None = None,
        clip_norm: float | Schedule | None = None, clip_scope: Literal['global', 'array'] = 'global',
        clip_value: float | Schedule | None = None, bounds: tuple[Any, Any] | Schedule | None = None,
        ema_decay: float | Schedule | None = None, lr_mult: float | Any | Schedule = 1.0,
        decoupled_weight_decay: bool = True, cautious_weight_decay: bool = False, maximize: bool = False,
        zero_grad: bool = False, rounding: Literal['compensated', 'stochastic', 'nearest'] = 'compensated',
        state_dtype: Literal['float32', 'bfloat16', 'int8'] | dtype[Any] | type | None = None,
        complex_mode: Literal['pairs', 'modulus'] = 'pairs', seed: int = 0, flatten: bool | None = None,
        split: int | Sequence[int] | None = None, grad_scale: float | Any | LossScaler | Schedule | None = None,
        skip_nonfinite: bool = False, backend: Literal['cuda', 'native', 'numpy'] | None = None,
        betas: tuple[float | Schedule, float | Schedule] | Schedule = (0.9, 0.999), amsgrad: bool = False,
        eps_hat: bool = False, bias_correction: bool = True,
    ) -> None: ...

    def add_param_group(
        self, group: Mapping[str, Any], *, grads: Grads | None = None,
    ) -> None:
        """Add parameters, as `Optimizer.add_param_group` does. They are routed like the constructor's."""
