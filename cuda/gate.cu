// Sums and dot products of gated feature maps: attention, softmax-weighted fusion and their input gradients.
#include "prologue.cuh"

EXPORT constexpr int MOST_TERMS = 2;

// The gradients of each plane's maximum and mean, [n][2][..], and where the maxima were.
EXPORT struct Unpooling {
  Planes<const float> gradients;
  Planes<const int> positions;
};

EXPORT struct CombineArgs {
  Prologue terms[MOST_TERMS];
  Unpooling unpooling;
  Map out;
  SampleSums means;
};

// For each row and column of a tile: what each of its pixels gets from the means, and what one of them gets from the
// maxima.
struct StagedUnpooling {
  float4 row_mean[LANES][WARPS], row_max[LANES][WARPS], row_position[LANES][WARPS];
  float4 columns[LANES][TILE];

  DEVICE void fill(const Unpooling& from, const Tile& tile) {
    const Planes<const float>& gradients = from.gradients;
    const int n = tile.n, maxima = 2 * n, means = 2 * n + 1;
    // A channel's first maximum is also the first of its row, so its gradient joins that row's.
    const int in_row = tile.entry(from.positions.channels, n, 1, 0) - (tile.top + lane_index()) * tile.w;
    const float of_channel = tile.entry(gradients.channels, maxima, 1, 0);
    const float mean = __fdividef(tile.entry(gradients.rows, means, tile.h, tile.top), tile.w) +
                       __fdividef(tile.entry(gradients.channels, means, 1, 0), tile.h * tile.w);
    const float max =
        tile.entry(gradients.rows, maxima, tile.h, tile.top) + (unsigned(in_row) < unsigned(tile.w) ? of_channel : 0);
    const float position = tile.entry(from.positions.rows, n, tile.h, tile.top);
    columns[warp_index()][lane_index()] =
        make_float4(__fdividef(tile.entry(gradients.columns, means, tile.w, tile.left), tile.h),
                    tile.entry(gradients.columns, maxima, tile.w, tile.left),
                    tile.entry(from.positions.columns, n, tile.w, tile.left), 0);
    own_entry(row_mean) = mean, own_entry(row_max) = max, own_entry(row_position) = position;
  }
};

// What a thread's pixels get from the pooling across channels.
struct UnpooledPixels {
  float mean[TILE_ROWS], max[TILE_ROWS];
  int max_lane[TILE_ROWS];

  DEVICE UnpooledPixels(const Unpooling& from, const Tile& tile) {
    EACH (j, TILE_ROWS) {
      mean[j] = __fdividef(tile.at(from.gradients.pixels, 2 * tile.n + 1, j), tile.c);
      max[j] = tile.at(from.gradients.pixels, 2 * tile.n, j);
      max_lane[j] = tile.at(from.positions.pixels, tile.n, j) - tile.block * LANES;
    }
  }

  DEVICE void add_to(float (&out)[TILE_ROWS], const StagedUnpooling& staged, const Tile& tile, int i) const {
    const float4 means = staged.row_mean[i][warp_index()], maxima = staged.row_max[i][warp_index()];
    const float4 positions = staged.row_position[i][warp_index()], column = staged.columns[i][lane_index()];
    EACH (j, TILE_ROWS) {
      out[j] += of_row(means, j) + column.x + mean[j];
      if (of_row(positions, j) == tile.left + lane_index()) out[j] += of_row(maxima, j);
      if (column.z == tile.top + tile.row(j)) out[j] += column.y;
      if (max_lane[j] == i) out[j] += max[j];
    }
  }
};

template <bool UNPOOLS>
DEVICE void combine_tile(const CombineArgs& args) {
  __shared__ StagedPrologue staged[MOST_TERMS];
  __shared__ StagedUnpooling lines;
  const Tile tile(args.out, blockIdx.y);
  const ProloguePixels terms[MOST_TERMS] = {{args.terms[0], tile}, {args.terms[1], tile}};
  const UnpooledPixels unpooled(UNPOOLS ? args.unpooling : Unpooling{}, tile);
  EACH (k, MOST_TERMS)
    if (args.terms[k].map.data) staged[k].fill(args.terms[k], tile);
  // Two blocks to an SM are too few to hide their loads. The next channel block's turn comes about a round later.
  EACH (k, MOST_TERMS)
    if (UNPOOLS) tile.prefetch_next_block(args.terms[k].map, args.out.blocks());
  if (UNPOOLS) lines.fill(args.unpooling, tile);
  __syncthreads();

  Lanes out[TILE_ROWS];
  EACH (i, LANES) {
    float values[TILE_ROWS] = {};
    EACH (k, MOST_TERMS)
      if (args.terms[k].map.data) terms[k].add_to(values, staged[k], i);
    if (UNPOOLS) unpooled.add_to(values, lines, tile, i);
    EACH (j, TILE_ROWS) out[j][i] = tile.block * LANES + i < tile.c ? values[j] : 0;
  }
  uint4* first = args.out.at(tile.n, tile.block, tile.pixel(0));
  Lanes sums = {};
  EACH (j, TILE_ROWS)
    if (tile.inside(j)) first[j * tile.w] = pack(out[j]), sums.add(out[j]);
  if (!UNPOOLS && args.means.data) args.means.store_block(sums, tile.c);
}

SHARING_KERNEL(combine, CombineArgs, 3) { combine_tile<false>(args); }
SHARING_KERNEL(combine_and_unpool, CombineArgs, 2) { combine_tile<true>(args); }

EXPORT struct DotArgs {
  Prologue x;
  Map other;
  SampleSums out;
};

KERNEL(dot, DotArgs) {
  __shared__ StagedPrologue staged;
  const Tile tile(args.x.map, blockIdx.y);
  const ProloguePixels term(args.x, tile);
  uint4 others[TILE_ROWS];
  EACH (j, TILE_ROWS) others[j] = tile.load(args.other, j);
  staged.fill(args.x, tile);
  __syncthreads();
  Lanes sums = {};
  EACH (i, LANES) {
    float values[TILE_ROWS] = {};
    term.add_to(values, staged, i);
    EACH (j, TILE_ROWS)
      if (tile.inside(j)) sums[i] += values[j] * (args.other.data ? lane_of(others[j], i) : 1);
  }
  args.out.store_block(sums, tile.c);
}
