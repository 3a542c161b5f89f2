// Moves the bytes of an L-BFGS step and computes nothing: reads `count` vectors, and then reads them again and writes
// the first five. It follows kernels/host/threads.cuh, which speed.py puts before it.

typedef int Words __attribute__((vector_size(og::kVectorBytes)));

// Each vector has `length` Words, and is read `run` Words at a time.
extern "C" void bare(Words* vectors, int count, int length, int run, int threads, int zero) {
  for (int written = 0; written <= 5; written += 5)
    og::in_parallel(threads, length / run, false, [=](og::int64 begin, og::int64 end) {
      for (Words* at = vectors + begin * run; at < vectors + end * run; at += run) {
        Words sum = {};
        for (og::int64 k = count - 1; k >= 0; --k)
          for (int i = 0; i < run; ++i) sum |= at[k * length + i];
        for (og::int64 k = 0; k < written; ++k)
          for (int i = 0; i < run; ++i) at[k * length + i] = sum & zero;
        for (unsigned lane = 0; lane < sizeof sum / sizeof(int); ++lane) asm volatile("" : : "r"(sum[lane]));
      }
    });
}

extern "C" const int word_bytes = sizeof(Words);
