// Adafactor (Shazeer and Stern, 2018), in torch's form. A vector is one row, with `variance` as its columns' state.
template <class T>
struct Adafactor {
  double lr, least_scale, limit, root_size;
  bool relative;
  T keep, take, eps, least_variance, rate;
  T factored;  // a flag, which GCC would not vectorise as bool

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const double eps1 = options.eps[0] == options.eps[0] ? options.eps[0] : kEpsilon<T>;
    const double share = power(tick.step, options.beta2_decay);
    relative = options.relative_step;
    lr = relative ? minimum(tick.lr, 1 / sqrt(tick.step)) : tick.lr;
    least_scale = options.eps[1];
    limit = options.d;
    root_size = sqrt(tick.size);
    keep = 1 - share;
    take = share;
    eps = maximum(eps1, kLeastNormal<T>);
    least_variance = maximum(eps1 * eps1, kLeastNormal<T>);
    rate = 1;
    factored = tick.ndim > 1;
  }

  INLINE T margin_term(T grad) const { return grad * grad; }

  INLINE void update_row(T mean, T& row_var) const { row_var = fma(take, mean, keep * row_var); }

  INLINE void update_column(T mean, T& col_var, T& variance) const {
    col_var = fma(take, mean, keep * col_var);
    variance = fma(take, mean, keep * variance);
  }

  // A parameter has either `col_var` or `variance`, and the other is 0.
  INLINE T direction(T grad, T row_var, T col_var, T variance, T row_mean) const {
    const T share = row_var / maximum(row_mean, eps);
    return grad / sqrt(maximum((factored ? share : T(1)) * (col_var + variance), least_variance));
  }

  INLINE Terms<T, 2> terms(T grad, T weight, T row_var, T col_var, T variance, T row_mean) const {
    return {weight, direction(grad, row_var, col_var, variance, row_mean)};
  }

  INLINE void adapt(double weights_norm, double direction_norm) {
    const double scale = relative ? maximum(least_scale, weights_norm / root_size) : 1;
    rate = lr * scale / maximum(direction_norm / (root_size * limit), 1.0);
  }

  INLINE T operator()(T grad, T row_var, T col_var, T variance, T row_mean) const {
    return rate * direction(grad, row_var, col_var, variance, row_mean);
  }
};
