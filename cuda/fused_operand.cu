// Sums and dot products of feature maps that no gate multiplies. gate.cu has those that one does.
#include "sweep.cuh"

// `fused_sum` writes the map `other`, and `fused_dot` multiplies by it, if it is there, and has no addend.
EXPORT struct FusedArgs {
  FusedOperand x;
  Map other;
  SampleSums sums;
};

SWEEPING_KERNEL(fused_sum, FusedArgs, 3) {
  sweep<REVERSE>(args.other, [&](const Turn& turn, bool) {
    Lanes values[SLOTS];
    FusedPixels<>(args.x, turn).evaluate(args.x, turn, values);
    turn.store(args.other, values);
    if (args.sums.data) turn.store_sums(args.sums, values);
  });
}

SWEEPING_KERNEL(fused_dot, FusedArgs, 3) {
  sweep<REVERSE>(args.x.map, [&](const Turn& turn, bool) {
    uint4 others[SLOTS];
    Lanes values[SLOTS];
    turn.load(args.other, others);
    const FusedOperand x = {args.x.map, {}, args.x.scale, args.x.mean_gradient};
    FusedPixels<>(x, turn).evaluate(x, turn, values);
    if (args.other.data)
      EACH (k, SLOTS * LANES) values[k / LANES][k % LANES] *= lane_of(others[k / LANES], k % LANES);
    turn.store_sums(args.sums, values);
  });
}
