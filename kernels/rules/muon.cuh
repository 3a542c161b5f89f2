// Muon (Jordan et al., 2024). operator() gives the momentum at norm 1, which optim_gpu/rules/muon.py orthogonalises.
template <class T>
struct Muon {
  double eps;
  T momentum, one_minus_momentum, scale, rate;
  T nesterov;  // a flag, which GCC would not vectorise as bool

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const bool match_rms_adamw = options.adjust_lr_fn == 2, unclamped = options.adjust_lr_fn == 3;
    const double aspect = maximum(unclamped ? 0.0 : 1.0, tick.rows / tick.columns);
    const double longer = maximum(tick.rows, tick.columns);
    eps = options.eps;
    momentum = options.momentum;
    one_minus_momentum = 1 - options.momentum;
    scale = 1;
    rate = tick.lr * (match_rms_adamw ? 0.2 * sqrt(longer) : sqrt(aspect));
    nesterov = options.nesterov;
  }

  INLINE T direction(T grad, T& momentum_buffer) const {
    momentum_buffer = fma(one_minus_momentum, grad, momentum * momentum_buffer);
    return nesterov ? fma(one_minus_momentum, grad, momentum * momentum_buffer) : momentum_buffer;
  }

  INLINE Terms<T, 1> terms(T grad, T momentum_buffer) const { return {direction(grad, momentum_buffer)}; }

  INLINE void adapt(double norm) { scale = 1 / maximum(norm, maximum(eps, kLeastNormal<T>)); }

  INLINE T operator()(T grad, T& momentum_buffer) const { return scale * direction(grad, momentum_buffer); }

  INLINE T finish(T orthogonal) const { return rate * orthogonal; }
};
