// The state of the one block that a host thread is running.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <vector>

#include "../intrinsics.h"
#include "fiber.h"

// The place in the kernel that called the current intrinsic.
#define CALLER __builtin_return_address(0)

namespace emulator {

constexpr int MOST_THREADS = 1024;
constexpr uint32_t ALL_LANES = ~0u;
constexpr size_t STACK_BYTES = (64 << 10) + 320;  // not a power of two, or all stacks would share their cache sets
constexpr size_t MOST_SHARED_BYTES = 227 << 10;
constexpr int POISON = 0xff;  // NaN as float and as bf16

// Shared addresses. The dynamic part is aligned to no more than is promised, and only it is in a descriptor's reach.
constexpr uint32_t DYNAMIC_BASE = 1024 + 128, STATIC_BASE = 1 << 20;

struct Range {
  uintptr_t start, end;
  bool holds(uintptr_t address, size_t bytes) const {
    return address >= start && address <= end && bytes <= end - address;
  }
  bool holds(const void* pointer, size_t bytes) const { return holds(uintptr_t(pointer), bytes); }
  char* data() const { return reinterpret_cast<char*>(start); }
  size_t size() const { return end - start; }
};

// Sorted, with gaps between them.
struct Ranges {
  const Range* first;
  size_t count;
};

// `Request` in ../runtime.rs.
struct Request {
  const Kernel* kernel;
  const void* args;
  Ranges readable, writable;
  uint64_t seed;
  uint32_t grid[3];
  uint32_t threads, dynamic_shared_bytes, most_shared_bytes;
  bool has_wgmma;
};

// `Fault` in ../runtime.rs.
struct Fault {
  uintptr_t code_offset;  // within the kernel's library, or 0
  char message[512];
};

struct AsyncCopy {
  char* to;
  const void* from;  // null for zeros
  int group;
};

struct Thread {
  unsigned id;
  char* stack;  // null until the thread starts
  Fiber fiber;
  const char* waits_in;
  const void* caller;
  uint64_t fenced_at;
  std::vector<AsyncCopy> copies;
  int copy_groups;
  size_t wgmmas_issued;
  int wgmma_groups;
  bool wgmma_begun;
};

struct Wgmma {
  uint64_t a, b;
  int n, group;
  bool a_mn_major, b_mn_major;
  uint64_t issued_at;
  float* d[32];
};

// What a lane brings to an instruction of the whole warp.
struct Operands {
  void* out;
  uint32_t in[6];
};

struct Warp;
struct WarpInstruction {
  const char* name;
  bool needs_all_lanes;
  void (*complete)(Warp&);
};

struct Warp {
  uint32_t alive, ready, arrived;
  const WarpInstruction* instruction;
  int line;
  Operands operands[32];
  std::vector<Wgmma> wgmmas;  // in flight
  uint64_t wgmma_digest;
};

struct BulkCopy {
  char* to;
  std::vector<char> bytes;
};

struct Barrier {
  int arrivals, missing_arrivals, missing_bytes, parity;
  const Thread* creator;
  uint64_t created_at;
  std::vector<BulkCopy> copies;  // in flight
  std::vector<Thread*> sleepers;
};

// The last write to 16 bytes of dynamic shared memory.
struct Write {
  uint64_t time;
  const Thread* thread;  // null for a bulk copy, which needs no proxy fence
};

struct Machine {
  Request request;
  Fault* fault;
  Range stacks, dynamic_shared, static_shared, arguments, library;
  uint64_t random;
  uint64_t clock = 0, block_started_at;

  uint32_t block[3];
  Thread* thread;
  Fiber host;
  bool lanes_descend;
  int alive, at_block_barrier, block_barrier_line;
  std::vector<char*> free_stacks;
  std::vector<Barrier> barriers;
  std::vector<bool> static_shared_used;  // by 4 bytes
  Thread threads[MOST_THREADS];
  Warp warps[MOST_THREADS / 32];

  Write writes[MOST_SHARED_BYTES / 16];
  alignas(128) char shared_bytes[MOST_SHARED_BYTES];
  alignas(64) char argument_bytes[4096];
  alignas(64) char stack_bytes[MOST_THREADS * STACK_BYTES];

  int lane() const { return thread->id % 32; }
  Warp& warp() { return warps[thread->id / 32]; }
  Operands& operands() { return warp().operands[lane()]; }
  int warp_count() const { return (request.threads + 31) / 32; }
};

[[gnu::tls_model("initial-exec")]] extern __thread Machine* machine;

// scheduler.cpp

// Ends the launch with this message, from any emulated thread.
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fail(const void* caller, const char* format, ...);
// Runs other threads until this one is woken.
void sleep_in(const char* instruction, const void* caller);
void wake(const Thread& thread);
// Waits for the warp's other lanes. The last to bring its operands completes the instruction for all of them.
void join_warp(const WarpInstruction& instruction, int line, const void* caller);
void require_hopper(const void* caller);

// memory.cpp

char* shared_pointer(uint32_t address, size_t bytes, size_t alignment, const void* caller);
void check_global_read(const void* pointer, size_t bytes, const void* caller);
void note_shared_write(const void* pointer, size_t bytes, const Thread* writer);

}  // namespace emulator
