// What the passes of L-BFGS read and write. `Real`, the type of the vectors, is declared before this file.
//
// A step measures (one pass, which takes every dot product), decides (on those numbers alone, in float64) and moves
// (a second pass). That is the vector-free form of Chen, Wang and Zhou (2014).
#pragma once
#include "../arithmetic.cuh"

namespace og::lbfgs {

constexpr int kMostPairs = 100, kTileBytes = 8192, kTile = kTileBytes / sizeof(Real);

// An element is held if this share of a gradient step takes it to a bound. With none, one that lies just beside its
// bound could jam the search. With a whole step, too many are held.
constexpr Real kReach = 0.0625;

// What the pass that moves the weights does.
enum Action {
  kStay,
  kReturn,   // go back to the accepted point. Before there is one, project onto the bounds
  kRescale,  // multiply the trial's step by `ratio`, which needs no pairs
  kAim,      // go `length` along the direction from the accepted point
  kAccept,   // make the trial the accepted point, store its pair if that is `fresh`, and aim
};

// A trial of the line search. Its loss is counted from the accepted point's.
struct Trial {
  double length, change, slope;
};

// The numbers of a run, which start as 0. `record_type` in solvers/search.py has the same layout.
struct Search {
  double done, converged, loss, residual, steps, first_residual;
  double least_loss, least_residual, stalls;  // and the accepted points since either fell
  // A power of two near 1 / first_residual. It multiplies every gradient and change of loss, so that no product's
  // range depends on the loss's units. It is 0 until a point has been accepted.
  double unit;
  double gamma;  // s·y / y·y of the newest pair
  double reach;  // kReach times the gamma before it, which chose the accepted point's held elements
  double slot;   // of the newest pair
  double fresh, action;
  double paused;  // finish() has taken the trial away
  double trials, length, ratio;
  Trial best, far;  // the ends of an interval that holds an acceptable length. Until one is known, `far` is 0
};

// The first sums. Those up to kMoved are largest magnitudes. s is the trial's step, and y its change of gradient.
enum Total {
  kResidual,  // of the projected gradient
  kSteepest,  // of the gradient
  kWidest,    // of the weights
  kMoved,     // of s
  kPromised,  // s·g at the accepted point
  kSlope,     // s·g at the trial
  kAhead,     // the same without the elements that have reached a bound
  kSY,
  kYY,
  kSquares,  // three sums of the first projected gradient's squares, of which one is in range
  kTotals = kSquares + 3
};
constexpr Real kRange = sizeof(Real) == 4 ? 0x1p80 : 0x1p700;  // the factor between those three

// After the totals, each of these has a dot product with each y and each s.
enum Probe { kFreeGradient, kFreeY, kHeldS, kProbes };

// Up to kTile elements of one array.
struct Tile {
  int64 array, first, count, start;  // `first` counts in the array, and `start` in the vectors
};

struct Job {
  Search* search;
  Real* vectors;            // each y, each s, and the accepted weights and gradient. The padding stays 0
  const Real* sides[2];     // the lower and upper bounds as vectors, or null
  const double* limits;     // else two for each array
  const Tile* tiles;
  double *parts, *sums;     // `rows` partial sums of `width` numbers, and their totals
  double* system;           // room for the linear equations
  Real* const* addresses;   // the weights, and then their gradients
  const void* loss_at;
  int64 loss_bytes;         // 0 if the loss is `given_loss`
  int64 stride, history, tile_count, rows, width, arrays, finishing;
  double given_loss, tol;
  double eps, largest;  // of the narrowest weights

  INLINE int size() const { return 2 * history; }
  INLINE Real* vector(int k) const { return vectors + k * stride; }
  INLINE double loss() const {
    return loss_bytes == 8 ? *(const double*)loss_at : loss_bytes == 4 ? widen(*(const float*)loss_at) : given_loss;
  }

  // These follow the Search. A pair's s·y is 0 while its slot is empty.
  INLINE double* curvatures() const { return (double*)(search + 1); }
  INLINE double* factors() const { return curvatures() + history; }  // of each y and s in the direction
  INLINE double* products() const { return factors() + size(); }     // see `learn` in search.cuh

  // Where the sums are. With bounds, the last are a triangle: v·vᵀ added up over the elements that have become
  // held, less those that have become free, where v has an element's value in each y and s.
  INLINE int dot(int probe, int k) const { return kTotals + probe * size() + k; }
  INLINE int flip(int i, int j) const { return dot(kProbes, 0) + i * (i + 1) / 2 + j; }
  INLINE bool is_bounded() const { return width > flip(0, 0); }
  INLINE int next_slot(const Search& run) const { return (int(run.slot) + 1) % int(history); }
};

}  // namespace og::lbfgs
