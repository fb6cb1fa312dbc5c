// Sound kernels that show an instruction's layout to tests.rs.
#include "sample.cuh"

// Copies 16-byte rows of the input to dynamic shared memory.
__device__ uint32_t stage(const Args& args, int rows) {
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    cp_async_16(shared_address(dynamic_shared()) + 16 * row, args.in + 4 * row, true);
  cp_async_commit();
  cp_async_wait<0>();
  return shared_address(dynamic_shared());
}

// Each lane's six input words are its fragments of A and B.
SAMPLE(mma_fragments) {
  const uint32_t* in = args.in + 6 * threadIdx.x;
  const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
  float d[4] = {100, 200, 300, 400};
  mma(d, a, in[4], in[5]);
  for (int i = 0; i < 4; i++) args.out[4 * threadIdx.x + i] = __float_as_uint(d[i]);
}

// Lane i names row 31 - i.
SAMPLE(ldmatrix_fragments) {
  const uint32_t row = stage(args, 32) + 16 * (31 - threadIdx.x);
  __syncwarp();
  uint32_t plain[4], transposed[2];
  ldmatrix<4, false>(plain, row);
  ldmatrix<2, true>(transposed, row);
  for (int i = 0; i < 6; i++) args.out[6 * threadIdx.x + i] = i < 4 ? plain[i] : transposed[i - 4];
}

// The values are the two descriptors' start, k stride and mn stride, then whether they are MN-major.
SAMPLE(wgmma_rules) {
  const uint32_t base = stage(args, 2500);
  async_proxy_fence();
  __syncthreads();
  const int* v = args.values;
  const uint64_t a = descriptor(base + v[0], v[1], v[2]), b = descriptor(base + v[3], v[4], v[5]);
  float d[16] = {};
  pin(d), wgmma_begin();
  v[6] ? wgmma<32, true>(d, a, b) : wgmma<32>(d, a, b);
  wgmma_commit(), wgmma_wait<0>(), pin(d);
  for (int i = 0; i < 16; i++) args.out[16 * threadIdx.x + i] = __float_as_uint(d[i]);
}

// The values are the box's corner, then its bytes.
SAMPLE(tma_box) {
  const uint32_t barrier = make_barrier();
  const int* v = args.values;
  if (threadIdx.x == 0) {
    barrier_expect(barrier, v[5]);
    tma_load_5d(shared_address(dynamic_shared()), &args.map, barrier, v[0], v[1], v[2], v[3], v[4]);
  }
  barrier_wait(barrier, 0);
  for (int i = threadIdx.x; i < v[5] / 4; i += blockDim.x) args.out[i] = shared_words()[i];
}

SAMPLE(round_pairs) {
  const uint32_t* in = args.in + 2 * threadIdx.x;
  args.out[threadIdx.x] = pack_bf16(__uint_as_float(in[0]), __uint_as_float(in[1]));
}

// Appends its block to a list, whose length is out[0].
SAMPLE(note_order) { args.out[++args.out[0]] = blockIdx.x + args.values[0]; }
