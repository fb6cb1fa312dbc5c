// Switches between stacks within one host thread.
#pragma once

#include <cstddef>

#ifdef __x86_64__

// By hand, because swapcontext makes a system call, and a training step switches a hundred million times.
extern "C" [[gnu::visibility("hidden")]] void emulator_switch(void** save, void* load);

struct Fiber {
  void* stack_pointer;

  // `entry` never returns.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer = top - 8;
  }
  void switch_to(Fiber& other) { emulator_switch(&stack_pointer, other.stack_pointer); }
};

#define DEFINE_FIBER_SWITCH                                                                   \
  asm(".pushsection .text; .globl emulator_switch; .hidden emulator_switch; emulator_switch:" \
      "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"                     \
      "mov %rsp, (%rdi); mov %rsi, %rsp;"                                                     \
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret; .popsection");

#else

#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack, .ss_size = bytes};
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#define DEFINE_FIBER_SWITCH

#endif
