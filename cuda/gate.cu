// Sums and dot products of gated feature maps: attention, softmax-weighted fusion and their input gradients.
#include "term.cuh"

constexpr int MOST_TERMS = 2;

// The gradients of each plane's maximum and mean, [n][2][..], and where the maxima were.
struct Unpooling {
  Planes<const float> gradients;
  Planes<const int> positions;
};

struct CombineArgs {
  Term terms[MOST_TERMS];
  Unpooling unpooling;
  Map out;
};

// For one row or column: what each of its pixels gets from the means, and what one of them gets from the maxima.
struct Line {
  Lanes mean, max, position;
};

DEVICE void add_unpooling(const Unpooling& from, const Tile& tile, Lanes (&out)[TILE_ROWS]) {
  __shared__ Line rows[TILE], columns[TILE];
  const Planes<const float>& gradients = from.gradients;
  const int n = tile.n, maxima = 2 * n, means = 2 * n + 1, lane = warp_index();
  // A channel's first maximum is also the first of its row, so its gradient joins that row's.
  const bool holds_maximum = tile.entry(from.positions.channels, n, 1, 0) / tile.w == tile.top + lane_index();
  Line &row = rows[lane_index()], &column = columns[lane_index()];
  row.mean[lane] = tile.entry(gradients.rows, means, tile.h, tile.top) / tile.w +
                   tile.entry(gradients.channels, means, 1, 0) / (tile.h * tile.w);
  row.max[lane] = tile.entry(gradients.rows, maxima, tile.h, tile.top) +
                  (holds_maximum ? tile.entry(gradients.channels, maxima, 1, 0) : 0);
  row.position[lane] = tile.entry(from.positions.rows, n, tile.h, tile.top);
  column.mean[lane] = tile.entry(gradients.columns, means, tile.w, tile.left) / tile.h;
  column.max[lane] = tile.entry(gradients.columns, maxima, tile.w, tile.left);
  column.position[lane] = tile.entry(from.positions.columns, n, tile.w, tile.left);
  __syncthreads();

  const Line own = column;
  EACH (j, TILE_ROWS) {
    const Line across = rows[tile.row(j)];
    const float x = tile.left + lane_index(), y = tile.top + tile.row(j);
    const float mean = tile.at(gradients.pixels, means, j) / tile.c, max = tile.at(gradients.pixels, maxima, j);
    const int max_lane = tile.at(from.positions.pixels, n, j) - tile.block * LANES;
    EACH (i, LANES)
      out[j][i] += across.mean[i] + own.mean[i] + mean + (across.position[i] == x ? across.max[i] : 0) +
                   (own.position[i] == y ? own.max[i] : 0) + (max_lane == i ? max : 0);
  }
}

KERNEL(combine, CombineArgs) {
  const Tile tile(args.out, blockIdx.y);
  Lanes out[TILE_ROWS] = {};
  EACH (k, MOST_TERMS)
    if (args.terms[k].map.data) add_term(args.terms[k], tile, out);
  if (args.unpooling.positions.pixels) add_unpooling(args.unpooling, tile, out);
  EACH (j, TILE_ROWS) {
    out[j].keep(tile.c - tile.block * LANES);
    if (tile.inside(j)) args.out.plane(tile.n, tile.block)[tile.pixel(j)] = pack(out[j]);
  }
}

// `out` is [n][c][tile].
struct DotArgs {
  Term term;
  Map other;
  float* out;
  float factor;
};

KERNEL(dot, DotArgs) {
  const Tile tile(args.term.map, blockIdx.y);
  uint4 others[TILE_ROWS] = {};
  if (args.other.data) {
    EACH (j, TILE_ROWS) others[j] = tile.load(args.other, j);
  }
  Lanes values[TILE_ROWS] = {}, sums = {};
  add_term(args.term, tile, values);
  EACH (j, TILE_ROWS) {
    const Lanes other = unpack(others[j]);
    EACH (i, LANES)
      if (tile.inside(j)) sums[i] += values[j][i] * (args.other.data ? other[i] : 1);
  }
  const float total = block_sums<LANES>(sums.values);
  const int channel = tile.block * LANES + threadIdx.x;
  if (threadIdx.x < LANES && channel < tile.c)
    args.out[(size_t(tile.n) * tile.c + channel) * gridDim.x + blockIdx.x] = total * args.factor;
}
