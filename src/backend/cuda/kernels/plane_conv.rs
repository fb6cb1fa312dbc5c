use super::operands::gating;
use super::reduce::in_parts;
use super::{TYPICAL_SMS, tiles};
use crate::backend::Shape;
use crate::backend::call::{PlaneConv, PlaneConvGradient};
use crate::backend::cuda::args::plane_conv::{PlaneConvArgs, TILE};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;

/// The arguments that say how planes of `shape` are cut.
fn cut(shape: Shape, [part_h, part_w]: [usize; 2]) -> PlaneConvArgs {
    let part_tiles = tiles(Shape::new(1, 1, part_h, part_w), TILE);
    let tiles = part_tiles * shape.area() / (part_h * part_w);
    PlaneConvArgs { h: shape.h, w: shape.w, part_h, part_w, part_tiles, tiles, ..Default::default() }
}

pub fn plane_conv(call: &PlaneConv, launcher: &mut Launcher) {
    let (shape, name) = (call.out.shape, if call.transposed { "plane_conv_adjoint" } else { "plane_conv" });
    let (x, other, out) = (input(call.x), input(call.weight), output(call.out));
    let args = PlaneConvArgs { x, other, out, gating: gating(call.gating), ..cut(shape, call.part) };
    launcher.launch(name, [args.tiles, 1, shape.n], args);
}

pub fn gradient(call: &PlaneConvGradient, launcher: &mut Launcher) {
    let (Shape { n, c, .. }, cut) = (call.x.shape, || cut(call.x.shape, call.part));
    // Exchanging a block's sums costs as much as a tile does, so there are few more blocks than run at once.
    let runs = cut().tiles.min((6 * TYPICAL_SMS / (n * c)).max(1));
    in_parts(launcher, [Some(call.d_weight)], runs * n, |launcher, [parts]| {
        let args = PlaneConvArgs { x: input(call.x), other: input(call.dy), out: output(parts), ..cut() };
        launcher.launch("plane_conv_gradient", [runs, c, n], args);
    });
}
