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
    const T agreement = sign(grad) * prev, size = step_size == 0 ? lr : step_size;
    step_size = clamp(size * (agreement > 0 ? grow : agreement < 0 ? shrink : T(1)), least, most);
    prev = agreement < 0 ? 0 : grad;
    return step_size * sign(prev);
  }
};
