// How the kernels that only stream through feature maps share them out. The grid is (channel block, group).
//
// A strip is THREADS neighbouring pixels of one sample, and a turn is SLOTS strips, which a block loads before it uses
// any. Turns run on through the samples, so small planes fill them too. Groups take the turns in rotation, so the card
// as a whole moves through the batch in order, or in reverse. A kernel that starts at the end where the one before it
// stopped finds its first bytes still in L2.
#pragma once

#include "common.cuh"

#define SWEEPING_KERNEL(name, Args, per_sm) KERNEL_THAT(false, name, Args, per_sm)

EXPORT constexpr int SLOTS = 4;

// A map that is worked out as it is read: map * scale + mean_gradient / area + addend.
EXPORT struct FusedOperand {
  Map map, addend;
  const float *scale, *mean_gradient;
  const uint32_t* indices;
};

// How a fused operand's stored map covers it: `Expansion` in src/backend/operand.rs.
enum Expansion { NONE, BROADCAST, UNPOOLED };

DEVICE int strips_of(const Map& map) { return ceil_div(map.area(), THREADS); }

class Turn {
  const Map& shape;
  int sample[SLOTS], strip[SLOTS];

  DEVICE int pixel(int j) const { return strip[j] * THREADS + threadIdx.x; }

  // Each lane of a warp stands for one channel of one slot.
  DEVICE static int own(const int (&of_slots)[SLOTS]) {
    const int j = lane_index() / LANES;
    return j == 0 ? of_slots[0] : j == 1 ? of_slots[1] : j == 2 ? of_slots[2] : of_slots[3];
  }
  DEVICE static int own_channel() { return blockIdx.x * LANES + lane_index() % LANES; }
  DEVICE bool own_exists() const { return own(sample) < shape.n && own_channel() < shape.c; }

 public:
  DEVICE Turn(const Map& shape, int index) : shape(shape) {
    const int strips = strips_of(shape);
    int n = index * SLOTS / strips, at = index * SLOTS - n * strips;
    EACH (j, SLOTS) {
      sample[j] = n, strip[j] = at;
      if (++at == strips) at = 0, n++;
    }
  }

  DEVICE bool inside(int j) const { return sample[j] < shape.n && pixel(j) < shape.area(); }

  // Zeros where there is no pixel, or no map.
  DEVICE void load(const Map& map, uint4 (&raw)[SLOTS], int block = blockIdx.x) const {
    EACH (j, SLOTS) raw[j] = map.load_if(inside(j), sample[j], block, pixel(j));
  }

  // Of a map of half the size, and of its indices: what lies under each pixel.
  DEVICE void load_pooled(const FusedOperand& operand, uint4 (&raw)[SLOTS], uint32_t (&mismatch)[SLOTS]) const {
    EACH (j, SLOTS) {
      const unsigned y = unsigned(pixel(j)) / shape.w, x = pixel(j) - y * shape.w,
                     pooled = y / 2 * operand.map.w + x / 2;
      raw[j] = operand.map.load_if(inside(j), sample[j], blockIdx.x, pooled);
      mismatch[j] =
          index_mismatch(inside(j) ? operand.indices[operand.map.block_index(sample[j], blockIdx.x, pooled)] : 0, y, x);
    }
  }

  DEVICE void store(const Map& map, const Lanes (&values)[SLOTS]) const {
    EACH (j, SLOTS)
      if (inside(j)) *map.at(sample[j], blockIdx.x, pixel(j)) = pack(values[j]);
  }

  // This lane's value of a [sample][channel] tensor.
  DEVICE float per_channel(const float* values, float otherwise) const {
    return values && own_exists() ? values[own(sample) * shape.c + own_channel()] : otherwise;
  }

  // The same of a [channel] tensor.
  DEVICE float of_all_samples(const float* values) const { return own_channel() < shape.c ? values[own_channel()] : 0; }

  // Leaves one part for each strip.
  DEVICE void store_sums(const SampleSums& out, const Lanes (&values)[SLOTS]) const {
    float flat[SLOTS * LANES];
    EACH (k, SLOTS * LANES) flat[k] = inside(k / LANES) ? values[k / LANES][k % LANES] : 0;
    const float total = block_sums<SLOTS * LANES>(flat);
    if (threadIdx.x < WARP && own_exists()) out.store(own(sample), own_channel(), own(strip), strips_of(shape), total);
  }
};

// A turn's pixels of a fused operand, from when their loads start. Each expansion is a kernel of its own, since at
// these few bytes to a pixel, the instructions for what it does not use would slow it.
template <Expansion EXPANSION = NONE>
struct FusedPixels {
  uint4 map[SLOTS], addend[SLOTS];
  uint32_t mismatch[SLOTS];
  float scale = 1, mean_gradient = 0;

  DEVICE FusedPixels(const FusedOperand& operand, const Turn& turn) {
    if (EXPANSION == NONE) {
      scale = turn.per_channel(operand.scale, 1), mean_gradient = turn.per_channel(operand.mean_gradient, 0);
      turn.load(operand.map, map);
    }
    if (EXPANSION == BROADCAST) scale = turn.of_all_samples(operand.scale), turn.load(operand.map, map, 0);
    if (EXPANSION == UNPOOLED) turn.load_pooled(operand, map, mismatch);
    turn.load(operand.addend, addend);
  }

  // Zeros where there is no pixel.
  DEVICE void evaluate(const FusedOperand& operand, const Turn& turn, Lanes (&out)[SLOTS]) const {
    EACH (j, SLOTS) out[j] = EXPANSION == UNPOOLED ? where_matching(mismatch[j], unpack(map[j])) : unpack(map[j]);
    if (EXPANSION == BROADCAST)
      EACH (i, LANES) {
        const float factor = shuffle(scale, i);
        EACH (j, SLOTS) out[j][i] = lane_of(map[j], 0) * factor;
      }
    if (EXPANSION == NONE && (operand.scale || operand.mean_gradient)) {
      const float shift = __fdividef(mean_gradient, operand.map.area());
      EACH (k, SLOTS * LANES) {
        const float value = out[k / LANES][k % LANES] * shuffle(scale, k) + shuffle(shift, k);
        out[k / LANES][k % LANES] = turn.inside(k / LANES) ? value : 0;
      }
    }
    if (operand.addend.data)
      EACH (j, SLOTS) out[j].add(unpack(addend[j]));
  }
};

enum Direction { FORWARD, REVERSE };

// Calls `each(turn, whether it is the first)` for this block's turns, of which there is at least one.
template <Direction DIRECTION, class Each>
DEVICE void sweep(const Map& map, Each each) {
  const int turns = ceil_div(map.n * strips_of(map), SLOTS);
#pragma unroll 1
  for (int index = blockIdx.y; index < turns; index += gridDim.y) {
    if (index + 2 * int(gridDim.y) >= turns) admit_next_kernel();
    each(Turn(map, DIRECTION == FORWARD ? index : turns - 1 - index), index == int(blockIdx.y));
  }
}
