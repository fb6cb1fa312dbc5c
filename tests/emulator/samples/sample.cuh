// What the emulator's own test kernels share.
#pragma once

#include "ptx.cuh"

struct Args {
  TensorMap map;
  const uint32_t* in;
  uint32_t* out;
  int values[12];
};

#define SAMPLE(name) extern "C" __global__ void name(const __grid_constant__ Args args)

__device__ inline uint32_t* shared_words() { return reinterpret_cast<uint32_t*>(dynamic_shared()); }

// A barrier of one arrival, ready for the whole block.
__device__ inline uint32_t make_barrier(bool fence = true) {
  __shared__ uint64_t barrier;
  if (threadIdx.x == 0) {
    barrier_init(shared_address(&barrier), 1);
    if (fence) async_proxy_fence();
  }
  __syncthreads();
  return shared_address(&barrier);
}
