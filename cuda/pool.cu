// Reduces a feature map along W, H and C from one read: the maxima and means of the four attention views, and the
// gradients of a gate's planes. A block takes a cube of 32 x 32 pixels and `depth` channel blocks, and leaves one part
// for each line through it. A second kernel merges the parts.
#include "term.cuh"

// The cube's next channel block comes into L2 while this one is reduced.
DEVICE void prefetch_next_block(const Map& map, const Tile& tile, int depth) {
  const int next = tile.block + 1, j = lane_index() % TILE_ROWS;
  if (next < min((blockIdx.y + 1) * depth, map.blocks()) && tile.inside(j))
    prefetch(map.at(tile.n, next, tile.pixel(j)));
}

// A maximum with its first position, and a sum. Values are taken in the order of their positions.
struct MaxAndSum {
  float max = -INFINITY, sum = 0;
  int position = 0;

  DEVICE void take(float value, int at) { take(value, at, value); }
  DEVICE void take(float value, int at, float addend) {
    if (value > max) max = value, position = at;
    sum += addend;
  }

  // A maximum is a bf16, so its position fits in the low half of its bits.
  using Part = uint2;
  DEVICE Part part() const { return make_uint2(__float_as_uint(max) | position, __float_as_uint(sum)); }
  DEVICE void merge(Part part) { take(high_half(part.x), part.x & 0xFFFF, __uint_as_float(part.y)); }
};

struct Sum {
  float sum = 0;

  DEVICE void take(float value, int) { sum += value; }

  using Part = float;
  DEVICE Part part() const { return sum; }
  DEVICE void merge(Part part) { sum += part; }
};

// [n][tiles across][c][h], [n][tiles down][c][w] and [n][cubes deep][h][w].
template <class Line>
struct Parts {
  typename Line::Part *rows, *columns, *pixels;
  int depth;
};

// `read(tile, values)` gives this thread's pixels of one channel block.
template <class Line, class Read>
DEVICE void reduce_cube(const Map& map, const Parts<Line>& parts, Read read) {
  // The odd pitch keeps both rows and columns free of bank conflicts.
  __shared__ float cube[LANES][TILE][TILE + 1];
  Line pixels[TILE_ROWS];
  Tile tile(map, blockIdx.y * parts.depth);
  const int lane = lane_index(), height = min(TILE, map.h - tile.top), width = min(TILE, map.w - tile.left);
  for (const int end = min(tile.block + parts.depth, map.blocks()); tile.block < end; tile.block++) {
    Lanes values[TILE_ROWS] = {};
    read(tile, values);
    __syncthreads();
    EACH (i, LANES)
      if (tile.block * LANES + i < map.c) {
        EACH (j, TILE_ROWS) {
          pixels[j].take(values[j][i], tile.block * LANES + i);
          cube[i][tile.row(j)][lane] = values[j][i];
        }
      }
    __syncthreads();
    if (tile.channel() >= map.c) continue;

    Line row, column;
#pragma unroll 8
    for (int x = 0; x < width; x++) row.take(cube[warp_index()][lane][x], tile.left + x);
#pragma unroll 8
    for (int y = 0; y < height; y++) column.take(cube[warp_index()][y][lane], tile.top + y);
    const size_t row_part = size_t(tile.n) * ceil_div(map.w, TILE) + tile.left / TILE;
    const size_t column_part = size_t(tile.n) * ceil_div(map.h, TILE) + tile.top / TILE;
    if (lane < height) parts.rows[(row_part * map.c + tile.channel()) * map.h + tile.top + lane] = row.part();
    if (lane < width) parts.columns[(column_part * map.c + tile.channel()) * map.w + tile.left + lane] = column.part();
  }
  EACH (j, TILE_ROWS)
    if (tile.inside(j))
      parts.pixels[(size_t(tile.n) * gridDim.y + blockIdx.y) * map.area() + tile.pixel(j)] = pixels[j].part();
}

struct PoolArgs {
  Map x;
  Parts<MaxAndSum> parts;
};

KERNEL(pool, PoolArgs) {
  reduce_cube(args.x, args.parts, [&](const Tile& tile, Lanes(&values)[TILE_ROWS]) {
    EACH (j, TILE_ROWS) values[j] = unpack(tile.load(args.x, j));
    prefetch_next_block(args.x, tile, args.parts.depth);
  });
}

struct GateGradientArgs {
  Term dy;
  Map x;
  Parts<Sum> parts;
};

SHARING_KERNEL(gate_gradient, GateGradientArgs, 2) {
  __shared__ StagedTerm staged;
  reduce_cube(args.x, args.parts, [&](const Tile& tile, Lanes(&values)[TILE_ROWS]) {
    const TermPixels dy(args.dy, tile);
    uint4 raw[TILE_ROWS];
    EACH (j, TILE_ROWS) raw[j] = tile.load(args.x, j);
    prefetch_next_block(args.x, tile, args.parts.depth), prefetch_next_block(args.dy.map, tile, args.parts.depth);
    staged.fill(args.dy, tile);
    __syncthreads();
    EACH (i, LANES) {
      float own[TILE_ROWS] = {};
      dy.add_to(own, staged, i);
      EACH (j, TILE_ROWS) values[j][i] = own[j] * lane_of(raw[j], i);
    }
  });
}

template <class Line>
struct MergeArgs {
  Parts<Line> parts;
  Planes<float> out;
  Planes<int> positions;
  int c, h, w;
};

// The grid's y picks a plane of `lines` x `len`, from which `pooled` was reduced away. A warp takes one line.
struct PlaneLine {
  int n, line, lines, len, pooled;

  DEVICE PlaneLine(int c, int h, int w) : n(blockIdx.z), line(blockIdx.x * WARPS + warp_index()) {
    lines = pick(c, c, h), len = pick(h, w, w), pooled = pick(w, h, c);
  }

  template <class T>
  DEVICE static T pick(T rows, T columns, T pixels) {
    return blockIdx.y == 0 ? rows : blockIdx.y == 1 ? columns : pixels;
  }

  DEVICE size_t index(int plane, int i) const { return (size_t(plane) * lines + line) * len + i; }

  template <class Line>
  DEVICE Line merged(const Parts<Line>& all, int i) const {
    const auto* parts = pick(all.rows, all.columns, all.pixels);
    const int count = ceil_div(pooled, pick(TILE, TILE, all.depth * LANES));
    Line merged;
#pragma unroll 8
    for (int part = 0; part < count; part++) merged.merge(parts[index(n * count + part, i)]);
    return merged;
  }
};

KERNEL(pool_merge, MergeArgs<MaxAndSum>) {
  const PlaneLine at(args.c, args.h, args.w);
  if (at.line >= at.lines) return;
  float* out = at.pick(args.out.rows, args.out.columns, args.out.pixels);
  int* positions = at.pick(args.positions.rows, args.positions.columns, args.positions.pixels);
  MaxAndSum whole;
  for (int i = lane_index(); i < at.len; i += WARP) {
    const MaxAndSum line = at.merged(args.parts, i);
    out[at.index(2 * at.n, i)] = line.max;
    out[at.index(2 * at.n + 1, i)] = line.sum / at.pooled;
    positions[at.index(at.n, i)] = line.position;
    whole.take(line.max, i * args.w + line.position, line.sum);
  }
  if (blockIdx.y != 0) return;

  // A line of the rows' plane is one whole channel.
#pragma unroll
  for (int bit = WARP / 2; bit; bit /= 2) {
    const float max = shuffle_xor(whole.max, bit);
    const int position = shuffle_xor(whole.position, bit);
    if (max > whole.max || (max == whole.max && position < whole.position)) whole.max = max, whole.position = position;
  }
  const float sum = warp_sums<1>(&whole.sum);
  if (lane_index() != 0) return;
  args.out.channels[2 * at.n * args.c + at.line] = whole.max;
  args.out.channels[(2 * at.n + 1) * args.c + at.line] = sum / (args.h * args.w);
  args.positions.channels[at.n * args.c + at.line] = whole.position;
}

KERNEL(gate_gradient_merge, MergeArgs<Sum>) {
  const PlaneLine at(args.c, args.h, args.w);
  if (at.line >= at.lines) return;
  float *out = at.pick(args.out.rows, args.out.columns, args.out.pixels), whole = 0;
  for (int i = lane_index(); i < at.len; i += WARP) whole += out[at.index(at.n, i)] = at.merged(args.parts, i).sum;
  whole = warp_sums<1>(&whole);
  if (blockIdx.y == 0 && lane_index() == 0) args.out.channels[at.n * args.c + at.line] = whole;
}
