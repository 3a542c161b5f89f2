// RAdam (Liu et al., 2020). It is SGD with momentum until the second moment rests on enough steps.
template <class T>
struct RAdam {
  T step_size, beta1, one_minus_beta1, beta2, one_minus_beta2, eps;
  T rectified;  // a flag, which GCC would not vectorise as bool

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const double c2 = one_minus_power(options.betas[1], tick.step);
    const double most = 2 / (1 - options.betas[1]) - 1, r = most - 2 * tick.step * (1 - c2) / c2;
    rectified = r > 5;
    const double factor = r > 5 ? sqrt(c2 * (r - 4) * (r - 2) * most / ((most - 4) * (most - 2) * r)) : 1;
    step_size = tick.lr * factor / one_minus_power(options.betas[0], tick.step);
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
    eps = options.eps;
  }

  INLINE T operator()(T grad, T& exp_avg, T& exp_avg_sq) const {
    exp_avg = fma(one_minus_beta1, grad, beta1 * exp_avg);
    exp_avg_sq = fma(one_minus_beta2 * grad, grad, beta2 * exp_avg_sq);
    return step_size * (rectified ? exp_avg / (sqrt(exp_avg_sq) + eps) : exp_avg);
  }
};
