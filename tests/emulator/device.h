// CUDA C++ for the host compiler. It is included ahead of each kernel file, in place of cuda/ptx.cuh.
#pragma once
#define D2HU_PTX_CUH
#define HAS_WGMMA 1

#include <math.h>
#include <string.h>

#include <type_traits>

#include "intrinsics.h"

// compile.rs finds the kernels by these marks in the preprocessor's output.
// clang-format off
#ifdef EMULATOR_LIST_KERNELS
#define __global__ @kernel@
#define __launch_bounds__(threads, ...) @bound@ threads @bound@
#define __grid_constant__ @args@
#else
// A struct that a call returns straight to memory escapes the compiler's instrumentation, so calls are inlined.
#define __global__ __attribute__((flatten))
#define __launch_bounds__(...)
#define __grid_constant__
#endif
// clang-format on

#define __device__
#define __host__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// A host thread runs one block at a time, so a file's thread-local storage is exactly its static shared memory.
#define __shared__ thread_local

struct uint3 {
  unsigned x, y, z;
};
#define threadIdx (uint3{emulator::thread_index(), 0, 0})
#define blockDim (uint3{emulator::block_size(), 1, 1})
#define blockIdx (uint3{emulator::block_index(0), emulator::block_index(1), emulator::block_index(2)})
#define gridDim (uint3{emulator::grid_size(0), emulator::grid_size(1), emulator::grid_size(2)})

#define VECTOR_TYPES(name, T)                                \
  struct alignas(8) name##2 { T x, y; };                     \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(float, float)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)

inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

template <class A, class B, class T = std::common_type_t<A, B>>
T min(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return fmin(T(a), T(b));
  return T(b) < T(a) ? b : a;
}
template <class A, class B, class T = std::common_type_t<A, B>>
T max(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return fmax(T(a), T(b));
  return T(b) > T(a) ? b : a;
}

// The fast forms lose precision and range where the card's do. The C library has claimed these two names.
#define __expf(x) exp2f((x) * 1.44269504f)
#define __logf(x) (log2f(x) * 0.693147181f)
inline float __fdividef(float x, float y) { return x * (fabsf(y) > 0x1p126f ? 0 : 1 / y); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T>
T __ldg(const T* pointer) {
  return *pointer;
}

struct bf16 {
  uint16_t bits;
  bf16() = default;
  bf16(float x) {
    const uint32_t word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};
inline bf16 __float2bfloat16(float x) { return x; }
inline float __bfloat162float(bf16 x) { return x; }
inline uint32_t pack_bf16(float lo, float hi) { return bf16(lo).bits | uint32_t{bf16(hi).bits} << 16; }

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line); }
inline void await_earlier_kernels() {}
inline void admit_next_kernel() {}
inline void prefetch(const void*) {}
inline void prefetch_map(const TensorMap*) {}
inline void __syncwarp() { emulator::sync_warp(); }

template <class T>
T shuffle(T value, int lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(uint32_t, value), lane));
}
template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, threadIdx.x ^ mask);
}

using emulator::async_proxy_fence, emulator::dynamic_shared, emulator::shared_address;
using emulator::barrier_arrive, emulator::barrier_expect, emulator::barrier_init, emulator::barrier_wait;
using emulator::bulk_load, emulator::cp_async_16, emulator::cp_async_commit, emulator::tma_load_5d;
using emulator::descriptor, emulator::wgmma_begin, emulator::wgmma_commit;

template <int PENDING>
void cp_async_wait() {
  emulator::cp_async_wait(PENDING);
}
template <int COUNT, bool TRANSPOSED>
void ldmatrix(uint32_t (&out)[COUNT], uint32_t shared, int line = __builtin_LINE()) {
  emulator::ldmatrix(out, COUNT, TRANSPOSED, shared, line);
}
inline void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
  emulator::mma(d, a, b0, b1, line);
}
template <int N, bool A_MN_MAJOR = false, bool B_MN_MAJOR = A_MN_MAJOR>
void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b) {
  emulator::wgmma(d, N, a, b, A_MN_MAJOR, B_MN_MAJOR);
}
template <int PENDING>
void wgmma_wait(int line = __builtin_LINE()) {
  emulator::wgmma_wait(PENDING, line);
}
template <int COUNT>
void pin(float (&)[COUNT]) {}

namespace emulator {

// The C library allocates a file's thread-local storage at its first use.
static const void* allocate_static_shared() {
  static thread_local char anchor;
  return &anchor;
}

template <class Args>
Args arguments_of(void (*)(Args));

template <auto KERNEL>
constexpr Kernel describe(const char* name, uint32_t most_threads) {
  using Args = decltype(arguments_of(KERNEL));
  const auto call = [](const void* args) {
    if constexpr (std::is_copy_constructible_v<Args>) {
      KERNEL(*static_cast<const Args*>(args));
    } else {
      // The C++ ABI passes what cannot be copied by its address, which is also what __grid_constant__ means.
      void (*volatile by_address)(const void*) = reinterpret_cast<void (*)(const void*)>(KERNEL);
      by_address(args);
    }
  };
  return {name, sizeof(Args), most_threads, call, allocate_static_shared};
}

}  // namespace emulator
