// Between dense tensors and feature maps, with augmentation on the way in. The grid is (pixels, channel block, sample).
#include "common.cuh"

constexpr float GAMMA_RANGE = 3;

// src/backend/augmentation.rs explains the fields.
struct Augmentation {
  float affine[2][3], bend[2][4][4], blur, gamma, gain[LANES], shift[LANES], noise, seed, depth[6];
};

EXPORT struct WarpArgs {
  const float* images;
  const uint8_t* labels;
  const Augmentation* warps;
  Map out;
  uint8_t* out_labels;
  int slices, rows;
};

// A cubic Bézier curve at t.
DEVICE float curve(const float* points, float t) {
  const auto between = [&](float a, float b) { return fmaf(t, b - a, a); };
  const float a = between(points[0], points[1]), b = between(points[1], points[2]), c = between(points[2], points[3]);
  return between(between(a, b), between(b, c));
}

// One coordinate of where an output pixel is read. Operations are fused in a fixed order, so that every backend picks
// the same nearest pixel.
DEVICE float source(const Augmentation& augmentation, int axis, float x, float y, int h, int w) {
  const float *row = augmentation.affine[axis], centre[2] = {.5f * (w - 1), .5f * (h - 1)};
  float across[4];
  EACH (i, 4) across[i] = curve(augmentation.bend[axis][i], (x + .5f) / w);
  return fmaf(row[0], x - centre[0], fmaf(row[1], y - centre[1], row[2] + centre[axis])) + curve(across, (y + .5f) / h);
}

// Of variance 1: the sum of the four bytes of a hash, which every backend computes exactly.
DEVICE float noise(uint32_t seed, uint32_t index) {
  uint32_t x = seed * 0x9E3779B9u + index;
  EACH (round, 2) x = (x ^ x >> 16) * 0x045D9F3Bu;
  x ^= x >> 16;
  return (int(x % 256 + x / 256 % 256 + x / 65536 % 256 + (x >> 24)) - 510) * rsqrtf(21845);
}

KERNEL(warp, WarpArgs) {
  const int pixel = thread_in_grid(), d = args.slices, h = args.rows, w = args.out.w, area = args.out.area(),
            n = blockIdx.z;
  if (pixel >= area) return;
  const int first = blockIdx.y * LANES, channels = args.out.c - first;
  const float* image = args.images + (size_t(n) * args.out.c + first) * area;
  const auto index_of = [&](float x, float y, float z) {
    return x >= 0 && y >= 0 && z >= 0 && x < w && y < h && z < d ? (int(z) * h + int(y)) * w + int(x) : -1;
  };
  Lanes out = {};
  const auto gather = [&](int index, float weight) {
    EACH (i, LANES)
      if (index >= 0 && i < channels) out[i] += image[i * area + index] * weight;
  };

  if (args.warps) {
    const Augmentation& augmentation = args.warps[n];
    const int column = pixel % w, row = d > 1 ? pixel / w % h : pixel / w;
    float x = source(augmentation, 0, column, row, h, w), y = source(augmentation, 1, column, row, h, w), z = 0;
    if (d > 1) {
      const float *depth = augmentation.depth, centre = .5f * (d - 1), offset = pixel / w / h - centre;
      z = fmaf(depth[2], column - .5f * (w - 1),
               fmaf(depth[3], row - .5f * (h - 1), fmaf(depth[4], offset, depth[5] + centre)));
      x = fmaf(depth[0], offset, x), y = fmaf(depth[1], offset, y);
    }
    const int samples = augmentation.blur == 0 ? 1 : 4;
    // Each sample is taken in the slices before and after, unless it lies on one.
    const float before = floorf(z);
    for (int own = 0; own < (z == before ? samples : 2 * samples); own++) {
      const int after = own >= samples, sample = own - after * samples;
      const float u = sample % 2 ? x + augmentation.blur : x - augmentation.blur,
                  v = sample / 2 ? y + augmentation.blur : y - augmentation.blur;
      const float left = floorf(u), top = floorf(v),
                  weight = (samples == 1 ? 1 : .25f) * (after ? z - before : before + 1 - z);
      EACH (k, 4)
        gather(index_of(left + k % 2, top + k / 2, before + after),
               (k % 2 ? u - left : left + 1 - u) * (k / 2 ? v - top : top + 1 - v) * weight);
    }
    EACH (i, LANES)
      if (i < channels) {
        if (augmentation.gamma != 1 && fabsf(out[i]) < GAMMA_RANGE)
          out[i] =
              powf((out[i] + GAMMA_RANGE) / (2 * GAMMA_RANGE), augmentation.gamma) * (2 * GAMMA_RANGE) - GAMMA_RANGE;
        out[i] = out[i] * augmentation.gain[i] + augmentation.shift[i] +
                 noise(augmentation.seed, (first + i) * area + pixel) * augmentation.noise;
      }
    const int nearest = index_of(floorf(x + .5f), floorf(y + .5f), floorf(z + .5f));
    if (args.out_labels && blockIdx.y == 0)
      args.out_labels[size_t(n) * area + pixel] = nearest < 0 ? 0 : args.labels[size_t(n) * area + nearest];
  } else {
    gather(pixel, 1);
  }
  *args.out.at(n, blockIdx.y, pixel) = pack(out);
}

EXPORT struct UnblockArgs {
  Map x;
  float* out;
};

KERNEL(unblock, UnblockArgs) {
  const int pixel = thread_in_grid(), first = blockIdx.y * LANES;
  if (pixel >= args.x.area()) return;
  const Lanes values = unpack(*args.x.at(blockIdx.z, blockIdx.y, pixel));
  EACH (i, LANES)
    if (first + i < args.x.c) args.out[(size_t(blockIdx.z) * args.x.c + first + i) * args.x.area() + pixel] = values[i];
}
