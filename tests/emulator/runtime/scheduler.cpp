// Runs a launch: its blocks one after another in a shuffled order, and a block's threads as fibers.
//
// A lane runs until it must wait, and a warp until none of its lanes can go on. Then a random warp follows. That is
// the widest skew that the kernel's barriers allow, so a missing one shows as a wrong or poisoned value.
#include <link.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <numeric>

#include "machine.h"

DEFINE_FIBER_SWITCH

namespace emulator {

[[gnu::tls_model("initial-exec")]] __thread Machine* machine;

namespace {

// SplitMix64.
uint32_t random_below(uint32_t limit) {
  uint64_t x = machine->random += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return (x >> 32) * limit >> 32;
}

Thread* take_lane(int warp) {
  uint32_t& ready = machine->warps[warp].ready;
  const int lane = machine->lanes_descend ? 31 - __builtin_clz(ready) : __builtin_ctz(ready);
  ready &= ~(1u << lane);
  return &machine->threads[warp * 32 + lane];
}

Thread* take_from_any_warp() {
  Machine& m = *machine;
  int candidates[MOST_THREADS / 32], count = 0;
  for (int warp = 0; warp < m.warp_count(); warp++)
    if (m.warps[warp].ready) candidates[count++] = warp;
  if (count) {
    m.lanes_descend = random_below(2);
    return take_lane(candidates[random_below(count)]);
  }
  for (Thread* stuck = m.threads; m.alive; stuck++) {
    if (!(m.warps[stuck->id / 32].alive >> stuck->id % 32 & 1)) continue;
    m.thread = stuck;
    fail(m.thread->caller, "deadlock: %d threads wait forever, this one in %s", m.alive, m.thread->waits_in);
  }
  return nullptr;
}

// Null once every thread has returned.
Thread* take_next() { return machine->warp().ready ? take_lane(machine->thread->id / 32) : take_from_any_warp(); }

void run_threads();

void resume(Fiber& from, Thread* next) {
  Machine& m = *machine;
  if (!next->stack) {
    next->stack = m.free_stacks.back();
    m.free_stacks.pop_back();
    next->fiber.prepare(next->stack, STACK_BYTES, run_threads);
  }
  m.thread = next;
  from.switch_to(next->fiber);
}

void complete_if_all_arrived(Warp& warp) {
  if (warp.arrived != warp.alive || !warp.arrived) return;
  if (warp.instruction->needs_all_lanes && warp.alive != ALL_LANES)
    fail(machine->thread->caller, "%s needs all 32 lanes, and some have returned", warp.instruction->name);
  warp.instruction->complete(warp);
  warp.ready = warp.arrived, warp.arrived = 0;
}

void open_block_barrier_if_full() {
  Machine& m = *machine;
  if (m.at_block_barrier != m.alive || !m.alive) return;
  m.at_block_barrier = 0;
  for (int warp = 0; warp < m.warp_count(); warp++) m.warps[warp].ready = m.warps[warp].alive;
}

// A stack passes from a thread that returns to one that starts, so a kernel without barriers is a plain loop.
void run_threads() {
  Machine& m = *machine;
  for (;;) {
    m.request.kernel->call(m.argument_bytes);
    Thread& done = *m.thread;
    if (done.wgmmas_issued) fail(nullptr, "returned without waiting for its wgmma");
    m.warp().alive &= ~(1u << m.lane()), m.alive--;
    complete_if_all_arrived(m.warp());
    open_block_barrier_if_full();
    Thread* next = take_next();
    if (!next) done.fiber.switch_to(m.host);
    if (next->stack) m.free_stacks.push_back(done.stack), resume(done.fiber, next);
    next->stack = done.stack, m.thread = next;
  }
}

void run_block() {
  Machine& m = *machine;
  memset(m.dynamic_shared.data(), POISON, m.dynamic_shared.size());
  memset(m.static_shared.data(), POISON, m.static_shared.size());
  m.block_started_at = ++m.clock;
  m.alive = m.request.threads, m.at_block_barrier = 0;
  m.barriers.clear();
  m.free_stacks.clear();
  for (int id = 0; id < m.alive; id++) {
    Thread& thread = m.threads[id];
    thread.id = id, thread.stack = nullptr, thread.caller = nullptr, thread.fenced_at = 0;
    thread.copies.clear(), thread.copy_groups = 0;
    thread.wgmmas_issued = 0, thread.wgmma_groups = 0, thread.wgmma_begun = false;
    m.free_stacks.push_back(m.stack_bytes + id * STACK_BYTES);
  }
  for (int index = 0; index < MOST_THREADS / 32; index++) {
    Warp& warp = m.warps[index];
    const int lanes = std::clamp(m.alive - 32 * index, 0, 32);
    warp.alive = warp.ready = (uint64_t{1} << lanes) - 1, warp.arrived = 0;
    warp.wgmmas.clear(), warp.wgmma_digest = 0;
  }
  resume(m.host, take_from_any_warp());
}

// What is wrong with the block that has just ended, or null.
const char* unfinished_business() {
  Machine& m = *machine;
  for (const Barrier& barrier : m.barriers)
    if (!barrier.copies.empty()) return "a block ended while a bulk copy to its shared memory was in flight";
  for (int warp = 0; warp < MOST_THREADS / 32; warp++)
    if (m.warps[warp].wgmma_digest != m.warps[warp & ~3].wgmma_digest)
      return "the four warps of a warpgroup did not issue the same wgmmas";
  return nullptr;
}

// Finds the library that holds the kernel, and this host thread's copy of its static shared memory.
int find_library(dl_phdr_info* library, size_t, void*) {
  Range image{library->dlpi_addr, library->dlpi_addr}, storage{};
  for (int i = 0; i < library->dlpi_phnum; i++) {
    const auto& segment = library->dlpi_phdr[i];
    if (segment.p_type == PT_LOAD) image.end = image.start + segment.p_vaddr + segment.p_memsz;
    if (segment.p_type == PT_TLS)
      storage = {uintptr_t(library->dlpi_tls_data), uintptr_t(library->dlpi_tls_data) + segment.p_memsz};
  }
  if (!image.holds(machine->request.kernel, 1)) return 0;
  machine->library = image, machine->static_shared = storage;
  return 1;
}

void complete_shuffle(Warp& warp) {
  for (Operands& lane : warp.operands) {
    const uint32_t source = lane.in[1] & 31;
    lane.in[2] = warp.alive >> source & 1 ? warp.operands[source].in[0] : ~0u;
  }
}

Range range_of(const char* start, size_t bytes) { return {uintptr_t(start), uintptr_t(start) + bytes}; }

}  // namespace

void fail(const void* caller, const char* format, ...) {
  Machine& m = *machine;
  char* text = m.fault->message;
  const int used = sprintf(text, "block (%u, %u, %u), thread %d: ", m.block[0], m.block[1], m.block[2], m.thread->id);
  va_list values;
  va_start(values, format);
  vsnprintf(text + used, sizeof m.fault->message - used, format, values);
  va_end(values);
  m.fault->code_offset = m.library.holds(caller, 1) ? uintptr_t(caller) - 1 - m.library.start : 0;
  m.thread->fiber.switch_to(m.host);
  __builtin_unreachable();
}

void sleep_in(const char* instruction, const void* caller) {
  Thread& self = *machine->thread;
  self.waits_in = instruction, self.caller = caller;
  if (Thread* next = take_next(); next != &self) resume(self.fiber, next);
}

void wake(const Thread& thread) { machine->warps[thread.id / 32].ready |= 1u << thread.id % 32; }

void join_warp(const WarpInstruction& instruction, int line, const void* caller) {
  Warp& warp = machine->warp();
  if (warp.arrived && (warp.instruction != &instruction || warp.line != line))
    fail(caller, "the warp diverged: this lane is in %s, others in %s at line %d", instruction.name,
         warp.instruction->name, warp.line);
  warp.instruction = &instruction, warp.line = line;
  warp.arrived |= 1u << machine->lane();
  machine->thread->caller = caller;
  complete_if_all_arrived(warp);
  sleep_in(instruction.name, caller);
}

void require_hopper(const void* caller) {
  if (!machine->request.has_wgmma) fail(caller, "this instruction needs Hopper");
}

unsigned thread_index() { return machine->thread->id; }
unsigned block_size() { return machine->request.threads; }
unsigned block_index(int axis) { return machine->block[axis]; }
unsigned grid_size(int axis) { return machine->request.grid[axis]; }

void sync_block(int line) {
  Machine& m = *machine;
  if (m.at_block_barrier++ && m.block_barrier_line != line)
    fail(CALLER, "the block diverged: other threads are in the __syncthreads of line %d", m.block_barrier_line);
  m.block_barrier_line = line;
  open_block_barrier_if_full();
  if (m.at_block_barrier) return sleep_in("__syncthreads", CALLER);
  // The warp that came last has no claim to leave first.
  Thread& self = *m.thread;
  if (Thread* next = take_from_any_warp(); next != &self) resume(self.fiber, next);
}

void sync_warp() {
  static constexpr WarpInstruction instruction{"__syncwarp", false, [](Warp&) {}};
  join_warp(instruction, 0, CALLER);
}

uint32_t shuffle(uint32_t value, int source_lane) {
  static constexpr WarpInstruction instruction{"shuffle", false, complete_shuffle};
  Operands& own = machine->operands();
  own.in[0] = value, own.in[1] = source_lane;
  join_warp(instruction, 0, CALLER);
  return own.in[2];
}

// Leaves the fault's message empty if all went well.
extern "C" void emulator_launch(const Request* request, Fault* fault) {
  static thread_local const std::unique_ptr<Machine> owner(new Machine);
  Machine& m = *(machine = owner.get());
  m.request = *request, m.fault = fault, m.random = request->seed;
  memcpy(m.argument_bytes, request->args, request->kernel->argument_bytes);
  m.arguments = range_of(m.argument_bytes, request->kernel->argument_bytes);
  m.stacks = range_of(m.stack_bytes, sizeof m.stack_bytes);
  m.dynamic_shared = range_of(m.shared_bytes, request->dynamic_shared_bytes);
  request->kernel->allocate_static_shared();
  dl_iterate_phdr(find_library, nullptr);
  m.static_shared_used.assign(m.static_shared.size() / 4 + 1, false);

  const uint32_t* grid = request->grid;
  std::vector<uint32_t> order(size_t{grid[0]} * grid[1] * grid[2]);
  std::iota(order.begin(), order.end(), 0);
  for (size_t i = 0; i < order.size(); i++) {
    std::swap(order[i], order[i + random_below(order.size() - i)]);
    for (uint32_t axis = 0, rest = order[i]; axis < 3; rest /= grid[axis++]) m.block[axis] = rest % grid[axis];
    run_block();
    if (fault->message[0]) return;
    if (const char* problem = unfinished_business()) return void(strcpy(fault->message, problem));
  }

  // The static part comes first, and the dynamic part starts at the next multiple of 128.
  const size_t used = 4 * std::count(m.static_shared_used.begin(), m.static_shared_used.end(), true);
  if ((used + 127) / 128 * 128 + request->dynamic_shared_bytes > request->most_shared_bytes)
    sprintf(fault->message, "its static and dynamic shared memory exceed the chip's %u bytes",
            request->most_shared_bytes);
}

}  // namespace emulator
