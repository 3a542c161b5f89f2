// RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013).
template <class T, bool kMomentum, bool kCentered>
struct RMSprop {
  T lr_inside, lr_outside, rho, one_minus_rho, eps_inside, eps_outside, momentum;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr_inside = options.lr_in_momentum ? tick.lr : 1;
    lr_outside = options.lr_in_momentum ? 1 : tick.lr;
    rho = options.rho;
    one_minus_rho = 1 - options.rho;
    eps_inside = options.eps_in_sqrt ? options.eps : 0;
    eps_outside = options.eps_in_sqrt ? 0 : options.eps;
    momentum = options.momentum;
  }

  template <class G>  // T, or Complex<T>
  INLINE G operator()(G grad, T& square_avg, G& momentum_buffer, G& grad_avg) const {
    square_avg = add_square(rho * square_avg, one_minus_rho, grad);
    T variance = square_avg;
    if (kCentered) {
      grad_avg = fma(one_minus_rho, grad, rho * grad_avg);
      // Rounding can take the difference below zero when the gradient is steady.
      variance = maximum(add_square(square_avg, T(-1), grad_avg), T(0));
    }
    G direction = lr_inside * (grad / (sqrt(variance + eps_inside) + eps_outside));
    if (kMomentum) direction = momentum_buffer = fma(momentum, momentum_buffer, direction);
    return lr_outside * direction;
  }
};
