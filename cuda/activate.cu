// Batch norm with its activation for dense planes, all of which are one channel.
#include "norm.cuh"

// Values that a thread loads before it uses any, which keeps enough bytes in flight.
EXPORT constexpr int BATCH = 8;

// `moments` are observed by `activate`, written by `activate_sums` and read by `activate_gradient`.
// `out` is the scale's gradient for `activate_sums`.
EXPORT struct ActivateArgs {
  const float *x, *dy, *scale;
  Normalization norm;
  Moments moments;
  float* out;
  int count;
  Activation activation;
};

// Calls `each(index, x, dy)` for this thread's values.
template <class Each>
DEVICE void for_values(const ActivateArgs& args, Each each) {
  for (int first = blockIdx.x * BATCH * THREADS + threadIdx.x; first < args.count;
       first += gridDim.x * BATCH * THREADS) {
    float x[BATCH], dy[BATCH];
    EACH (j, BATCH) {
      const int index = min(first + j * THREADS, args.count - 1);
      x[j] = args.x[index], dy[j] = args.dy ? args.dy[index] : 0;
    }
    EACH (j, BATCH)
      if (first + j * THREADS < args.count) each(first + j * THREADS, x[j], dy[j]);
  }
}

KERNEL(activate_sums, ActivateArgs) {
  const Affine affine = affine_of(args.norm, 0);
  const float scale = args.scale ? *args.scale : 1;
  float sums[4] = {};
  for_values(args, [&](int, float x, float dy) {
    const float dz = affine.dz(args.activation, x, dy * scale);
    sums[0] += dz;
    sums[1] += dz * ((x - affine.mean) * affine.inverse_deviation);
    sums[2] += dy * activated(args.activation, affine.z(x));
  });
  const float total = block_sums<4>(sums);
  float* out = threadIdx.x == 0 ? args.moments.first : threadIdx.x == 1 ? args.moments.second : args.out;
  if (threadIdx.x < 3 && out) store_part(out, 0, total);
}

KERNEL(activate, ActivateArgs) {
  const Affine affine = affine_of(args.norm, 0);
  const float scale = args.scale ? *args.scale : 1;
  for_values(args,
             [&](int index, float x, float) { args.out[index] = scale * activated(args.activation, affine.z(x)); });
  if (args.moments.first && thread_in_grid() == 0) affine.observe(args.norm, args.moments, 0);
}

KERNEL(activate_gradient, ActivateArgs) {
  Affine affine = affine_of(args.norm, 0);
  if (args.moments.first) affine.take_out(args.norm, pair_at(args.moments, 0));
  const float scale = args.scale ? *args.scale : 1;
  for_values(args, [&](int index, float x, float dy) { args.out[index] = affine.dx(args.activation, x, dy * scale); });
}
