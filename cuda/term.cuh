// A feature map that is scaled, shifted and gated as it is read. A gate is a sum of small planes, so a block stages
// the rows and columns of its tile in shared memory, and the gate is never stored at full size.
#pragma once

#include "common.cuh"

// A tile is TILE x TILE pixels of one channel block. A warp takes whole rows, so its loads are 512 contiguous bytes.
constexpr int TILE = 32;
constexpr int TILE_ROWS = TILE / WARPS;

template <class T>
struct Planes {
  T *channels, *rows, *columns, *pixels;
};

// (map * scale + mean_gradient / area) * gate
struct Term {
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
  DEVICE int row(int j) const { return warp_index() + j * WARPS; }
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

  DEVICE uint4 load(const Map& map, int j) const { return load_if(inside(j), map.plane(n, block), pixel(j)); }
};

// Adds the term's values to this thread's pixels. Those outside the map get values that must not be used.
DEVICE void add_term(const Term& term, const Tile& tile, Lanes (&out)[TILE_ROWS]) {
  __shared__ Lanes scale, shift, rows[TILE], columns[TILE];
  uint4 raw[TILE_ROWS];
  float pixels[TILE_ROWS];
  EACH (j, TILE_ROWS) raw[j] = tile.load(term.map, j), pixels[j] = tile.at(term.gate.pixels, tile.n, j);
  if (!term.scale && !term.mean_gradient && !term.gated) {
    EACH (j, TILE_ROWS) out[j].add(unpack(raw[j]));
    return;
  }

  const float own_scale = term.scale ? tile.entry(term.scale, tile.n, 1, 0) : 1;
  const float own_shift = tile.entry(term.mean_gradient, tile.n, 1, 0) / (tile.h * tile.w);
  const float own_row = tile.entry(term.gate.rows, tile.n, tile.h, tile.top);
  const float own_column = tile.entry(term.gate.columns, tile.n, tile.w, tile.left) +
                           (term.gated ? tile.entry(term.gate.channels, tile.n, 1, 0) : 1);
  __syncthreads();
  if (lane_index() == 0) scale[warp_index()] = own_scale, shift[warp_index()] = own_shift;
  rows[lane_index()][warp_index()] = own_row, columns[lane_index()][warp_index()] = own_column;
  __syncthreads();

  const Lanes column = columns[lane_index()];
  EACH (j, TILE_ROWS) {
    const Lanes value = unpack(raw[j]), row = rows[tile.row(j)];
    EACH (i, LANES) out[j][i] += (value[i] * scale[i] + shift[i]) * (row[i] + column[i] + pixels[j]);
  }
}
