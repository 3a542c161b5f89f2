// Adagrad (Duchi et al., 2011).
template <class T>
struct Adagrad {
  T lr, eps_inside, eps_outside;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr / (1 + (tick.step - 1) * options.lr_decay);
    eps_inside = options.eps_in_sqrt ? options.eps : 0;
    eps_outside = options.eps_in_sqrt ? 0 : options.eps;
  }

  template <class G>  // T, or Complex<T>
  INLINE G operator()(G grad, T& sum) const {
    sum = add_square(sum, grad);
    return lr * (grad / (sqrt(sum + eps_inside) + eps_outside));
  }
};
