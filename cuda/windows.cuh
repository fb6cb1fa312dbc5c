// Every convolution, whatever its size, stride and dilation, is a sum of small dense ones: `groups` windows along
// each axis, each of up to 3 neighbouring taps over one box of the input. A transposed convolution has a set of
// them for each of its `phases`, the parities of the output. src/backend/cuda/kernels/windows.rs makes the cut.
#pragma once

#include "common.cuh"

EXPORT constexpr int MOST_WINDOWS = 16;
EXPORT constexpr int MOST_WINDOW = 3;

EXPORT constexpr int MOST_LAYERS = 8;

// The axis across slices, along which each tap, a layer of the kernel, is a window of its own. Layer
// `phase * count + group` of output slice `j * phases + phase` reads slice `j * step + offsets`. Its `indices` is in a
// kernel of `size` layers, or -1. A kernel of one layer has one of everything.
EXPORT struct Layers {
  int size, phases, count, step;
  int8_t offsets[MOST_LAYERS], indices[MOST_LAYERS];
};

// One axis within a slice. Both use the same. Window `phase * groups + group` starts `offsets` pixels from the output's
// own position, and its `taps` are indices in a kernel of `size`, or -1.
EXPORT struct Windows {
  int size, phases, groups;
  short offsets[MOST_WINDOWS];
  int8_t taps[MOST_WINDOWS][MOST_WINDOW];
  Layers layers;

  // Along all axes, with that across slices the slowest.
  DEVICE int all_phases() const { return layers.phases * phases * phases; }
  DEVICE int all_groups() const { return layers.count * groups * groups; }
  DEVICE int all_taps() const { return layers.size * size * size; }

  // The index in the whole kernel of position (y, x) in the window (layer, down, across), or -1.
  DEVICE int tap(int layer, int down, int across, int y, int x) const {
    const int slice = layers.indices[layer], row = taps[down][y], column = taps[across][x];
    return slice < 0 || row < 0 || column < 0 ? -1 : (slice * size + row) * size + column;
  }
};

// A stage holds a core of eight input channels for each tap and each of `depth` channel blocks, and a product takes
// two cores. This is the core in each place. Where their number is odd, the last product repeats one, with zero
// weights.
__host__ __device__ constexpr int stage_core(int window, int depth, int place) {
  return window * window * depth % 2 && place >= window * window * depth - 1 ? place - 1 : place;
}
