// Max pooling, average pooling and bilinear enlargement, each by a factor of two. A thread writes one pixel; its
// neighbours' loads of the same source pixels meet in L1.
#include "common.cuh"

EXPORT enum Resampling : int { MAX_POOL, AVERAGE_POOL, BILINEAR };

EXPORT struct ResampleArgs {
  Map x, dy, addend, out;
  uint32_t* indices;
  Resampling mode;
};

// Pixel `index`, in reading order, of the 2x2 that pool into (y, x).
DEVICE Lanes window_pixel(const Map& map, int y, int x, int index) {
  return unpack(*map.at(blockIdx.z, blockIdx.y, (2 * y + index / 2) * map.w + 2 * x + index % 2));
}

// An enlarged pixel is three quarters its own source (step 0), and one quarter the neighbour on its side (step 1).
DEVICE int source_of(int i, int step, int len) { return min(max(i / 2 + step * (i % 2 * 2 - 1), 0), len - 1); }

KERNEL(resample, ResampleArgs) {
  const int index = thread_in_grid(), y = index / args.out.w, x = index % args.out.w;
  if (index >= args.out.area()) return;
  Lanes out = {};
  if (args.mode == BILINEAR) {
    const uint4* plane = args.x.plane(blockIdx.z, blockIdx.y);
    EACH (k, 4)
      out.add(unpack(plane[source_of(y, k / 2, args.x.h) * args.x.w + source_of(x, k % 2, args.x.w)]),
              (k / 2 ? .25f : .75f) * (k % 2 ? .25f : .75f));
  } else {
    uint32_t indices = 0;
    EACH (k, 4) {
      const Lanes pixel = window_pixel(args.x, y, x, k);
      if (args.mode == AVERAGE_POOL) out.add(pixel, .25f);
      EACH (i, LANES)
        if (args.mode == MAX_POOL && (k == 0 || pixel[i] > out[i]))
          out[i] = pixel[i], indices = (indices & ~(3u << 2 * i)) | k << 2 * i;
    }
    if (args.indices) args.indices[args.out.block_index(blockIdx.z, blockIdx.y, index)] = indices;
  }
  *args.out.at(blockIdx.z, blockIdx.y, index) = pack(out);
}

KERNEL(resample_gradient, ResampleArgs) {
  const int index = thread_in_grid(), y = index / args.out.w, x = index % args.out.w;
  if (index >= args.out.area()) return;
  const uint4* dy = args.dy.plane(blockIdx.z, blockIdx.y);
  Lanes out = unpack(args.addend.load_if(true, blockIdx.z, blockIdx.y, index));
  if (args.mode == BILINEAR) {
    // A source pixel reaches four enlarged pixels along each axis. At an edge, the clamped one counts twice.
    EACH (k, 16) {
      const int row = min(max(2 * y - 1 + k / 4, 0), args.dy.h - 1),
                column = min(max(2 * x - 1 + k % 4, 0), args.dy.w - 1);
      out.add(unpack(dy[row * args.dy.w + column]), (k / 4 % 3 ? .75f : .25f) * (k % 4 % 3 ? .75f : .25f));
    }
  } else {
    const int pooled = y / 2 * args.dy.w + x / 2;
    const uint32_t mismatch =
        args.indices ? index_mismatch(args.indices[args.dy.block_index(blockIdx.z, blockIdx.y, pooled)], y, x) : 0;
    out.add(where_matching(mismatch, unpack(dy[pooled])), args.mode == MAX_POOL ? 1 : .25f);
  }
  *args.out.at(blockIdx.z, blockIdx.y, index) = pack(out);
}

// Pools pairs of slices of `area` pixels. The gradient has `x` only where it is that of a maximum.
EXPORT struct PoolDepthArgs {
  Map x, dy, out;
  int area;
  Resampling mode;

  // The pixel of a pooled volume's `index` in the first or `second` slice of its pair.
  DEVICE Lanes source(int index, int second) const {
    return unpack(x.load_if(true, blockIdx.z, blockIdx.y, index + (index / area + second) * area));
  }
};

KERNEL(pool_depth, PoolDepthArgs) {
  const int index = thread_in_grid();
  if (index >= args.out.area()) return;
  const Lanes a = args.source(index, 0), b = args.source(index, 1);
  Lanes out;
  EACH (i, LANES) out[i] = args.mode == MAX_POOL ? (b[i] > a[i] ? b[i] : a[i]) : (a[i] + b[i]) * .5f;
  *args.out.at(blockIdx.z, blockIdx.y, index) = pack(out);
}

// A thread writes one pixel of both slices.
KERNEL(pool_depth_gradient, PoolDepthArgs) {
  const int index = thread_in_grid();
  if (index >= args.dy.area()) return;
  const Lanes a = args.source(index, 0), b = args.source(index, 1);
  const Lanes dy = unpack(*args.dy.at(blockIdx.z, blockIdx.y, index));
  EACH (second, 2) {
    Lanes out;
    EACH (i, LANES) out[i] = args.x.data ? ((b[i] > a[i]) == second ? dy[i] : 0) : dy[i] * .5f;
    *args.out.at(blockIdx.z, blockIdx.y, index + (index / args.area + second) * args.area) = pack(out);
  }
}
