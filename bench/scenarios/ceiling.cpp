// Moves the bytes of a step and computes nothing: reads each gradient, and reads and writes its targets.
// It follows kernels/host/threads.cuh, which ceiling.py puts before it.

// A row of `parts` holds a length, a gradient's address, and those of kTargets arrays.
template <int kTargets, bool kWrite>
void touch(const og::int64* parts, og::int64 count, int threads, int zero) {
  og::in_parallel(threads, count, false, [=](og::int64 begin, og::int64 end) {
    for (const og::int64* row = parts + begin * (2 + kTargets); begin++ < end; row += 2 + kTargets) {
      int* arrays[1 + kTargets];
      for (int k = 0; k <= kTargets; ++k) arrays[k] = reinterpret_cast<int*>(row[1 + k]);
      int sum = 0;
      for (og::int64 i = 0, length = row[0]; i < length; ++i) {
        const int nothing = arrays[0][i] & zero;
        for (int k = 1; k <= kTargets; ++k)
          if (kWrite) arrays[k][i] ^= nothing;
          else sum += arrays[k][i] + nothing;
      }
      asm volatile("" : : "r"(sum));
    }
  });
}

extern "C" void ceiling(const og::int64* parts, int count, int targets, int trial, int threads, int zero) {
  if (trial) (targets == 2 ? touch<2, false> : touch<3, false>)(parts, count, threads, zero);
  (targets == 2 ? touch<2, true> : targets == 3 ? touch<3, true> : touch<4, true>)(parts, count, threads, zero);
}
