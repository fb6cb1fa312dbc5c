// The second half of every sum that spans blocks. There are no floating-point atomics: a kernel leaves parts,
// whose number depends on the shape alone, and these kernels add them in a fixed order.
#include "common.cuh"

constexpr int MOST_OUTPUTS = 3;

// For each output, [rows][parts] -> [rows]. The grid's y is the output.
struct SumRowsArgs {
  const float* parts[MOST_OUTPUTS];
  float* out[MOST_OUTPUTS];
  int rows, count;
};

template <int STEP>
DEVICE float strided_sum(const SumRowsArgs& args, int row) {
  const float* parts = args.parts[blockIdx.y] + size_t(row) * args.count;
  float sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x % STEP; i < args.count; i += STEP) sum += parts[i];
  return sum;
}

// A warp for each row.
KERNEL(sum_short_rows, SumRowsArgs) {
  const int row = blockIdx.x * WARPS + warp_index();
  if (row >= args.rows) return;
  const float own = strided_sum<WARP>(args, row), sum = warp_sums<1>(&own);
  if (lane_index() == 0) args.out[blockIdx.y][row] = sum;
}

// A block for each row.
KERNEL(sum_long_rows, SumRowsArgs) {
  const float own = strided_sum<THREADS>(args, blockIdx.x), sum = block_sums<1>(&own);
  if (threadIdx.x == 0) args.out[blockIdx.y][blockIdx.x] = sum;
}

// [count][columns] -> [columns].
struct SumColumnsArgs {
  const float* parts;
  float* out;
  int columns, count;
};

KERNEL(sum_columns, SumColumnsArgs) {
  const int column = thread_in_grid();
  if (column >= args.columns) return;
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < args.count; i++) sum += args.parts[size_t(i) * args.columns + column];
  args.out[column] = sum;
}
