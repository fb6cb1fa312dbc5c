// A convolution's weight gradient on tensor cores: input channels are M, output channels N, and pixels K.
//
// A stage is some rows of 16 pixels of dy, and the box of x under them. Each warpgroup takes one column of the window.
// A box lies as [row][channel block][column], so M runs through a row's BLOCKS and on into the rows below: the
// window's rows fill M = 64 even where there are few channels. Rows past the window are computed and dropped.
// So that fewer are, a narrow tile's N runs through STACK rows of dy, each of which leaves its own part of the sum.
#include "pipeline.cuh"
#include "windows.cuh"

EXPORT constexpr int TILE_COLUMNS = 16;

// A set is the samples that share a kernel: one, or all. A unit of work sums a run of a set's tiles for one window
// and one slab of each side's channels. `out` is [row of the stack][part][set][output][tap][input].
EXPORT struct ConvGradientArgs {
  Source x, dy;
  float* out;
  Windows windows;
  // `tiles` are those of one slice.
  int in_slabs, out_slabs, parts, sets, tiles_across, tiles, set_tiles, run, units;
};

// Slabs and windows vary fastest, so that blocks which run together share their pixels in L2.
struct Unit {
  int in_slab, out_slab, layer, down, across, part_and_set, first_tile, end_tile;

  DEVICE Unit(const ConvGradientArgs& args, int index) {
    in_slab = index % args.in_slabs, index /= args.in_slabs;
    out_slab = index % args.out_slabs, index /= args.out_slabs;
    across = index % args.windows.groups, index /= args.windows.groups;
    down = index % args.windows.groups, index /= args.windows.groups;
    layer = index % args.windows.layers.count, part_and_set = index / args.windows.layers.count;
    // Tiles are numbered through all slices and samples.
    const int set_start = part_and_set % args.sets * args.set_tiles;
    first_tile = set_start + part_and_set / args.sets * args.run;
    end_tile = min(first_tile + args.run, set_start + args.set_tiles);
  }
};

template <int WINDOW, int BLOCKS, int N, int STACK, int TILE_ROWS>
struct GradientLoads {
  static constexpr int ROWS = TILE_ROWS + WINDOW - 1, COLUMNS = TILE_COLUMNS + WINDOW - 1;
  static constexpr int LINE = COLUMNS * PIXEL, ROW = BLOCKS * LINE, BOX = ROWS * ROW;
  static constexpr int DY_LINE = TILE_COLUMNS * PIXEL, DY_ROW = N / LANES * DY_LINE, DY = TILE_ROWS * DY_ROW;
  static constexpr int LOADED = BOX + DY, STAGE = aligned(BOX) + DY;
  static constexpr int TILES = ceil_div((WINDOW + STACK - 1) * BLOCKS, 8);
  static_assert((TILE_ROWS - STACK) * ROW + 8 * TILES * LINE <= STAGE, "the dropped rows must lie within the stage");

  static constexpr bool MN_MAJOR = true;
  static constexpr int A_M = LINE, A_STEP = 8 * LINE, B_N = DY_LINE, B_K = CORE;

  const ConvGradientArgs& args;
  int index;
  // Its first tile moves on as tiles are loaded.
  Unit unit;

  DEVICE explicit GradientLoads(const ConvGradientArgs& args) : args(args), index(blockIdx.x), unit(args, index) {}

  template <class Each>
  DEVICE void for_sources(Each each) const {
    each(args.x), each(args.dy);
  }

  DEVICE bool done() const { return index >= args.units; }

  template <class Copier>
  DEVICE void issue(const Copier& copier, uint32_t stage) const {
    const int tile = unit.first_tile % args.tiles;
    int of_x = unit.first_tile / args.tiles, of_dy = of_x;
    if (args.x.slices * args.dy.slices * args.windows.layers.size > 1) {
      const Layers& layers = args.windows.layers;
      const int n = of_dy / args.dy.slices, z = of_dy % args.dy.slices;
      of_x = args.x.slice(n, z * layers.step + layers.offsets[unit.layer]), of_dy = args.dy.slice(n, z);
    }
    const int top = tile / args.tiles_across * TILE_ROWS, left = tile % args.tiles_across * TILE_COLUMNS;
    copier.template box<ROWS, BLOCKS, COLUMNS>(stage, args.x, of_x, unit.in_slab * BLOCKS,
                                               top * args.x.step + args.windows.offsets[unit.down],
                                               left * args.x.step + args.windows.offsets[unit.across]);
    copier.template box<TILE_ROWS, N / LANES, TILE_COLUMNS>(stage + aligned(BOX), args.dy, of_dy,
                                                            unit.out_slab * (N / LANES), top, left);
  }

  DEVICE void advance() {
    if (++unit.first_tile == unit.end_tile) unit = Unit(args, index += gridDim.x);
  }
};

template <template <class, int, int> class Chip, int WINDOW, int BLOCKS, int N, int STACK, int TILE_ROWS>
DEVICE void conv_gradient(const ConvGradientArgs& args) {
  using Loads = GradientLoads<WINDOW, BLOCKS, N, STACK, TILE_ROWS>;
  using Pipeline = Chip<Loads, WINDOW * WARPGROUP, 1>;
  Pipeline chip{Loads(args)};
  if (!chip.start()) return;
  const int column = chip.warp() / 4, inputs = args.x.map.c, outputs = args.dy.map.c;
  const int output_stride = args.windows.all_taps() * inputs;
  for (int index = blockIdx.x; index < args.units; index += gridDim.x) {
    const Unit unit(args, index);
    float sums[Loads::TILES][STACK * N / 2] = {};
    chip.begin(sums);
#pragma unroll 1
    for (int tile = unit.first_tile; tile < unit.end_tile; tile++) {
      const uint32_t stage = chip.acquire();
#pragma unroll Pipeline::UNROLLED
      for (int row = 0; row < TILE_ROWS; row += STACK)
        chip.template multiply<Loads>(sums, stage + column * PIXEL, row * Loads::ROW, CORE, stage + aligned(Loads::BOX),
                                      row * Loads::DY_ROW);
      chip.release();
    }
    chip.drain(sums);

    // Eight lanes hold one block's input channels, which are one 32-byte sector of the result.
    const int first_output = unit.out_slab * N + lane_index() % 4 * 2;
    EACH (i, STACK * 2 * Loads::TILES) {
      const int stacked = i / (2 * Loads::TILES), half = i % (2 * Loads::TILES);
      const int core = half / 2 * 8 + chip.warp() % 4 * 2 + half % 2, row = core / BLOCKS - stacked;
      const int input = (unit.in_slab * BLOCKS + core % BLOCKS) * LANES + lane_index() / 4;
      const int tap = unsigned(row) < WINDOW && input < inputs
                          ? args.windows.tap(unit.layer, unit.down, unit.across, row, column)
                          : -1;
      const int left = tap < 0 ? 0 : outputs - first_output,
                copy = stacked * args.parts * args.sets + unit.part_and_set;
      float* at = args.out + (size_t(copy) * outputs + first_output) * output_stride + tap * inputs + input;
      EACH (block, N / LANES) {
        const float* pair = sums[half / 2] + stacked * (N / 2) + 4 * block + half % 2 * 2;
        if (block * LANES < left) at[0] = pair[0];
        if (block * LANES + 1 < left) at[output_stride] = pair[1];
        at += LANES * output_stride;
      }
    }
  }
}

#define GRADIENT_FOR(chip, Chip, producers, WINDOW, BLOCKS, N, STACK, ROWS)                                \
  extern "C" __global__ void __launch_bounds__(producers + WINDOW * WARPGROUP, 1)                          \
      conv_gradient_w##WINDOW##_b##BLOCKS##_n##N##_##chip(const __grid_constant__ ConvGradientArgs args) { \
    conv_gradient<Chip, WINDOW, BLOCKS, N, STACK, ROWS>(args);                                             \
  }
#define KERNELS_FOR_TILE(window, blocks, channels, stack, rows, per_sm80)                \
  IF_SM80_##per_sm80(GRADIENT_FOR(sm80, Sm80, 0, window, blocks, channels, stack, rows)) \
      IF_WGMMA(GRADIENT_FOR(sm90, Sm90, WARP, window, blocks, channels, stack, rows))

// kernels/conv_gradient.rs chooses among these. The narrower a tile, the more rows it needs for a stage to be worth its
// barriers.
KERNELS_FOR_TILE(1, 2, 16, 1, 16, 1)
KERNELS_FOR_TILE(1, 4, 32, 1, 8, 1)
KERNELS_FOR_TILE(1, 8, 32, 1, 8, 1)
KERNELS_FOR_TILE(1, 8, 64, 1, 8, 1)
KERNELS_FOR_TILE(1, 16, 128, 1, 8, 0)
KERNELS_FOR_TILE(2, 2, 16, 1, 16, 1)
KERNELS_FOR_TILE(2, 4, 32, 1, 8, 1)
KERNELS_FOR_TILE(2, 4, 64, 1, 8, 1)
KERNELS_FOR_TILE(2, 8, 32, 1, 8, 1)
KERNELS_FOR_TILE(2, 8, 64, 1, 8, 1)
KERNELS_FOR_TILE(2, 8, 128, 1, 8, 0)
KERNELS_FOR_TILE(3, 1, 8, 4, 32, 1)
KERNELS_FOR_TILE(3, 1, 32, 2, 16, 1)
KERNELS_FOR_TILE(3, 2, 16, 2, 16, 1)
KERNELS_FOR_TILE(3, 4, 32, 2, 8, 1)
KERNELS_FOR_TILE(3, 8, 32, 1, 8, 1)
KERNELS_FOR_TILE(3, 8, 64, 1, 8, 1)
