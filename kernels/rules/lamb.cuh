// LAMB (You et al., 2020). The trial gives the direction at rate 1, and its norm sets the rate of the real step.
template <class T>
struct LAMB {
  T lr, lift, rate, correction, beta1, one_minus_beta1, beta2, one_minus_beta2, eps, weight_decay;
  bool trust_ratio;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const double root_c2 = sqrt(one_minus_power(options.betas[1], tick.step));
    lr = tick.lr;
    lift = rate = 1;
    correction = root_c2 / one_minus_power(options.betas[0], tick.step);
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
    eps = options.eps * root_c2;
    weight_decay = options.weight_decay;
    trust_ratio = options.trust_ratio;
  }

  INLINE void adapt(double weights_norm, double direction_norm) {
    if (!trust_ratio || weights_norm == 0 || direction_norm == 0) weights_norm = direction_norm = 1;
    // A direction that has all but decayed can take a rate that T cannot hold.
    lift = direction_norm < 1e-15 ? 1 / sqrt(direction_norm) : 1;
    rate = lr * weights_norm / (direction_norm * lift);
  }

  INLINE T operator()(T grad, T weight, T& exp_avg, T& exp_avg_sq) const {
    exp_avg = fma(one_minus_beta1, grad, beta1 * exp_avg);
    exp_avg_sq = fma(one_minus_beta2 * grad, grad, beta2 * exp_avg_sq);
    const T direction = correction * (exp_avg / (sqrt(exp_avg_sq) + eps));
    return (weight_decay != 0 ? fma(weight_decay, weight, direction) : direction) * lift * rate;
  }
};
