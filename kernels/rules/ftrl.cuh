// FTRL-Proximal (McMahan et al., 2013). It returns the new weight, so that zeros are exact.
template <class T, bool kRoot>  // whether lr_power is -0.5
struct FTRL {
  T per_lr, exponent, shrinkage, l1, offset;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    per_lr = tick.lr == 0 ? 0 : 1 / tick.lr;
    exponent = -options.lr_power;
    shrinkage = 2 * options.l2_shrinkage;
    l1 = options.l1;
    offset = (tick.lr == 0 ? 0 : options.beta / tick.lr) + 2 * options.l2;
  }

  INLINE T raised(T sum) const { return kRoot ? sqrt(sum) : power(sum, exponent); }

  INLINE T operator()(T grad, T weight, T& accumulator, T& linear) const {
    const T sum = fma(grad, grad, accumulator), after = raised(sum);
    const T z = linear + fma(shrinkage - (after - raised(accumulator)) * per_lr, weight, grad);
    const T excess = clamp(z, -l1, l1) - z, next = excess / fma(after, per_lr, offset);
    // The formula divides by the learning rate, so at 0 nothing changes.
    accumulator = per_lr == 0 ? accumulator : sum;
    linear = per_lr == 0 ? linear : z;
    return per_lr == 0 ? weight : excess == 0 ? 0 : next;
  }
};
