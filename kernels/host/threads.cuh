// Spreads work over threads, each in a known floating-point mode.
#pragma once
#include <pthread.h>

#include "../arithmetic.cuh"

namespace og {

// For its lifetime: round to nearest and trap nothing. Many CPUs take a hundred cycles for a subnormal,
// which every decaying moment becomes, so `flush` takes those for zero.
class FloatMode {
#if defined(__x86_64__)
  static constexpr int64 kUsual = 0x1f80, kFlush = 0x8040;
  static int64 get() { return __builtin_ia32_stmxcsr(); }
  static void set(int64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr int64 kUsual = 0, kFlush = 1 << 24;
  static int64 get() {
    int64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(int64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "the native backend needs x86-64 or 64-bit Arm"
#endif
  const int64 callers = get();

 public:
  explicit FloatMode(bool flush) { set(flush ? kUsual | kFlush : kUsual); }
  ~FloatMode() { set(callers); }
};

// Calls work(begin, end) until [0, count) is covered. Threads last for one call: a pool would not survive
// a fork, and would spin beside other work. They take `grab` at a time, so a slow one delays nobody.
template <class Work>
struct Team {
  Work work;
  int64 count, grab;
  bool flush;
  int64 next = 0, wanted = 0;

  // Each thread starts up to two more, and one that cannot be started leaves its share to the others.
  static void* run(void* self) {
    Team& team = *static_cast<Team*>(self);
    pthread_t children[2];
    int started = 0;
    while (started < 2 && __atomic_sub_fetch(&team.wanted, 1, __ATOMIC_RELAXED) > 0 &&
           pthread_create(&children[started], nullptr, run, self) == 0)
      ++started;
    const FloatMode mode(team.flush);
    for (int64 begin; (begin = __atomic_fetch_add(&team.next, team.grab, __ATOMIC_RELAXED)) < team.count;)
      team.work(begin, begin + team.grab < team.count ? begin + team.grab : team.count);
    while (started) pthread_join(children[--started], nullptr);
    return nullptr;
  }
};

template <class Work>
void in_parallel(int64 threads, int64 count, bool flush, Work work) {
  Team<Work> team = {work, count, threads > 1 ? 1 + count / (64 * threads) : count, flush, 0, threads};
  Team<Work>::run(&team);
}

}  // namespace og
