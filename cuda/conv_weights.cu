// Between fp32 master weights, [expert][output][tap][input], and the convolution kernels. Convolution is linear, so
// a dynamic kernel's experts are mixed first and each sample is convolved once. Each expert is read once each way.
#include "jobs.cuh"
#include "norm.cuh"
#include "windows.cuh"

constexpr int MOST_EXPERTS = 8;

// `out` is [sample][phase][slab][window][chunk][place in the stage][width][8] bf16: the stages of conv.cu in their
// order. A transposed convolution sums over the weight's outputs. A norm's scale goes into the kernels, and its shift
// to `bias`. `kernels` counts the weight's, which are the experts where there is `routing`.
EXPORT struct PackArgs {
  const float *weight, *routing;
  Normalization norm;
  uint4* out;
  float* bias;
  Windows windows;
  int kernels, outputs, inputs, transposed, samples, window, width, slabs, depth, chunks;
};

// One thread's work: eight summed channels, for one produced channel and one tap. Threads are ordered so that a warp
// reads and writes whole lines in either direction.
class CoreRow {
  const PackArgs& args;
  int produced, summed, tap;
  Affine affine;

 public:
  // `kernel` may lie past the last. `packed` is the place within a sample's `rows`.
  int kernel, packed, rows;

  DEVICE CoreRow(const PackArgs& args, int index) : args(args) {
    const Windows& windows = args.windows;
    const auto take = [&](int count) {
      const int digit = index % count;
      return index /= count, digit;
    };
    const int all = args.slabs * args.width, run = args.transposed ? all : LANES, taps = args.window * args.window;
    const int cores = taps * args.depth, places = ceil_div(cores, 2) * 2, groups = windows.groups,
              phases = windows.phases;
    const int low = take(run), block = take(args.depth * args.chunks), position = take(places / args.depth);
    produced = take(all / run) * run + low, summed = block * LANES;
    const int group = take(windows.all_groups()), phase = take(windows.all_phases()),
              place = position * args.depth + block % args.depth;
    const int stage = ((phase * args.slabs + produced / args.width) * windows.all_groups() + group) * args.chunks +
                      block / args.depth;
    kernel = index, packed = (stage * places + place) * args.width + produced % args.width;
    rows = windows.all_phases() * windows.all_groups() * args.chunks * places * all;

    const int own = stage_core(args.window, args.depth, place) / args.depth;
    const bool exists = produced < (args.transposed ? args.inputs : args.outputs);
    const int layer = phase / (phases * phases) * windows.layers.count + group / (groups * groups);
    const bool repeats = places > cores && place == cores - 1;
    tap = !exists || repeats
              ? -1
              : windows.tap(layer, phase / phases % phases * groups + group / groups % groups,
                            phase % phases * groups + group % groups, own / args.window, own % args.window);
    affine = affine_of(exists ? args.norm : Normalization{}, produced);
    if (exists && args.bias && kernel + blockIdx.y + phase + group + position + block == 0)
      args.bias[produced] = affine.shift();
  }

  // Zeros where there is no such kernel, tap or channel.
  DEVICE Lanes load(int from) const {
    const int output_stride = args.windows.all_taps() * args.inputs, step = args.transposed ? output_stride : 1;
    const int count = tap < 0 || from >= args.kernels ? 0 : (args.transposed ? args.outputs : args.inputs) - summed;
    const float* at = args.weight + size_t(from) * args.outputs * output_stride + tap * args.inputs +
                      (args.transposed ? summed * output_stride + produced : produced * output_stride + summed);
    Lanes values;
    if (step == 1 && count >= LANES && reinterpret_cast<uintptr_t>(at) % alignof(Lanes) == 0)
      values = *reinterpret_cast<const Lanes*>(at);
    else
      EACH (i, LANES) values[i] = i < count ? at[i * step] : 0;
    return values;
  }

  DEVICE void store(int sample, Lanes values) const {
    EACH (i, LANES) values[i] *= affine.scale;
    args.out[size_t(sample) * rows + packed] = pack(values);
  }
};

SHARING_KERNEL(pack_weights, Jobs<PackArgs>, 6) {
  const auto [job, block] = args.own();
  const CoreRow row(job, block * THREADS + threadIdx.x);
  if (row.kernel < job.kernels) row.store(row.kernel, row.load(row.kernel));
}

// The grid's y divides the samples.
SHARING_KERNEL(mix_weights, PackArgs, 2) {
  const CoreRow row(args, thread_in_grid());
  if (row.kernel > 0) return;
  Lanes experts[MOST_EXPERTS];
  EACH (k, MOST_EXPERTS) experts[k] = row.load(k);
  for (int n = blockIdx.y; n < args.samples; n += gridDim.y) {
    Lanes mixed = {};
    EACH (k, MOST_EXPERTS) mixed.add(experts[k], k < args.kernels ? args.routing[n * args.kernels + k] : 0);
    row.store(n, mixed);
  }
}

// From each sample's gradient G: d_weight[k] = sum of routing[n][k] * G[n], and d_routing[n][k] = <G[n], weight[k]>,
// the latter in one part for each block. `count` is the values of one expert.
EXPORT struct UnmixArgs {
  const float *gradients, *weight, *routing;
  float* d_weight;
  SampleSums d_routing;
  int count, experts, samples;
};

// A thread has VALUES of each expert, and loads those of SAMPLES before it uses any.
EXPORT constexpr int VALUES = 2;
constexpr int SAMPLES = 16, SUMMED_TOGETHER = WARP / MOST_EXPERTS;

SHARING_KERNEL(unmix_gradient, UnmixArgs, 2) {
  __shared__ Lanes routing[SAMPLES];
  __shared__ float of_warps[WARPS][SAMPLES * MOST_EXPERTS];
  const int first = blockIdx.x * VALUES * THREADS + threadIdx.x;
  const auto load = [&](const float* values, int plane, int planes, int j) {
    return plane < planes && first + j * THREADS < args.count ? values[size_t(plane) * args.count + first + j * THREADS]
                                                              : 0;
  };
  float weights[MOST_EXPERTS][VALUES], sums[MOST_EXPERTS][VALUES] = {};
  EACH (i, MOST_EXPERTS * VALUES)
    weights[i / VALUES][i % VALUES] = load(args.weight, i / VALUES, args.experts, i % VALUES);
  for (int start = 0; start < args.samples; start += SAMPLES) {
    float gradients[SAMPLES][VALUES];
    EACH (i, SAMPLES * VALUES)
      gradients[i / VALUES][i % VALUES] = load(args.gradients, start + i / VALUES, args.samples, i % VALUES);
    // Each of the first threads stands for one sample and one expert.
    const int n = start + threadIdx.x / MOST_EXPERTS, expert = threadIdx.x % MOST_EXPERTS;
    const bool is_assigned = threadIdx.x < SAMPLES * MOST_EXPERTS,
               exists = is_assigned && n < args.samples && expert < args.experts;
    if (is_assigned) routing[n - start][expert] = exists ? args.routing[n * args.experts + expert] : 0;
    __syncthreads();
    EACH (group, SAMPLES / SUMMED_TOGETHER) {
      float products[WARP] = {};
      EACH (i, WARP) {
        const int sample = group * SUMMED_TOGETHER + i / MOST_EXPERTS, k = i % MOST_EXPERTS;
        EACH (j, VALUES)
          sums[k][j] += routing[sample][k] * gradients[sample][j], products[i] += weights[k][j] * gradients[sample][j];
      }
      of_warps[warp_index()][group * WARP + lane_index()] = warp_sums<WARP>(products);
    }
    __syncthreads();
    if (!exists) continue;
    float total = 0;
    EACH (warp, WARPS) total += of_warps[warp][threadIdx.x];
    args.d_routing.store(n, expert, blockIdx.x, gridDim.x, total);
  }
  EACH (i, MOST_EXPERTS * VALUES)
    if (i / VALUES < args.experts && first + i % VALUES * THREADS < args.count)
      args.d_weight[size_t(i / VALUES) * args.count + first + i % VALUES * THREADS] = sums[i / VALUES][i % VALUES];
}
