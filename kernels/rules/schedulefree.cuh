// Schedule-Free AdamW (Defazio et al., 2024). The weights are the paper's y, and it returns the new ones.
template <class T>
struct ScheduleFreeAdamW {
  T take, weight_rate, z_rate, root_c2, beta2, one_minus_beta2, eps, weight_decay;

  template <class Options>
  INLINE void prepare(const Options& options, Tick tick, double& lr_max, double& weight_sum) {
    const double lr = tick.lr * (tick.step < options.warmup_steps ? tick.step / options.warmup_steps : 1);
    lr_max = maximum(lr_max, lr);
    const double weight = power(tick.step, options.r) * power(lr_max, options.weight_lr_power);
    weight_sum += weight;
    const double share = weight_sum == 0 ? 0 : weight / weight_sum;
    const double root = sqrt(one_minus_power(options.betas[1], tick.step));
    take = share;
    weight_rate = lr * (1 - options.betas[0] * (1 - share));
    z_rate = lr;
    root_c2 = root;
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
    eps = options.eps * root;
    weight_decay = options.weight_decay;
  }

  INLINE T operator()(T grad, T weight, T& z, T& exp_avg_sq) const {
    exp_avg_sq = fma(one_minus_beta2 * grad, grad, beta2 * exp_avg_sq);
    const T direction = fma(weight_decay, weight, root_c2 * (grad / (sqrt(exp_avg_sq) + eps)));
    const T change = fma(take, z - weight, -weight_rate * direction);
    z = fma(-z_rate, direction, z);
    return weight + change;
  }
};
