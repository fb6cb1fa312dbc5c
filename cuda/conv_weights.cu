// Between fp32 master weights, [expert][output][tap][input], and the convolution kernels. Convolution is linear, so
// a dynamic kernel's experts are mixed first and each sample is convolved once. Each expert is read once each way.
#include "norm.cuh"
#include "windows.cuh"

constexpr int MOST_EXPERTS = 8;

// `out` is [sample][phase][slab][window][chunk][position in the window][2][width][8] bf16: the stages of conv.cu in
// their order. The grid is (stage, position, kernel that is not mixed). A transposed convolution sums over the weight's
// outputs. A norm's scale goes into the kernels, and its shift to `bias`.
struct PackArgs {
  const float *weight, *shares;
  Normalization norm;
  uint32_t* out;
  float* bias;
  Windows windows;
  int experts, outputs, inputs, transposed, samples, window, width, slabs, chunks;
};

KERNEL(pack_weights, PackArgs) {
  const Windows& windows = args.windows;
  const int groups = windows.groups, chunk = blockIdx.x % args.chunks,
            group = blockIdx.x / args.chunks % (groups * groups);
  const int column = blockIdx.x / args.chunks / (groups * groups), slab = column % args.slabs,
            phase = column / args.slabs;
  const int tap =
      windows.tap(phase / windows.phases * groups + group / groups, phase % windows.phases * groups + group % groups,
                  blockIdx.y / args.window, blockIdx.y % args.window);
  const int output_stride = windows.size * windows.size * args.inputs, pairs = args.width * LANES;
  const size_t expert_stride = size_t(args.outputs) * output_stride;

  // A warp writes one core matrix, and reads whole 32-byte sectors in either direction.
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    const int half = pair >= pairs / 2, produced = slab * args.width + pair / 4 - half * args.width;
    const bool is_normed = args.norm.weight && produced < (args.transposed ? args.inputs : args.outputs);
    const Affine affine = affine_of(is_normed ? args.norm : Normalization{}, {}, produced);
    if (is_normed && phase + group + chunk + blockIdx.y + half + pair % 4 == 0) args.bias[produced] = affine.shift();
    float weights[2][MOST_EXPERTS];
    EACH (i, 2) {
      const int summed = (2 * chunk + half) * LANES + pair % 4 * 2 + i;
      const int output = args.transposed ? summed : produced, input = args.transposed ? produced : summed;
      const int experts = tap >= 0 && output < args.outputs && input < args.inputs ? args.experts : 0;
      EACH (k, MOST_EXPERTS)
        weights[i][k] =
            k < experts
                ? args.weight[(blockIdx.z + k) * expert_stride + output * output_stride + tap * args.inputs + input]
                : 0;
    }
    for (int n = 0; n < args.samples; n++) {
      float low = 0, high = 0;
      EACH (k, MOST_EXPERTS) {
        const float share = args.shares && k < args.experts ? args.shares[n * args.experts + k] : 1;
        low += share * weights[0][k], high += share * weights[1][k];
      }
      args.out[((size_t(blockIdx.z + n) * gridDim.x + blockIdx.x) * gridDim.y + blockIdx.y) * pairs + pair] =
          pack_bf16(low * affine.scale(), high * affine.scale());
    }
  }
}

// From each sample's gradient G: d_weight[k] = sum of shares[n][k] * G[n], and d_shares[n][k] = <G[n], weight[k]>,
// the latter in one part for each warp. `count` is the values of one expert.
struct UnmixArgs {
  const float *gradients, *weight, *shares;
  float *d_weight, *d_shares;
  int count, experts, samples;
};

constexpr int UNMIX_BATCH = 4;

KERNEL(unmix_gradient, UnmixArgs) {
  const int first = blockIdx.x * UNMIX_BATCH * THREADS + threadIdx.x;
  const auto load = [&](const float* values, int plane, int planes, int j) {
    return plane < planes && first + j * THREADS < args.count ? values[size_t(plane) * args.count + first + j * THREADS]
                                                              : 0;
  };
  float weights[MOST_EXPERTS][UNMIX_BATCH], sums[MOST_EXPERTS][UNMIX_BATCH] = {}, next[UNMIX_BATCH];
  EACH (j, UNMIX_BATCH) {
    EACH (k, MOST_EXPERTS) weights[k][j] = load(args.weight, k, args.experts, j);
    next[j] = load(args.gradients, 0, args.samples, j);
  }
  for (int n = 0; n < args.samples; n++) {
    // The next sample is on its way while this one is used.
    float gradient[UNMIX_BATCH], products[MOST_EXPERTS] = {};
    EACH (j, UNMIX_BATCH) gradient[j] = next[j], next[j] = load(args.gradients, n + 1, args.samples, j);
    EACH (k, MOST_EXPERTS) {
      const float share = k < args.experts ? args.shares[n * args.experts + k] : 0;
      EACH (j, UNMIX_BATCH) sums[k][j] += share * gradient[j], products[k] += weights[k][j] * gradient[j];
    }
    const float product = warp_sums<MOST_EXPERTS>(products);
    const int k = lane_index() / (WARP / MOST_EXPERTS);
    if (lane_index() % (WARP / MOST_EXPERTS) == 0 && k < args.experts)
      args.d_shares[(size_t(n * args.experts + k) * gridDim.x + blockIdx.x) * WARPS + warp_index()] = product;
  }
  EACH (k, MOST_EXPERTS) {
    EACH (j, UNMIX_BATCH)
      if (k < args.experts && first + j * THREADS < args.count)
        args.d_weight[size_t(k) * args.count + first + j * THREADS] = sums[k][j];
  }
}
