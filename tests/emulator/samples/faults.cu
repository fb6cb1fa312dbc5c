// Kernels that are sound, and copy 128 words, unless FAULT is set. They run with 128 threads.
#include "sample.cuh"

#define FAULT (args.values[0] != 0)
#define T threadIdx.x
#define COPY args.out[T] = args.in[T]

SAMPLE(writes_past_output) { args.out[T + FAULT] = args.in[T]; }

SAMPLE(writes_input) {
  COPY;
  if (FAULT) const_cast<uint32_t*>(args.in)[T] += 1;
}

SAMPLE(reads_before_input) { args.out[T] = args.in[int(T) - FAULT]; }

SAMPLE(misaligns_vector) {
  COPY;
  if (T == 0) args.out[0] = reinterpret_cast<const uint4*>(args.in + FAULT)->x;
}

SAMPLE(overruns_dynamic_shared) {
  COPY;
  shared_words()[896 + T + FAULT] = 0;
}

SAMPLE(overruns_static_shared) {
  __shared__ uint32_t words[128];
  words[T + FAULT] = args.in[T];
  args.out[T] = words[T];
}

SAMPLE(divides_by_zero) { args.out[T] = args.in[T] / (1 - args.values[0]); }

SAMPLE(overflows_index) { args.out[T] = args.in[T + args.values[0] * 65536 * 65536]; }

SAMPLE(reads_fresh_static_shared) {
  __shared__ uint32_t words[128];
  if (!FAULT) words[T] = args.in[T];
  __syncthreads();
  args.out[T] = words[T];
}

SAMPLE(lacks_block_barrier) {
  shared_words()[T ^ 32] = args.in[T ^ 32];
  if (!FAULT) __syncthreads();
  args.out[T] = shared_words()[T];
}

SAMPLE(lacks_warp_barrier) {
  shared_words()[T ^ 1] = args.in[T ^ 1];
  if (!FAULT) __syncwarp();
  args.out[T] = shared_words()[T];
}

SAMPLE(overwrites_too_soon) {
  shared_words()[T] = args.in[T];
  __syncthreads();
  args.out[T ^ 32] = shared_words()[T ^ 32];
  if (!FAULT) __syncthreads();
  shared_words()[T] = 0;
}

SAMPLE(splits_block_barrier) {
  COPY;
  if (FAULT && T < 32)
    __syncthreads();
  else
    __syncthreads();
}

SAMPLE(shuffles_from_returned_lane) {
  COPY;
  if (T % 32 >= (FAULT ? 15 : 16)) return;
  args.out[T] = shuffle_xor(args.in[T ^ 1], 1);
  __syncthreads();
}

SAMPLE(multiplies_with_half_a_warp) {
  COPY;
  if (T >= (FAULT ? 16 : 32)) return;
  float d[4] = {};
  mma(d, {0, 0, 0, 0}, 0, 0);
}

SAMPLE(misaligns_ldmatrix) {
  COPY;
  uint32_t fragment[2];
  ldmatrix<2, false>(fragment, shared_address(dynamic_shared()) + 8 * FAULT);
}

SAMPLE(waits_for_too_few_copies) {
  if (T < 32) cp_async_16(shared_address(dynamic_shared()) + 16 * T, args.in + 4 * T, true);
  cp_async_commit(), cp_async_commit();
  FAULT ? cp_async_wait<2>() : cp_async_wait<1>();
  __syncthreads();
  args.out[T] = shared_words()[T];
}

SAMPLE(copies_past_input) {
  COPY;
  cp_async_16(shared_address(dynamic_shared()), args.in + 128, FAULT);
}

// Copies the input to shared memory in bulk.
__device__ uint32_t load(const Args& args, int expected_bytes = 512, bool fence = true) {
  const uint32_t barrier = make_barrier(fence);
  if (T == 0)
    barrier_expect(barrier, expected_bytes), bulk_load(shared_address(dynamic_shared()), args.in, 512, barrier);
  return barrier;
}

SAMPLE(reads_before_barrier) {
  const uint32_t barrier = load(args);
  __syncthreads();
  if (!FAULT) barrier_wait(barrier, 0);
  args.out[T] = shared_words()[T];
  barrier_wait(barrier, 0);
}

SAMPLE(refills_too_soon) {
  const uint32_t barrier = load(args);
  barrier_wait(barrier, 0);
  __syncthreads();
  if (!FAULT) args.out[T] = shared_words()[T];
  __syncthreads();
  if (T == 0) barrier_expect(barrier, 512), bulk_load(shared_address(dynamic_shared()), args.in, 512, barrier);
  if (FAULT) args.out[T] = shared_words()[T];
  barrier_wait(barrier, 1);
}

SAMPLE(expects_too_much) { COPY, barrier_wait(load(args, 512 + 16 * FAULT), 0); }

SAMPLE(expects_too_little) { COPY, barrier_wait(load(args, 512 - 16 * FAULT), 0); }

SAMPLE(lacks_fence_after_init) { COPY, barrier_wait(load(args, 512, !FAULT), 0); }

SAMPLE(abandons_copy) {
  COPY;
  const uint32_t barrier = load(args);
  if (!FAULT) barrier_wait(barrier, 0);
}

// Starts a product of ones, each of whose sums is 16.
__device__ void multiply_ones(float (&d)[4], bool fence = true, bool begin = true, int shift = 0) {
  shared_words()[T] = pack_bf16(1, 1);
  if (fence) async_proxy_fence();
  __syncthreads();
  const uint64_t ones = descriptor(shared_address(dynamic_shared()), 0, 0);
  if (begin) wgmma_begin();
  wgmma<8>(d, ones + shift, ones);
  wgmma_commit();
}

SAMPLE(reads_accumulator_too_soon) {
  float d[4] = {};
  multiply_ones(d);
  FAULT ? wgmma_wait<1>() : wgmma_wait<0>();
  args.out[T] = d[0] == 16 ? args.in[T] : 0;
  wgmma_wait<0>();
}

SAMPLE(rewrites_operand_in_flight) {
  float d[4] = {};
  multiply_ones(d);
  if (FAULT) shared_words()[T] = pack_bf16(1, 1), async_proxy_fence();
  wgmma_wait<0>();
  args.out[T] = d[0] == 16 ? args.in[T] : 0;
}

#define WGMMA_SAMPLE(name, ...)                           \
  SAMPLE(name) {                                          \
    float d[4] = {};                                      \
    COPY, multiply_ones(d, __VA_ARGS__), wgmma_wait<0>(); \
  }
WGMMA_SAMPLE(lacks_fence_before_wgmma, !FAULT)
WGMMA_SAMPLE(lacks_wgmma_begin, true, !FAULT)
WGMMA_SAMPLE(splits_warpgroup, true, true, FAULT&& T >= 64)
WGMMA_SAMPLE(multiplies_past_shared, true, true, FAULT ? 249 : 248)

extern "C" __global__ void __launch_bounds__(2 * 256, 1) has_bound(const __grid_constant__ Args args) {}
