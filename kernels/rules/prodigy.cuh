// Prodigy (Mishchenko and Defazio, 2024). d is its estimate of the distance to a solution.
template <class T, bool kCautious>
struct Prodigy {
  T l2, distance, gain, beta1, one_minus_beta1, beta2, one_minus_beta2, beta3, s_gain;
  T counts;  // 0 for an array whose learning rate is 0, which keeps its state and has no say in d
  T rate, decay, eps;

  template <class Options>
  static INLINE double beta3_of(const Options& options) {
    return options.beta3 == options.beta3 ? options.beta3 : sqrt(options.betas[1]);
  }

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick, double d, double, double, double k) {
    const double c1 = one_minus_power(options.betas[0], k + 1), c2 = one_minus_power(options.betas[1], k + 1);
    const double lr = d * tick.lr * (options.bias_correction ? sqrt(c2) / c1 : 1);
    const bool moves = tick.lr != 0;
    l2 = options.decoupled_weight_decay ? 0 : options.weight_decay;
    distance = d;
    gain = d / options.d0 * lr;
    beta1 = moves ? options.betas[0] : 1;
    one_minus_beta1 = moves ? 1 - options.betas[0] : 0;
    beta2 = moves ? options.betas[1] : 1;
    one_minus_beta2 = moves ? 1 - options.betas[1] : 0;
    beta3 = moves ? beta3_of(options) : 1;
    s_gain = moves ? d / options.d0 * (options.safeguard_warmup ? d : lr) : 0;
    counts = moves;
    rate = lr;
    decay = options.decoupled_weight_decay ? lr * options.weight_decay : 0;
    eps = options.eps;
  }

  INLINE Terms<T, 2> terms(T grad, T weight, T s, T p0) const {
    grad = fma(l2, weight, grad);
    return {gain * grad * (p0 - weight), counts * abs(fma(s_gain, grad, beta3 * s))};
  }

  template <class Options>
  INLINE void adapt(const Options& options, double progress, double s_norm, double& d, double& d_max,
                    double& d_numerator, double& k) {
    if (s_norm == 0) {
      rate = decay = 0;
    } else {
      d_numerator = beta3_of(options) * d_numerator + progress;
      const double estimate = options.d_coef * d_numerator / s_norm;
      if (d == options.d0) d = maximum(d, estimate);
      d_max = maximum(d_max, estimate);
      d = minimum(d_max, d * options.growth_rate);
      k += 1;
    }
    eps = eps * d;
  }

  INLINE T operator()(T grad, T weight, T& exp_avg, T& exp_avg_sq, T& s) const {
    grad = fma(l2, weight, grad);
    const T scaled = distance * grad;
    exp_avg = fma(one_minus_beta1, scaled, beta1 * exp_avg);
    exp_avg_sq = fma(one_minus_beta2 * scaled, scaled, beta2 * exp_avg_sq);
    s = fma(s_gain, grad, beta3 * s);
    const T step = rate * (exp_avg / (sqrt(exp_avg_sq) + eps));
    return either(kCautious && are_opposed(step, weight), step, fma(decay, weight, step));
  }
};
