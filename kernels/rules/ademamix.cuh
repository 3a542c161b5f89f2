// AdEMAMix (Pagliardini et al., 2024).
template <class T>
struct AdEMAMix {
  T fast_size, slow_size, beta1, one_minus_beta1, beta2, one_minus_beta2, one_minus_beta3, eps;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const double root_c2 = sqrt(one_minus_power(options.betas[1], tick.step));
    const double alpha = options.alpha * (tick.step < options.t_alpha ? tick.step / options.t_alpha : 1);
    fast_size = tick.lr * root_c2 / one_minus_power(options.betas[0], tick.step);
    slow_size = tick.lr * root_c2 * alpha;
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
    one_minus_beta3 = 1 - options.betas[2];
    if (tick.step < options.t_beta3) {  // The half-life grows linearly, from that of beta1.
      const double part = tick.step / options.t_beta3;
      const double memory = -(1 - part) / log(options.betas[0]) - part / log(options.betas[2]);
      one_minus_beta3 = memory > 0 ? -expm1(-1 / memory) : 1;
    }
    eps = options.eps * root_c2;
  }

  // beta3 is so near 1 that as floats, it and 1 - beta3 would not add up to 1.
  INLINE T operator()(T grad, T& exp_avg, T& exp_avg_sq, T& exp_avg_slow) const {
    exp_avg = fma(one_minus_beta1, grad, beta1 * exp_avg);
    exp_avg_sq = fma(one_minus_beta2 * grad, grad, beta2 * exp_avg_sq);
    exp_avg_slow = fma(one_minus_beta3, grad - exp_avg_slow, exp_avg_slow);
    return fma(fast_size, exp_avg, slow_size * exp_avg_slow) / (sqrt(exp_avg_sq) + eps);
  }
};
