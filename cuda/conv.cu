// Convolution and its transpose on tensor cores: pixels are M, output channels N, and input channels K.
//
// A tile is 16 rows by 8 * ACROSS columns of one slice by N channels, and a warp owns two of its rows. A stage is DEPTH
// blocks of input channels of one window: a box with its halo, which serves every tap by moving the operand's start,
// and the weights, which conv_weights.cu packs so that they are one contiguous copy.
#include "pipeline.cuh"
#include "windows.cuh"

EXPORT constexpr int TILE_ROWS = 2 * WARPS;

// A unit of work is a run of tiles for one sample, phase and slab of N channels. It leaves one part of the
// moments for each warp, so their order depends on the shape alone and not on the grid.
//
// Split-K: where the smallest tile still leaves few units, each y of the grid takes `chunks` of `all_chunks` of input
// channels, and leaves its sums in `partials`. A second launch with no chunks adds those up and does the rest.
EXPORT struct ConvArgs {
  Source x;
  const uint4* weights;
  const float *bias, *mean_gradient;
  Map addend, out;
  Moments moments;
  float4* partials;
  Windows windows;
  int sample_stages, slabs, chunks, all_chunks, splits, tiles_across, tiles, run, units;
  // Of a volume's output: the tiles in each slice, and its rows. For a picture, the first is 0.
  int slice_tiles, rows;
  Activation activation;
};

// Slabs and phases vary fastest, so that blocks which run together share their input in L2.
struct Unit {
  int slab, phase, n, first_tile, end_tile;

  DEVICE Unit(const ConvArgs& args, int index) {
    const int phases = args.windows.all_phases(), runs = ceil_div(args.tiles, args.run);
    slab = index % args.slabs, index /= args.slabs;
    phase = index % phases, index /= phases;
    first_tile = index % runs * args.run, end_tile = min(first_tile + args.run, args.tiles);
    n = index / runs;
  }
};

template <int WINDOW, int N, int ACROSS, int DEPTH>
struct ConvLoads {
  static constexpr int ROWS = TILE_ROWS + WINDOW - 1, COLUMNS = 8 * ACROSS + WINDOW - 1;
  static constexpr int LINE = COLUMNS * PIXEL, ROW = DEPTH * LINE, BOX = ROWS * ROW;
  static constexpr int PRODUCTS = ceil_div(WINDOW * WINDOW * DEPTH, 2), WEIGHTS = PRODUCTS * 2 * N * PIXEL;
  static constexpr int LOADED = BOX + WEIGHTS, STAGE = aligned(BOX) + WEIGHTS;

  static constexpr bool MN_MAJOR = false;
  static constexpr int A_M = ROW, A_STEP = CORE, B_N = CORE, B_K = N * PIXEL;

  // Where in the box a product's first or second block of channels starts.
  DEVICE static int start(int product, int half) {
    const int core = stage_core(WINDOW, DEPTH, 2 * product + half), tap = core / DEPTH;
    return tap / WINDOW * ROW + tap % WINDOW * PIXEL + core % DEPTH * LINE;
  }

  const ConvArgs& args;
  int index, tile, group = 0, chunk = 0;
  // What the current tile and window give.
  int slice, top, left, first_stage;

  DEVICE explicit ConvLoads(const ConvArgs& args) : args(args), index(blockIdx.x), tile(-1) { locate(); }

  DEVICE void locate() {
    const Unit unit(args, index);
    const Windows& windows = args.windows;
    const int groups = windows.groups;
    slice = unit.n, tile = max(tile, unit.first_tile);
    int own = tile, phase = unit.phase, window = group;
    if (args.slice_tiles) {
      const Layers& layers = windows.layers;
      const int phases = windows.phases * windows.phases,
                layer = phase / phases * layers.count + group / (groups * groups);
      slice = args.x.slice(unit.n, tile / args.slice_tiles * layers.step + layers.offsets[layer]);
      own %= args.slice_tiles, phase %= phases, window %= groups * groups;
    }
    top = own / args.tiles_across * TILE_ROWS * args.x.step +
          windows.offsets[phase / windows.phases * groups + window / groups];
    left = own % args.tiles_across * 8 * ACROSS * args.x.step +
           windows.offsets[phase % windows.phases * groups + window % groups];
    first_stage = unit.n * args.sample_stages +
                  ((unit.phase * args.slabs + unit.slab) * windows.all_groups() + group) * args.all_chunks;
  }

  template <class Each>
  DEVICE void for_sources(Each each) const {
    each(args.x);
  }

  DEVICE bool done() const { return index >= args.units || (ACROSS == 1 && !args.chunks); }

  template <class Copier>
  DEVICE void issue(const Copier& copier, uint32_t stage) const {
    const int own = chunk + (ACROSS == 1 ? blockIdx.y * args.chunks : 0);
    copier.template box<ROWS, DEPTH, COLUMNS>(stage, args.x, slice, own * DEPTH, top, left);
    copier.template bytes<WEIGHTS>(stage + aligned(BOX), args.weights + size_t(first_stage + own) * (WEIGHTS / PIXEL));
  }

  DEVICE void advance() {
    if (++chunk < args.chunks) return;
    chunk = 0;
    if (++group == args.windows.all_groups()) {
      group = 0;
      if (++tile == Unit(args, index).end_tile) tile = -1, index += gridDim.x;
    }
    locate();
  }
};

// Where a thread's sums belong. It holds two channels of each block, for one pixel in every eight columns of its
// warp's two rows, so a warp's stores are 128 contiguous bytes.
template <int N, int ACROSS>
struct Place {
  static constexpr int PIXELS = 2 * ACROSS;
  const Map& out;
  int n, first_block, phases, top, left, rows_left;

  DEVICE Place(const ConvArgs& args, const Unit& unit, int tile, int warp)
      : out(args.out), n(unit.n), first_block(unit.slab * (N / LANES)), phases(args.windows.phases) {
    int z = 0, phase = unit.phase;
    if (args.slice_tiles) {
      z = tile / args.slice_tiles * args.windows.layers.phases + phase / (phases * phases);
      tile %= args.slice_tiles, phase %= phases * phases;
    }
    const int row = (tile / args.tiles_across * TILE_ROWS + 2 * warp) * phases + phase / phases;
    top = z * args.rows + row, rows_left = args.rows - row;
    left = (tile % args.tiles_across * 8 * ACROSS + lane_index() / 4) * phases + phase % phases;
  }

  DEVICE int y(int pixel) const { return top + pixel / ACROSS * phases; }
  DEVICE int x(int pixel) const { return left + pixel % ACROSS * 8 * phases; }
  DEVICE bool inside(int pixel) const {
    return pixel / ACROSS * phases < rows_left && pixel % ACROSS * 8 * phases < out.w - left;
  }

  DEVICE static float* pair(float (&sums)[ACROSS][N / 2], int pixel, int block) {
    return sums[pixel % ACROSS] + 4 * block + pixel / ACROSS * 2;
  }

  // Calls `each(whether it is there, a pair of channels in map, their two sums)` for each block of a pixel.
  template <class Each>
  DEVICE void for_pairs(const Map& map, float (&sums)[ACROSS][N / 2], int pixel, Each each) const {
    const int blocks = inside(pixel) ? out.blocks() - first_block : 0;
    uint32_t* at = reinterpret_cast<uint32_t*>(map.at(n, first_block, y(pixel) * out.w + x(pixel))) + lane_index() % 4;
    EACH (block, N / LANES) each(block < blocks, at, pair(sums, pixel, block)), at += 4 * out.area();
  }

  DEVICE void store(float (&sums)[ACROSS][N / 2]) const {
    EACH (pixel, PIXELS)
      for_pairs(out, sums, pixel, [&](bool there, uint32_t* at, const float* own) {
        if (there) *at = pack_bf16(own[0], own[1]);
      });
  }
};

// What is added to each channel of a unit. A lane holds every 32nd, since loading them for each tile would stall it.
template <int N>
struct UnitShifts {
  float own[ceil_div(N, WARP)];

  DEVICE UnitShifts(const ConvArgs& args, const Unit& unit) {
    EACH (i, ceil_div(N, WARP)) {
      const int channel = unit.slab * N + i * WARP + lane_index();
      const float bias = args.bias && channel < args.out.c ? args.bias[channel] : 0;
      const float mean =
          args.mean_gradient && channel < args.out.c ? args.mean_gradient[unit.n * args.out.c + channel] : 0;
      own[i] = bias + __fdividef(mean, args.out.area());
    }
  }
};

// The sums start from all that is added to the convolution. These loads wait beside the first stage, and the
// epilogue is left with stores alone.
template <int N, int ACROSS>
DEVICE void start_sums(const ConvArgs& args, const Place<N, ACROSS>& place, const UnitShifts<N>& shifts,
                       float (&sums)[ACROSS][N / 2]) {
  if (args.addend.data)
    EACH (pixel, place.PIXELS)
      place.for_pairs(args.addend, sums, pixel, [](bool there, const uint32_t* at, float* own) {
        const uint32_t pair = there ? *at : 0;
        own[0] = low_half(pair), own[1] = high_half(pair);
      });
  if (args.bias || args.mean_gradient)
    EACH (i, N / 4) {
      const float shift = shuffle(shifts.own[i / 8], i / 2 % 4 * LANES + lane_index() % 4 * 2 + i % 2);
      EACH (pixel, place.PIXELS) place.pair(sums, pixel, i / 2)[i % 2] += shift;
    }
}

// Split-K partials lie as the threads hold them: [split][unit][four sums][thread].
template <int COUNT>
DEVICE float4* partial_of(const ConvArgs& args, int split, int unit) {
  return args.partials + (split * args.units + unit) * (COUNT / 4 * THREADS) + threadIdx.x;
}

template <int COUNT>
DEVICE void store_partial(const ConvArgs& args, int unit, const float (&sums)[COUNT]) {
  float4* to = partial_of<COUNT>(args, blockIdx.y, unit);
  EACH (i, COUNT / 4) to[i * THREADS] = make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
}

template <int COUNT>
DEVICE void add_partials(const ConvArgs& args, int unit, float (&sums)[COUNT]) {
#pragma unroll 2
  for (int split = 0; split < args.splits; split++)
    EACH (i, COUNT / 4) {
      const float4 four = partial_of<COUNT>(args, split, unit)[i * THREADS];
      sums[4 * i] += four.x, sums[4 * i + 1] += four.y, sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
    }
}

template <Activation ACTIVATION, int TILES, int COUNT>
DEVICE void activate(float (&sums)[TILES][COUNT]) {
  EACH (i, TILES * COUNT) sums[i / COUNT][i % COUNT] = activated(ACTIVATION, sums[i / COUNT][i % COUNT]);
}

// The result's sums and sums of squares over a unit's tiles. Eight lanes hold the same channels, so each of them keeps
// one of the eight sums that two blocks have between them: lane / 4 is 4 * block + 2 * moment + channel.
template <int N>
struct UnitMoments {
  float totals[ceil_div(N, 2 * LANES)] = {};

  template <int ACROSS>
  DEVICE void add(const Place<N, ACROSS>& place, float (&sums)[ACROSS][N / 2]) {
#pragma unroll
    for (int first = 0; first < N / LANES; first += 2) {
      float own[8] = {};
      EACH (pixel, place.PIXELS) {
        EACH (i, N > LANES ? 4 : 2) {
          const float value = place.pair(sums, pixel, first + i / 2)[i % 2];
          if (place.inside(pixel)) own[i / 2 * 4 + i % 2] += value, own[i / 2 * 4 + 2 + i % 2] += value * value;
        }
      }
      totals[first / 2] += warp_sums<8, 4>(own);
    }
  }

  DEVICE void store(const ConvArgs& args, int index, int warp) const {
    const int lane = lane_index(), parts = args.units / args.slabs * WARPS, part = index / args.slabs * WARPS + warp;
    float* out = lane / 8 % 2 ? args.moments.second : args.moments.first;
#pragma unroll
    for (int first = 0; first < N; first += 2 * LANES) {
      const int own = first + lane / 16 * LANES + lane % 4 * 2 + lane / 4 % 2, channel = index % args.slabs * N + own;
      if (out && own < N && channel < args.out.c) out[size_t(channel) * parts + part] = totals[first / (2 * LANES)];
    }
  }
};

template <template <class, int, int> class Chip, int WINDOW, int N, int ACROSS, int DEPTH, int PER_SM>
DEVICE void conv(const ConvArgs& args) {
  using Loads = ConvLoads<WINDOW, N, ACROSS, DEPTH>;
  Chip<Loads, THREADS, PER_SM> chip{Loads(args)};
  if (!chip.start()) return;
  const int stages = args.windows.all_groups() * args.chunks;
  for (int index = blockIdx.x; index < args.units; index += gridDim.x) {
    const Unit unit(args, index);
    const UnitShifts<N> shifts(args, unit);
    UnitMoments<N> moments;
    for (int tile = unit.first_tile; tile < unit.end_tile; tile++) {
      float sums[ACROSS][N / 2] = {};
      const Place<N, ACROSS> place(args, unit, tile, chip.warp());
      start_sums(args, place, shifts, sums);
      if (ACROSS == 1) add_partials(args, index, sums[0]);
      chip.begin(sums);
#pragma unroll 1
      for (int i = 0; i < stages; i++) {
        const uint32_t stage = chip.acquire(), pixels = stage + chip.warp() / 4 * (TILE_ROWS / 2) * Loads::ROW;
        EACH (product, Loads::PRODUCTS)
          chip.template multiply<Loads>(sums, pixels, Loads::start(product, 0),
                                        Loads::start(product, 1) - Loads::start(product, 0),
                                        stage + aligned(Loads::BOX), product * 2 * Loads::B_K);
        chip.release();
      }
      chip.drain(sums);
      if (ACROSS == 1 && gridDim.y > 1) {
        store_partial(args, index, sums[0]);
        continue;
      }
      if (args.activation == RELU) activate<RELU>(sums);
      // A larger tile has no registers to spare for SiLU, and is never chosen for it.
      if (N * ACROSS <= 64 && args.activation == SILU) activate<SILU>(sums);
      if (args.moments.first) moments.add(place, sums);
      place.store(sums);
    }
    if (args.moments.first) moments.store(args, index, chip.warp());
  }
}

#define CONV_FOR(chip, Chip, threads, per_sm, WINDOW, N, ACROSS, DEPTH)                              \
  extern "C" __global__ void __launch_bounds__(threads, per_sm)                                      \
      conv_w##WINDOW##_n##N##_a##ACROSS##_d##DEPTH##_##chip(const __grid_constant__ ConvArgs args) { \
    conv<Chip, WINDOW, N, ACROSS, DEPTH, per_sm>(args);                                              \
  }
#define KERNELS_FOR_TILE(window, channels, across, depth, per_sm80, per_sm90)                  \
  IF_SM80_##per_sm80(CONV_FOR(sm80, Sm80, THREADS, per_sm80, window, channels, across, depth)) \
      IF_WGMMA(CONV_FOR(sm90, Sm90, THREADS + WARP, per_sm90, window, channels, across, depth))

// kernels/conv.rs takes the tile that should finish soonest, and the first of equals. Few taps or few pixels need more
// depth for a stage to be worth its barriers. Two blocks share an SM where registers allow, so that one multiplies
// while the other stores.
KERNELS_FOR_TILE(1, 128, 2, 4, 1, 1)
KERNELS_FOR_TILE(1, 64, 2, 4, 1, 2)
KERNELS_FOR_TILE(1, 32, 2, 4, 2, 2)
KERNELS_FOR_TILE(1, 16, 4, 4, 2, 2)
KERNELS_FOR_TILE(1, 8, 4, 4, 2, 2)
KERNELS_FOR_TILE(1, 32, 1, 8, 2, 2)
KERNELS_FOR_TILE(2, 128, 2, 2, 1, 1)
KERNELS_FOR_TILE(2, 64, 2, 2, 1, 2)
KERNELS_FOR_TILE(2, 32, 2, 2, 2, 2)
KERNELS_FOR_TILE(2, 16, 4, 2, 2, 2)
KERNELS_FOR_TILE(2, 8, 4, 2, 2, 2)
KERNELS_FOR_TILE(2, 32, 1, 4, 2, 2)
KERNELS_FOR_TILE(3, 128, 2, 2, 1, 1)
KERNELS_FOR_TILE(3, 64, 4, 2, 0, 1)
KERNELS_FOR_TILE(3, 64, 2, 2, 1, 2)
KERNELS_FOR_TILE(3, 32, 4, 2, 0, 2)
KERNELS_FOR_TILE(3, 32, 2, 2, 2, 2)
KERNELS_FOR_TILE(3, 16, 4, 2, 2, 2)
KERNELS_FOR_TILE(3, 8, 4, 1, 2, 2)
KERNELS_FOR_TILE(3, 8, 4, 2, 2, 2)
KERNELS_FOR_TILE(3, 32, 1, 2, 2, 2)
