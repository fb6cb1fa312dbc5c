// Depthwise convolution, which has too little arithmetic for tensor cores. A block stages the input under 16 x 16
// outputs of one channel block. A thread takes two channels of four pixels in a column, so that each value that it
// unpacks serves several taps. A transposed convolution stages its input with zeros between the pixels.
#include "norm.cuh"

EXPORT constexpr int TILE = 16;
constexpr int RUN = 4, PAIRS = LANES / 2;

// The grid is (tile, channel block, sample). For the gradient, `other` is dy and `moments.first` is
// [tap][channel][part]. Otherwise `other` is the addend.
EXPORT struct DepthwiseArgs {
  Map x, other, out;
  const float* weight;
  Normalization norm;
  Moments moments;
  SampleSums means;
  // `spread` is 1 where the input has zeros between its pixels, and `before` the padding of the input as staged.
  int spread, before, flipped;
  Activation activation;
};

// A thread's outputs.
struct Column {
  const Map& map;
  int n, top, left;

  DEVICE Column(const Map& map, int n, int tile)
      : map(map), n(n), top(tile / ceil_div(map.w, TILE) * TILE), left(tile % ceil_div(map.w, TILE) * TILE) {}

  DEVICE static int pair() { return threadIdx.x % PAIRS; }
  DEVICE static int x() { return threadIdx.x / PAIRS % TILE; }
  DEVICE static int y(int j) { return threadIdx.x / (PAIRS * TILE) * RUN + j; }
  DEVICE bool inside(int j) const { return top + y(j) < map.h && left + x() < map.w; }

  DEVICE uint32_t* at(const Map& in, int j) const {
    return reinterpret_cast<uint32_t*>(in.at(n, blockIdx.y, (top + y(j)) * map.w + left + x())) + pair();
  }

  DEVICE float2 load(const Map& from, int j) const {
    const uint32_t both = from.data && inside(j) ? *at(from, j) : 0;
    return make_float2(low_half(both), high_half(both));
  }
};

// Calls `each(tap, j, values)` with the input that each tap brings to this thread's pixel j.
template <int SIZE, int STEP, class Each>
DEVICE void for_taps(const DepthwiseArgs& args, const Column& column, Each each) {
  constexpr int SIDE = (TILE - 1) * STEP + SIZE, ROUNDS = ceil_div(SIDE * SIDE, THREADS);
  __shared__ uint4 staged[ROUNDS * THREADS];
  uint4 raw[ROUNDS];
  EACH (round, ROUNDS) {
    const int i = round * THREADS + threadIdx.x;
    const int y = column.top * STEP - args.before + i / SIDE, x = column.left * STEP - args.before + i % SIDE;
    const bool there = i < SIDE * SIDE && !((y | x) & args.spread) && unsigned(y >> args.spread) < unsigned(args.x.h) &&
                       unsigned(x >> args.spread) < unsigned(args.x.w);
    raw[round] = args.x.load_if(there, column.n, blockIdx.y, (y >> args.spread) * args.x.w + (x >> args.spread));
  }
  EACH (round, ROUNDS) staged[round * THREADS + threadIdx.x] = raw[round];
  __syncthreads();
  const uint32_t* first =
      reinterpret_cast<const uint32_t*>(staged + (column.y(0) * SIDE + column.x()) * STEP) + column.pair();
  EACH (across, SIZE) {
    uint32_t line[(RUN - 1) * STEP + SIZE];
    EACH (i, (RUN - 1) * STEP + SIZE) line[i] = first[(i * SIDE + across) * PAIRS];
    EACH (k, SIZE * RUN) {
      const uint32_t both = line[k / RUN + k % RUN * STEP];
      each(k / RUN * SIZE + across, k % RUN, make_float2(low_half(both), high_half(both)));
    }
  }
}

// Sums COUNT values of each channel across the block. Calls `each(which value, channel, sum)` in one thread for each.
template <int COUNT, class Each>
DEVICE void for_sums(const float2 (&values)[COUNT], int channels, Each each) {
  constexpr int GROUPS = ceil_div(COUNT, 4);
  __shared__ float of_warps[WARPS][GROUPS * WARP];
  EACH (group, GROUPS) {
    float own[8] = {};
    EACH (i, 4)
      if (4 * group + i < COUNT) own[2 * i] = values[4 * group + i].x, own[2 * i + 1] = values[4 * group + i].y;
    of_warps[warp_index()][group * WARP + lane_index()] = warp_sums<8, PAIRS>(own);
  }
  __syncthreads();
  const int which = threadIdx.x / LANES, channel = blockIdx.y * LANES + 2 * Column::pair() + threadIdx.x / PAIRS % 2;
  if (which >= COUNT || channel >= channels) return;
  float sum = 0;
  EACH (warp, WARPS) sum += of_warps[warp][threadIdx.x];
  each(which, channel, sum);
}

DEVICE void add_product(float2& sum, float2 a, float2 b) { sum.x += a.x * b.x, sum.y += a.y * b.y; }

template <int SIZE, int STEP>
DEVICE void depthwise(const DepthwiseArgs& args) {
  __shared__ float2 weights[SIZE * SIZE][PAIRS];
  __shared__ Affine affines[LANES];
  const Column column(args.out, blockIdx.z, blockIdx.x);
  const int tap = threadIdx.x / LANES, lane = threadIdx.x % LANES, channel = blockIdx.y * LANES + lane;
  float2 addends[RUN], out[RUN] = {}, sums[2] = {};
  EACH (j, RUN) addends[j] = column.load(args.other, j);
  // The padding's weights and affines are zero.
  if (tap < SIZE * SIZE)
    reinterpret_cast<float*>(weights[args.flipped ? SIZE * SIZE - 1 - tap : tap])[lane] =
        channel < args.x.c ? args.weight[tap * args.x.c + channel] : 0;
  if (tap == THREADS / LANES - 1) affines[lane] = channel < args.x.c ? affine_of(args.norm, channel) : Affine{};
  for_taps<SIZE, STEP>(args, column,
                       [&](int tap, int j, float2 x) { add_product(out[j], x, weights[tap][column.pair()]); });

  const Affine low = affines[2 * column.pair()], high = affines[2 * column.pair() + 1];
  EACH (j, RUN) {
    if (!column.inside(j)) continue;
    const float2 y = make_float2(activated(args.activation, low.z(out[j].x) + addends[j].x),
                                 activated(args.activation, high.z(out[j].y) + addends[j].y));
    *column.at(args.out, j) = pack_bf16(y.x, y.y);
    add_product(sums[0], y, make_float2(1, 1)), add_product(sums[1], y, y);
  }
  if (args.moments.first || args.means.data)
    for_sums(sums, args.x.c, [&](int which, int channel, float sum) {
      if (args.moments.first) store_part(which ? args.moments.second : args.moments.first, channel, sum);
      if (args.means.data && which == 0) args.means.store(blockIdx.z, channel, blockIdx.x, gridDim.x, sum);
    });
}

template <int SIZE, int STEP>
DEVICE void depthwise_gradient(const DepthwiseArgs& args) {
  const Map& dy = args.other;
  float2 sums[SIZE * SIZE] = {};
  for (int n = blockIdx.z; n < dy.n; n += gridDim.z)
    for (int tile = blockIdx.x; tile < ceil_div(dy.h, TILE) * ceil_div(dy.w, TILE); tile += gridDim.x) {
      const Column column(dy, n, tile);
      float2 dys[RUN];
      EACH (j, RUN) dys[j] = column.load(dy, j);
      for_taps<SIZE, STEP>(args, column, [&](int tap, int j, float2 x) { add_product(sums[tap], x, dys[j]); });
      __syncthreads();
    }
  for_sums(sums, dy.c,
           [&](int tap, int channel, float sum) { store_part(args.moments.first, tap * dy.c + channel, sum); });
}

#define DEPTHWISE(SIZE, STEP)                                                         \
  KERNEL(depthwise_k##SIZE##_s##STEP, DepthwiseArgs) { depthwise<SIZE, STEP>(args); } \
  SHARING_KERNEL(depthwise_gradient_k##SIZE##_s##STEP, DepthwiseArgs, 2) { depthwise_gradient<SIZE, STEP>(args); }

DEPTHWISE(3, 1)
DEPTHWISE(3, 2)
DEPTHWISE(5, 1)
DEPTHWISE(5, 2)
