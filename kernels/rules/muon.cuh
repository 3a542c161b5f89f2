// Muon (Jordan et al., 2024). operator() gives the momentum at norm 1, which its transform orthogonalises.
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

// NorMuon (Li et al., 2025) divides each orthogonalised row by its running root mean square, and keeps the matrix's norm.
template <class T>
struct NorMuon : Muon<T> {
  T beta2, one_minus_beta2;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    Muon<T>::prepare(options, tick);
    beta2 = options.beta2;
    one_minus_beta2 = 1 - options.beta2;
  }

  INLINE T margin_term(T orthogonal) const { return orthogonal * orthogonal; }

  INLINE void update_row(T mean, T& second_momentum_buffer) const {
    second_momentum_buffer = fma(one_minus_beta2, mean, beta2 * second_momentum_buffer);
  }

  // The quotient is the same all along a row.
  static INLINE T normalised(T orthogonal, T second_momentum_buffer) {
    return 1 / (sqrt(second_momentum_buffer) + T(1e-10)) * orthogonal;
  }

  INLINE Terms<T, 2> result_terms(T orthogonal, T second_momentum_buffer) const {
    const T step = normalised(orthogonal, second_momentum_buffer);
    return {orthogonal * orthogonal, step * step};
  }

  INLINE void adapt_result(double squares, double normalised_squares) {
    if (normalised_squares != 0) this->rate *= sqrt(squares / normalised_squares);
  }

  INLINE T finish(T orthogonal, T second_momentum_buffer) const {
    return this->rate * normalised(orthogonal, second_momentum_buffer);
  }
};
