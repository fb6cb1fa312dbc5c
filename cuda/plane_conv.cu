// The 7x7 convolutions between two fp32 attention planes and one. A thread takes four pixels of a column, so that
// each value that it reads from the staged tile serves up to four taps.
#include "common.cuh"

constexpr int SIZE = 7, TAPS = SIZE * SIZE;
EXPORT constexpr int TILE = 32;
constexpr int RUN = TILE / WARPS, STAGED = TILE + SIZE - 1;

// The grid is (tile, 1, sample) for `plane_conv`, whose `other` is the weight. For `plane_conv_gradient`, it is (run of
// tiles, channel, sample), `other` is dy and `out` is [channel][tap][part].
EXPORT struct PlaneConvArgs {
  const float *x, *other;
  float* out;
  Gating gating;
  // The planes are cut into parts that are convolved alone, each under `part_tiles` of all the `tiles`.
  int h, w, part_h, part_w, part_tiles, tiles;
};

using Staged = float[STAGED][STAGED];

struct Tile {
  // Of its part, and within that.
  int h, w, top, left;
  // The part's first pixel in a plane.
  int origin = 0;
  const PlaneConvArgs& args;

  DEVICE Tile(const PlaneConvArgs& args, int index) : h(args.part_h), w(args.part_w), args(args) {
    if (args.part_tiles < args.tiles) {
      const int part = index / args.part_tiles, across = args.w / w;
      origin = part / across * h * args.w + part % across * w, index %= args.part_tiles;
    }
    top = index / ceil_div(w, TILE) * TILE, left = index % ceil_div(w, TILE) * TILE;
  }

  // This thread's pixel j.
  DEVICE bool inside(int j) const { return top + warp_index() * RUN + j < h && left + lane_index() < w; }
  DEVICE int pixel(int j) const { return origin + (top + warp_index() * RUN + j) * args.w + left + lane_index(); }

  // Stages this tile of some planes with its halo. A thread keeps to one column, and loads all before it stores any.
  template <int PLANES>
  DEVICE void stage(const float* planes, Staged* staged) const {
    constexpr int ROWS = THREADS / STAGED, ROUNDS = ceil_div(STAGED, ROWS);
    const int row = threadIdx.x / STAGED, column = threadIdx.x % STAGED, x = left + column - SIZE / 2;
    const auto is_own = [&](int round) { return row < ROWS && round * ROWS + row < STAGED; };
    float values[ROUNDS][PLANES];
    EACH (round, ROUNDS) {
      const int y = top + round * ROWS + row - SIZE / 2;
      const bool there = is_own(round) && unsigned(y) < unsigned(h) && unsigned(x) < unsigned(w);
      EACH (plane, PLANES) values[round][plane] = there ? planes[origin + (plane * args.h + y) * args.w + x] : 0;
    }
    EACH (i, ROUNDS * PLANES)
      if (is_own(i / PLANES)) staged[i % PLANES][i / PLANES * ROWS + row][column] = values[i / PLANES][i % PLANES];
    __syncthreads();
  }
};

// Calls `each(down, across, j, value)` with the input that each tap brings to this thread's pixel j.
template <class Each>
DEVICE void for_taps(const Staged& staged, Each each) {
  EACH (across, SIZE) {
    float column[RUN + SIZE - 1];
    EACH (i, RUN + SIZE - 1) column[i] = staged[warp_index() * RUN + i][lane_index() + across];
    EACH (k, SIZE * RUN) each(k / RUN, across, k % RUN, column[k % RUN + k / RUN]);
  }
}

// From two planes to one, or with flipped kernels from one to two.
template <int INPUTS, int OUTPUTS>
DEVICE void convolve(const PlaneConvArgs& args) {
  __shared__ Staged staged[INPUTS];
  // A kernel's column is read at once.
  __shared__ Lanes weights[2][SIZE];
  const Tile tile(args, blockIdx.x);
  const int kernel = threadIdx.x / TAPS, own = threadIdx.x % TAPS, tap = INPUTS == 2 ? own : TAPS - 1 - own;
  if (kernel < 2) weights[kernel][tap % SIZE][tap / SIZE] = args.other[threadIdx.x];
  tile.stage<INPUTS>(args.x + size_t(blockIdx.z) * INPUTS * args.h * args.w, staged);
  float sums[OUTPUTS][RUN] = {};
  EACH (input, INPUTS)
    for_taps(staged[input], [&](int down, int across, int j, float value) {
      EACH (output, OUTPUTS) sums[output][j] += weights[input + output][across][down] * value;
    });
  EACH (k, OUTPUTS * RUN)
    if (tile.inside(k % RUN)) {
      const size_t index = (size_t(blockIdx.z) * OUTPUTS + k / RUN) * args.h * args.w + tile.pixel(k % RUN);
      args.out[index] = sums[k / RUN][k % RUN];
      if (OUTPUTS == 1) args.gating.store(index, sums[k / RUN][k % RUN]);
    }
}

KERNEL(plane_conv, PlaneConvArgs) { convolve<2, 1>(args); }
KERNEL(plane_conv_adjoint, PlaneConvArgs) { convolve<1, 2>(args); }

SHARING_KERNEL(plane_conv_gradient, PlaneConvArgs, 3) {
  __shared__ Staged staged;
  const size_t area = args.h * args.w;
  float sums[2 * WARP] = {};
#pragma unroll 1
  for (int index = blockIdx.x; index < args.tiles; index += gridDim.x) {
    const Tile tile(args, index);
    float dy[RUN];
    EACH (j, RUN) dy[j] = tile.inside(j) ? args.other[blockIdx.z * area + tile.pixel(j)] : 0;
    tile.stage<1>(args.x + (2 * blockIdx.z + blockIdx.y) * area, &staged);
    for_taps(staged, [&](int down, int across, int j, float value) { sums[down * SIZE + across] += dy[j] * value; });
    __syncthreads();
  }
#pragma unroll
  for (int first = 0; first < TAPS; first += WARP) {
    const float total = block_sums<WARP>(sums + first);
    if (threadIdx.x < WARP && first + threadIdx.x < TAPS)
      store_part(args.out, blockIdx.y * TAPS + first + threadIdx.x, total);
  }
}
