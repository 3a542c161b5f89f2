// Writes its arguments into a table. A CUDA graph keeps a launch's arguments, so this is an upload that can be
// captured without pinned memory, which may not be allocated during a capture.
#pragma once

struct Words {
  long long word[kWords];
};

extern "C" __global__ void og_write(long long* table, int count, const Words words) {
  if (threadIdx.x < count) table[threadIdx.x] = words.word[threadIdx.x];
}
