// Averaged SGD (Polyak and Juditsky, 1992), with the learning rates of Bottou (2012).
template <class T>
struct ASGD {
  T rate, lambd, take;

  // As in torch, each step works out the rate and the average's weight for the next.
  template <class Options>
  INLINE void prepare(const Options& options, Tick tick, double& eta, double& mu) {
    rate = tick.step == 1 ? tick.lr : eta;
    take = tick.step == 1 ? 1 : mu;
    lambd = options.lambd;
    eta = tick.lr / power(1 + options.lambd * tick.lr * tick.step, options.alpha);
    mu = 1 / maximum(1.0, tick.step - options.t0);
  }

  INLINE T operator()(T grad, T weight, T&) const { return rate * (lambd != 0 ? fma(lambd, weight, grad) : grad); }

  INLINE void follow(T weight, T& ax) const { ax = take == 1 ? weight : fma(take, weight - ax, ax); }
};
