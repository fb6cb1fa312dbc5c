// All inline PTX, and the only header that includes CUDA's own. Each wrapper has a host version in
// tests/emulator/device.h, which takes this file's place there by defining its include guard.
//
// A kernel is `extern "C" __global__ void name(const __grid_constant__ Args args)`: one struct, by value.
// A parameter called `shared` or `barrier` is a 32-bit address from shared_address().
#ifndef D2HU_PTX_CUH
#define D2HU_PTX_CUH

#include <cuda_bf16.h>
#include <stdint.h>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WGMMA 1
#else
#define HAS_WGMMA 0
#endif

using bf16 = __nv_bfloat16;

// The bytes that the driver encodes for TMA. A kernel passes the address of the one in its arguments, never a copy.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Rounds to nearest even. `lo` comes first in memory.
__device__ __forceinline__ uint32_t pack_bf16(float lo, float hi) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(hi), "f"(lo));
  return pair;
}

// The launch's dynamic shared memory, aligned to 128 bytes.
__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(128) char dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// From Hopper on, a kernel may start while those that it waits for still run, which hides the cost of a launch. It must
// call this before it touches global memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once a thread of every block has called this, or has ended. It then holds its registers and
// shared memory while it waits, so a block that runs long calls this near its end.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks for the 128-byte line at `global` to be brought into L2.
__device__ __forceinline__ void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Every lane that has not returned takes part in a shuffle, and the lane that is read must be one of them.
template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

template <class T>
__device__ __forceinline__ T shuffle(T value, int lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

// Starts a copy of 16 bytes, or of zeros when not `valid`, in which case `global` is not read. Both are 16-aligned.
__device__ __forceinline__ void cp_async_16(uint32_t shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// Closes this thread's group of copies. An empty group counts too.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's PENDING newest groups. Other threads see the bytes after a barrier.
template <int PENDING>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads COUNT 8x8 matrices with the whole warp. Lane 8 * i + r gives the 16-aligned address of row r of matrix i.
// In out[i], a lane gets row lane / 4, columns lane % 4 * 2 and the next, of matrix i or of its transpose.
template <int COUNT, bool TRANSPOSED>
__device__ __forceinline__ void ldmatrix(uint32_t (&out)[COUNT], uint32_t shared) {
  static_assert(COUNT == 2 || COUNT == 4);
  if constexpr (COUNT == 2 && !TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(out[0]), "=r"(out[1])
                 : "r"(shared)
                 : "memory");
  if constexpr (COUNT == 2 && TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(out[0]), "=r"(out[1])
                 : "r"(shared)
                 : "memory");
  if constexpr (COUNT == 4 && !TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared)
                 : "memory");
  if constexpr (COUNT == 4 && TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared)
                 : "memory");
}

// D (16x8) += A (16x16) * B (16x8), with the whole warp. With g = lane / 4 and t = lane % 4 * 2:
//   a[i]    m = g + i % 2 * 8    k = t + i / 2 * 8, and the next
//   b0, b1  n = g                k = t, t + 8, each with the next
//   d[i]    m = g + i / 2 * 8    n = t + i % 2
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if HAS_WGMMA

// Describes a wgmma operand in dynamic shared memory, without swizzle. All three are multiples of 16 bytes, and
// adding n to the result moves the start by 16 * n bytes.
//   byte(mn, k) = start + mn / 8 * mn_stride + k / 8 * k_stride + inner
//   inner       = mn % 8 * 16 + k % 8 * 2 (K-major), or k % 8 * 16 + mn % 8 * 2 (MN-major)
__device__ __forceinline__ uint64_t descriptor(uint32_t start, uint32_t k_stride, uint32_t mn_stride) {
  return uint64_t{(start & 0x3FFFF) >> 4} | uint64_t{k_stride >> 4} << 16 | uint64_t{mn_stride >> 4} << 32;
}

// clang-format off
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(n, names, operands, majors, ...)                                                                       \
  if constexpr (N == n)                                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" names "}," operands ",1,1,1," majors ";" \
                 : __VA_ARGS__ : "l"(a), "l"(b), "n"(int{A_MN_MAJOR}), "n"(int{B_MN_MAJOR}))
// clang-format on

// Starts D (64xN) += A (64x16) * B (16xN), with four warps of which the first is a multiple of four.
//   d[i]    m = warp % 4 * 16 + lane / 4 + i / 2 % 2 * 8    n = i / 4 * 8 + lane % 4 * 2 + i % 2
// The order is: pin, wgmma_begin, any number of wgmma, wgmma_commit, wgmma_wait, pin.
template <int N, bool A_MN_MAJOR = false, bool B_MN_MAJOR = A_MN_MAJOR>
__device__ __forceinline__ void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b) {
  static_assert(N == 8 || N == 16 || N == 32 || N == 64 || N == 128);
  WGMMA(8, NAMES_4, "%4,%5", "%6,%7", SUMS_4(0));
  WGMMA(16, NAMES_8, "%8,%9", "%10,%11", SUMS_4(0), SUMS_4(4));
  WGMMA(32, NAMES_16, "%16,%17", "%18,%19", SUMS_16(0));
  WGMMA(64, NAMES_32, "%32,%33", "%34,%35", SUMS_16(0), SUMS_16(16));
  WGMMA(128, NAMES_64, "%64,%65", "%66,%67", SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48));
}

// Orders earlier uses of the accumulators before the wgmmas that follow.
__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the PENDING newest groups. Until then their accumulators and operands must be left alone.
template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the accumulators across this point. It emits no instruction.
template <int COUNT>
__device__ __forceinline__ void pin(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

// Makes this thread's earlier writes to shared memory (barrier_init, stores, finished cp_async) visible to TMA and
// wgmma. The writer calls it, before the __syncthreads() that hands the bytes over.
__device__ __forceinline__ void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier is 8 aligned bytes. Its phase ends after `arrivals` arrivals, once all expected bytes have landed.
__device__ __forceinline__ void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase wait for `bytes` more bytes of bulk copies.
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. The first phase has parity 0, so a wait for 1 passes at once.
__device__ __forceinline__ void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// Fetches a tensor map, which the first copy would otherwise wait for.
__device__ __forceinline__ void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Starts a copy of one box to a 128-aligned address, densely, c0 fastest. Coordinates count elements and may be
// negative; c0 is a multiple of 16 bytes. What lies outside the tensor is zeros, and counts as bytes landed.
__device__ __forceinline__ void tma_load_5d(uint32_t shared, const TensorMap* map, uint32_t barrier, int c0, int c1,
                                            int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6,%7}], "
      "[%2];" ::"r"(shared),
      "l"(map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

// Starts a contiguous copy. Both addresses and the size are multiples of 16 bytes.
__device__ __forceinline__ void bulk_load(uint32_t shared, const void* global, uint32_t bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared),
               "l"(global), "r"(bytes), "r"(barrier)
               : "memory");
}

#endif  // HAS_WGMMA
#endif  // D2HU_PTX_CUH
