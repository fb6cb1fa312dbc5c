// Routers, squeeze-excitation and their gradients are chains of tiny steps in which each sample keeps to itself. A
// launch costs several times such a step, so one block runs a sample's whole chain, with a barrier after each stage.
// src/backend/cuda/merge.rs joins the stages. The grid is (sample, slice of the columns), and only a chain of one
// product has more than one slice.
#include "dense.cuh"

EXPORT constexpr int CHAIN_THREADS = 512;
EXPORT constexpr int MOST_STAGES = 12;

// A thread of a product takes QUAD outputs by QUAD terms at a time. All of a stage's threads share one multiprocessor,
// so its time is their instructions, and these are loaded four at a time along whichever axis is contiguous.
EXPORT constexpr int QUAD = 4;

struct alignas(16) Quad {
  float values[QUAD];

  DEVICE float& operator[](int i) { return values[i]; }

  // The first `count` values, and zeros after them.
  DEVICE static Quad load(const float* from, int count, bool aligned) {
    Quad quad = {};
    if (aligned && count >= QUAD)
      quad = *reinterpret_cast<const Quad*>(from);
    else if (count > 0)
      EACH (i, QUAD) quad[i] = i < count ? from[i] : 0;
    return quad;
  }
};

// out[sample][row][column] = factor * Σ activation(x[sample][row][k]) * weights[column][k] + bias[column], times a
// slope. Without `x` it is the sum of each sample's own weights, which are then the parts that some kernel left.
EXPORT struct Product {
  const float *x, *weights, *bias, *slope_at;
  float* out;
  Gating gating;
  // A block takes `width` of the columns.
  int rows, depth, columns, width;
  // The weights are lines `pitch` apart, each along k or else along the columns.
  int sample_stride, pitch, along_depth, out_stride;
  // The low bits of a thread's number, which lead along a line. The others lead across the lines.
  int line_bits;
  float factor;
  Activation activation, slope_of;

  // Weights were last used a step ago, so they come from memory. They can start while earlier kernels still run.
  DEVICE void prefetch_weights() const {
    const int count = x ? depth * columns : 0, thread = blockIdx.y * CHAIN_THREADS + threadIdx.x;
#pragma unroll 1
    for (int i = thread * WARP; i < count; i += gridDim.y * CHAIN_THREADS * WARP) prefetch(weights + i);
  }

  // The sums for `count` columns from `column` on, over every `ways`-th quad of k from `way` on.
  template <bool ALONG_DEPTH>
  DEVICE Quad own_sums(int row, int column, int count, int way, int ways) const {
    const float *own = weights + size_t(blockIdx.x) * sample_stride, *inputs = x + row * depth;
    const bool aligned = (reinterpret_cast<uintptr_t>(own) | pitch * sizeof(float)) % sizeof(Quad) == 0;
    Quad sums = {};
#pragma unroll 1
    for (int k = QUAD * way; k < depth && count > 0; k += QUAD * ways) {
      const float* corner = own + (ALONG_DEPTH ? column * pitch + k : k * pitch + column);
      const int lines = ALONG_DEPTH ? count : depth - k, length = ALONG_DEPTH ? depth - k : count;
      Quad square[QUAD], values = {{1, 1, 1, 1}};
      EACH (i, QUAD) square[i] = Quad::load(corner + i * pitch, i < lines ? length : 0, aligned);
      if (x) values = Quad::load(inputs + k, depth - k, reinterpret_cast<uintptr_t>(inputs) % sizeof(Quad) == 0);
      if (activation != IDENTITY)
        EACH (j, QUAD) values[j] = activated(activation, values[j]);
      EACH (i, QUAD)
        EACH (j, QUAD) sums[i] += (ALONG_DEPTH ? square[i][j] : square[j][i]) * values[j];
    }
    return sums;
  }

  template <bool ALONG_DEPTH>
  DEVICE void run() const {
    __shared__ Quad of_groups[CHAIN_THREADS];
    const int thread = threadIdx.x, in_line = 1 << line_bits, low = thread & (in_line - 1), high = thread >> line_bits;
    const int slot = ALONG_DEPTH ? high : low, slots = ALONG_DEPTH ? CHAIN_THREADS >> line_bits : in_line;
    const int way = ALONG_DEPTH ? low : high, ways = ALONG_DEPTH ? in_line : CHAIN_THREADS >> line_bits;
    // The ways of one warp are added by shuffles, which leaves a sum for each group of them.
    const int shuffled = (ALONG_DEPTH ? in_line - 1 : -in_line) & (WARP - 1),
              group_bits = ALONG_DEPTH ? 5 : max(5 - line_bits, 0);
    const int groups = max(ways >> group_bits, 1), end = min((blockIdx.y + 1) * width, columns);
#pragma unroll 1
    for (int row = 0; row < rows; row++)
#pragma unroll 1
      for (int first = blockIdx.y * width; first < end; first += QUAD * slots) {
        const int own_row = blockIdx.x * rows + row, column = first + thread;
        const bool finishes = thread < QUAD * slots && column < end;
        const float shift = finishes && bias ? bias[column] : 0;
        const float at = finishes && slope_at ? slope_at[own_row * columns + column] : 0;
        Quad sums = own_sums<ALONG_DEPTH>(own_row, first + QUAD * slot, end - first - QUAD * slot, way, ways);
        EACH (bit, 5)
          if (shuffled >> bit & 1)
            EACH (i, QUAD) sums[i] += shuffle_xor(sums[i], 1 << bit);
        if (!(thread & shuffled)) of_groups[(way >> group_bits) * slots + slot] = sums;
        __syncthreads();
        if (finishes) {
          float sum = 0;
#pragma unroll 4
          for (int i = 0; i < groups; i++) sum += of_groups[i * slots + thread / QUAD][thread % QUAD];
          const float result = (sum * factor + shift) * slope(slope_of, at);
          out[blockIdx.x * out_stride + row * columns + column] = result;
          gating.store(own_row * columns + column, result);
        }
        __syncthreads();
      }
  }
};

// scale * activation(x), or with `dy` its gradient. `area` is the values of a sample.
EXPORT struct Pointwise {
  const float *x, *dy, *scale;
  float* out;
  int area;
  Activation activation;

  DEVICE void run(int sample, int pixel) const {
    const int i = sample * area + pixel;
    out[i] = (scale ? *scale : 1) * (dy ? dy[i] * slope(activation, x[i]) : activated(activation, x[i]));
  }
};

// The kinds of stage.
EXPORT constexpr int PRODUCT = 1, POINTWISE = 2, CHANNEL_MIX = 3, SOFTMAX = 4;
constexpr int END = 0;

struct Stage {
  int kind;
  union {
    Product product;
    Pointwise pointwise;
    ChannelMixArgs channel_mix;
    SoftmaxArgs softmax;
  };
};

EXPORT constexpr int STAGE_BYTES = 120;
static_assert(sizeof(Stage) == STAGE_BYTES);

struct Chain {
  Stage stages[MOST_STAGES];
};

template <class Step>
DEVICE void for_own_pixels(const Step& step) {
#pragma unroll 1
  for (int i = threadIdx.x; i < step.area; i += CHAIN_THREADS) step.run(blockIdx.x, i);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(CHAIN_THREADS) per_sample(const __grid_constant__ Chain args) {
#pragma unroll 1
  for (int i = 0; i < MOST_STAGES && args.stages[i].kind != END; i++)
    if (args.stages[i].kind == PRODUCT) args.stages[i].product.prefetch_weights();
  await_earlier_kernels(), admit_next_kernel();
#pragma unroll 1
  for (int i = 0; i < MOST_STAGES && args.stages[i].kind != END; i++) {
    const Stage& stage = args.stages[i];
    if (stage.kind == PRODUCT) stage.product.along_depth ? stage.product.run<true>() : stage.product.run<false>();
    if (stage.kind == POINTWISE) for_own_pixels(stage.pointwise);
    if (stage.kind == CHANNEL_MIX) for_own_pixels(stage.channel_mix);
    if (stage.kind == SOFTMAX) for_own_pixels(stage.softmax);
  }
}
