// Small dense fp32 tensors: matrix products, channel mixes and softmax.
#include "common.cuh"

// These products are too small to fill the card, so their time is latency. A small tile of outputs makes many
// blocks, and a deep one makes few rounds of loads.
constexpr int SIDE = 16, DEPTH = 256;

// Element (i, k) of either factor, where k is the axis that is summed.
struct Factor {
  const float* values;
  int stride, depth_stride;
  Activation activation;
};

struct MatmulArgs {
  Factor a, b;
  const float *bias, *slope_at;
  float *out, *row_sums;
  int rows, columns, depth;
  Activation slope_of;
};

// Four floats of padding keep a warp's 16-byte reads in different banks.
using Staged = float[SIDE][DEPTH + 4];

DEVICE void stage(const Factor& factor, int first, int count, int start, int depth, Staged& staged) {
  constexpr int ROUNDS = SIDE * DEPTH / THREADS;
  // Neighbouring threads follow whichever axis is contiguous.
  const auto place = [&](int round, int& i, int& k) {
    const int index = round * THREADS + threadIdx.x;
    i = factor.depth_stride == 1 ? index / DEPTH : index % SIDE,
    k = factor.depth_stride == 1 ? index % DEPTH : index / SIDE;
    return first + i < count && start + k < depth;
  };
  float values[ROUNDS];
  int i, k;
  EACH (round, ROUNDS)
    values[round] =
        place(round, i, k) ? factor.values[(first + i) * factor.stride + (start + k) * factor.depth_stride] : 0;
  EACH (round, ROUNDS) {
    const bool inside = place(round, i, k);
    staged[i][k] = inside ? activated(factor.activation, values[round]) : 0;
  }
}

KERNEL(matmul, MatmulArgs) {
  __shared__ __align__(16) Staged a, b;
  const int i = threadIdx.x / SIDE, j = threadIdx.x % SIDE, row = blockIdx.x * SIDE + i, column = blockIdx.y * SIDE + j;
  float sum = 0, row_sum = 0;
  for (int start = 0; start < args.depth; start += DEPTH) {
    __syncthreads();
    stage(args.a, blockIdx.x * SIDE, args.rows, start, args.depth, a);
    stage(args.b, blockIdx.y * SIDE, args.columns, start, args.depth, b);
    __syncthreads();
    const int depth = min(DEPTH, args.depth - start);
#pragma unroll 4
    for (int k = 0; k < depth; k += 4) {
      const float4 p = *reinterpret_cast<const float4*>(&a[i][k]), q = *reinterpret_cast<const float4*>(&b[j][k]);
      sum += (p.x * q.x + p.y * q.y) + (p.z * q.z + p.w * q.w);
      row_sum += (p.x + p.y) + (p.z + p.w);
    }
  }
  if (row >= args.rows || column >= args.columns) return;
  if (args.bias) sum += args.bias[column];
  if (args.slope_at) sum *= slope(args.slope_of, args.slope_at[row * args.columns + column]);
  args.out[row * args.columns + column] = sum;
  if (args.row_sums && column == 0) args.row_sums[row] = row_sum;
}

constexpr int MOST_REMIX = 4;

// A thread takes all channels of one of `count` pixels, which come in samples of `area`.
struct RemixArgs {
  const float *x, *addend;
  float* out;
  int count, area, inputs, outputs;
  float weights[MOST_REMIX][MOST_REMIX], constant;
};

DEVICE size_t channel_at(int pixel, int area, int channels, int channel) {
  return (size_t(pixel / area) * channels + channel) * area + pixel % area;
}

KERNEL(remix, RemixArgs) {
  const int pixel = thread_in_grid();
  if (pixel >= args.count) return;
  float x[MOST_REMIX];
  EACH (j, MOST_REMIX) x[j] = j < args.inputs ? args.x[channel_at(pixel, args.area, args.inputs, j)] : 0;
  EACH (i, MOST_REMIX) {
    if (i >= args.outputs) return;
    const size_t at = channel_at(pixel, args.area, args.outputs, i);
    float sum = args.constant + (args.addend ? args.addend[at] : 0);
    EACH (j, MOST_REMIX) sum += args.weights[i][j] * x[j];
    args.out[at] = sum;
  }
}

// For the gradient, `x` is the softmax's result.
struct SoftmaxArgs {
  const float *x, *dy;
  float* out;
  int count, area, channels;

  DEVICE size_t at(int channel) const { return channel_at(thread_in_grid(), area, channels, channel); }
};

KERNEL(softmax, SoftmaxArgs) {
  if (thread_in_grid() >= args.count) return;
  float largest = -INFINITY, total = 0;
  for (int c = 0; c < args.channels; c++) largest = max(largest, args.x[args.at(c)]);
  for (int c = 0; c < args.channels; c++) total += expf(args.x[args.at(c)] - largest);
  for (int c = 0; c < args.channels; c++) args.out[args.at(c)] = expf(args.x[args.at(c)] - largest) / total;
}

KERNEL(softmax_gradient, SoftmaxArgs) {
  if (thread_in_grid() >= args.count) return;
  float expected = 0;
  for (int c = 0; c < args.channels; c++) expected += args.x[args.at(c)] * args.dy[args.at(c)];
  for (int c = 0; c < args.channels; c++) args.out[args.at(c)] = args.x[args.at(c)] * (args.dy[args.at(c)] - expected);
}
