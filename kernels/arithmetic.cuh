// What every formula is written with. Compiles as CUDA and as host C++17, with no standard header.
//
// Kernels are built with contraction off, so a multiply and an add are fused only where the source
// says fma(). An element therefore gets the same bits from every loop that can reach it.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED
#define OG_INLINED
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")  // Unrolled first, a short loop would not be vectorised.
#define OG_INLINED __attribute__((always_inline))  // for lambdas: a loop vectorises only if its calls are inlined
#endif

namespace og {

using int64 = long long;

#ifndef __CUDACC__
#if defined(__x86_64__) && !defined(__FMA__)  // An emulated fma would be slower than NumPy.
INLINE float fma(float a, float b, float c) { return a * b + c; }
INLINE double fma(double a, double b, double c) { return a * b + c; }
#else
INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#endif
INLINE float abs(float x) { return __builtin_fabsf(x); }
INLINE double abs(double x) { return __builtin_fabs(x); }
INLINE void memcpy(void* to, const void* from, unsigned long size) { __builtin_memcpy(to, from, size); }
INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
INLINE double sqrt(double x) { return __builtin_sqrt(x); }
INLINE float log(float x) { return __builtin_logf(x); }
INLINE float expm1(float x) { return __builtin_expm1f(x); }
INLINE double log(double x) { return __builtin_log(x); }
INLINE double expm1(double x) { return __builtin_expm1(x); }
#endif

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#else
constexpr int kVectorBytes = 32;
#endif

template <class A, class B>
constexpr bool kIs = false;
template <class A>
constexpr bool kIs<A, A> = true;

template <class Stored>
INLINE Stored read_unaligned(const void* address) {
  Stored stored;
  memcpy(&stored, address, sizeof stored);
  return stored;
}

template <class Stored>
INLINE void write_unaligned(void* address, Stored stored) {
  memcpy(address, &stored, sizeof stored);
}

// A cast would flush a subnormal to zero on the GPU, where CuPy compiles with -ftz.
INLINE double widen(float x) {
#ifdef __CUDACC__
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
#else
  return x;
#endif
}

// Unlike fmax and fmin, these keep a NaN on either side.
template <class T>
INLINE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
INLINE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

// -1, 0 or 1, and NaN for NaN.
template <class T>
INLINE T sign(T x) {
  return x > 0 ? 1 : x < 0 ? -1 : x;
}

// This keeps a NaN too.
template <class T>
INLINE T clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// condition ? a : b. A CPU's compiler may make a branch of that, and then leaves the loop without vectors.
template <class Bits, class T>
INLINE T either_by_bits(bool condition, T a, T b) {
#ifdef __CUDACC__
  return condition ? a : b;
#else
  const Bits mask = -Bits(condition), bits = (read_unaligned<Bits>(&a) & mask) | (read_unaligned<Bits>(&b) & ~mask);
  return read_unaligned<T>(&bits);
#endif
}
INLINE float either(bool condition, float a, float b) { return either_by_bits<int>(condition, a, b); }
INLINE double either(bool condition, double a, double b) { return either_by_bits<int64>(condition, a, b); }

// Whether a·b < 0, even if that product would underflow.
template <class T>
INLINE bool are_opposed(T a, T b) {
  return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0));
}

// 1 - base^exponent, without the cancellation that costs hundreds of ulps when base is near 1.
INLINE double one_minus_power(double base, double exponent) { return -expm1(exponent * log(base)); }

// C's copysign and pow. The second is a call, which on a CPU keeps a loop from being vectorised.
#ifdef __CUDACC__
INLINE float with_sign_of(float sign, float size) { return copysignf(size, sign); }
INLINE double with_sign_of(double sign, double size) { return copysign(size, sign); }
INLINE float power(float base, float exponent) { return powf(base, exponent); }
INLINE double power(double base, double exponent) { return pow(base, exponent); }
#else
INLINE float with_sign_of(float sign, float size) { return __builtin_copysignf(size, sign); }
INLINE double with_sign_of(double sign, double size) { return __builtin_copysign(size, sign); }
INLINE float power(float base, float exponent) { return __builtin_powf(base, exponent); }
INLINE double power(double base, double exponent) { return __builtin_pow(base, exponent); }
#endif

// The distance from 1 to the next number, and the least number that is not subnormal.
template <class T>
constexpr double kEpsilon = sizeof(T) == 4 ? 0x1p-23 : 0x1p-52;
template <class T>
constexpr double kLeastNormal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;

template <class T>
INLINE T infinity() {
#ifdef __CUDACC__
  return __int_as_float(0x7f800000);
#else
  return __builtin_inf();
#endif
}

// What one element adds to each of a rule's sums.
template <class T, int N>
struct Terms {
  T term[N];
};

// Where one array stands in its run.
struct Tick {
  double lr;           // lr_mult included
  double step;         // counted from 1
  bool first;          // no step has used the rule's state yet
  bool first_average;  // nor the weights' average
  double factor;       // unscales and clips the gradient
  // These are set for a rule that takes its parameters as matrices.
  double ndim, size, rows, columns;
};

}  // namespace og
