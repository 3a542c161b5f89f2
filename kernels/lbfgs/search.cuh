// The decisions of L-BFGS: the line search, the end of the run, and the direction. They read only the sums.
#pragma once
#include "job.cuh"

namespace og::lbfgs {

constexpr double kDecrease = 1e-4, kCurvature = 0.9;  // of the strong Wolfe conditions
constexpr double kNoise = 32;                         // the ulps by which a loss may be wrong
constexpr int kPatience = 10;                         // trials after which a decrease is enough
constexpr double kShorter = 0.35;                     // shortens a step that bounds have bent, up to kMostBends times
constexpr int kMostBends = 8, kMostTrials = 40, kMostStalls = 30;
constexpr double kHuge = 0x1.fffffffffffffp1023;

INLINE bool is_finite(double x) { return abs(x) <= kHuge; }

INLINE double noise_of(const Job& job, const Search& run) { return kNoise * job.eps * abs(run.loss) * run.unit; }

// The loss alone rules out most bad trials, and their pass then leaves the pairs unread.
INLINE bool may_accept(const Job& job, const Search& run) {
  const double change = (job.loss() - run.loss) * run.unit;
  return run.unit && !run.paused && is_finite(change) && change <= noise_of(job, run);
}

INLINE void begin_search(Search& run) { run.trials = 0, run.length = 1, run.best = run.far = Trial{}; }

INLINE bool has_interval(const Search& run) { return run.far.length || run.far.slope; }

INLINE void forget_pairs(const Job& job) {
  for (int k = 0; k < job.history; ++k) job.curvatures()[k] = 0;
  for (int k = 0; k < job.size(); ++k) job.factors()[k] = 0;
}

// Judges the first evaluation. A gradient that is all 0 has not fallen, so it does not count as converged.
INLINE Action start(const Job& job, Search& run, const double* sums) {
  if (sums[kMoved] > 0) return kReturn;
  const double residual = sums[kResidual];
  run.loss = run.least_loss = job.loss();
  run.residual = run.first_residual = run.least_residual = is_finite(sums[kSlope]) ? residual : sums[kSlope];
  const bool is_sound = is_finite(run.loss) && is_finite(sums[kSlope]);
  if (!is_sound || residual == 0) {
    run.done = true, run.converged = is_sound && sums[kSteepest] > 0;
    return kStay;
  }
  const int64 exponent = read_unaligned<int64>(&residual) & 0x7ffll << 52;
  run.unit = 1 / clamp(read_unaligned<double>(&exponent), kLeastNormal<Real>, 1 / kLeastNormal<Real>);
  const double edge = sqrt(double(kRange));
  const int range = residual < 1 / edge ? 0 : residual < edge ? 1 : 2;
  const double unit = range == 0 ? run.unit / kRange : range == 1 ? run.unit : run.unit * kRange;
  // The first trial has length 1, unless rounding would lose so short a step.
  const double least = sqrt(job.eps) * sums[kWidest] / (residual * run.unit);
  run.gamma = maximum(1 / (sqrt(sums[kSquares + range]) * unit), least);
  begin_search(run);
  return kAccept;
}

// Narrows the interval, and chooses a length in it by cubic interpolation, much as Moré and Thuente (1994) do.
INLINE double next_length(Search& run, const Trial& trial, bool is_better) {
  const double last = run.best.length;
  if (!is_better) run.far = trial;
  else if (trial.slope * (trial.length - last) > 0) run.far = run.best, run.best = trial;
  else run.best = trial;
  if (!has_interval(run)) return trial.length + 4 * (trial.length - last);
  const double width = run.far.length - run.best.length, rise = run.far.change - run.best.change;
  const double near = run.best.slope * width, far = run.far.slope * width;
  const double bend = near + far - 3 * rise, root = sqrt(bend * bend - near * far);
  double share = (root + bend - near) / (2 * root + far - near);
  const double by_parabola = near / (2 * (near - rise));
  if (!is_better && by_parabola < share) share = (share + by_parabola) / 2;  // A cubic is slow to leave a steep wall.
  return run.best.length + width * (is_finite(share) ? clamp(share, 1e-3, 0.9) : 0.1);
}

// Projects a shorter step anew, which the bounds bend less. Earlier trials do not lie on its line, so the
// last one counts only as a wall.
INLINE Action aim_shorter(Search& run) {
  run.best = Trial{}, run.far = Trial{run.length, kHuge, 0}, run.length *= kShorter;
  return kAim;
}

// Judges a trial by the step that it really took, after projection and rounding.
INLINE Action search(const Job& job, Search& run, const double* sums) {
  run.trials += 1;
  const double promised = sums[kPromised], slope = sums[kSlope], noise = noise_of(job, run);
  double change = (job.loss() - run.loss) * run.unit;
  const bool is_sound = is_finite(change) && is_finite(slope), is_clear = change < -noise;
  // Near a minimum the loss is lost in rounding long before its slopes are (Hager and Zhang, 2005).
  if (abs(change) <= noise && -promised <= noise) change = (promised + slope) / 2;
  const bool descends = promised < 0;
  const bool is_better = is_sound && descends && change <= kDecrease * promised && change < run.best.change;
  const bool is_level = sums[kAhead] >= kCurvature * promised && slope <= -kCurvature * promised;
  // At a kink, or before a wall such as a region of NaN, no length may be level.
  const bool is_cornered = has_interval(run) && (run.trials > kPatience || run.far.change == kHuge);
  if (is_better && (is_level || (is_cornered && is_clear))) return kAccept;
  if (run.trials >= kMostTrials || sums[kMoved] == 0) {
    // The gradient's own direction gets a last try, unless the loss has fallen without end.
    bool has_pairs = false;
    for (int k = 0; k < job.history; ++k) has_pairs |= job.curvatures()[k] != 0;
    run.done = !has_pairs || (is_better && !has_interval(run));
    forget_pairs(job), begin_search(run);
    return run.done ? kReturn : kAim;
  }
  if (!descends) return aim_shorter(run);
  if (!run.best.length) run.best.slope = promised / run.length;
  const double length = next_length(run, {run.length, is_sound ? change : kHuge, slope / run.length}, is_better);
  // Where bounds have spoiled the step, a small part of it is poor too, and would leave elements just short of them.
  const bool is_spoiled = is_sound && !is_better && sums[kAhead] != slope && length < kShorter * run.length;
  if (is_spoiled && run.trials <= kMostBends) return aim_shorter(run);
  run.ratio = length / run.length, run.length = length;
  return kRescale;
}

// Notes an accepted trial, and keeps its pair if the curvature is clearly positive.
INLINE void arrive(const Job& job, Search& run, const double* sums) {
  const int slot = job.next_slot(run);
  const double gamma = sums[kSY] / sums[kYY];
  run.reach = kReach * run.gamma;
  run.fresh = sums[kSY] > -job.eps * sums[kPromised] && gamma > 0 && is_finite(gamma);
  job.curvatures()[slot] = run.fresh ? sums[kSY] : 0;
  if (run.fresh) run.slot = slot, run.gamma = gamma;
  else run.gamma *= run.length;  // The search has found out the scale, if not the curvature.

  run.loss = job.loss(), run.residual = sums[kResidual] / run.unit, run.stalls += 1;
  const bool is_creeping = !run.fresh && run.far.change == kHuge;  // towards a wall, which can go on for ever
  if (run.loss < run.least_loss && !is_creeping) run.least_loss = run.loss, run.stalls = 0;
  if (run.residual < kCurvature * run.least_residual) run.least_residual = run.residual, run.stalls = 0;
  run.converged = run.residual <= job.tol * run.first_residual;
  run.done = run.converged || run.stalls >= kMostStalls;
  begin_search(run);
}

// Returns whether the model has changed, so that `learn` must follow.
INLINE bool judge(const Job& job) {
  Search run = *job.search;
  const bool is_trial = !run.done && run.unit && !run.paused;
  run.steps += !run.done, run.fresh = false;
  run.action = is_trial ? search(job, run, job.sums) : run.done ? kStay : run.unit ? kAim : start(job, run, job.sums);
  if (is_trial && run.action == kAccept) arrive(job, run, job.sums);
  run.paused = false;
  *job.search = run;
  return is_trial && run.action == kAccept;
}

// Finds the factors that minimize the BFGS model over the free elements, by the compact form of Byrd, Lu, Nocedal
// and Zhu (1995). Cutting the inverse Hessian down to them is simpler, and takes up to twice the evaluations.
//
// `products` is a symmetric matrix over each y and s. It holds -y·y over the free elements and s·s over the held ones.
// s·y is over the held ones if s is the newer, and else negated and over the free ones. So an element that becomes
// held adds its v·vᵀ to all of it. Each of `lanes` threads calls this, and `wait` is their barrier.
template <class Wait>
INLINE void learn(const Job& job, int lane, int lanes, Wait wait) {
  const int m = job.history, n = job.size(), columns = n + 1;
  const int y = job.search->fresh ? job.search->slot : -n, s = m + y;  // the new pair's rows, if there is one
  const double gamma = job.search->gamma, *sums = job.sums, *curvatures = job.curvatures();
  double* system = job.system;
  const auto is_live = [&](int k) { return curvatures[k % m] != 0; };
  const auto scale = [&](int k) { return k < m ? gamma : 1; };
  for (int at = lane; at < n * n; at += lanes) {
    const int i = at / n, j = at % n;
    if (!is_live(i) || !is_live(j)) continue;
    double& product = job.products()[at];
    if (i == y || j == y) product = -sums[job.dot(kFreeY, i + j - y)];
    else if (i == s || j == s) product = sums[job.dot(kHeldS, i + j - s)];
    else if (job.is_bounded()) product += sums[i > j ? job.flip(i, j) : job.flip(j, i)];
    system[i * columns + j] = product * (scale(i) * scale(j)) / gamma - (i == j && i < m ? curvatures[i] : 0);
    if (i == j) system[i * columns + n] = scale(i) * sums[job.dot(kFreeGradient, i)];
  }
  // Gauss-Jordan needs no pivoting: the block of the y is negative definite, and what it leaves positive definite.
  const int across = lanes < 8 ? 1 : 8;
  for (int k = 0; k < n; ++k) {
    wait();
    if (!is_live(k)) continue;
    for (int i = lane / across; i < n; i += lanes / across) {
      if (i == k || !is_live(i)) continue;
      const double multiple = system[i * columns + k] / system[k * columns + k];
      for (int j = k + 1 + lane % across; j < columns; j += across)
        system[i * columns + j] -= multiple * system[k * columns + j];
    }
  }
  wait();
  if (lane != 0) return;
  bool is_sound = true;
  for (int k = 0; k < n; ++k) {
    const double pivot = system[k * columns + k], factor = is_live(k) ? scale(k) * system[k * columns + n] / pivot : 0;
    is_sound &= !is_live(k) || (is_finite(factor) && (pivot < 0) == (k < m));
    job.factors()[k] = factor;
  }
  if (!is_sound) forget_pairs(job);
}

// What the pass that moves the weights does. At the run's end it only keeps the accepted point.
INLINE int action_of(const Job& job, const Search& run) { return job.finishing ? kReturn : int(run.action); }
INLINE bool aims(const Job& job, const Search& run) { return action_of(job, run) >= kAim && !run.done; }

}  // namespace og::lbfgs
