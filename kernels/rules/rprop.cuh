// Rprop (Riedmiller and Braun, 1993).
template <class T>
struct Rprop {
  T lr, shrink, grow, least, most;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    lr = tick.lr;
    shrink = options.etas[0];
    grow = options.etas[1];
    least = maximum(options.step_sizes[0], kLeastNormal<T>);  // A step size of 0 stands for one that has not begun.
    most = options.step_sizes[1];
  }

  INLINE T operator()(T grad, T& prev, T& step_size) const {
    const T lift = 1 / sqrt(T(kLeastNormal<T>));  // so that the product of two small gradients is not 0
    const T agreement = (lift * grad) * (lift * prev), size = step_size == 0 ? lr : step_size;
    const T grown = agreement > 0 ? grow : 1, next = size * (agreement < 0 ? shrink : grown);
    const T raised = next > least ? next : least;
    step_size = either(size == 0, T(0), raised < most ? raised : most);
    prev = agreement < 0 ? 0 : grad;
    return abs(prev) > 0 ? with_sign_of(prev, step_size) : prev;
  }
};
