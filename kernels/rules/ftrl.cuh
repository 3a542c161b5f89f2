// FTRL-Proximal (McMahan et al., 2013). It returns the new weight, so that zeros are exact.
template <class T, bool kRoot, bool kRetroactive>  // whether lr_power is -0.5, and retroactive_lr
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

  INLINE T within_l1(T x) const {
    const T lifted = x < -l1 ? -l1 : x;
    return lifted > l1 ? l1 : lifted;
  }

  INLINE T operator()(T grad, T weight, T& accumulator, T& linear) const {
    const T taken = moves * grad, before = raised(accumulator);
    accumulator = fma(taken, taken, accumulator);
    const T after = raised(accumulator), stiffness = fma(after, per_lr, offset);
    if (kRetroactive) {
      linear += fma(fma(before - after, per_lr, shrinkage), weight, taken);
      return moves ? (within_l1(linear) - linear) / stiffness : weight;
    }
    // The paper's z, plus the last step's stiffness times the weight, follows from the weight alone unless that is 0.
    const T penalty = either(weight == 0, within_l1(linear), with_sign_of(-weight, l1));
    const T pull = fma(shrinkage, weight, taken), next = fma(-stiffness, weight, penalty + pull);
    linear = either(moves != 0, next, linear);
    const T moved = weight + (within_l1(next) - penalty - pull) / stiffness;
    return either(moves != 0, either(abs(next) < l1, T(0), moved), weight);
  }
};
