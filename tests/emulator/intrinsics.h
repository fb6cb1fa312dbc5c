// What kernels compiled for the host call in the runtime: host versions of the instructions in cuda/ptx.cuh.
#pragma once

#include <stdint.h>

// A copy of a tensor map would live in local memory, which TMA cannot read.
struct alignas(64) TensorMap {
  TensorMap(const TensorMap&) = delete;
  ~TensorMap() {}  // makes the ABI pass its struct by address
  uint64_t opaque[16];
};

namespace emulator {

// One entry of a kernel file's table. Rust reads the first three fields.
struct Kernel {
  const char* name;
  uint32_t argument_bytes;
  uint32_t most_threads;
  void (*call)(const void* args);
  const void* (*allocate_static_shared)();
};

// These never change within one emulated thread.
[[gnu::const]] unsigned thread_index();
[[gnu::const]] unsigned block_size();
[[gnu::const]] unsigned block_index(int axis);
[[gnu::const]] unsigned grid_size(int axis);
[[gnu::const]] char* dynamic_shared();

// `line` tells apart two uses of an instruction that all threads must reach together.
void sync_block(int line);
void sync_warp();
uint32_t shuffle(uint32_t value, int source_lane);
uint32_t shared_address(const void* pointer);

void cp_async_16(uint32_t shared, const void* global, bool valid);
void cp_async_commit();
void cp_async_wait(int pending);

void ldmatrix(uint32_t* out, int count, bool transposed, uint32_t shared, int line);
void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, int line);

uint64_t descriptor(uint32_t start, uint32_t k_stride, uint32_t mn_stride);
void wgmma(float* d, int n, uint64_t a, uint64_t b, bool a_mn_major, bool b_mn_major);
void wgmma_begin();
void wgmma_commit();
void wgmma_wait(int pending, int line);

void async_proxy_fence();
void barrier_init(uint32_t barrier, int arrivals);
void barrier_arrive(uint32_t barrier);
void barrier_expect(uint32_t barrier, int bytes);
void barrier_wait(uint32_t barrier, int parity);
void tma_load_5d(uint32_t shared, const TensorMap* map, uint32_t barrier, int c0, int c1, int c2, int c3, int c4);
void bulk_load(uint32_t shared, const void* global, uint32_t bytes, uint32_t barrier);

}  // namespace emulator
