// Asynchronous copies to shared memory, and the barriers that count them.
//
// A copy poisons its destination when it starts, and lands only when a wait needs it. So reading too early shows,
// and so does starting while another warp still reads the bytes.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

// What `Emulator::encode` in ../mod.rs puts in a TensorMap.
struct Tensor {
  uint64_t mark, address, dims[5], strides[4];
  uint32_t box[5], steps[5];
};
static_assert(sizeof(Tensor) == sizeof(TensorMap));
constexpr uint64_t TENSOR_MARK = 0x70616d726f736e74;

// A barrier's 8 bytes hold this plus its index, so a barrier that was overwritten is noticed.
constexpr uint64_t BARRIER_MARK = 0x7261626d00000000;
constexpr int MOST_BARRIER_COUNT = (1 << 20) - 1;

void poison(char* to, size_t bytes) {
  memset(to, POISON, bytes);
  note_shared_write(to, bytes, nullptr);
}

Barrier& barrier_at(uint32_t address, const void* caller) {
  uint64_t word;
  memcpy(&word, shared_pointer(address, 8, 8, caller), 8);
  if (word - BARRIER_MARK >= machine->barriers.size())
    fail(caller, "the barrier is not initialized, or was overwritten");
  return machine->barriers[word - BARRIER_MARK];
}

void wake_sleepers(Barrier& barrier) {
  for (const Thread* sleeper : barrier.sleepers) wake(*sleeper);
  barrier.sleepers.clear();
}

// Lands the barrier's copies, and ends the phase if they are all that it lacked.
void settle(Barrier& barrier, const void* caller) {
  if (barrier.missing_arrivals) return;
  for (const BulkCopy& copy : barrier.copies) {
    memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
    note_shared_write(copy.to, copy.bytes.size(), nullptr);
    barrier.missing_bytes -= copy.bytes.size();
  }
  barrier.copies.clear();
  if (barrier.missing_bytes < 0)
    fail(caller, "%d bytes more were copied than the barrier expects", -barrier.missing_bytes);
  if (barrier.missing_bytes) return;
  barrier.parity ^= 1, barrier.missing_arrivals = barrier.arrivals;
  wake_sleepers(barrier);
}

void arrive(uint32_t address, int bytes, const void* caller) {
  Barrier& barrier = barrier_at(address, caller);
  if (!barrier.missing_arrivals)
    fail(caller, "arrives at a barrier whose phase has all its arrivals, and may not have ended");
  barrier.missing_arrivals--, barrier.missing_bytes += bytes;
  if (bytes < 0 || barrier.missing_bytes > MOST_BARRIER_COUNT) fail(caller, "a barrier cannot expect %d bytes", bytes);
  if (!barrier.missing_bytes) settle(barrier, caller);
  if (!barrier.missing_arrivals) wake_sleepers(barrier);
}

// Returns zeroed room for the bytes that will land.
char* start_bulk_copy(uint32_t shared, size_t bytes, size_t alignment, uint32_t address, const void* caller) {
  Barrier& barrier = barrier_at(address, caller);
  if (barrier.creator->fenced_at < barrier.created_at) fail(caller, "no async_proxy_fence followed barrier_init");
  char* to = shared_pointer(shared, bytes, alignment, caller);
  poison(to, bytes);
  barrier.copies.push_back({to, std::vector<char>(bytes)});
  wake_sleepers(barrier);
  return barrier.copies.back().bytes.data();
}

}  // namespace

void cp_async_16(uint32_t shared, const void* global, bool valid) {
  char* to = shared_pointer(shared, 16, 16, CALLER);
  if (valid || uintptr_t(global) % 16) check_global_read(global, 16, CALLER);
  poison(to, 16);
  Thread& thread = *machine->thread;
  thread.copies.push_back({to, valid ? global : nullptr, thread.copy_groups});
}

void cp_async_commit() { machine->thread->copy_groups++; }

void cp_async_wait(int pending) {
  Thread& thread = *machine->thread;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.copy_groups - pending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
    note_shared_write(copy->to, 16, &thread);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void async_proxy_fence() {
  require_hopper(CALLER);
  machine->thread->fenced_at = ++machine->clock;
}

void barrier_init(uint32_t barrier, int arrivals) {
  Machine& m = *machine;
  require_hopper(CALLER);
  if (arrivals < 1 || arrivals > MOST_BARRIER_COUNT) fail(CALLER, "a barrier cannot count %d arrivals", arrivals);
  const uint64_t word = BARRIER_MARK + m.barriers.size();
  memcpy(shared_pointer(barrier, 8, 8, CALLER), &word, 8);
  m.barriers.push_back({arrivals, arrivals, 0, 0, m.thread, ++m.clock, {}, {}});
}

void barrier_arrive(uint32_t barrier) { arrive(barrier, 0, CALLER); }

void barrier_expect(uint32_t barrier, int bytes) { arrive(barrier, bytes, CALLER); }

void barrier_wait(uint32_t address, int parity) {
  if (parity & ~1) fail(CALLER, "a barrier's parity is 0 or 1, not %d", parity);
  for (;;) {
    Barrier& barrier = barrier_at(address, CALLER);
    if (barrier.parity == parity) settle(barrier, CALLER);
    if (barrier.parity != parity) return;
    barrier.sleepers.push_back(machine->thread);
    sleep_in("barrier_wait", CALLER);
  }
}

void bulk_load(uint32_t shared, const void* global, uint32_t bytes, uint32_t barrier) {
  if (!bytes || bytes % 16) fail(CALLER, "a bulk copy of %u bytes is not a positive multiple of 16", bytes);
  check_global_read(global, bytes, CALLER);
  memcpy(start_bulk_copy(shared, bytes, 16, barrier, CALLER), global, bytes);
}

void tma_load_5d(uint32_t shared, const TensorMap* map, uint32_t barrier, int c0, int c1, int c2, int c3, int c4) {
  const Tensor& tensor = *reinterpret_cast<const Tensor*>(map);
  if (!machine->arguments.holds(map, sizeof *map) || tensor.mark != TENSOR_MARK)
    fail(CALLER, "the tensor map is not one that was encoded into the kernel's arguments");
  if (c0 % 4) fail(CALLER, "the box starts at element %d of a row, which is not aligned to 16 bytes", c0);
  const int corner[5] = {c0, c1, c2, c3, c4};
  size_t counts[5], rows = 1;
  for (int axis = 1; axis < 5; axis++) rows *= counts[axis] = (tensor.box[axis] - 1) / tensor.steps[axis] + 1;
  const size_t row_bytes = 4 * tensor.box[0];
  char* to = start_bulk_copy(shared, rows * row_bytes, 128, barrier, CALLER);

  const int64_t first = std::max(c0, 0), end = std::min<int64_t>(int64_t{c0} + tensor.box[0], tensor.dims[0]);
  for (size_t row = 0; row < rows && first < end; row++) {
    uint64_t address = tensor.address + 4 * first;
    bool inside = true;
    for (size_t axis = 1, rest = row; axis < 5; rest /= counts[axis++]) {
      const uint64_t position = int64_t{corner[axis]} + rest % counts[axis] * tensor.steps[axis];
      inside &= position < tensor.dims[axis];
      address += position * tensor.strides[axis - 1];
    }
    if (!inside) continue;
    check_global_read(reinterpret_cast<const void*>(address), 4 * (end - first), CALLER);
    memcpy(to + row * row_bytes + 4 * (first - c0), reinterpret_cast<const void*>(address), 4 * (end - first));
  }
}

}  // namespace emulator
