use super::reduce::in_parts;
use super::tiles;
use crate::backend::Shape;
use crate::backend::call::{PlaneConv, PlaneConvGradient};
use crate::backend::cuda::launcher::Launcher;

pub fn plane_conv(call: &PlaneConv, launcher: &mut Launcher) {
    let shape @ Shape { n, c, h, w } = call.out.shape;
    let args = launcher.kernel("plane_conv", [tiles(shape), c, n]).pointers([call.x, call.weight]);
    args.outputs([call.out]).ints([call.x.shape.c, h, w, call.transposed.into()]).launch();
}

pub fn gradient(call: &PlaneConvGradient, launcher: &mut Launcher) {
    let shape @ Shape { n, c, h, w } = call.x.shape;
    in_parts(launcher, [Some(call.d_weight)], tiles(shape) * n, |launcher, parts| {
        let args = launcher.kernel("plane_conv_gradient", [tiles(shape), c, n]).pointers([call.x, call.dy]);
        args.outputs(parts).ints([c, h, w, 0]).launch();
    });
}
