// FTRL-Proximal (McMahan et al., 2013). It returns the new weight, so that zeros are exact.
template <class T, bool kRoot>  // whether lr_power is -0.5
struct FTRL {
  T moves;  // 0 at a learning rate of 0, by which the formula would divide. Nothing changes then
  T per_lr, exponent, shrinkage, l1, offset;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const double inverse = tick.lr == 0 ? 0 : 1 / tick.lr;
    moves = tick.lr != 0;
    per_lr = inverse;
    exponent = -options.lr_power;
    shrinkage = 2 * options.l2_shrinkage * moves;
    l1 = options.l1;
    offset = maximum(options.beta * inverse + 2 * options.l2, kLeastNormal<T>);  // An empty accumulator gives no 0/0.
  }

  INLINE T raised(T sum) const { return kRoot ? sqrt(sum) : power(sum, exponent); }

  INLINE T operator()(T grad, T weight, T& accumulator, T& linear) const {
    const T taken = moves * grad, before = raised(accumulator);
    accumulator = fma(taken, taken, accumulator);
    const T after = raised(accumulator);
    linear += fma(fma(before - after, per_lr, shrinkage), weight, taken);
    const T lifted = linear < -l1 ? -l1 : linear, within = lifted > l1 ? l1 : lifted;
    return moves ? (within - linear) / fma(after, per_lr, offset) : weight;
  }
};
