// LARS (You et al., 2017).
template <class T>
struct LARS {
  double lr, trust, eps;
  T lift, rate, momentum;
  T nesterov;  // a flag, which GCC would not vectorise as bool
  bool trust_ratio;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr;
    trust = options.trust_coefficient;
    eps = options.eps;
    lift = rate = 1;
    momentum = options.momentum;
    nesterov = options.nesterov;
    trust_ratio = options.trust_ratio;
  }

  INLINE Terms<T, 2> terms(T grad, T weight) const { return {weight, grad}; }

  INLINE void adapt(double weights_norm, double grad_norm) {
    const bool plain = !trust_ratio || weights_norm == 0 || grad_norm == 0;
    // A tiny gradient can take a rate that T cannot hold.
    lift = !plain && grad_norm + eps < 1e-15 ? 1 / sqrt(grad_norm + eps) : 1;
    rate = plain ? lr : lr * trust * weights_norm / ((grad_norm + eps) * lift);
  }

  INLINE T operator()(T grad, T& momentum_buffer) const {
    const T scaled = grad * lift * rate;
    momentum_buffer = fma(momentum, momentum_buffer, scaled);
    return nesterov ? fma(momentum, momentum_buffer, scaled) : momentum_buffer;
  }
};
