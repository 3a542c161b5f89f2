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

  template <class G>  // T, or Complex<T>
  INLINE G operator()(G grad, T& square_avg, T& acc_delta) const {
    square_avg = add_square(rho * square_avg, one_minus_rho, grad);
    // One root of the ratio would be cheaper, but the ratio underflows for large gradients.
    const G delta = grad * (sqrt(acc_delta + eps) / sqrt(square_avg + eps));
    acc_delta = add_square(rho * acc_delta, one_minus_rho, delta);
    return lr * delta;
  }
};
