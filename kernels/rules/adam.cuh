// Adam (Kingma and Ba, 2015), and AMSGrad (Reddi et al., 2018).
template <class T, bool kAmsgrad>
struct Adam {
  T step_size, beta1, one_minus_beta1, beta2, one_minus_beta2, eps;

  // Both bias corrections are folded into step_size and eps, as in section 2 of the paper.
  template <class Options>
  INLINE void prepare(const Options& options, Tick tick) {
    const bool correct = options.bias_correction;
    const double c1 = correct ? one_minus_power(options.betas[0], tick.step) : 1;
    const double root_c2 = correct ? sqrt(one_minus_power(options.betas[1], tick.step)) : 1;
    step_size = tick.lr * root_c2 / c1;
    beta1 = options.betas[0];
    one_minus_beta1 = 1 - options.betas[0];
    beta2 = options.betas[1];
    one_minus_beta2 = 1 - options.betas[1];
    eps = options.eps_hat ? options.eps : options.eps * root_c2;
  }

  template <class G>  // T, or Complex<T>
  INLINE G operator()(G grad, G& exp_avg, T& exp_avg_sq, T& max_exp_avg_sq) const {
    exp_avg = fma(one_minus_beta1, grad, beta1 * exp_avg);
    exp_avg_sq = add_square(beta2 * exp_avg_sq, one_minus_beta2, grad);
    if (kAmsgrad) max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq);
    return step_size * (exp_avg / (sqrt(kAmsgrad ? max_exp_avg_sq : exp_avg_sq) + eps));
  }
};
