// ldmatrix, mma and wgmma, by the layouts that cuda/ptx.cuh states.
#include "machine.h"

namespace emulator {
namespace {

// One column of a warp's 16 rows.
using Column = float __attribute__((vector_size(64)));

float low(uint32_t pair) { return __builtin_bit_cast(float, pair << 16); }
float high(uint32_t pair) { return __builtin_bit_cast(float, pair & 0xffff0000); }

// Adds a (16x16, by k) times b (8x16, by n) to four accumulators in each lane.
template <class Accumulators>
void multiply(const Column (&a)[16], const float (&b)[8][16], Accumulators accumulators_of) {
  Column product[8] = {};
  for (int k = 0; k < 16; k++)
    for (int n = 0; n < 8; n++) product[n] += a[k] * b[n][k];
  for (int lane = 0; lane < 32; lane++) {
    float* d = accumulators_of(lane);
    for (int i = 0; i < 4; i++) d[i] += product[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
  }
}

void complete_mma(Warp& warp) {
  Column a[16];
  float b[8][16];
  for (int lane = 0; lane < 32; lane++) {
    const uint32_t* in = warp.operands[lane].in;
    const int g = lane / 4, t = lane % 4 * 2;
    for (int i = 0; i < 4; i++)
      a[t + i / 2 * 8][g + i % 2 * 8] = low(in[i]), a[t + i / 2 * 8 + 1][g + i % 2 * 8] = high(in[i]);
    for (int i = 0; i < 2; i++) b[g][t + i * 8] = low(in[4 + i]), b[g][t + i * 8 + 1] = high(in[4 + i]);
  }
  multiply(a, b, [&](int lane) { return static_cast<float*>(warp.operands[lane].out); });
}

void complete_ldmatrix(Warp& warp) {
  const uint32_t count = warp.operands[0].in[1], transposed = warp.operands[0].in[2];
  for (uint32_t i = 0; i < count; i++) {
    uint16_t matrix[8][8];
    for (int row = 0; row < 8; row++)
      memcpy(matrix[row], shared_pointer(warp.operands[8 * i + row].in[0], 16, 16, machine->thread->caller), 16);
    for (int lane = 0; lane < 32; lane++) {
      const int g = lane / 4, t = lane % 4 * 2;
      static_cast<uint32_t*>(warp.operands[lane].out)[i] = transposed ? matrix[t][g] | uint32_t{matrix[t + 1][g]} << 16
                                                                      : matrix[g][t] | uint32_t{matrix[g][t + 1]} << 16;
    }
  }
}

constexpr uint64_t FIELD = 0x3fff, DESCRIPTOR_FIELDS = FIELD | FIELD << 16 | FIELD << 32;

// Reads one 8x8 core matrix as it lies in memory. A row that was written while the wgmma was in flight is NaN, which
// does no harm where the kernel discards what comes of it.
void read_core_matrix(float (&matrix)[8][8], uint64_t descriptor, int mn_block, int k_block, uint64_t issued_at) {
  const Machine& m = *machine;
  const uint32_t address =
      16 * ((descriptor & FIELD) + k_block * (descriptor >> 16 & FIELD) + mn_block * (descriptor >> 32 & FIELD));
  uint16_t bits[8][8];
  memcpy(bits, shared_pointer(address, sizeof bits, 16, m.thread->caller), sizeof bits);
  for (int row = 0; row < 8; row++) {
    const Write& write = m.writes[(address - DYNAMIC_BASE) / 16 + row];
    if (write.time > issued_at)
      memset(bits[row], POISON, 16);
    else if (write.time > m.block_started_at && write.thread && write.thread->fenced_at < write.time)
      fail(m.thread->caller, "wgmma reads what thread %d wrote, with no async_proxy_fence after it", write.thread->id);
  }
  for (int row = 0; row < 8; row++)
    for (int column = 0; column < 8; column++) matrix[row][column] = low(bits[row][column]);
}

// One warp's 16 rows of the product.
void land(const Wgmma& op, int warp_in_group) {
  float core[8][8];
  Column a[16];
  for (int m_block = 0; m_block < 2; m_block++)
    for (int k_block = 0; k_block < 2; k_block++) {
      read_core_matrix(core, op.a, 2 * warp_in_group + m_block, k_block, op.issued_at);
      for (int k = 0; k < 8; k++)
        for (int m = 0; m < 8; m++) a[8 * k_block + k][8 * m_block + m] = op.a_mn_major ? core[k][m] : core[m][k];
    }
  for (int n_block = 0; n_block < op.n / 8; n_block++) {
    float b[8][16];
    for (int k_block = 0; k_block < 2; k_block++) {
      read_core_matrix(core, op.b, n_block, k_block, op.issued_at);
      for (int n = 0; n < 8; n++)
        for (int k = 0; k < 8; k++) b[n][8 * k_block + k] = op.b_mn_major ? core[k][n] : core[n][k];
    }
    multiply(a, b, [&](int lane) { return op.d[lane] + 4 * n_block; });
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
  for (size_t i = 0; i < landed; i++) land(warp.wgmmas[i], index % 4);
  warp.wgmmas.erase(warp.wgmmas.begin(), warp.wgmmas.begin() + landed);
}

}  // namespace

void ldmatrix(uint32_t* out, int count, bool transposed, uint32_t shared, int line) {
  static constexpr WarpInstruction instruction{"ldmatrix", true, complete_ldmatrix};
  join_warp(instruction, line, {out, {shared, uint32_t(count), transposed}}, CALLER);
}

void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, int line) {
  static constexpr WarpInstruction instruction{"mma", true, complete_mma};
  join_warp(instruction, line, {d, {a[0], a[1], a[2], a[3], b0, b1}}, CALLER);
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
  join_warp(instruction, line, {nullptr, {uint32_t(pending)}}, CALLER);
}

}  // namespace emulator
