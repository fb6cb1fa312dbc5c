// Dense fp32 tensors that are too large for per_sample.cu, or that sum over the samples.
#include "dense.cuh"
#include "jobs.cuh"

// A block takes SIDE x SIDE outputs, and a thread EDGE x EDGE of them.
EXPORT constexpr int SIDE = 64;
constexpr int EDGE = 4, DEPTH = 32;

// Element (i, k) of either factor, where k is the axis that is summed.
EXPORT struct Factor {
  const float* values;
  int stride, depth_stride;
  Activation activation;
};

// Each `run` of the depth leaves a whole copy of `out`.
EXPORT struct MatmulArgs {
  Factor a, b;
  const float *bias, *slope_at;
  float *out, *row_sums;
  Gating gating;
  int rows, columns, depth, run;
  Activation slope_of;
};

using Staged = float[DEPTH][SIDE + EDGE];

// A thread's share of one factor's tile. Neighbouring threads follow whichever axis is contiguous.
struct Fetched {
  static constexpr int COUNT = SIDE * DEPTH / THREADS;
  float values[COUNT];

  DEVICE static int2 place(const Factor& factor, int round) {
    const int index = round * THREADS + threadIdx.x;
    return factor.depth_stride == 1 ? make_int2(index / DEPTH, index % DEPTH) : make_int2(index % SIDE, index / SIDE);
  }

  DEVICE Fetched(const Factor& factor, int first, int count, int start, int end) {
    EACH (round, COUNT) {
      const int i = first + place(factor, round).x, k = start + place(factor, round).y;
      values[round] = i < count && k < end ? factor.values[i * factor.stride + k * factor.depth_stride] : 0;
    }
  }

  DEVICE void stage(const Factor& factor, Staged& staged) const {
    EACH (round, COUNT)
      staged[place(factor, round).y][place(factor, round).x] = activated(factor.activation, values[round]);
  }
};

SHARING_KERNEL(matmul, Jobs<MatmulArgs>, 2) {
  __shared__ __align__(16) Staged a, b;
  const auto [job, block] = args.own();
  const int across = ceil_div(job.columns, SIDE), down = ceil_div(job.rows, SIDE), part = block / (across * down);
  const int top = block / across % down * SIDE, left = block % across * SIDE,
            end = min((part + 1) * job.run, job.depth);
  // A thread's rows are neighbours. Its columns are not, so that a warp's stores are.
  const int i = threadIdx.x / (SIDE / EDGE) * EDGE, j = threadIdx.x % (SIDE / EDGE);
  float sums[EDGE][EDGE] = {}, row_sums[EDGE] = {};
  for (int start = part * job.run; start < end; start += DEPTH) {
    const Fetched rows(job.a, top, job.rows, start, end), columns(job.b, left, job.columns, start, end);
    __syncthreads();
    rows.stage(job.a, a), columns.stage(job.b, b);
    __syncthreads();
    const int depth = min(DEPTH, end - start);
#pragma unroll 4
    for (int k = 0; k < depth; k++) {
      const float4 four = *reinterpret_cast<const float4*>(&a[k][i]);
      const float own[EDGE] = {four.x, four.y, four.z, four.w};
      EACH (y, EDGE) {
        row_sums[y] += own[y];
        EACH (x, EDGE) sums[y][x] += own[y] * b[k][j + x * (SIDE / EDGE)];
      }
    }
  }
  EACH (k, EDGE * EDGE) {
    const int row = top + i + k / EDGE, column = left + j + k % EDGE * (SIDE / EDGE);
    if (row >= job.rows || column >= job.columns) continue;
    float sum = sums[k / EDGE][k % EDGE] + (job.bias ? job.bias[column] : 0);
    if (job.slope_at) sum *= slope(job.slope_of, job.slope_at[row * job.columns + column]);
    job.out[(size_t(part) * job.rows + row) * job.columns + column] = sum;
    job.gating.store(row * job.columns + column, sum);
    if (job.row_sums && column == 0) job.row_sums[row] = row_sums[k / EDGE];
  }
}

KERNEL(channel_mix, ChannelMixArgs) {
  if (thread_in_grid() < args.count) args.run(thread_in_grid() / args.area, thread_in_grid() % args.area);
}

KERNEL(softmax, SoftmaxArgs) {
  if (thread_in_grid() < args.count) args.run(thread_in_grid() / args.area, thread_in_grid() % args.area);
}
