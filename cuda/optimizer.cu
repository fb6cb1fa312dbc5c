// The end of a step: the check that it was finite, Adam, and running averages. All parameters lie in one flat
// buffer, whose length is a multiple of four, so each of these is one launch.
#include "common.cuh"

// Zero, or NaN if the value's square is not finite. Adam squares the gradients, so their squares must be.
DEVICE float nan_unless_finite(float value) { return value * value * 0; }

EXPORT struct FinitePartialsArgs {
  const float4* gradients;
  float* parts;
  long long count;
};

KERNEL(finite_partials, FinitePartialsArgs) {
  float own = 0;
#pragma unroll 4
  for (long long i = thread_in_grid(); i < args.count; i += gridDim.x * THREADS) {
    const float4 g = args.gradients[i];
    own += (nan_unless_finite(g.x) + nan_unless_finite(g.y)) + (nan_unless_finite(g.z) + nan_unless_finite(g.w));
  }
  const float total = block_sums<1>(&own);
  if (threadIdx.x == 0) args.parts[blockIdx.x] = total;
}

EXPORT struct FiniteCheckArgs {
  const float *loss, *parts, *observed;
  float *finite, *steps;
  int part_count, observed_count;
};

KERNEL(finite_check, FiniteCheckArgs) {
  float own = nan_unless_finite(*args.loss);
#pragma unroll 8
  for (int i = threadIdx.x; i < args.part_count; i += THREADS) own += args.parts[i];
#pragma unroll 16
  for (int i = threadIdx.x; i < args.observed_count; i += THREADS) own += nan_unless_finite(args.observed[i]);
  const float finite = block_sums<1>(&own) == 0;
  if (threadIdx.x == 0) *args.finite = finite, *args.steps += finite;
}

// A moment's rate is one minus its beta.
EXPORT struct AdamArgs {
  const float4* gradients;
  const float *rate, *finite, *steps;
  float4 *weights, *first, *second;
  long long count;
  float first_rate, second_rate, epsilon, l2_decay, decoupled_decay;
};

KERNEL(adam, AdamArgs) {
  const long long i = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (i >= args.count || *args.finite == 0) return;
  const float4 gradient = args.gradients[i];
  float4 weight = args.weights[i], first = args.first[i], second = args.second[i];
  // 1 - decay^steps, without the cancellation that it has in the first steps.
  const auto correction = [&](float rate) { return -expm1f(*args.steps * log1pf(-rate)); };
  const float rate = *args.rate / correction(args.first_rate), spread = rsqrtf(correction(args.second_rate));
  const auto update = [&](float g, float& w, float& m, float& v) {
    g += args.l2_decay * w;
    m += args.first_rate * (g - m);
    v += args.second_rate * (g * g - v);
    w -= *args.rate * args.decoupled_decay * w + rate * m / (sqrtf(v) * spread + args.epsilon);
  };
  update(gradient.x, weight.x, first.x, second.x);
  update(gradient.y, weight.y, first.y, second.y);
  update(gradient.z, weight.z, first.z, second.z);
  update(gradient.w, weight.w, first.w, second.w);
  args.weights[i] = weight, args.first[i] = first, args.second[i] = second;
}

// `Smoothing` in src/backend/operand.rs explains the last three.
EXPORT struct UpdateRunningArgs {
  const float4* observed;
  const float *finite, *steps;
  float4* running;
  long long count;
  int pace, every;
  float least;
};

// The grid is small, so that a step which does not count costs only a launch.
KERNEL(update_running, UpdateRunningArgs) {
  const int step = *args.steps;
  if (*args.finite == 0 || (step > args.pace && step % args.every)) return;
  const float momentum = step <= args.pace ? 1 : max(args.least, args.pace / *args.steps);
  const auto mixed = [&](float running, float observed) { return running * (1 - momentum) + observed * momentum; };
  for (long long i = thread_in_grid(); i < args.count; i += gridDim.x * THREADS) {
    // What an average held before it starts anew may not be finite.
    const float4 from = momentum == 1 ? make_float4(0, 0, 0, 0) : args.running[i], to = args.observed[i];
    args.running[i] = make_float4(mixed(from.x, to.x), mixed(from.y, to.y), mixed(from.z, to.z), mixed(from.w, to.w));
  }
}
