// Complex numbers, as the rules take them under complex_mode="modulus". Their second moments are then real.
#pragma once
#include "arithmetic.cuh"

namespace og {

template <class T>
struct Complex {
  T re, im;

  friend INLINE Complex operator*(T a, Complex z) { return {a * z.re, a * z.im}; }
  friend INLINE Complex operator*(Complex z, T a) { return {z.re * a, z.im * a}; }
  friend INLINE Complex operator/(Complex z, T a) { return {z.re / a, z.im / a}; }
  friend INLINE Complex operator-(Complex z, Complex w) { return {z.re - w.re, z.im - w.im}; }
  friend INLINE Complex either(bool first, Complex z, Complex w) {
    return {og::either(first, z.re, w.re), og::either(first, z.im, w.im)};
  }
  friend INLINE Complex fma(T a, Complex z, Complex w) { return {fma(a, z.re, w.re), fma(a, z.im, w.im)}; }
};

// sum + weight·|x|², in an order that overflows later than that of |x|² would.
template <class T>
INLINE T add_square(T sum, T weight, T x) { return fma(weight * x, x, sum); }
template <class T>
INLINE T add_square(T sum, T weight, Complex<T> z) { return add_square(add_square(sum, weight, z.re), weight, z.im); }

// sum + |x|².
template <class T>
INLINE T add_square(T sum, T x) { return fma(x, x, sum); }
template <class T>
INLINE T add_square(T sum, Complex<T> z) { return add_square(add_square(sum, z.re), z.im); }

// Complex numbers count as vectors.
template <class T>
INLINE T dot(T a, T b) { return a * b; }
template <class T>
INLINE T dot(Complex<T> z, Complex<T> w) { return fma(z.re, w.re, z.im * w.im); }

// |x|, also where its square would overflow or underflow.
template <class T>
INLINE T magnitude(T x) { return abs(x); }
template <class T>
INLINE T magnitude(Complex<T> z) {
  const T most = maximum(abs(z.re), abs(z.im)), ratio = minimum(abs(z.re), abs(z.im)) / most;
  return either((most > 0) & (ratio <= 1), most * sqrt(fma(ratio, ratio, T(1))), most);
}

// Brings |re + i·im| between the limits, and keeps the phase. That of zero counts as 0.
template <class T>
INLINE void clamp_modulus(T& re, T& im, T low, T high) {
  const T most = maximum(abs(re), abs(im)), modulus = magnitude(Complex<T>{re, im});
  const T wanted = clamp(modulus, low, high), scale = wanted / modulus;
  const bool moves = modulus < low || modulus > high;
  re = !moves ? re : most == 0 ? wanted : re * scale;
  im = !moves || most == 0 ? im : im * scale;
}

}  // namespace og
