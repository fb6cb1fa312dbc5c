use super::reduce::in_parts;
use super::{TYPICAL_SMS, tiles};
use crate::backend::Shape;
use crate::backend::call::{PlaneConv, PlaneConvGradient};
use crate::backend::cuda::launcher::Launcher;

pub fn plane_conv(call: &PlaneConv, launcher: &mut Launcher) {
    let (shape, name) = (call.out.shape, if call.transposed { "plane_conv_adjoint" } else { "plane_conv" });
    let args = launcher.kernel(name, [tiles(shape), 1, shape.n]).pointers([call.x, call.weight]);
    args.outputs([call.out]).gating(call.gating).ints([shape.h, shape.w]).launch();
}

pub fn gradient(call: &PlaneConvGradient, launcher: &mut Launcher) {
    let shape @ Shape { n, c, h, w } = call.x.shape;
    // Exchanging a block's sums costs as much as a tile does, so there are few more blocks than run at once.
    let runs = tiles(shape).min((6 * TYPICAL_SMS / (n * c)).max(1));
    in_parts(launcher, [Some(call.d_weight)], runs * n, |launcher, parts| {
        let args = launcher.kernel("plane_conv_gradient", [runs, c, n]).pointers([call.x, call.dy]);
        args.outputs(parts).gating(None).ints([h, w]).launch();
    });
}
