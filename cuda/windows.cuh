// Every convolution, whatever its size, stride and dilation, is a sum of small dense ones: `groups` windows along
// each axis, each of up to 3 neighbouring taps over one box of the input. A transposed convolution has a set of
// them for each of its `phases`, the parities of the output. src/backend/cuda/kernels/windows.rs makes the cut.
#pragma once

constexpr int MOST_WINDOWS = 16;
constexpr int MOST_WINDOW = 3;

// One axis. Both use the same. Window `phase * groups + group` starts `offsets` pixels from the output's own
// position, and its `taps` are indices in a kernel of `size`, or -1.
struct Windows {
  int size, phases, groups;
  int offsets[MOST_WINDOWS];
  int taps[MOST_WINDOWS][MOST_WINDOW];

  // The index in the whole kernel of position (y, x) in the window (down, across), or -1.
  __device__ int tap(int down, int across, int y, int x) const {
    const int row = taps[down][y], column = taps[across][x];
    return row < 0 || column < 0 ? -1 : row * size + column;
  }
};
