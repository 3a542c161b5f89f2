// Adagrad with one accumulator for each row, as in FBGEMM (Mudigere et al., 2022).
template <class T>
struct RowwiseAdagrad {
  T lr, eps_inside, eps_outside;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr / (1 + (tick.step - 1) * options.lr_decay);
    eps_inside = options.eps_in_sqrt ? options.eps : 0;
    eps_outside = options.eps_in_sqrt ? 0 : options.eps;
  }

  INLINE T margin_term(T grad) const { return grad * grad; }

  INLINE void update_row(T mean, T& sum) const { sum += mean; }

  // The quotient is the same all along a row.
  INLINE T operator()(T grad, T sum) const { return lr / (sqrt(sum + eps_inside) + eps_outside) * grad; }
};
