// Reduces a feature map along W, H and C from one read: the maxima and means of the four attention views, and the
// gradients of a gate's planes. A block takes a cube of 32 x 32 pixels and `depth` channel blocks, and leaves one part
// for each line through it. A second kernel merges the parts.
#include "prologue.cuh"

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
EXPORT struct Parts {
  typename Line::Part *rows, *columns, *pixels;
  int depth;
};

// `read(tile, the cube's end, values)` gives this thread's pixels of one channel block.
template <class Line, class Read>
DEVICE void reduce_cube(const Map& map, const Parts<Line>& parts, Read read) {
  // The odd pitch keeps both rows and columns free of bank conflicts.
  __shared__ float cube[LANES][TILE][TILE + 1];
  Line pixels[TILE_ROWS];
  Tile tile(map, blockIdx.y * parts.depth);
  const int lane = lane_index(), height = min(TILE, map.h - tile.top), width = min(TILE, map.w - tile.left);
  for (const int end = min(tile.block + parts.depth, map.blocks()); tile.block < end; tile.block++) {
    Lanes values[TILE_ROWS] = {};
    read(tile, end, values);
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

EXPORT struct PoolArgs {
  Map x;
  Parts<MaxAndSum> parts;
};

KERNEL(pool, PoolArgs) {
  reduce_cube(args.x, args.parts, [&](const Tile& tile, int end, Lanes(&values)[TILE_ROWS]) {
    EACH (j, TILE_ROWS) values[j] = unpack(tile.load(args.x, j));
    tile.prefetch_next_block(args.x, end);
  });
}

EXPORT struct GateGradientArgs {
  Prologue dy;
  Map x;
  Parts<Sum> parts;
};

SHARING_KERNEL(gate_gradient, GateGradientArgs, 2) {
  __shared__ StagedPrologue staged;
  reduce_cube(args.x, args.parts, [&](const Tile& tile, int end, Lanes(&values)[TILE_ROWS]) {
    const ProloguePixels dy(args.dy, tile);
    uint4 raw[TILE_ROWS];
    EACH (j, TILE_ROWS) raw[j] = tile.load(args.x, j);
    tile.prefetch_next_block(args.x, end), tile.prefetch_next_block(args.dy.map, end);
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
EXPORT struct MergeArgs {
  Parts<Line> parts;
  Planes<float> out;
  Planes<int> positions;
  int c, h, w;
};

EXPORT constexpr int PIXELS_OF_A_BLOCK = 2 * THREADS;

// The grid's x has a block for each channel's line of the rows' plane, which also gives that channel's own value. Then
// it has blocks for the entries of the columns' plane, and for those of the pixels'.
template <class Line>
struct Entries {
  const MergeArgs<Line>& args;
  // 0 for the rows, 1 for the columns and 2 for the pixels.
  int plane, first, end, len;

  DEVICE explicit Entries(const MergeArgs<Line>& args) : args(args) {
    const int block = blockIdx.x, after_columns = args.c + ceil_div(args.c * args.w, THREADS);
    plane = block < args.c ? 0 : block < after_columns ? 1 : 2;
    len = pick(args.c * args.h, args.c * args.w, args.h * args.w);
    first = pick(block * args.h, (block - args.c) * THREADS, (block - after_columns) * PIXELS_OF_A_BLOCK);
    end = plane == 0 ? first + args.h : min(first + pick(0, THREADS, PIXELS_OF_A_BLOCK), len);
  }

  template <class T>
  DEVICE T pick(T rows, T columns, T pixels) const {
    return plane == 0 ? rows : plane == 1 ? columns : pixels;
  }

  template <class T>
  DEVICE T* of(const Planes<T>& planes, int sample) const {
    return pick(planes.rows, planes.columns, planes.pixels) + size_t(sample) * len;
  }

  DEVICE int pooled() const { return pick(args.w, args.h, args.c); }

  DEVICE Line merged(int i) const {
    constexpr int BATCH = 8;
    const int count = plane == 2 ? ceil_div(args.c, args.parts.depth * LANES) : ceil_div(pooled(), TILE);
    const auto* parts =
        pick(args.parts.rows, args.parts.columns, args.parts.pixels) + size_t(blockIdx.z) * count * len + i;
    Line merged;
    if (count == 1) return merged.merge(*parts), merged;
    for (int start = 0; start < count; start += BATCH) {
      typename Line::Part loaded[BATCH];
      EACH (j, BATCH) loaded[j] = start + j < count ? parts[size_t(start + j) * len] : Line{}.part();
      EACH (j, BATCH) merged.merge(loaded[j]);
    }
    return merged;
  }
};

KERNEL(pool_merge, MergeArgs<MaxAndSum>) {
  __shared__ float maxima[WARPS];
  __shared__ int positions[WARPS];
  const Entries<MaxAndSum> entries(args);
  const int n = blockIdx.z;
  MaxAndSum whole;
  for (int i = entries.first + threadIdx.x; i < entries.end; i += THREADS) {
    const MaxAndSum line = entries.merged(i);
    entries.of(args.out, 2 * n)[i] = line.max;
    entries.of(args.out, 2 * n + 1)[i] = __fdividef(line.sum, entries.pooled());
    entries.of(args.positions, n)[i] = line.position;
    whole.take(line.max, (i - entries.first) * args.w + line.position, line.sum);
  }
  if (entries.plane != 0) return;

  const auto keep_first = [&](float max, int position) {
    if (max > whole.max || (max == whole.max && position < whole.position)) whole.max = max, whole.position = position;
  };
  EACH (bit, 5) keep_first(shuffle_xor(whole.max, 1 << bit), shuffle_xor(whole.position, 1 << bit));
  if (lane_index() == 0) maxima[warp_index()] = whole.max, positions[warp_index()] = whole.position;
  // This has the barrier for the maxima too.
  const float sum = block_sums<1>(&whole.sum);
  if (threadIdx.x != 0) return;
  EACH (warp, WARPS) keep_first(maxima[warp], positions[warp]);
  args.out.channels[2 * n * args.c + blockIdx.x] = whole.max;
  args.out.channels[(2 * n + 1) * args.c + blockIdx.x] = __fdividef(sum, args.h * args.w);
  args.positions.channels[n * args.c + blockIdx.x] = whole.position;
}

KERNEL(gate_gradient_merge, MergeArgs<Sum>) {
  const Entries<Sum> entries(args);
  float whole = 0;
  for (int i = entries.first + threadIdx.x; i < entries.end; i += THREADS)
    whole += entries.of(args.out, blockIdx.z)[i] = entries.merged(i).sum;
  if (entries.plane != 0) return;
  whole = block_sums<1>(&whole);
  if (threadIdx.x == 0) args.out.channels[blockIdx.z * args.c + blockIdx.x] = whole;
}
