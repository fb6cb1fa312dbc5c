// A feature map that is scaled, shifted and gated as it is read. A gate is a sum of small planes, so a block stages
// the rows and columns of its tile in shared memory, and the gate is never stored at full size.
#pragma once

#include "common.cuh"

// A tile is TILE x TILE pixels of one channel block. A warp takes whole rows, so its loads are 512 contiguous bytes.
EXPORT constexpr int TILE = 32;
constexpr int TILE_ROWS = TILE / WARPS;

// Values by channel and row are staged so that a warp reads those of its own rows at once.
DEVICE float& own_entry(float4 (&rows)[LANES][WARPS]) { return reinterpret_cast<float*>(rows)[threadIdx.x]; }
DEVICE float of_row(float4 rows, int j) { return j == 0 ? rows.x : j == 1 ? rows.y : j == 2 ? rows.z : rows.w; }

template <class T>
EXPORT struct Planes {
  T *channels, *rows, *columns, *pixels;
};

// (map * scale + mean_gradient / area) * gate
EXPORT struct Prologue {
  Map map;
  const float *scale, *mean_gradient;
  Planes<const float> gate;
  int gated;
};

// The grid's x is the tile and its z the sample.
struct Tile {
  int n, block, top, left, c, h, w;

  DEVICE Tile(const Map& map, int block) : n(blockIdx.z), block(block), c(map.c), h(map.h), w(map.w) {
    top = blockIdx.x / ceil_div(w, TILE) * TILE, left = blockIdx.x % ceil_div(w, TILE) * TILE;
  }

  // This thread's pixel number j.
  DEVICE int row(int j) const { return warp_index() * TILE_ROWS + j; }
  DEVICE bool inside(int j) const { return top + row(j) < h && left + lane_index() < w; }
  DEVICE int pixel(int j) const { return (top + row(j)) * w + left + lane_index(); }

  // For staging, a warp takes one channel, and a lane one row and one column of it.
  DEVICE int channel() const { return block * LANES + warp_index(); }

  // The staged entry of a [planes][c][len] tensor, `start` along its last axis, or zero outside it.
  template <class T>
  DEVICE T entry(const T* values, int plane, int len, int start) const {
    const int i = len == 1 ? 0 : start + lane_index();
    return values && channel() < c && i < len ? values[(size_t(plane) * c + channel()) * len + i] : 0;
  }

  // This thread's pixel j of a [planes][h][w] tensor, or zero outside it.
  template <class T>
  DEVICE T at(const T* values, int plane, int j) const {
    return values && inside(j) ? values[size_t(plane) * h * w + pixel(j)] : 0;
  }

  // Brings this tile of the next channel block into L2, if that lies before `end`.
  DEVICE void prefetch_next_block(const Map& map, int end) const {
    const int j = lane_index() % TILE_ROWS;
    if (map.data && block + 1 < end && inside(j)) prefetch(map.at(n, block + 1, pixel(j)));
  }

  DEVICE uint4 load(const Map& map, int j) const { return map.load_if(inside(j), n, block, pixel(j)); }
};

// A prologue's planes over one tile, by channel. Threads of all warps fill it, and a barrier follows.
struct StagedPrologue {
  float4 rows[LANES][WARPS];
  float columns[LANES][TILE];
  float2 scale_and_shift[LANES];

  DEVICE void fill(const Prologue& prologue, const Tile& tile) {
    const float scale = prologue.scale ? tile.entry(prologue.scale, tile.n, 1, 0) : 1;
    const float shift = __fdividef(tile.entry(prologue.mean_gradient, tile.n, 1, 0), tile.h * tile.w);
    const float row = tile.entry(prologue.gate.rows, tile.n, tile.h, tile.top);
    const float column = tile.entry(prologue.gate.columns, tile.n, tile.w, tile.left) +
                         (prologue.gated ? tile.entry(prologue.gate.channels, tile.n, 1, 0) : 1);
    own_entry(rows) = row, columns[warp_index()][lane_index()] = column;
    if (lane_index() == 0) scale_and_shift[warp_index()] = make_float2(scale, shift);
  }
};

// A thread's pixels of a prologue. They are loaded before the planes are staged, so that all loads are in flight
// together.
struct ProloguePixels {
  uint4 raw[TILE_ROWS];
  float gate[TILE_ROWS];

  DEVICE ProloguePixels(const Prologue& prologue, const Tile& tile) {
    EACH (j, TILE_ROWS) raw[j] = tile.load(prologue.map, j), gate[j] = tile.at(prologue.gate.pixels, tile.n, j);
  }

  // Adds one channel's values. Those outside the map must not be used.
  DEVICE void add_to(float (&out)[TILE_ROWS], const StagedPrologue& staged, int i) const {
    const float2 affine = staged.scale_and_shift[i];
    const float4 rows = staged.rows[i][warp_index()];
    const float column = staged.columns[i][lane_index()];
    EACH (j, TILE_ROWS) out[j] += (lane_of(raw[j], i) * affine.x + affine.y) * (of_row(rows, j) + column + gate[j]);
  }
};
