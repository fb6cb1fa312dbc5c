// What most kernels share: feature maps, blocks of eight channels, activations and fixed-order sums.
#pragma once

#include "ptx.cuh"

// Marks what build/bindings.rs declares in Rust too. The file of the same name in src/backend/cuda/kernels fills a
// kernel's arguments by their names.
#define EXPORT
#define DEVICE __device__ __forceinline__
// A loop over i from 0 to count that is unrolled, so that the arrays it indexes stay in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
// A kernel with blocks of THREADS, and few enough registers that `per_sm` of them share an SM.
#define KERNEL_THAT(admits_next, name, Args, per_sm)                                                      \
  DEVICE void name##_body(const Args& args);                                                              \
  extern "C" __global__ void __launch_bounds__(THREADS, per_sm) name(const __grid_constant__ Args args) { \
    await_earlier_kernels();                                                                              \
    if (admits_next) admit_next_kernel();                                                                 \
    name##_body(args);                                                                                    \
  }                                                                                                       \
  DEVICE void name##_body(const Args& args)
#define SHARING_KERNEL(name, Args, per_sm) KERNEL_THAT(true, name, Args, per_sm)
#define KERNEL(name, Args) SHARING_KERNEL(name, Args, 4)

constexpr int LANES = 8;
EXPORT constexpr int WARP = 32;
EXPORT constexpr int THREADS = 256;
EXPORT constexpr int WARPS = THREADS / WARP;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }
DEVICE int thread_in_grid() { return blockIdx.x * THREADS + threadIdx.x; }
__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// [n][c / 8][h][w] pixels of eight bf16 each. `data` is null for an operand that is absent.
EXPORT struct Map {
  uint4* data;
  unsigned stride;
  int n, c, h, w;

  DEVICE int area() const { return h * w; }
  DEVICE int blocks() const { return ceil_div(c, LANES); }
  // A sample's pixels are counted in 32 bits, so an address is one wide multiplication.
  DEVICE uint4* at(unsigned sample, unsigned block, unsigned pixel) const {
    return data + (size_t{sample} * stride + (block * area() + pixel));
  }
  // Of a pixel in a dense tensor that has one value for each block.
  DEVICE size_t block_index(int sample, int block, int pixel) const {
    return size_t(sample * blocks() + block) * area() + pixel;
  }
  DEVICE uint4* plane(int sample, int block) const { return at(sample, block, 0); }
  // Zeros where the pixel is not `there`, or the map is absent.
  DEVICE uint4 load_if(bool there, int sample, int block, int pixel) const {
    return there && data ? *at(sample, block, pixel) : make_uint4(0, 0, 0, 0);
  }
};

DEVICE float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000u); }

// One pixel of one block, in fp32.
struct alignas(16) Lanes {
  float values[LANES];

  DEVICE float& operator[](int lane) { return values[lane]; }
  DEVICE float operator[](int lane) const { return values[lane]; }

  DEVICE void add(const Lanes& other, float factor = 1) {
    EACH (i, LANES) values[i] += other[i] * factor;
  }

  // Zeroes the lanes from `count` on, which are the padding of a last block.
  DEVICE void keep(int count) {
    EACH (i, LANES) values[i] = i < count ? values[i] : 0;
  }
};

DEVICE Lanes unpack(uint4 pixel) {
  return {{low_half(pixel.x), high_half(pixel.x), low_half(pixel.y), high_half(pixel.y), low_half(pixel.z),
           high_half(pixel.z), low_half(pixel.w), high_half(pixel.w)}};
}

DEVICE float lane_of(uint4 pixel, int lane) { return unpack(pixel)[lane]; }

DEVICE uint4 pack(const Lanes& v) {
  return make_uint4(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7]));
}

EXPORT enum Activation : int { IDENTITY, RELU, SIGMOID, SILU };

// The limit keeps the divisor within the range that __fdividef allows, and lets NaN through.
DEVICE float sigmoid(float z) { return __fdividef(1, 1 + __expf(z < -80 ? 80 : -z)); }

DEVICE float activated(Activation activation, float z) {
  if (activation == IDENTITY) return z;
  if (activation == RELU) return z < 0 ? 0 : z;
  return activation == SIGMOID ? sigmoid(z) : z * sigmoid(z);
}

DEVICE float slope(Activation activation, float z) {
  if (activation == IDENTITY) return 1;
  if (activation == RELU) return z > 0;
  const float s = sigmoid(z);
  return activation == SIGMOID ? s * (1 - s) : s * (1 + z * (1 - s));
}

// A dense result's factor * sigmoid. `out` is null where none is wanted.
EXPORT struct Gating {
  float* out;
  float factor;

  DEVICE void store(size_t index, float score) const {
    if (out) out[index] = factor * sigmoid(score);
  }
};

// Max pooling's indices have two bits for each lane: which of the 2x2 pixels it took. Returns zeros in the bits of the
// lanes that took the pixel (y, x) of its input.
DEVICE uint32_t index_mismatch(uint32_t indices, int y, int x) { return indices ^ (y % 2 * 2 + x % 2) * 0x5555; }

DEVICE Lanes where_matching(uint32_t mismatch, Lanes values) {
  EACH (i, LANES) values[i] = mismatch >> 2 * i & 3 ? 0 : values[i];
  return values;
}

// Sums COUNT values across the lanes that differ in the bits from 16 down to LAST_BIT. Each exchange halves the
// values that a lane carries, so it takes about COUNT shuffles and not 5 * COUNT. Lane l returns the sum of value
// l / (32 / COUNT).
template <int COUNT, int LAST_BIT = 1, int BIT = WARP / 2>
DEVICE float warp_sums(const float* values) {
  if constexpr (COUNT > 1) {
    const bool upper = lane_index() & BIT;
    float kept[COUNT / 2];
    EACH (i, COUNT / 2) {
      const float low = values[i], high = values[i + COUNT / 2];
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, BIT);
    }
    return warp_sums<COUNT / 2, LAST_BIT, BIT / 2>(kept);
  } else {
    float sum = values[0];
#pragma unroll
    for (int bit = BIT; bit >= LAST_BIT; bit /= 2) sum += shuffle_xor(sum, bit);
    return sum;
  }
}

// Sums COUNT values, a power of two up to 32, across the block. Thread i below COUNT returns the sum of value i.
template <int COUNT>
DEVICE float block_sums(const float* values) {
  __shared__ float of_warps[WARPS][COUNT];
  const float of_warp = warp_sums<COUNT>(values);
  __syncthreads();
  if (lane_index() % (WARP / COUNT) == 0) of_warps[warp_index()][lane_index() / (WARP / COUNT)] = of_warp;
  __syncthreads();
  float sum = 0;
  EACH (warp, WARPS) sum += of_warps[warp][threadIdx.x % COUNT];
  return sum;
}

// Two numbers for each channel. As a kernel's output, each has one entry for each part of the sum: [channel][part].
EXPORT struct Moments {
  float *first, *second;
};

// Where a kernel leaves one value for each sample and channel, in parts: [sample][channel][part]. Samples are `stride`
// channels apart. `data` is null where none is wanted.
EXPORT struct SampleSums {
  float* data;
  int stride;
  float factor;

  DEVICE void store(int sample, int channel, int part, int parts, float sum) const {
    data[(size_t(sample) * stride + channel) * parts + part] = sum * factor;
  }

  // Sums a thread's lanes across the threads, as the part of a grid that is (part, channel block, sample).
  DEVICE void store_block(const Lanes& sums, int channels) const {
    const float total = block_sums<LANES>(sums.values);
    const int channel = blockIdx.y * LANES + threadIdx.x;
    if (threadIdx.x < LANES && channel < channels) store(blockIdx.z, channel, blockIdx.x, gridDim.x, total);
  }
};

// A grid whose x covers pixels and whose z covers samples leaves one part of a sum for each pair of the two.
DEVICE void store_part(float* sums, int row, float value) {
  sums[(size_t(row) * gridDim.z + blockIdx.z) * gridDim.x + blockIdx.x] = value;
}
