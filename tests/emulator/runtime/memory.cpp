// Checks every load and store of a kernel.
//
// Kernels are compiled with -fsanitize=thread, which calls a function before each access to memory, and with some of
// -fsanitize=undefined. The sanitizers' libraries are not linked: those functions are defined here.
#include "machine.h"

namespace emulator {
namespace {

bool inside(const Ranges& ranges, const void* pointer, size_t bytes) {
  const Range* candidate = ranges.first;
  for (size_t count = ranges.count; count > 1; count -= count / 2)
    candidate += candidate[count / 2].start <= uintptr_t(pointer) ? count / 2 : 0;
  return ranges.count && candidate->holds(pointer, bytes);
}

[[noreturn]] void fail_access(bool write, const void* pointer, size_t bytes, const void* caller) {
  const Machine& m = *machine;
  const char* verb = write ? "writes" : "reads";
  const ptrdiff_t offset = static_cast<const char*>(pointer) - m.shared_bytes;
  if (offset > -4096 && offset < ptrdiff_t{MOST_SHARED_BYTES})
    fail(caller, "%s %zu bytes at %td, outside its %zu bytes of dynamic shared memory", verb, bytes, offset,
         m.dynamic_shared.size());
  fail(caller, "%s %zu bytes at %p, outside what the launch declares", verb, bytes, pointer);
}

void note_static_use(const void* pointer, size_t bytes) {
  const size_t offset = uintptr_t(pointer) - machine->static_shared.start;
  for (size_t word = offset / 4; word * 4 < offset + bytes; word++) machine->static_shared_used[word] = true;
}

template <bool WRITE>
[[gnu::always_inline]] inline void check(const void* pointer, size_t bytes, const void* caller) {
  Machine& m = *machine;
  if (uintptr_t(pointer) - uintptr_t(m.stack_bytes) < sizeof m.stack_bytes) return;
  if (!WRITE && m.arguments.holds(pointer, bytes)) return;
  if (m.dynamic_shared.holds(pointer, bytes)) return WRITE ? note_shared_write(pointer, bytes, m.thread) : void();
  if (m.static_shared.holds(pointer, bytes)) return WRITE ? note_static_use(pointer, bytes) : void();
  if (inside(WRITE ? m.request.writable : m.request.readable, pointer, bytes)) return;
  if (WRITE || !m.library.holds(pointer, bytes)) fail_access(WRITE, pointer, bytes, caller);
}

}  // namespace

char* dynamic_shared() { return machine->shared_bytes; }

uint32_t shared_address(const void* pointer) {
  const Machine& m = *machine;
  if (m.dynamic_shared.holds(pointer, 0)) return DYNAMIC_BASE + (uintptr_t(pointer) - m.dynamic_shared.start);
  if (m.static_shared.holds(pointer, 0)) return STATIC_BASE + (uintptr_t(pointer) - m.static_shared.start);
  fail(CALLER, "%p is not in shared memory", pointer);
}

char* shared_pointer(uint32_t address, size_t bytes, size_t alignment, const void* caller) {
  const bool is_static = address >= STATIC_BASE;
  const Range& part = is_static ? machine->static_shared : machine->dynamic_shared;
  const ptrdiff_t offset = ptrdiff_t{address} - (is_static ? STATIC_BASE : DYNAMIC_BASE);
  if (!part.holds(part.start + offset, bytes))
    fail(caller, "uses %zu bytes at %td, outside its %zu bytes of %s shared memory", bytes, offset, part.size(),
         is_static ? "static" : "dynamic");
  if (address & (alignment - 1)) fail(caller, "shared offset %td is not aligned to %zu bytes", offset, alignment);
  if (is_static) note_static_use(part.data() + offset, bytes);
  return part.data() + offset;
}

void check_global_read(const void* pointer, size_t bytes, const void* caller) {
  if (uintptr_t(pointer) % 16) fail(caller, "global address %p is not aligned to 16 bytes", pointer);
  if (!inside(machine->request.readable, pointer, bytes)) fail_access(false, pointer, bytes, caller);
}

void note_shared_write(const void* pointer, size_t bytes, const Thread* writer) {
  Machine& m = *machine;
  if (!m.dynamic_shared.holds(pointer, bytes)) return;
  const size_t offset = uintptr_t(pointer) - m.dynamic_shared.start;
  const Write write{++m.clock, writer};
  for (size_t row = offset / 16; row * 16 < offset + bytes; row++) m.writes[row] = write;
}

extern "C" {

#define ACCESS_HOOKS(bytes)                                                              \
  void __tsan_read##bytes(const void* pointer) { check<false>(pointer, bytes, CALLER); } \
  void __tsan_write##bytes(const void* pointer) { check<true>(pointer, bytes, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(const void* pointer, size_t bytes) { check<false>(pointer, bytes, CALLER); }
void __tsan_write_range(const void* pointer, size_t bytes) { check<true>(pointer, bytes, CALLER); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(const void*, uintptr_t address) {
  // On the card a local array lives in registers, which have no alignment.
  if (!machine->stacks.holds(address, 1)) fail(CALLER, "address %#zx is not aligned for its type", address);
}

#define UNDEFINED_HOOK(name, message) \
  void __ubsan_handle_##name() { fail(CALLER, message); }
UNDEFINED_HOOK(out_of_bounds, "an array index is out of bounds")
UNDEFINED_HOOK(divrem_overflow, "an integer is divided by zero")
UNDEFINED_HOOK(shift_out_of_bounds, "a shift is wider than its type")
UNDEFINED_HOOK(add_overflow, "a signed integer overflows")
UNDEFINED_HOOK(sub_overflow, "a signed integer overflows")
UNDEFINED_HOOK(mul_overflow, "a signed integer overflows")
UNDEFINED_HOOK(negate_overflow, "a signed integer overflows")
}

}  // namespace emulator
