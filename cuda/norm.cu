// Batch norm with its activation, for feature maps. Backward recomputes the activation from the input, so nothing else
// is kept.
//
// Each way takes two sums for each channel, and then applies them. The kernel that applies them also adds up their
// parts. A small map's channel block is one block's work, which then does both in one launch.
#include "norm.cuh"
#include "sweep.cuh"

// The forward kernels use only the addend of `dy`. `parts` is [channel][count], and their totals go to `sums`, where
// that is not null. `channel_sums` writes its parts there.
EXPORT struct NormArgs {
  Map x;
  FusedOperand dy;
  Normalization norm;
  Moments parts, sums, observed;
  Map out;
  SampleSums means;
  int count;
  Activation activation;
};

// For the affines and the sums, each warp takes one channel of the block.
DEVICE int own_channel() { return blockIdx.x * LANES + warp_index(); }

// The padding's affines are zero.
DEVICE Affine own_affine(const NormArgs& args) {
  return own_channel() < args.x.c ? affine_of(args.norm, own_channel()) : Affine{};
}

DEVICE void publish(Affine* affines, const Affine& own) {
  if (lane_index() == 0) affines[warp_index()] = own;
  __syncthreads();
}

DEVICE float2 across_warp(float first, float second) {
  const float own[2] = {first, second}, total = warp_sums<2>(own);
  return make_float2(shuffle(total, 0), shuffle(total, WARP / 2));
}

DEVICE float2 total_of_parts(const NormArgs& args) {
  const int count = own_channel() < args.x.c ? args.count : 0;
  float first = 0, second = 0;
#pragma unroll 4
  for (int i = lane_index(); i < count; i += WARP) {
    const float2 part = pair_at(args.parts, own_channel() * count + i);
    first += part.x, second += part.y;
  }
  return across_warp(first, second);
}

// Σ dz and Σ dz·x̂ over this block's turns. Without GRADIENT, Σ x and Σ x².
template <bool GRADIENT, Expansion EXPANSION = NONE>
DEVICE float2 total_of_pixels(const NormArgs& args, const FusedOperand& operand, Affine* affines) {
  __shared__ float of_warps[2 * LANES][WARPS];
  float sums[2 * LANES] = {};
  sweep<REVERSE>(args.x, [&](const Turn& turn, bool is_first) {
    uint4 xs[SLOTS];
    turn.load(args.x, xs);
    if constexpr (GRADIENT) {
      const FusedPixels<EXPANSION> pixels(operand, turn);
      if (is_first) publish(affines, own_affine(args));
      Lanes dy[SLOTS];
      pixels.evaluate(operand, turn, dy);
      specialize(args.activation, [&](Activation activation) {
        EACH (i, LANES) {
          const Affine affine = affines[i];
          EACH (j, SLOTS) {
            const float x = lane_of(xs[j], i), dz = affine.dz(activation, x, dy[j][i]);
            sums[i] += dz, sums[LANES + i] += dz * (x - affine.mean);
          }
        }
      });
    } else {
      EACH (k, SLOTS * LANES) {
        const float x = lane_of(xs[k / LANES], k % LANES);
        sums[k % LANES] += x, sums[LANES + k % LANES] += x * x;
      }
    }
  });
  const float of_warp = warp_sums<2 * LANES>(sums), spread = GRADIENT ? affines[warp_index()].inverse_deviation : 1;
  if (lane_index() % 2 == 0) of_warps[lane_index() / 2][warp_index()] = of_warp;
  __syncthreads();
  float first = 0, second = 0;
  EACH (warp, WARPS) first += of_warps[warp_index()][warp], second += of_warps[LANES + warp_index()][warp];
  return make_float2(first, second * spread);
}

DEVICE bool is_channel_leader(const NormArgs& args) { return lane_index() == 0 && own_channel() < args.x.c; }

DEVICE void store_totals(const NormArgs& args, float2 totals) {
  if (args.sums.first && blockIdx.y == 0 && is_channel_leader(args))
    args.sums.first[own_channel()] = totals.x, args.sums.second[own_channel()] = totals.y;
}

template <bool GRADIENT, Expansion EXPANSION = NONE>
DEVICE void store_parts(const NormArgs& args, const FusedOperand& operand) {
  __shared__ Affine affines[LANES];
  const float2 totals = total_of_pixels<GRADIENT, EXPANSION>(args, operand, affines);
  const int index = own_channel() * gridDim.y + blockIdx.y;
  if (is_channel_leader(args)) args.sums.first[index] = totals.x, args.sums.second[index] = totals.y;
}

// A `dy` that is just its map leaves registers for a third block.
SWEEPING_KERNEL(channel_moments, NormArgs, 3) { store_parts<false>(args, {}); }
SWEEPING_KERNEL(channel_sums, NormArgs, 3) { store_parts<true>(args, {args.dy.map}); }
SWEEPING_KERNEL(channel_sums_of_fused, NormArgs, 2) { store_parts<true>(args, args.dy); }
SWEEPING_KERNEL(channel_sums_of_broadcast, NormArgs, 2) { store_parts<true, BROADCAST>(args, args.dy); }
SWEEPING_KERNEL(channel_sums_of_unpooled, NormArgs, 2) { store_parts<true, UNPOOLED>(args, args.dy); }

// `totals()` gives this warp's channel's moments.
template <class Totals>
DEVICE void normalize(const NormArgs& args, Totals totals) {
  __shared__ Affine affines[LANES];
  sweep<REVERSE>(args.x, [&](const Turn& turn, bool is_first) {
    uint4 xs[SLOTS], addends[SLOTS];
    turn.load(args.x, xs), turn.load(args.dy.addend, addends);
    if (is_first && !args.norm.weight) publish(affines, own_affine(args));
    if (is_first && args.norm.weight) {
      // The padding's weight and bias are zero.
      const bool exists = own_channel() < args.x.c;
      const float weight = exists ? args.norm.weight[own_channel()] : 0,
                  bias = exists ? args.norm.bias[own_channel()] : 0;
      const float2 moments = totals();
      const Affine affine = affine_from(args.norm, moments, weight, bias);
      publish(affines, affine);
      store_totals(args, moments);
      if (args.observed.first && blockIdx.y == 0 && is_channel_leader(args))
        affine.observe(args.norm, args.observed, own_channel());
    }
    Lanes out[SLOTS];
    specialize(args.activation, [&](Activation activation) {
      EACH (i, LANES) {
        const Affine affine = affines[i];
        EACH (j, SLOTS) out[j][i] = activated(activation, affine.z(lane_of(xs[j], i))) + lane_of(addends[j], i);
      }
      if (activation == SIGMOID)
        EACH (j, SLOTS) out[j].keep(args.x.c - blockIdx.x * LANES);
    });
    turn.store(args.out, out);
    if (args.means.data) turn.store_sums(args.means, out);
  });
}

SWEEPING_KERNEL(norm_forward, NormArgs, 3) {
  normalize(args, [&] { return total_of_parts(args); });
}
SWEEPING_KERNEL(small_norm_forward, NormArgs, 2) {
  normalize(args, [&] { return total_of_pixels<false>(args, {}, nullptr); });
}

// `own()` gives this warp's channel's affine, with its drift and tilt.
template <Expansion EXPANSION, class Own>
DEVICE void differentiate(const NormArgs& args, const FusedOperand& dy, Affine* affines, Own own) {
  sweep<FORWARD>(args.x, [&](const Turn& turn, bool is_first) {
    uint4 xs[SLOTS];
    turn.load(args.x, xs);
    const FusedPixels<EXPANSION> pixels(dy, turn);
    if (is_first) publish(affines, own());
    Lanes values[SLOTS];
    pixels.evaluate(dy, turn, values);
    specialize(args.activation, [&](Activation activation) {
      EACH (i, LANES) {
        const Affine affine = affines[i];
        EACH (j, SLOTS) values[j][i] = affine.dx(activation, lane_of(xs[j], i), values[j][i]);
      }
    });
    turn.store(args.out, values);
  });
}

DEVICE Affine with_totals(const NormArgs& args, Affine affine, float2 totals) {
  affine.take_out(args.norm, totals);
  store_totals(args, totals);
  return affine;
}

template <Expansion EXPANSION = NONE>
DEVICE void differentiate_from_parts(const NormArgs& args, const FusedOperand& dy) {
  __shared__ Affine affines[LANES];
  differentiate<EXPANSION>(args, dy, affines, [&] {
    const Affine affine = own_affine(args);
    return with_totals(args, affine, total_of_parts(args));
  });
}

// On sm_80, a third block would make this one spill.
SWEEPING_KERNEL(norm_gradient, NormArgs, HAS_WGMMA ? 3 : 2) { differentiate_from_parts(args, {args.dy.map}); }
SWEEPING_KERNEL(norm_gradient_of_fused, NormArgs, 2) { differentiate_from_parts(args, args.dy); }
SWEEPING_KERNEL(norm_gradient_of_broadcast, NormArgs, 2) { differentiate_from_parts<BROADCAST>(args, args.dy); }
SWEEPING_KERNEL(norm_gradient_of_unpooled, NormArgs, 2) { differentiate_from_parts<UNPOOLED>(args, args.dy); }

SWEEPING_KERNEL(small_norm_gradient, NormArgs, 2) {
  __shared__ Affine before[LANES], affines[LANES];
  const float2 totals = total_of_pixels<true>(args, args.dy, before);
  differentiate<NONE>(args, args.dy, affines, [&] { return with_totals(args, before[warp_index()], totals); });
}
