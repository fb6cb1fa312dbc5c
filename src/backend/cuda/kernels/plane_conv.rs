use super::operands::gating;
use super::reduce::in_parts;
use super::{TYPICAL_SMS, tiles};
use crate::backend::Shape;
use crate::backend::call::{PlaneConv, PlaneConvGradient};
use crate::backend::cuda::args::plane_conv::{PlaneConvArgs, TILE};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

pub fn plane_conv(call: &PlaneConv, launcher: &mut Launcher) {
    let (shape, name) = (call.out.shape, if call.transposed { "plane_conv_adjoint" } else { "plane_conv" });
    let (x, other, out) = (input(call.x), input(call.weight), output(call.out));
    let args = PlaneConvArgs { x, other, out, gating: gating(call.gating), h: shape.h, w: shape.w };
    launcher.launch(name, [tiles(shape, TILE), 1, shape.n], args);
}

pub fn gradient(call: &PlaneConvGradient, launcher: &mut Launcher) {
    let shape @ Shape { n, c, h, w } = call.x.shape;
    // Exchanging a block's sums costs as much as a tile does, so there are few more blocks than run at once.
    let runs = tiles(shape, TILE).min((6 * TYPICAL_SMS / (n * c)).max(1));
    in_parts(launcher, [Some(call.d_weight)], runs * n, |launcher, [parts]| {
        let args =
            PlaneConvArgs { x: input(call.x), other: input(call.dy), out: output(parts), gating: gating(None), h, w };
        launcher.launch("plane_conv_gradient", [runs, c, n], args);
    });
}
