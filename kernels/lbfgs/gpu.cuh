// The four launches of L-BFGS on a GPU. Every sum is added up in a fixed order, so a run always has the same bits.
//
// A thread keeps 64 bytes of each operand in registers while it goes through the pairs, so one kernel serves any
// number of them. Sums within a warp are Reals, since float64 is slow on most cards, and all others are float64.
#pragma once
#include "formulas.cuh"
#include "search.cuh"

namespace og::lbfgs {

constexpr int kBlock = 128, kWarps = kBlock / 32, kOwn = kTile / kBlock;
constexpr int kRun = 16 / sizeof(Real), kRuns = kOwn / kRun;
constexpr int kMostDots = kTotals + kProbes * 2 * kMostPairs, kStaged = 512;

struct alignas(16) Run {
  Real at[kRun];
};

// Where a thread's run begins in the tile.
INLINE int place_of(int run, int thread = threadIdx.x) { return (run * kBlock + thread) * kRun; }

// The vectors are aligned and padded. Elements beyond `count` are 0 in every operand, and so add to no sum.
INLINE Run load_kept(const Real* from, int i, int count) {
  __builtin_assume(__isGlobal(from));
  return i < count ? *reinterpret_cast<const Run*>(from + i) : Run{};
}

INLINE void store_kept(Real* to, int i, int count, const Run& run) {
  __builtin_assume(__isGlobal(to));
  if (i < count) *reinterpret_cast<Run*>(to + i) = run;
}

INLINE bool is_whole(const Real* array, int i, int count) { return i + kRun <= count && int64(array) % 16 == 0; }

INLINE Run load(const Real* from, int i, int count) {
  if (is_whole(from, i, count)) return load_kept(from, i, count);
  Run run;
  UNROLL for (int j = 0; j < kRun; ++j) run.at[j] = i + j < count ? ((const volatile Real*)from)[i + j] : 0;
  return run;
}

INLINE void store(Real* to, int i, int count, const Run& run) {
  if (is_whole(to, i, count)) return store_kept(to, i, count, run);
  UNROLL for (int j = 0; j < kRun; ++j)
    if (i + j < count) ((volatile Real*)to)[i + j] = run.at[j];
}

// One tile's operands. One thread looks them up for its block.
struct Place {
  Real *x, *g;
  int64 start;
  Real limits[2];
  int count;

  INLINE void find(const Job& job, const Tile& tile) {
    x = job.addresses[tile.array] + tile.first;
    g = job.finishing ? x : job.addresses[job.arrays + tile.array] + tile.first;
    start = tile.start, count = tile.count;
    for (int side = 0; side < 2; ++side) limits[side] = job.limits[2 * tile.array + side];
  }

  INLINE void read(const Job& job, int i, Real unit, Element<Real> (&elements)[kRun]) const {
    const Run weights = load(x, i, count), grads = load(g, i, count);
    const Run x0 = load_kept(job.vector(job.size()) + start, i, count);
    const Run g0 = load_kept(job.vector(job.size() + 1) + start, i, count);
    Run bounds[2];
    UNROLL for (int side = 0; side < 2; ++side) {
      UNROLL for (int j = 0; j < kRun; ++j) bounds[side].at[j] = i + j < count ? limits[side] : 0;
      if (job.sides[side]) bounds[side] = load_kept(job.sides[side] + start, i, count);
    }
    UNROLL for (int j = 0; j < kRun; ++j)
      elements[j] = {weights.at[j], grads.at[j] * unit, x0.at[j], g0.at[j], bounds[0].at[j], bounds[1].at[j]};
  }
};

// What a block needs of the run's numbers.
struct Briefing {
  Search search;
  bool live[kMostPairs];

  INLINE void read(const Job& job) {
    if (threadIdx.x < sizeof search / 8) ((double*)&search)[threadIdx.x] = ((const double*)job.search)[threadIdx.x];
    if (threadIdx.x < job.history) live[threadIdx.x] = job.curvatures()[threadIdx.x];
    __syncthreads();
  }
};

template <class T>
INLINE T warp_total(bool is_largest, T own) {
  UNROLL for (int lanes = 16; lanes; lanes /= 2) {
    const T other = __shfl_xor_sync(~0u, own, lanes);
    own = is_largest ? larger(own, other) : own + other;
  }
  return own;
}

// Adds the probes' products with pair k to this warp's sums.
INLINE void add_dots(const Job& job, int k, const Real (&probes)[kOwn][kProbes], const Run (&pair)[2][kRuns],
                     double* sums) {
  Real own = 0;
  UNROLL for (int n = 0; n < 2 * kProbes; ++n) {
    Real dot = 0;
    UNROLL for (int e = 0; e < kOwn; ++e) add_product(dot, probes[e][n / 2], pair[n % 2][e / kRun].at[e % kRun]);
    dot = warp_total(false, dot);
    if (threadIdx.x % 32 == n) own = dot;
  }
  if (const int n = threadIdx.x % 32; n < 2 * kProbes) sums[job.dot(n / 2, n % 2 * job.history + k)] += own;
}

// Adds the tile's flips to a row of sums, or if it `is_first` starts that. `changed` and `freed` have a bit an element.
INLINE void add_flips(const Job& job, int64 start, unsigned changed, unsigned freed, double* row, bool is_first) {
  __shared__ int counts[kBlock];
  __shared__ short listed[kTile];  // each flip's place, complemented if it was freed
  __shared__ double values[kStaged];
  counts[threadIdx.x] = __popc(changed);
  __syncthreads();
  int own = 0, count = 0;
  for (int thread = 0; thread < kBlock; ++thread) {
    if (thread == threadIdx.x) own = count;
    count += counts[thread];
  }
  for (int e = 0; e < kOwn; ++e)
    if (changed >> e & 1) listed[own++] = (place_of(e / kRun) + e % kRun) ^ -(freed >> e & 1);
  const int n = job.size(), most = kStaged / n;
  for (int first = 0; first < count; first += most) {
    const int batch = min(most, count - first);
    __syncthreads();
    for (int at = threadIdx.x; at < batch * n; at += kBlock) {
      const int place = listed[first + at / n];
      values[at] = job.vector(at % n)[start + (place < 0 ? ~place : place)];
    }
    __syncthreads();
    for (int i = threadIdx.x / 32; i < n; i += kWarps) {
      double* sums = row + job.flip(i, 0);
#pragma unroll 1
      for (int j = threadIdx.x % 32; j <= i; j += 32) {
        double sum = is_first && first == 0 ? 0 : sums[j];
#pragma unroll 1
        for (int flip = 0; flip < batch; ++flip) {
          const double value = values[flip * n + i];
          sum = fma(listed[first + flip] < 0 ? -value : value, values[flip * n + j], sum);
        }
        sums[j] = sum;
      }
    }
  }
}

// A block for each row of partial sums.
extern "C" __global__ void __launch_bounds__(kBlock, 3) og_lbfgs_measure(const Job job) {
  __shared__ Briefing briefing;
  __shared__ Place place;
  __shared__ double warps[kWarps][kMostDots];
  briefing.read(job);
  if (briefing.search.done) return;
  const Scalars run(job, briefing.search);
  const bool with_pairs = __syncthreads_or(threadIdx.x == 0 && may_accept(job, briefing.search));
  const int m = job.history, slot = job.next_slot(briefing.search), width = with_pairs ? job.flip(0, 0) : kTotals;
  double *sums = warps[threadIdx.x / 32], *row = job.parts + blockIdx.x * job.width;
  for (int at = threadIdx.x % 32; at < width; at += 32) sums[at] = 0;
  bool has_flips = false;
  for (int64 tile = blockIdx.x; tile < job.tile_count; tile += gridDim.x) {
    __syncthreads();
    if (threadIdx.x == 0) place.find(job, job.tiles[tile]);
    __syncthreads();
    Real totals[kTotals] = {}, probes[kOwn][kProbes];
    Run pair[2][kRuns];
    unsigned changed = 0, freed = 0;
    UNROLL for (int r = 0; r < kRuns; ++r) {
      Element<Real> elements[kRun];
      place.read(job, place_of(r), run.unit, elements);
      UNROLL for (int j = 0; j < kRun; ++j) {
        const int e = r * kRun + j;
        const Real flip = elements[j].measure(run, totals, probes[e]);
        changed |= (flip != 0) << e, freed |= (flip < 0) << e;
        pair[0][r].at[j] = elements[j].y(), pair[1][r].at[j] = elements[j].s();
      }
    }
    UNROLL for (int total = 0; total < kTotals; ++total) {
      const Real sum = warp_total(total <= kMoved, totals[total]);
      if (threadIdx.x % 32 == 0) sums[total] = join(total, sums[total], sum);
    }
    if (!with_pairs) continue;
    const int64 start = place.start;
    const int count = place.count;
#pragma unroll 1
    for (int n = 0, k = slot; n < m; ++n, k = k + 1 < m ? k + 1 : 0) {
      if (n > 0) {  // The new pair comes first, and is still in registers.
        if (!briefing.live[k]) continue;
        UNROLL for (int half = 0; half < 2; ++half)
          UNROLL for (int r = 0; r < kRuns; ++r)
            pair[half][r] = load_kept(job.vector(half * m + k) + start, place_of(r), count);
      }
      add_dots(job, k, probes, pair, sums);
    }
    if (job.is_bounded() && __syncthreads_or(changed)) {
      add_flips(job, start, changed, freed, row, !has_flips);
      has_flips = true;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < (with_pairs && !has_flips ? job.width : width); at += kBlock) {
    double sum = 0;
    for (int warp = 0; warp < kWarps && at < width; ++warp) sum = join(at, sum, warps[warp][at]);
    row[at] = sum;
  }
}

// A warp for each sum.
extern "C" __global__ void og_lbfgs_gather(const Job job) {
  const int at = blockIdx.x * kWarps + threadIdx.x / 32;
  const bool is_needed = threadIdx.x == 0 && !job.search->done && (at < kTotals || may_accept(job, *job.search));
  if (!__syncthreads_or(is_needed) || at >= job.width) return;
  double sum = 0;
#pragma unroll 8
  for (int row = threadIdx.x % 32; row < job.rows; row += 32) sum = join(at, sum, job.parts[row * job.width + at]);
  sum = warp_total(at <= kMoved, sum);
  if (threadIdx.x % 32 == 0) job.sums[at] = sum;
}
static_assert(kTotals % kWarps == 0, "a block gathers either totals or other sums");

// One block. Each step of the elimination waits for the last, so the equations lie in shared memory if they fit.
extern "C" __global__ void og_lbfgs_decide(Job job) {
  constexpr int kMostRows = 64;
  __shared__ double system[kMostRows * (kMostRows + 1)];
  if (job.size() <= kMostRows) job.system = system;
  if (__syncthreads_or(threadIdx.x == 0 && judge(job))) learn(job, threadIdx.x, kBlock, [] { __syncthreads(); });
}

// A block for each tile.
extern "C" __global__ void __launch_bounds__(kBlock, 4) og_lbfgs_move(const Job job) {
  __shared__ Briefing briefing;
  __shared__ Place place;
  __shared__ Real factors[2][kMostPairs];
  const int m = job.history;
  if (threadIdx.x < m)
    for (int half = 0; half < 2; ++half) factors[half][threadIdx.x] = job.factors()[half * m + threadIdx.x];
  if (threadIdx.x == 0 && job.tile_count) place.find(job, job.tiles[blockIdx.x]);
  briefing.read(job);
  const Search& search = briefing.search;
  if (job.finishing && blockIdx.x == 0 && threadIdx.x == 0) job.search->paused = true;  // No block here uses it.
  const int action = action_of(job, search), slot = action == kAccept && search.fresh ? int(search.slot) : -1;
  if (action == kStay || !job.tile_count) return;
  const Scalars run(job, search);
  const bool aiming = aims(job, search);
  const int64 start = place.start;
  const int count = place.count;
  Run pairs[kRuns] = {};
#pragma unroll 1
  for (int k = 0; k < m && aiming; ++k) {
    if (k == slot || !briefing.live[k]) continue;
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int r = 0; r < kRuns; ++r) {
        const Run kept = load_kept(job.vector(half * m + k) + start, place_of(r), count);
        UNROLL for (int j = 0; j < kRun; ++j) add_product(pairs[r].at[j], factors[half][k], kept.at[j]);
      }
  }
  UNROLL for (int r = 0; r < kRuns; ++r) {
    const int i = place_of(r);
    Element<Real> elements[kRun];
    Run y, s, x0, g0, x;
    place.read(job, i, run.unit, elements);
    UNROLL for (int j = 0; j < kRun; ++j) {
      Element<Real>& element = elements[j];
      y.at[j] = element.y(), s.at[j] = element.s();
      if (slot >= 0) pairs[r].at[j] += factors[0][slot] * y.at[j] + factors[1][slot] * s.at[j];
      if (action == kAccept || !run.started) element.x0 = element.x, element.g0 = element.g;
      x0.at[j] = element.x0, g0.at[j] = element.g0;
      x.at[j] = element.next(run, aiming || action == kRescale ? action : kReturn, pairs[r].at[j]);
    }
    const auto keep = [&](int k, const Run& values) { store_kept(job.vector(k) + start, i, count, values); };
    if (slot >= 0) keep(slot, y), keep(m + slot, s);
    if (action == kAccept) keep(2 * m, x0), keep(2 * m + 1, g0);
    store(place.x, i, count, x);
  }
}

}  // namespace og::lbfgs
