// Lion (Chen et al., 2023).
template <class T>
struct Lion {
  T lr, beta1, one_minus_beta1, beta2, one_minus_beta2;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr;
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
  }

  INLINE T operator()(T grad, T& exp_avg) const {
    // Not fused, so that terms which cancel have the sign 0 on every backend.
    const T direction = sign(one_minus_beta1 * grad + beta1 * exp_avg);
    exp_avg = fma(one_minus_beta2, grad, beta2 * exp_avg);
    return lr * direction;
  }
};
