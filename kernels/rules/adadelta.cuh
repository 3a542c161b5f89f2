// Adadelta (Zeiler, 2012). The learning rate scales the step but stays out of acc_delta.
template <class T>
struct Adadelta {
  T lr, rho, one_minus_rho, eps;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr;
    rho = options.rho;
    one_minus_rho = 1 - options.rho;
    eps = options.eps;
  }

  INLINE T operator()(T grad, T& square_avg, T& acc_delta) const {
    square_avg = fma(one_minus_rho * grad, grad, rho * square_avg);
    // One root of the ratio would be cheaper, but the ratio underflows for large gradients.
    const T delta = grad * (sqrt(acc_delta + eps) / sqrt(square_avg + eps));
    acc_delta = fma(one_minus_rho * delta, delta, rho * acc_delta);
    return lr * delta;
  }
};
