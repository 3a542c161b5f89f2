// Adamax (Kingma and Ba, 2015, section 7.1).
template <class T>
struct Adamax {
  T step_size, beta1, one_minus_beta1, beta2, eps;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    step_size = tick.lr / one_minus_power(options.betas[0], tick.step);
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    eps = options.eps;
  }

  INLINE T operator()(T grad, T& exp_avg, T& exp_inf) const {
    exp_avg = fma(one_minus_beta1, grad, beta1 * exp_avg);
    exp_inf = maximum(beta2 * exp_inf, abs(grad) + eps);
    return step_size * (exp_avg / exp_inf);
  }
};
