// Batch norm with its activation, for feature maps and for dense planes. Backward recomputes the activation from
// the input, so nothing else is kept.
#include "norm.cuh"

// Pixels or values that a thread loads before it uses any, which keeps enough bytes in flight.
constexpr int BATCH = 4;

DEVICE void observe(const Normalization& norm, const Affine& affine, const Moments& observed, int channel) {
  observed.first[channel] = affine.mean;
  observed.second[channel] = affine.variance * (norm.count / max(norm.count - 1, 1.f));
}

// A thread's BATCH pixels of a plane, a block's width apart, from run number `run`.
struct Pixels {
  uint4 raw[BATCH];

  DEVICE static int index(int run, int j) { return (run * BATCH + j) * THREADS + threadIdx.x; }

  DEVICE Pixels(const Map& map, int n, int run) {
    const uint4* plane = map.plane(n, blockIdx.y);
    EACH (j, BATCH) raw[j] = load_if(map.data && index(run, j) < map.area(), plane, index(run, j));
  }
};

struct ChannelSumsArgs {
  Map x, dy;
  Normalization norm;
  Moments sums;
  Activation activation;
};

KERNEL(channel_sums, ChannelSumsArgs) {
  const Affine* affines = block_affines(args.norm, {}, args.x.c);
  float sums[2 * LANES] = {};
  specialize(args.activation, [&](Activation activation) {
    for (int n = blockIdx.z; n < args.x.n; n += gridDim.z)
      for (int run = blockIdx.x; run * BATCH * THREADS < args.x.area(); run += gridDim.x) {
        const Pixels xs(args.x, n, run), dys(args.dy, n, run);
        EACH (j, BATCH) {
          const Lanes x = unpack(xs.raw[j]), dy = unpack(dys.raw[j]);
          EACH (i, LANES) {
            const float dz = affines[i].dz(activation, x[i], dy[i]);
            sums[i] += dz;
            sums[LANES + i] += dz * affines[i].standard(x[i]);
          }
        }
      }
  });
  store_moments(args.sums, sums, blockIdx.y, args.x.c);
}

// For `norm`, `other` is the addend and `moments` are observed. For `norm_gradient`, they are dy and its sums.
struct NormArgs {
  Map x, other;
  Normalization norm;
  Moments moments;
  Map out;
  Activation activation;
};

template <bool GRADIENT>
DEVICE void normalize(const NormArgs& args) {
  const Pixels xs(args.x, blockIdx.z, blockIdx.x), others(args.other, blockIdx.z, blockIdx.x);
  const Affine* affines = block_affines(args.norm, GRADIENT ? args.moments : Moments{}, args.x.c);
  const int channels = args.x.c - blockIdx.y * LANES;
  specialize(args.activation, [&](Activation activation) {
    EACH (j, BATCH) {
      Lanes x = unpack(xs.raw[j]);
      const Lanes other = unpack(others.raw[j]);
      EACH (i, LANES)
        x[i] =
            GRADIENT ? affines[i].dx(activation, x[i], other[i]) : activated(activation, affines[i].z(x[i])) + other[i];
      if (activation == SIGMOID) x.keep(channels);
      const int index = Pixels::index(blockIdx.x, j);
      if (index < args.x.area()) args.out.plane(blockIdx.z, blockIdx.y)[index] = pack(x);
    }
  });
  if (!GRADIENT && args.moments.first && blockIdx.x == 0 && blockIdx.z == 0 && int(threadIdx.x) < min(LANES, channels))
    observe(args.norm, affines[threadIdx.x], args.moments, blockIdx.y * LANES + threadIdx.x);
}

KERNEL(norm_forward, NormArgs) { normalize<false>(args); }
KERNEL(norm_gradient, NormArgs) { normalize<true>(args); }

// The dense kernels. `moments` are observed by `activate`, written by `activate_sums` and read by `activate_gradient`.
// `out` is the share's gradient for `activate_sums`.
struct ActivateArgs {
  const float *x, *dy, *share;
  Normalization norm;
  Moments moments;
  float* out;
  int count;
  Activation activation;
};

// Calls `each(index, x, dy)` for this thread's values.
template <class Each>
DEVICE void for_values(const ActivateArgs& args, Each each) {
  for (int run = blockIdx.x; run * BATCH * THREADS < args.count; run += gridDim.x) {
    float x[BATCH], dy[BATCH];
    EACH (j, BATCH) {
      const int index = min(Pixels::index(run, j), args.count - 1);
      x[j] = args.x[index], dy[j] = args.dy ? args.dy[index] : 0;
    }
    EACH (j, BATCH)
      if (Pixels::index(run, j) < args.count) each(Pixels::index(run, j), x[j], dy[j]);
  }
}

KERNEL(activate_sums, ActivateArgs) {
  const Affine affine = *block_affines(args.norm, {}, 1);
  const float share = args.share ? *args.share : 1;
  float sums[4] = {};
  for_values(args, [&](int, float x, float dy) {
    const float dz = affine.dz(args.activation, x, dy * share);
    sums[0] += dz;
    sums[1] += dz * affine.standard(x);
    sums[2] += dy * activated(args.activation, affine.z(x));
  });
  const float total = block_sums<4>(sums);
  float* out = threadIdx.x == 0 ? args.moments.first : threadIdx.x == 1 ? args.moments.second : args.out;
  if (threadIdx.x < 3 && out) store_part(out, 0, total);
}

KERNEL(activate, ActivateArgs) {
  const Affine affine = *block_affines(args.norm, {}, 1);
  const float share = args.share ? *args.share : 1;
  for_values(args,
             [&](int index, float x, float) { args.out[index] = share * activated(args.activation, affine.z(x)); });
  if (args.moments.first && thread_in_grid() == 0) observe(args.norm, affine, args.moments, 0);
}

KERNEL(activate_gradient, ActivateArgs) {
  const Affine affine = *block_affines(args.norm, args.moments, 1);
  const float share = args.share ? *args.share : 1;
  for_values(args, [&](int index, float x, float dy) { args.out[index] = affine.dx(args.activation, x, dy * share); });
}
