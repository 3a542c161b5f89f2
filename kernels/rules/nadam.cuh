// NAdam (Dozat, 2016), with the rising momentum of Sutskever et al. (2013).
template <class T>
struct NAdam {
  T grad_size, momentum_size, beta1, one_minus_beta1, beta2, one_minus_beta2, eps;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick, double& mu_product) {
    const double mu = options.betas[0] * (1 + one_minus_power(0.96, tick.step * options.momentum_decay)) / 2;
    const double next_mu = options.betas[0] * (1 + one_minus_power(0.96, (tick.step + 1) * options.momentum_decay)) / 2;
    const double root_c2 = sqrt(one_minus_power(options.betas[1], tick.step));
    mu_product *= mu;
    grad_size = tick.lr * root_c2 * (1 - mu) / (1 - mu_product);
    momentum_size = tick.lr * root_c2 * next_mu / (1 - mu_product * next_mu);
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
    eps = options.eps * root_c2;
  }

  INLINE T operator()(T grad, T& exp_avg, T& exp_avg_sq) const {
    exp_avg = fma(one_minus_beta1, grad, beta1 * exp_avg);
    exp_avg_sq = fma(one_minus_beta2 * grad, grad, beta2 * exp_avg_sq);
    return fma(grad_size, grad, momentum_size * exp_avg) / (sqrt(exp_avg_sq) + eps);
  }
};
