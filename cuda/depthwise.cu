// Depthwise convolution. It has too little arithmetic for tensor cores, and neighbouring threads' taps meet in L1.
#include "norm.cuh"

constexpr int MOST_SIZE = 5;

// Eight threads work out the affines of the grid's channel block for all. The padding's are zero.
DEVICE const Affine* block_affines(const Normalization& norm, int channels) {
  __shared__ Affine affines[LANES];
  const int channel = blockIdx.y * LANES + threadIdx.x;
  if (threadIdx.x < LANES) affines[threadIdx.x] = channel < channels ? affine_of(norm, channel) : Affine{};
  __syncthreads();
  return affines;
}

// The stride is 1 << shift.
struct Footprint {
  int size, shift, padding;
};

// The grid is (pixels, channel block, sample).
struct DepthwiseArgs {
  Map x;
  const float* weight;
  Normalization norm;
  Map addend, out;
  Moments moments;
  SampleSums means;
  Footprint footprint;
  int transposed;
  Activation activation;

  // The input position that `tap` brings to output position `at`, or -1.
  DEVICE int source(int at, int tap, int len) const {
    const int spread = at + footprint.padding - tap;
    const int i = transposed ? (spread & footprint.shift ? -1 : spread >> footprint.shift)
                             : (at << footprint.shift) + tap - footprint.padding;
    return i < len ? i : -1;
  }
};

SHARING_KERNEL(depthwise, DepthwiseArgs, 3) {
  __shared__ Lanes weights[MOST_SIZE * MOST_SIZE];
  const int size = args.footprint.size, channel = blockIdx.y * LANES + threadIdx.x % LANES,
            own_tap = threadIdx.x / LANES;
  if (own_tap < size * size)
    weights[own_tap][threadIdx.x % LANES] = channel < args.x.c ? args.weight[own_tap * args.x.c + channel] : 0;
  // This has the barrier for the weights too.
  const Affine* affines = block_affines(args.norm, args.x.c);

  Lanes sums = {}, squares = {};
  for (int n = blockIdx.z; n < args.out.n; n += gridDim.z)
    for (int pixel = thread_in_grid(); pixel < args.out.area(); pixel += gridDim.x * THREADS) {
      const Lanes addend = unpack(args.addend.load_if(true, n, blockIdx.y, pixel));
      Lanes out = {};
      for (int down = 0; down < size; down++) {
        const int y = args.source(pixel / args.out.w, down, args.x.h);
        if (y < 0) continue;
        uint4 raw[MOST_SIZE];
        EACH (across, MOST_SIZE) {
          const int x = args.source(pixel % args.out.w, across, args.x.w);
          raw[across] = args.x.load_if(across < size && x >= 0, n, blockIdx.y, y * args.x.w + x);
        }
        EACH (across, MOST_SIZE)
          if (across < size) {
            const Lanes value = unpack(raw[across]), weight = weights[down * size + across];
            EACH (i, LANES) out[i] += value[i] * weight[i];
          }
      }
      EACH (i, LANES) out[i] = affines[i].z(out[i]) + addend[i];
      specialize(args.activation, [&](Activation activation) {
        EACH (i, LANES) out[i] = activated(activation, out[i]);
      });
      EACH (i, LANES) sums[i] += out[i], squares[i] += out[i] * out[i];
      *args.out.at(n, blockIdx.y, pixel) = pack(out);
    }
  if (args.means.data) args.means.store_block(sums, args.x.c);
  if (!args.moments.first) return;
  const float first = block_sums<LANES>(sums.values), second = block_sums<LANES>(squares.values);
  if (threadIdx.x < LANES && channel < args.x.c)
    store_part(args.moments.first, channel, first), store_part(args.moments.second, channel, second);
}

// The grid is (pixels, channel block and kernel row, sample), and `out` is [tap][channel][part].
struct DepthwiseGradientArgs {
  Map x, dy;
  float* out;
  Footprint footprint;
};

SHARING_KERNEL(depthwise_gradient, DepthwiseGradientArgs, 3) {
  const int size = args.footprint.size, block = blockIdx.y / size, down = blockIdx.y % size;
  float sums[MOST_SIZE][LANES] = {};
  for (int n = blockIdx.z; n < args.dy.n; n += gridDim.z)
    for (int pixel = thread_in_grid(); pixel < args.dy.area(); pixel += gridDim.x * THREADS) {
      const int y = (pixel / args.dy.w << args.footprint.shift) + down - args.footprint.padding;
      const int left = (pixel % args.dy.w << args.footprint.shift) - args.footprint.padding;
      if (y < 0 || y >= args.x.h) continue;
      const Lanes dy = unpack(*args.dy.at(n, block, pixel));
      EACH (across, MOST_SIZE) {
        const int x = left + across;
        const Lanes value = unpack(args.x.load_if(across < size && x >= 0 && x < args.x.w, n, block, y * args.x.w + x));
        EACH (i, LANES) sums[across][i] += value[i] * dy[i];
      }
    }
  EACH (across, MOST_SIZE)
    if (across < size) {
      const float total = block_sums<LANES>(sums[across]);
      const int channel = block * LANES + threadIdx.x;
      if (threadIdx.x < LANES && channel < args.x.c)
        store_part(args.out, (down * size + across) * args.x.c + channel, total);
    }
}
