// The 7x7 convolutions between two fp32 attention planes and one. A thread takes four pixels of a column, so that
// each value that it reads from the staged tile serves up to four taps.
#include "common.cuh"

constexpr int SIZE = 7, TAPS = SIZE * SIZE;
constexpr int TILE = 32, RUN = TILE / WARPS, STAGED = TILE + SIZE - 1;

// The grid is (tile, channel, sample). For `plane_conv`, `other` is the weight. For `plane_conv_gradient`, it is dy
// and `out` is [channel][tap][part].
struct PlaneConvArgs {
  const float *x, *other;
  float* out;
  int inputs, h, w, transposed;

  DEVICE int top() const { return blockIdx.x / ceil_div(w, TILE) * TILE; }
  DEVICE int left() const { return blockIdx.x % ceil_div(w, TILE) * TILE; }
  DEVICE size_t index(int plane, int y, int x) const { return (size_t(plane) * h + y) * w + x; }
};

// Calls `each(tap, j, value)` with the input that each tap brings to this thread's pixel j.
template <class Each>
DEVICE void for_taps(const PlaneConvArgs& args, int plane, Each each) {
  __shared__ float staged[STAGED][STAGED];
  const int top = args.top() - SIZE / 2, left = args.left() - SIZE / 2;
  __syncthreads();
  EACH (round, ceil_div(STAGED * STAGED, THREADS)) {
    const int i = round * THREADS + threadIdx.x, y = top + i / STAGED, x = left + i % STAGED;
    if (i < STAGED * STAGED)
      staged[i / STAGED][i % STAGED] =
          y >= 0 && y < args.h && x >= 0 && x < args.w ? args.x[args.index(plane, y, x)] : 0;
  }
  __syncthreads();
  EACH (across, SIZE) {
    float column[RUN + SIZE - 1];
    EACH (i, RUN + SIZE - 1) column[i] = staged[warp_index() * RUN + i][lane_index() + across];
    EACH (down, SIZE) {
      EACH (j, RUN) each(down * SIZE + across, j, column[j + down]);
    }
  }
}

KERNEL(plane_conv, PlaneConvArgs) {
  __shared__ float weights[2 * TAPS];
  if (threadIdx.x < 2 * TAPS)
    weights[threadIdx.x] = args.other[args.transposed ? 2 * TAPS - 1 - threadIdx.x : threadIdx.x];
  float sums[RUN] = {};
  for (int input = 0; input < args.inputs; input++) {
    // Reversing all the weights flips each kernel, and also swaps the two.
    const float* kernel = weights + (args.transposed ? 1 - blockIdx.y : input) * TAPS;
    for_taps(args, blockIdx.z * args.inputs + input,
             [&](int tap, int j, float value) { sums[j] += kernel[tap] * value; });
  }
  EACH (j, RUN) {
    const int y = args.top() + warp_index() * RUN + j, x = args.left() + lane_index();
    if (y < args.h && x < args.w) args.out[args.index(blockIdx.z * gridDim.y + blockIdx.y, y, x)] = sums[j];
  }
}

KERNEL(plane_conv_gradient, PlaneConvArgs) {
  float dy[RUN], sums[2 * WARP] = {};
  EACH (j, RUN) {
    const int y = args.top() + warp_index() * RUN + j, x = args.left() + lane_index();
    dy[j] = y < args.h && x < args.w ? args.other[args.index(blockIdx.z, y, x)] : 0;
  }
  for_taps(args, blockIdx.z * args.inputs + blockIdx.y,
           [&](int tap, int j, float value) { sums[tap] += dy[j] * value; });
#pragma unroll
  for (int first = 0; first < TAPS; first += WARP) {
    const float total = block_sums<WARP>(sums + first);
    if (threadIdx.x < WARP && first + threadIdx.x < TAPS)
      store_part(args.out, blockIdx.y * TAPS + first + threadIdx.x, total);
  }
}
