// The two ways of feeding tensor cores, behind one interface, so that each convolution is written once.
//
//   Sm90  A producer warp fills a ring of stages with TMA, and warpgroups multiply straight from it with wgmma.
//   Sm80  All threads fill the same ring with cp.async, and warps multiply with ldmatrix and mma.sync.
//
// Both see a stage as 8x8 core matrices of 128 contiguous bytes: eight neighbouring pixels of one channel block.
// A product is M = 64 for each group of four warps, and leaves its sums in the same registers on both.
//
// A kernel brings a `Loads` cursor over all the stages of its block: STAGE and LOADED bytes, done(),
// issue(copier, address), advance() and for_sources(each). PER_SM blocks share an SM, which sets the size of the ring.
#pragma once

#include "common.cuh"

EXPORT constexpr int PIXEL = 16;
constexpr int CORE = 8 * PIXEL;
EXPORT constexpr int WARPGROUP = 4 * WARP;
constexpr int MOST_STAGES = 16;
// Bytes for the rings. Hopper's blocks divide theirs. On sm_80, two blocks fit an A100's SM, and one that is alone
// stays within the 99 KB that RTX cards allow.
EXPORT constexpr int SM90_RINGS = 220 * 1024, SM80_RING = 80 * 1024, SM80_ONLY_RING = 96 * 1024;

__host__ __device__ constexpr int aligned(int bytes) { return ceil_div(bytes, CORE) * CORE; }
__host__ __device__ constexpr int stages_in(int budget, int stage) {
  return budget / stage < MOST_STAGES ? budget / stage : MOST_STAGES;
}

// A feature map from which boxes of every `step`-th pixel are cut, with zeros outside it. A box lands as
// [row][channel block][column], so that stepping through a row's blocks leads on into the next row's.
EXPORT struct Source {
  TensorMap boxes;
  Map map;
  // A sample has `slices` of `rows` each. They are numbered through all samples, `slice_stride` pixels apart, and
  // with `sample_slices` numbers for each sample, so that TMA needs one axis for both.
  int step, rows, slices, sample_slices;
  unsigned slice_stride;

  // Past either end of a volume it is -1, which has zeros, and never a slice of another sample.
  DEVICE int slice(int n, int z) const { return unsigned(z) < unsigned(slices) ? n * sample_slices + z : -1; }
};

template <class Loads, int CONSUMERS, int PER_SM>
class Sm80 {
  static constexpr int STAGES = stages_in(PER_SM == 1 ? SM80_ONLY_RING : SM80_RING, Loads::STAGE);
  static_assert(STAGES >= 2);

  struct Copier {
    template <int ROWS, int BLOCKS, int COLUMNS>
    DEVICE void box(uint32_t to, const Source& source, int slice, int block, int top, int left) const {
      const Map& map = source.map;
      const uint4* first = map.plane(0, block) + size_t(unsigned(max(slice, 0))) * source.slice_stride;
      const int blocks = slice < 0 ? 0 : map.blocks() - block;
#pragma unroll 1
      for (int i = threadIdx.x; i < ROWS * BLOCKS * COLUMNS; i += CONSUMERS) {
        const int y = top + i / (BLOCKS * COLUMNS) * source.step, b = i / COLUMNS % BLOCKS,
                  x = left + i % COLUMNS * source.step;
        const bool inside = b < blocks && unsigned(y) < unsigned(source.rows) && unsigned(x) < unsigned(map.w);
        cp_async_16(to + i * PIXEL, inside ? first + ((b * map.h + y) * map.w + x) : map.data, inside);
      }
    }

    template <int BYTES>
    DEVICE void bytes(uint32_t to, const uint4* from) const {
#pragma unroll 1
      for (int i = threadIdx.x; i < BYTES / PIXEL; i += CONSUMERS) cp_async_16(to + i * PIXEL, from + i, true);
    }
  };

  Loads loads;
  const uint32_t ring = shared_address(dynamic_shared());
  int stage = 0;

  DEVICE void load(int into) {
    if (!loads.done()) loads.issue(Copier{}, ring + into * Loads::STAGE), loads.advance();
    cp_async_commit();
  }

 public:
  // Products to unroll. With more, the compiler loads fragments so far ahead that registers spill.
  static constexpr int UNROLLED = 2;

  DEVICE explicit Sm80(const Loads& loads) : loads(loads) {}

  DEVICE int warp() const { return warp_index(); }

  // Returns whether this thread goes on to multiply.
  DEVICE bool start() {
    await_earlier_kernels();
#pragma unroll 1
    for (int into = 0; into < STAGES - 1; into++) load(into);
    return true;
  }

  // Waits for the next stage and returns its address. The barrier also frees the one before it for the next load.
  DEVICE uint32_t acquire() {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    load((stage ? stage : STAGES) - 1);
    return ring + stage * Loads::STAGE;
  }

  DEVICE void release() { stage = stage == STAGES - 1 ? 0 : stage + 1; }

  template <int TILES, int COUNT>
  DEVICE void begin(float (&)[TILES][COUNT]) {}

  template <int TILES, int COUNT>
  DEVICE void drain(float (&)[TILES][COUNT]) {}

  // sums[t] += A(a + a_offset + t * A_STEP) * B(b + b_offset). The strides lead from one core matrix to the next,
  // and `a_k` is the one along A's k.
  template <class Strides, int TILES, int COUNT>
  DEVICE void multiply(float (&sums)[TILES][COUNT], uint32_t a, int a_offset, int a_k, uint32_t b, int b_offset) {
    constexpr int CORES = COUNT / 4, PAIR = CORES > 1 ? 2 : 1;
    const int lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
    a += (warp_index() % 4 * 2 + low) * Strides::A_M + high * a_k + lane % 8 * PIXEL;
    b += high % PAIR * Strides::B_N + low * Strides::B_K + lane % 8 * PIXEL;
    uint32_t rows[TILES][4];
    EACH (t, TILES) ldmatrix<4, Strides::MN_MAJOR>(rows[t], a + a_offset + t * Strides::A_STEP);
#pragma unroll
    for (int core = 0; core < CORES; core += PAIR) {
      uint32_t columns[2 * PAIR];
      ldmatrix<2 * PAIR, Strides::MN_MAJOR>(columns, b + b_offset + core * Strides::B_N);
      EACH (i, PAIR * TILES)
        mma(sums[i / PAIR] + 4 * (core + i % PAIR), rows[i / PAIR], columns[i % PAIR * 2], columns[i % PAIR * 2 + 1]);
    }
  }
};

#if HAS_WGMMA

template <class Loads, int CONSUMERS, int PER_SM>
class Sm90 {
  static constexpr int STAGES = stages_in(SM90_RINGS / PER_SM, Loads::STAGE);
  static_assert(STAGES >= 2);

  struct Copier {
    uint32_t barrier;

    // At step 1 a row is one axis of 4-byte elements, so that TMA moves it whole. At step 2 each pixel is.
    template <int ROWS, int BLOCKS, int COLUMNS>
    DEVICE void box(uint32_t to, const Source& source, int slice, int block, int top, int left) const {
      const bool whole_rows = source.step == 1;
      tma_load_5d(to, &source.boxes, barrier, whole_rows ? left * (PIXEL / 4) : 0, whole_rows ? 0 : left, block, top,
                  slice);
    }

    template <int BYTES>
    DEVICE void bytes(uint32_t to, const uint4* from) const {
      bulk_load(to, from, BYTES, barrier);
    }
  };

  Loads loads;
  const uint32_t ring = shared_address(dynamic_shared());
  // The shuffle tells the compiler that a whole warp takes each branch on this, which wgmma needs.
  const int own_warp = shuffle(warp_index(), 0);
  uint32_t barriers = 0;
  int stage = 0, parity = 0;
  // The stage that products in flight still read, or -1.
  int held = -1;

  DEVICE uint32_t full(int index) const { return barriers + 8 * index; }
  DEVICE uint32_t empty(int index) const { return barriers + 8 * (STAGES + index); }

  DEVICE void next() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void free_held() {
    if (held >= 0 && lane_index() == 0) barrier_arrive(empty(held));
  }

 public:
  static constexpr int UNROLLED = 16;

  DEVICE explicit Sm90(const Loads& loads) : loads(loads) {}

  DEVICE int warp() const { return own_warp; }

  // The last warp's first lane issues every load of the block here, and that warp does nothing else.
  DEVICE bool start() {
    __shared__ uint64_t storage[2 * STAGES];
    barriers = shared_address(storage);
    if (threadIdx.x == 0) {
      for (int i = 0; i < STAGES; i++) barrier_init(full(i), 1), barrier_init(empty(i), CONSUMERS / WARP);
      async_proxy_fence();
    }
    if (threadIdx.x == CONSUMERS) loads.for_sources([](const Source& source) { prefetch_map(&source.boxes); });
    __syncthreads();
    await_earlier_kernels();
    if (own_warp < CONSUMERS / WARP) return true;
    if (lane_index() != 0) return false;
    for (; !loads.done(); loads.advance(), next()) {
      barrier_wait(empty(stage), parity ^ 1);
      barrier_expect(full(stage), Loads::LOADED);
      loads.issue(Copier{full(stage)}, ring + stage * Loads::STAGE);
    }
    admit_next_kernel();
    return false;
  }

  DEVICE uint32_t acquire() {
    barrier_wait(full(stage), parity);
    wgmma_begin();
    return ring + stage * Loads::STAGE;
  }

  // One stage's products stay in flight while the next is awaited, so it is the stage before that is freed.
  DEVICE void release() {
    wgmma_commit();
    wgmma_wait<1>();
    free_held();
    held = stage;
    next();
  }

  template <int TILES, int COUNT>
  DEVICE void begin(float (&sums)[TILES][COUNT]) {
    EACH (t, TILES) pin(sums[t]);
  }

  // Waits until the sums can be read.
  template <int TILES, int COUNT>
  DEVICE void drain(float (&sums)[TILES][COUNT]) {
    wgmma_wait<0>();
    free_held();
    held = -1;
    EACH (t, TILES) pin(sums[t]);
  }

  template <class Strides, int TILES, int COUNT>
  DEVICE void multiply(float (&sums)[TILES][COUNT], uint32_t a, int a_offset, int a_k, uint32_t b, int b_offset) {
    const uint64_t rows = descriptor(a, a_k, Strides::A_M), columns = descriptor(b, Strides::B_K, Strides::B_N);
    EACH (t, TILES)
      wgmma<2 * COUNT, Strides::MN_MAJOR>(sums[t], rows + (a_offset + t * Strides::A_STEP) / PIXEL,
                                          columns + b_offset / PIXEL);
  }
};

#define IF_WGMMA(...) __VA_ARGS__
#else
#define IF_WGMMA(...)
#endif

// A tile with 0 blocks to an SM has no kernel for sm_80.
#define IF_SM80_0(...)
#define IF_SM80_1(...) __VA_ARGS__
#define IF_SM80_2(...) __VA_ARGS__
