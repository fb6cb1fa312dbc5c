// Routers, squeeze-excitation and their gradients are chains of tiny steps in which each sample keeps to itself. A
// launch costs several times such a step, so one block runs a sample's whole chain, with a barrier after each stage.
// src/backend/cuda/merge.rs joins the stages. The grid is (sample, share of the columns), and only a chain of one
// product has more than one share.
#include "dense.cuh"

constexpr int CHAIN_THREADS = 1024;
constexpr int MOST_STAGES = 12;

// out[sample][row][column] = factor * Σ activation(x[sample][row][k]) * weights[column][k] + bias[column], times a
// slope. Without `x` it is the sum of each sample's own weights, which are then the parts that some kernel left.
struct Product {
  const float *x, *weights, *bias, *slope_at;
  float* out;
  int rows, depth, columns;
  int sample_stride, column_stride, depth_stride, out_stride;
  // Threads that share one output.
  int ways;
  float factor;
  Activation activation, slope_of;

  DEVICE int width() const { return ceil_div(columns, gridDim.y); }

  // Weights were last used a step ago, so they come from memory. They can start while earlier kernels still run.
  DEVICE void prefetch_weights() const {
    const int count = x ? depth * columns : 0, thread = blockIdx.y * CHAIN_THREADS + threadIdx.x;
    for (int i = thread * WARP; i < count; i += gridDim.y * CHAIN_THREADS * WARP) prefetch(weights + i);
  }

  DEVICE float own_sum(int row, int column, int way) const {
    constexpr int BATCH = 8;
    const float* own = weights + size_t(blockIdx.x) * sample_stride + size_t(column) * column_stride;
    float sum = 0;
    for (int first = way; first < depth; first += BATCH * ways) {
      float values[BATCH], factors[BATCH];
      EACH (j, BATCH) {
        const int k = first + j * ways;
        factors[j] = k < depth ? own[k * depth_stride] : 0;
        values[j] = k >= depth ? 0 : x ? x[row * depth + k] : 1;
      }
      if (activation != IDENTITY)
        EACH (j, BATCH) values[j] = activated(activation, values[j]);
      EACH (j, BATCH) sum += values[j] * factors[j];
    }
    return sum;
  }

  DEVICE void run() const {
    __shared__ float of_ways[2 * CHAIN_THREADS];
    // Neighbouring threads follow whichever axis is contiguous. The odd pitch keeps both free of bank conflicts.
    const int slots = CHAIN_THREADS / ways, pitch = slots + 1, thread = threadIdx.x;
    const int slot = depth_stride == 1 ? thread / ways : thread % slots,
              way = depth_stride == 1 ? thread % ways : thread / slots;
    const int end = min((blockIdx.y + 1) * width(), columns);
    for (int row = 0; row < rows; row++)
      for (int first = blockIdx.y * width(); first < end; first += slots) {
        const int own_row = blockIdx.x * rows + row, column = first + thread;
        const bool finishes = thread < slots && column < end;
        const float shift = finishes && bias ? bias[column] : 0;
        const float at = finishes && slope_at ? slope_at[own_row * columns + column] : 0;
        of_ways[way * pitch + slot] = first + slot < end ? own_sum(own_row, first + slot, way) : 0;
        __syncthreads();
        if (finishes) {
          float sum = 0;
#pragma unroll 8
          for (int i = 0; i < ways; i++) sum += of_ways[i * pitch + thread];
          out[blockIdx.x * out_stride + row * columns + column] = (sum * factor + shift) * slope(slope_of, at);
        }
        __syncthreads();
      }
  }
};

// share * activation(x), or with `dy` its gradient. `area` is the values of a sample.
struct Pointwise {
  const float *x, *dy, *share;
  float* out;
  int area;
  Activation activation;

  DEVICE void run(int i) const {
    out[i] = (share ? *share : 1) * (dy ? dy[i] * slope(activation, x[i]) : activated(activation, x[i]));
  }
};

enum Kind : int { END, PRODUCT, POINTWISE, REMIX, SOFTMAX };

struct Stage {
  Kind kind;
  union {
    Product product;
    Pointwise pointwise;
    RemixArgs remix;
    SoftmaxArgs softmax;
  };
};

struct Chain {
  Stage stages[MOST_STAGES];
};

template <class Step>
DEVICE void for_own_pixels(const Step& step) {
  for (int i = threadIdx.x; i < step.area; i += CHAIN_THREADS) step.run(blockIdx.x * step.area + i);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(CHAIN_THREADS) per_sample(const __grid_constant__ Chain args) {
#pragma unroll 1
  for (int i = 0; i < MOST_STAGES && args.stages[i].kind != END; i++)
    if (args.stages[i].kind == PRODUCT) args.stages[i].product.prefetch_weights();
  await_earlier_kernels();
#pragma unroll 1
  for (int i = 0; i < MOST_STAGES && args.stages[i].kind != END; i++) {
    const Stage& stage = args.stages[i];
    if (stage.kind == PRODUCT) stage.product.run();
    if (stage.kind == POINTWISE) for_own_pixels(stage.pointwise);
    if (stage.kind == REMIX) for_own_pixels(stage.remix);
    if (stage.kind == SOFTMAX) for_own_pixels(stage.softmax);
  }
}
