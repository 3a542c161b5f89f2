// Moves the bytes of a step and computes nothing: reads each gradient, and reads and writes its targets.
// It follows kernels/host/threads.cuh, which ceiling.py puts before it.

// A row of `parts` holds a length, a gradient's address, and those of kTargets arrays.
template <int kTargets>
void touch(const og::int64* parts, og::int64 count, int threads, int zero) {
  og::in_parallel(threads, count, false, [=](og::int64 begin, og::int64 end) {
    for (const og::int64* row = parts + begin * (2 + kTargets); begin++ < end; row += 2 + kTargets) {
      int* arrays[1 + kTargets];
      for (int k = 0; k <= kTargets; ++k) arrays[k] = reinterpret_cast<int*>(row[1 + k]);
      for (og::int64 i = 0, length = row[0]; i < length; ++i) {
        const int nothing = arrays[0][i] & zero;
        for (int k = 1; k <= kTargets; ++k) arrays[k][i] ^= nothing;
      }
    }
  });
}

extern "C" void ceiling(const og::int64* parts, int count, int targets, int threads, int zero) {
  (targets == 2 ? touch<2> : touch<3>)(parts, count, threads, zero);
}
