// The second half of every sum that spans blocks. There are no floating-point atomics: a kernel leaves parts,
// whose number depends on the shape alone, and these kernels add them in a fixed order.
#include "jobs.cuh"

EXPORT constexpr int MOST_OUTPUTS = 3;

// For each output, [rows][parts] -> [rows]. The grid's y is the output.
EXPORT struct SumRowsArgs {
  const float* parts[MOST_OUTPUTS];
  float* out[MOST_OUTPUTS];
  int rows, count;
};

// A thread loads BATCH parts before it adds any.
template <int STEP, int BATCH>
DEVICE float strided_sum(const SumRowsArgs& args, int row) {
  const float* parts = args.parts[blockIdx.y] + size_t(row) * args.count;
  float sum = 0;
  for (int first = threadIdx.x % STEP; first < args.count; first += BATCH * STEP) {
    float values[BATCH];
    EACH (j, BATCH) values[j] = first + j * STEP < args.count ? parts[first + j * STEP] : 0;
    EACH (j, BATCH) sum += values[j];
  }
  return sum;
}

// A warp for each row.
KERNEL(sum_short_rows, SumRowsArgs) {
  const int row = blockIdx.x * WARPS + warp_index();
  if (row >= args.rows) return;
  const float own = strided_sum<WARP, 8>(args, row), sum = warp_sums<1>(&own);
  if (lane_index() == 0) args.out[blockIdx.y][row] = sum;
}

// A block for each row.
KERNEL(sum_long_rows, SumRowsArgs) {
  const float own = strided_sum<THREADS, 32>(args, blockIdx.x), sum = block_sums<1>(&own);
  if (threadIdx.x == 0) args.out[blockIdx.y][blockIdx.x] = sum;
}

// [count][columns] -> [columns]. Where columns are few, `ways` threads share each.
EXPORT struct SumColumnsArgs {
  const float* parts;
  float* out;
  int columns, count, ways;
};

KERNEL(sum_columns, Jobs<SumColumnsArgs>) {
  constexpr int BATCH = 8;
  __shared__ float of_ways[THREADS];
  const auto [job, block] = args.own();
  const int width = THREADS / job.ways, column = block * width + threadIdx.x % width;
  float sum = 0;
  for (int first = threadIdx.x / width; first < job.count && column < job.columns; first += BATCH * job.ways) {
    float values[BATCH];
    EACH (j, BATCH) {
      const int part = first + j * job.ways;
      values[j] = part < job.count ? job.parts[size_t(part) * job.columns + column] : 0;
    }
    EACH (j, BATCH) sum += values[j];
  }
  of_ways[threadIdx.x] = sum;
  __syncthreads();
  if (int(threadIdx.x) >= width || column >= job.columns) return;
  for (int way = 1; way < job.ways; way++) sum += of_ways[way * width + threadIdx.x];
  job.out[column] = sum;
}
