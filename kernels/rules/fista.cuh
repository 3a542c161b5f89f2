// FISTA (Beck and Teboulle, 2009), with adaptive restart (O'Donoghue and Candès, 2015). The weights are the
// extrapolated point z, and x is the solution.
template <class T>
struct FISTA {
  T lr, per_lr, momentum;
  T counts;  // 0 for an array whose learning rate is 0, which has no say in the restart or the residual

  static INLINE double after(double t) { return (1 + sqrt(1 + 4 * t * t)) / 2; }

  template <class Options, class... Others>
  INLINE void prepare(const Options&, Tick tick, double t, Others...) {
    lr = tick.lr;
    counts = tick.lr != 0;
    per_lr = tick.lr == 0 ? 0 : 1 / tick.lr;
    momentum = tick.lr == 0 ? 0 : (t - 1) / after(t);
  }

  template <class G>
  struct Proximal {
    G point;
    G gradient;  // (z - point) / lr, without the cancellation that would make it 0 where lr·g is below z's last bit
  };

  INLINE Proximal<T> proximal(T v, T grad, T z, Penalty<T> p) const {
    const T shrunk = v - limited(v, -lr * p.l1, lr * p.l1);
    const T unbounded = limited(z * per_lr, grad - p.l1, grad + p.l1);
    return {limited(shrunk, p.low, p.high), limited(unbounded, (z - p.high) * per_lr, (z - p.low) * per_lr)};
  }

  // The modulus takes a real step from |v|, without a gradient. The phase stays, and that of zero counts as 0.
  INLINE Proximal<Complex<T>> proximal(Complex<T> v, Complex<T> grad, Complex<T> z, Penalty<T> p) const {
    const T size = magnitude(v);
    const Proximal<T> radial = proximal(size, 0, size, p);
    const Complex<T> phase = either(size == 0, Complex<T>{1, 0}, v / size);
    const Complex<T> point = either(radial.point == size, v, fma(radial.point, phase, Complex<T>{}));
    return {point, either(radial.point == 0, z * per_lr, fma(radial.gradient, phase, grad))};
  }

  // As clamp(), in a form of which a CPU's compiler makes no branches.
  static INLINE T limited(T x, T low, T high) {
    const T lifted = x < low ? low : x;
    return lifted > high ? high : lifted;
  }

  // At least the magnitude, without a root.
  static INLINE T extent(T x) { return abs(x); }
  static INLINE T extent(Complex<T> z) { return abs(z.re) + abs(z.im); }

  template <class G>  // T, or Complex<T>
  INLINE G operator()(G grad, G z, Penalty<T> penalty, Tally<T, 5>& tally, G& x) const {
    const G v = fma(-lr, grad, z);
    const Proximal<G> next = proximal(v, grad, z, penalty);
    const G change = next.point - x, ahead = fma(momentum, change, next.point);
    const bool is_finite = dot(v - v, ahead - ahead) == 0;
    const T uphill = dot(z - next.point, change), moved = extent(change) + extent(z - next.point);
    const T residual = either(is_finite, magnitude(next.gradient), infinity<T>());
    tally = {counts * uphill, counts * residual, counts * (extent(grad) + penalty.l1), moved, counts};
    x = either(is_finite, next.point, x);
    return either(is_finite, ahead, x);
  }

  template <class Options>
  static INLINE void adapt(const Options& options, double uphill, double largest, double steepest, double moved,
                           double counts, double& t, double& k, double& residual, double& first_residual,
                           double& least_residual, double& least_k, double& converged, double& done) {
    if (!counts) return;
    t = options.restart && uphill > 0 ? 1 : after(t);
    k += 1;
    residual = largest;
    const bool is_finite = residual - residual == 0;
    // Only a start outside the bounds exceeds `steepest`, by a jump that says nothing of the gradients' size.
    if (is_finite && first_residual == 0) first_residual = minimum(residual, steepest);
    if (residual < least_residual) least_residual = residual, least_k = k;
    converged = residual <= options.tol * first_residual && (first_residual > 0 || steepest > 0);
    done = converged || !is_finite || !moved || k > 2 * least_k + 1000;
  }
};
