// ldmatrix, mma and wgmma, by the layouts that cuda/ptx.cuh states.
#include "machine.h"

namespace emulator {
namespace {

// One column of a warp's 16 rows.
using Column = float __attribute__((vector_size(64)));

float low(uint32_t pair) { return __builtin_bit_cast(float, pair << 16); }
float high(uint32_t pair) { return __builtin_bit_cast(float, pair & 0xffff0000); }

using Words = uint32_t __attribute__((vector_size(64)));

// Adds a (16x16, by k) times eight columns of B to `sums`.
template <class B>
void multiply(Column* sums, const Column (&a)[16], B b) {
  Column product[8] = {};
#pragma GCC unroll 16
  for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
    for (int n = 0; n < 8; n++) product[n] += a[k] * b(n, k);
  for (int n = 0; n < 8; n++) sums[n] += product[n];
}

// Adds a lane's share of `n` columns to its accumulators.
void accumulate(float* d, int lane, const Column* sums, int n) {
  const float* own = reinterpret_cast<const float*>(sums + lane % 4 * 2) + lane / 4;
  for (int block = 0; block < n / 8; block++)
    for (int i = 0; i < 4; i++) d[4 * block + i] += own[(8 * block + i % 2) * 16 + i / 2 * 8];
}

void complete_mma(Warp& warp) {
  Column a[16], sums[8] = {};
  float b[8][16];
  for (int pair = 0; pair < 8; pair++) {
    Words column;
    for (int m = 0; m < 16; m++) column[m] = warp.operands[m % 8 * 4 + pair % 4].in[pair / 4 * 2 + m / 8];
    a[2 * pair] = Column(column << 16), a[2 * pair + 1] = Column(column & 0xffff0000);
    for (int n = 0; n < 8; n++) {
      const uint32_t word = warp.operands[n * 4 + pair % 4].in[4 + pair / 4];
      b[n][2 * pair] = low(word), b[n][2 * pair + 1] = high(word);
    }
  }
  multiply(sums, a, [&](int n, int k) { return b[n][k]; });
  for (int lane = 0; lane < 32; lane++) accumulate(static_cast<float*>(warp.operands[lane].out), lane, sums, 8);
}

using Core = uint16_t __attribute__((vector_size(128)));

Core transposed(Core matrix) {
#define COLUMN(i) i, 8 + i, 16 + i, 24 + i, 32 + i, 40 + i, 48 + i, 56 + i
  return __builtin_shuffle(
      matrix, Core{COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3), COLUMN(4), COLUMN(5), COLUMN(6), COLUMN(7)});
}

// A lane's fragment is the pair at its own index in the matrix.
void complete_ldmatrix(Warp& warp) {
  const uint32_t count = warp.operands[0].in[1], transpose = warp.operands[0].in[2];
  for (uint32_t i = 0; i < count; i++) {
    uint32_t pairs[32];
    for (int row = 0; row < 8; row++)
      memcpy(pairs + 4 * row, shared_pointer(warp.operands[8 * i + row].in[0], 16, 16, machine->thread->caller), 16);
    if (transpose) {
      const Core matrix = transposed(__builtin_bit_cast(Core, pairs));
      memcpy(pairs, &matrix, sizeof pairs);
    }
    for (int lane = 0; lane < 32; lane++) static_cast<uint32_t*>(warp.operands[lane].out)[i] = pairs[lane];
  }
}

constexpr uint64_t FIELD = 0x3fff, DESCRIPTOR_FIELDS = FIELD | FIELD << 16 | FIELD << 32;

// Reads one 8x8 core matrix, as [k][mn]. A row that was written while the wgmma was in flight is NaN, which does no
// harm where the kernel discards what comes of it.
Core read_core(uint64_t descriptor, bool mn_major, int mn_block, int k_block, uint64_t issued_at) {
  const Machine& m = *machine;
  const uint32_t address =
      16 * ((descriptor & FIELD) + k_block * (descriptor >> 16 & FIELD) + mn_block * (descriptor >> 32 & FIELD));
  Core core;
  memcpy(&core, shared_pointer(address, sizeof core, 16, m.thread->caller), sizeof core);
  for (int row = 0; row < 8; row++) {
    const Write& write = m.writes[(address - DYNAMIC_BASE) / 16 + row];
    if (write.time > issued_at)
      memset(reinterpret_cast<char*>(&core) + 16 * row, POISON, 16);
    else if (write.thread && write.time > m.block_started_at && write.thread->fenced_at < write.time)
      fail(m.thread->caller, "wgmma reads what thread %d wrote, with no async_proxy_fence after it", write.thread->id);
  }
  return mn_major ? core : transposed(core);
}

void widen(float (&out)[8][8], Core core) {
  for (int i = 0; i < 64; i++) out[i / 8][i % 8] = low(core[i]);
}

// Adds one warp's 16 rows of the product to `sums`.
void add_product(Column* sums, const Wgmma& op, int warp_in_group) {
  Column a[16];
  float cores[2][8][8];
  for (int k_block = 0; k_block < 2; k_block++) {
    for (int i = 0; i < 2; i++)
      widen(cores[i], read_core(op.a, op.a_mn_major, 2 * warp_in_group + i, k_block, op.issued_at));
    for (int k = 0; k < 8; k++)
      for (int m = 0; m < 16; m++) a[8 * k_block + k][m] = cores[m / 8][k][m % 8];
  }
  for (int n_block = 0; n_block < op.n / 8; n_block++) {
    for (int i = 0; i < 2; i++) widen(cores[i], read_core(op.b, op.b_mn_major, n_block, i, op.issued_at));
    multiply(sums + 8 * n_block, a, [&](int n, int k) { return cores[k / 8][k % 8][n]; });
  }
}

// Products into the same accumulators are summed first, since handing sums out to the lanes is the slow part.
void land(Wgmma* first, Wgmma* end, int warp_in_group) {
  for (; first < end; first++) {
    const int n = first->n;
    if (!n) continue;
    Column sums[128];
    memset(sums, 0, n * sizeof(Column));
    for (Wgmma* op = first; op < end; op++)
      if (op->n == n && !memcmp(op->d, first->d, sizeof op->d)) add_product(sums, *op, warp_in_group), op->n = 0;
    for (int lane = 0; lane < 32; lane++) accumulate(first->d[lane], lane, sums, n);
  }
}

void complete_wgmma_wait(Warp& warp) {
  Machine& m = *machine;
  const int index = &warp - m.warps;
  Thread* lanes = m.threads + 32 * index;
  const int groups = lanes[0].wgmma_groups, pending = warp.operands[0].in[0];
  size_t landed = 0;
  while (landed < warp.wgmmas.size() && warp.wgmmas[landed].group < groups - pending) landed++;
  for (Thread* lane = lanes; lane < lanes + 32; lane++) {
    if (lane->wgmmas_issued != warp.wgmmas.size() || lane->wgmma_groups != groups)
      fail(m.thread->caller, "the warp diverged: its lanes issued different wgmmas");
    lane->wgmmas_issued -= landed;
    lane->wgmma_begun &= pending > 0;
  }
  land(warp.wgmmas.data(), warp.wgmmas.data() + landed, index % 4);
  warp.wgmmas.erase(warp.wgmmas.begin(), warp.wgmmas.begin() + landed);
}

}  // namespace

void ldmatrix(uint32_t* out, int count, bool transposed, uint32_t shared, int line) {
  static constexpr WarpInstruction instruction{"ldmatrix", true, complete_ldmatrix};
  Operands& own = machine->operands();
  own.out = out, own.in[0] = shared, own.in[1] = count, own.in[2] = transposed;
  join_warp(instruction, line, CALLER);
}

void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, int line) {
  static constexpr WarpInstruction instruction{"mma", true, complete_mma};
  Operands& own = machine->operands();
  own.out = d, own.in[4] = b0, own.in[5] = b1;
  memcpy(own.in, a, 16);
  join_warp(instruction, line, CALLER);
}

uint64_t descriptor(uint32_t start, uint32_t k_stride, uint32_t mn_stride) {
  if ((start | k_stride | mn_stride) & ~(FIELD << 4))
    fail(CALLER, "a descriptor takes multiples of 16 below 2^18, in dynamic shared memory: not %u, %u, %u", start,
         k_stride, mn_stride);
  return uint64_t{start >> 4} | uint64_t{k_stride >> 4} << 16 | uint64_t{mn_stride >> 4} << 32;
}

// The first lane to come queues the instruction, and the others add their accumulators. No lane has to wait.
void wgmma(float* d, int n, uint64_t a, uint64_t b, bool a_mn_major, bool b_mn_major) {
  Machine& m = *machine;
  Thread& thread = *m.thread;
  Warp& warp = m.warp();
  if (!thread.wgmma_begun) fail(CALLER, "no wgmma_begin came before this wgmma");
  if (thread.wgmmas_issued == warp.wgmmas.size()) {
    if ((a | b) & ~DESCRIPTOR_FIELDS) fail(CALLER, "a descriptor's field has overflowed");
    warp.wgmmas.push_back({a, b, n, thread.wgmma_groups, a_mn_major, b_mn_major, ++m.clock, {}});
    for (uint64_t part : {a, b, uint64_t(n * 4 + a_mn_major * 2 + b_mn_major)})
      warp.wgmma_digest = (warp.wgmma_digest + part) * 0x9e3779b97f4a7c15;
  }
  Wgmma& op = warp.wgmmas[thread.wgmmas_issued++];
  if (op.a != a || op.b != b || op.n != n) fail(CALLER, "the warp diverged: its lanes issued different wgmmas");
  op.d[m.lane()] = d;
}

void wgmma_begin() {
  require_hopper(CALLER);
  machine->thread->wgmma_begun = true;
}

void wgmma_commit() { machine->thread->wgmma_groups++; }

void wgmma_wait(int pending, int line) {
  static constexpr WarpInstruction instruction{"wgmma_wait", true, complete_wgmma_wait};
  machine->operands().in[0] = pending;
  join_warp(instruction, line, CALLER);
}

}  // namespace emulator
