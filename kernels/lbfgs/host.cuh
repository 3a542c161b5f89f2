// The passes of L-BFGS on a CPU. Each row of partial sums has fixed tiles, so no result depends on the threads.
#pragma once
#include "../host/threads.cuh"
#include "formulas.cuh"
#include "search.cuh"

namespace og::lbfgs {

typedef Real Pack __attribute__((vector_size(kVectorBytes)));
constexpr int kLanes = kVectorBytes / sizeof(Real), kPacks = kTile / kLanes;
constexpr int kTilesForAThread = 16;  // Fewer take less time than it takes to start one.

// Lanes beyond the `left` elements are 0 in every operand, and so add to no sum.
INLINE Pack load(const Real* from, int left = kLanes) {
  if (left >= kLanes) return read_unaligned<Pack>(from);
  Pack pack = {};
  for (int i = 0; i < left; ++i) pack[i] = from[i];
  return pack;
}

INLINE void store(Real* to, Pack pack, int left = kLanes) {
  if (left >= kLanes) return write_unaligned(to, pack);
  for (int i = 0; i < left; ++i) to[i] = pack[i];
}

INLINE void add_lanes(double* sums, int total, Pack pack) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum = join(total, sum, pack[i]);
  sums[total] = join(total, sums[total], sum);
}

// One tile's operands.
struct Place {
  Real *x, *g, *x0, *g0;
  const Real* sides[2];
  Real limits[2][kLanes];
  int count;

  Place(const Job& job, const Tile& tile) : count(tile.count) {
    x = job.addresses[tile.array] + tile.first;
    g = job.finishing ? x : job.addresses[job.arrays + tile.array] + tile.first;
    x0 = job.vector(job.size()) + tile.start, g0 = x0 + job.stride;
    for (int side = 0; side < 2; ++side) {
      sides[side] = job.sides[side] ? job.sides[side] + tile.start : nullptr;
      for (Real& limit : limits[side]) limit = job.limits[2 * tile.array + side];
    }
  }

  INLINE Element<Pack> element(int i, Real unit) const {
    const int left = count - i;
    const auto bound = [&](int side) OG_INLINED { return load(sides[side] ? sides[side] + i : limits[side], left); };
    return {load(x + i, left), load(g + i, left) * unit, load(x0 + i), load(g0 + i), bound(0), bound(1)};
  }
};

// A tile is too short for the CPU to see where the reads go next, so each loop asks for the next loop's memory.
INLINE void prefetch(const Real* a, const Real* b) { __builtin_prefetch(a), __builtin_prefetch(b); }

inline void add_flip(const Job& job, int64 at, double sign, double* sums) {
  double values[2 * kMostPairs];
  for (int i = 0; i < job.size(); ++i) values[i] = job.vector(i)[at];
  for (int i = 0; i < job.size(); ++i) {
    double* row = sums + job.flip(i, 0);
    for (int j = 0; j <= i; ++j) row[j] += sign * values[i] * values[j];
  }
}

inline void measure(const Job& job, const Tile& tile, double* sums) {
  const Scalars run(job, *job.search);
  const Place place(job, tile);
  const int m = job.history, slot = job.next_slot(*job.search), packs = (tile.count + kLanes - 1) / kLanes;
  Pack totals[kTotals] = {}, probes[kPacks][kProbes], y[kPacks], s[kPacks], flips[kPacks], flipped = {};
  for (int p = 0; p < packs; ++p) {
    Element<Pack> element = place.element(p * kLanes, run.unit);
    flips[p] = element.measure(run, totals, probes[p]), y[p] = element.y(), s[p] = element.s();
    flipped = larger(flipped, magnitude(flips[p]));
  }
  for (int total = 0; total < kTotals; ++total) add_lanes(sums, total, totals[total]);
  if (!may_accept(job, *job.search)) return;
  for (int k = 0; k < m; ++k) {
    if (k != slot && !job.curvatures()[k]) continue;
    const Real* ys = k == slot ? (const Real*)y : job.vector(k) + tile.start;
    const Real* ss = k == slot ? (const Real*)s : job.vector(m + k) + tile.start;
    const Real* ahead = k + 1 < m ? job.vector(k + 1) + tile.start : job.vectors + tile.start + kTile;
    Pack dots[kProbes][2] = {};
    for (int p = 0; p < packs; ++p) {
      prefetch(ahead + p * kLanes, ahead + m * job.stride + p * kLanes);
      const Pack pair[2] = {load(ys + p * kLanes), load(ss + p * kLanes)};
      for (int probe = 0; probe < kProbes; ++probe)
        for (int half = 0; half < 2; ++half) add_product(dots[probe][half], probes[p][probe], pair[half]);
    }
    for (int probe = 0; probe < kProbes; ++probe)
      for (int half = 0; half < 2; ++half) add_lanes(sums, job.dot(probe, half * m + k), dots[probe][half]);
  }
  for (int lane = 0; lane < kLanes && job.is_bounded(); ++lane)
    for (int p = 0; p < packs && flipped[lane]; ++p)
      if (flips[p][lane]) add_flip(job, tile.start + p * kLanes + lane, flips[p][lane], sums);
}

inline void move(const Job& job, const Tile& tile) {
  const Search& search = *job.search;
  const Scalars run(job, search);
  const Place place(job, tile);
  const int m = job.history, action = action_of(job, search), packs = (tile.count + kLanes - 1) / kLanes;
  const int slot = action == kAccept && search.fresh ? search.slot : -1;
  const bool aiming = aims(job, search);
  Pack pairs[kPacks] = {};
  for (int k = 0; k < m && aiming; ++k) {
    if (k == slot || !job.curvatures()[k]) continue;
    const Real *ys = job.vector(k) + tile.start, *ss = job.vector(m + k) + tile.start;
    const Real* ahead = k + 1 < m ? job.vector(k + 1) + tile.start : job.vectors + tile.start + kTile;
    const Real of_y = job.factors()[k], of_s = job.factors()[m + k];
    for (int p = 0; p < packs; ++p) {
      prefetch(ahead + p * kLanes, ahead + m * job.stride + p * kLanes);
      pairs[p] += of_y * load(ys + p * kLanes) + of_s * load(ss + p * kLanes);
    }
  }
  const Real of_y = slot < 0 ? 0 : job.factors()[slot], of_s = slot < 0 ? 0 : job.factors()[m + slot];
  Real *ys = job.vector(slot < 0 ? 0 : slot) + tile.start, *ss = ys + m * job.stride;
  for (int p = 0, i = 0; p < packs; ++p, i += kLanes) {
    Element<Pack> element = place.element(i, run.unit);
    if (slot >= 0) {
      store(ys + i, element.y()), store(ss + i, element.s());
      pairs[p] += of_y * element.y() + of_s * element.s();
    }
    if (action == kAccept || !run.started) element.x0 = element.x, element.g0 = element.g;
    if (action == kAccept) store(place.x0 + i, element.x0), store(place.g0 + i, element.g0);
    store(place.x + i, element.next(run, aiming || action == kRescale ? action : kReturn, pairs[p]), tile.count - i);
  }
}

// Calls work(row, tile) for each tile.
template <class Work>
void for_tiles(const Job& job, int threads, Work work) {
  const int64 worthwhile = 1 + job.tile_count / kTilesForAThread;
  in_parallel(threads < worthwhile ? threads : worthwhile, job.rows, true, [&](int64 begin, int64 end) {
    for (int64 row = begin; row < end; ++row)
      for (int64 at = row * job.tile_count / job.rows; at < (row + 1) * job.tile_count / job.rows; ++at)
        work(row, job.tiles[at]);
  });
}

extern "C" void og_lbfgs(const Job& job, int threads) {
  const FloatMode mode(false);
  if (job.finishing) {
    job.search->paused = true;
  } else {
    if (job.search->done) return;
    for (int64 at = 0; at < job.rows * job.width; ++at) job.parts[at] = 0;
    for_tiles(job, threads, [&](int64 row, const Tile& tile) { measure(job, tile, job.parts + row * job.width); });
    for (int at = 0; at < job.width; ++at) job.sums[at] = 0;
    for (int64 row = 0; row < job.rows; ++row)
      for (int at = 0; at < job.width; ++at) job.sums[at] = join(at, job.sums[at], job.parts[row * job.width + at]);
    if (judge(job)) learn(job, 0, 1, [] {});
  }
  if (action_of(job, *job.search) != kStay) for_tiles(job, threads, [&](int64, const Tile& tile) { move(job, tile); });
}

}  // namespace og::lbfgs
