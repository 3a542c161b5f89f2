// Stochastic gradient descent, with momentum (Polyak, 1964; Sutskever et al., 2013).
template <class T, bool kMomentum>
struct SGD {
  T lr_inside, lr_outside, momentum, gain;
  T first, nesterov;  // flags, which GCC would not vectorise as bool

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr_inside = options.lr_in_momentum ? tick.lr : 1;
    lr_outside = options.lr_in_momentum ? 1 : tick.lr;
    momentum = options.momentum;
    gain = 1 - options.dampening;
    first = tick.first;
    nesterov = options.nesterov;
  }

  INLINE T operator()(T grad, T& momentum_buffer) const {
    T direction = lr_inside * grad;
    if (kMomentum) {
      momentum_buffer = first ? direction : fma(momentum, momentum_buffer, gain * direction);
      direction = nesterov ? fma(momentum, momentum_buffer, direction) : momentum_buffer;
    }
    return lr_outside * direction;
  }
};
