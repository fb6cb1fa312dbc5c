// Between dense tensors and feature maps, with augmentation on the way in. The grid is (pixels, channel block, sample).
#include "common.cuh"

struct WarpArgs {
  const float* images;
  const uint8_t* labels;
  const float* warps;
  Map out;
  uint8_t* out_labels;
};

KERNEL(warp, WarpArgs) {
  const int pixel = thread_in_grid(), h = args.out.h, w = args.out.w, area = h * w, n = blockIdx.z;
  if (pixel >= area) return;
  const int first = blockIdx.y * LANES;
  const float* image = args.images + (size_t(n) * args.out.c + first) * area;
  const auto index_of = [&](float x, float y) { return x >= 0 && y >= 0 && x < w && y < h ? int(y) * w + int(x) : -1; };
  Lanes out = {};
  const auto gather = [&](int index, float weight) {
    EACH (i, LANES)
      if (index >= 0 && first + i < args.out.c) out[i] += image[i * area + index] * weight;
  };

  int nearest = pixel;
  if (args.warps) {
    const float *m = args.warps + 6 * n, centre_x = .5f * (w - 1), centre_y = .5f * (h - 1);
    const float across = pixel % w - centre_x, down = pixel / w - centre_y;
    // Fused operations in a fixed order, so that every backend picks the same nearest pixel.
    const float x = fmaf(m[0], across, fmaf(m[1], down, m[2] + centre_x));
    const float y = fmaf(m[3], across, fmaf(m[4], down, m[5] + centre_y));
    const float left = floorf(x), top = floorf(y);
    EACH (k, 4)
      gather(index_of(left + k % 2, top + k / 2), (k % 2 ? x - left : left + 1 - x) * (k / 2 ? y - top : top + 1 - y));
    nearest = index_of(floorf(x + .5f), floorf(y + .5f));
  } else {
    gather(pixel, 1);
  }
  args.out.plane(n, blockIdx.y)[pixel] = pack(out);
  if (args.out_labels && blockIdx.y == 0)
    args.out_labels[size_t(n) * area + pixel] = nearest < 0 ? 0 : args.labels[size_t(n) * area + nearest];
}

struct UnblockArgs {
  Map x;
  float* out;
};

KERNEL(unblock, UnblockArgs) {
  const int pixel = thread_in_grid(), first = blockIdx.y * LANES;
  if (pixel >= args.x.area()) return;
  const Lanes values = unpack(args.x.plane(blockIdx.z, blockIdx.y)[pixel]);
  EACH (i, LANES)
    if (first + i < args.x.c) args.out[(size_t(blockIdx.z) * args.x.c + first + i) * args.x.area() + pixel] = values[i];
}
