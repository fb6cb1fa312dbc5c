// Every convolution, whatever its size, stride and dilation, is a sum of small dense ones: `groups` windows along
// each axis, each of up to 3 neighbouring taps over one box of the input. A transposed convolution has a set of
// them for each of its `phases`, the parities of the output. src/backend/cuda/kernels/windows.rs makes the cut.
#pragma once

#include "common.cuh"

EXPORT constexpr int MOST_WINDOWS = 16;
EXPORT constexpr int MOST_WINDOW = 3;

// One axis. Both use the same. Window `phase * groups + group` starts `offsets` pixels from the output's own
// position, and its `taps` are indices in a kernel of `size`, or -1.
EXPORT struct Windows {
  int size, phases, groups;
  short offsets[MOST_WINDOWS];
  int8_t taps[MOST_WINDOWS][MOST_WINDOW];

  // The index in the whole kernel of position (y, x) in the window (down, across), or -1.
  DEVICE int tap(int down, int across, int y, int x) const {
    const int row = taps[down][y], column = taps[across][x];
    return row < 0 || column < 0 ? -1 : row * size + column;
  }
};

// A stage holds a core of eight input channels for each tap and each of `depth` channel blocks, and a product takes
// two cores. This is the core in each place. Where their number is odd, the last product repeats one, with zero
// weights.
__host__ __device__ constexpr int stage_core(int window, int depth, int place) {
  return window * window * depth % 2 && place >= window * window * depth - 1 ? place - 1 : place;
}
