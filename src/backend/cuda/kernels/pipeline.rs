use crate::backend::cuda::args::pipeline::{PIXEL, SM80_ONLY_RING, SM80_RING, SM90_RINGS, Source, WARP};
use crate::backend::cuda::args::{Field, TensorMap, input};
use crate::backend::cuda::gpu::{Launch, TensorMapSpec};
use crate::backend::cuda::launcher::{Launcher, kernel};
use crate::backend::cuda::merge::Joining;
use crate::backend::{Geometry, LANES, Shape, View};

/// A tensor map's elements in one pixel of one block.
const WORDS: usize = PIXEL / 4;

impl Launcher<'_> {
    /// Launches this chip's variant of `name`, in which `consumers` threads multiply. As many blocks as `per_sm` gives
    /// for sm_80 and for Hopper stay resident, and take the `units` in turn. The grid has `rows` of them.
    pub(super) fn pipelined(
        &mut self,
        name: &str,
        [units, rows]: [usize; 2],
        consumers: usize,
        per_sm: [usize; 2],
        args: impl Field,
    ) {
        let per_sm = per_sm[usize::from(self.chip().has_wgmma)];
        let (chip, threads, ring) = match (self.chip().has_wgmma, per_sm) {
            (true, _) => ("sm90", consumers + WARP, SM90_RINGS / per_sm),
            (false, 1) => ("sm80", consumers, SM80_ONLY_RING),
            (false, _) => ("sm80", consumers, SM80_RING),
        };
        let grid = [units.min(self.chip().multiprocessors as usize * per_sm), rows, 1];
        let launch = Launch { shared_bytes: ring as u32, ..kernel(&format!("{name}_{chip}"), grid, threads) };
        self.push(launch, Joining::Never, |packer| packer.field(&args));
    }
}

/// Boxes of `[rows, blocks, columns]`, from every `step`-th pixel of a feature map.
pub fn source(view: View, step: usize, [rows, blocks, columns]: [usize; 3]) -> Source {
    let (shape, [slices, h, w]) = (view.shape, view.shape.sides());
    let slice_stride = if slices == 1 { view.stride / LANES } else { h * w };
    let sample_slices = view.stride / LANES / slice_stride;
    let ([inner, outer], [inner_box, outer_box], outer_stride) =
        if step == 1 { ([w * WORDS, 1], [columns * WORDS, 1], w) } else { ([WORDS, w], [WORDS, columns * step], 1) };
    let spec = TensorMapSpec {
        address: 0,
        dims: [inner, outer, shape.blocks(), h, (shape.n - 1) * sample_slices + slices].map(|len| len as u64),
        strides: [outer_stride, shape.area(), w, slice_stride].map(|pixels| (pixels * PIXEL) as u64),
        box_dims: [inner_box, outer_box, blocks, rows * step, 1].map(|len| len as u32),
        element_strides: [1, step, 1, step, 1].map(|step| step as u32),
    };
    Source {
        boxes: TensorMap(Some((view, spec))),
        map: input(view),
        step,
        rows: h,
        slices,
        sample_slices,
        slice_stride,
    }
}

/// A convolution's input and output. To one that reads no neighbour, a volume is one tall picture, which fills its tiles.
pub fn operands(geometry: Geometry, views: [View; 2]) -> [View; 2] {
    views.map(
        |view| if geometry == Geometry::same(1) { View { shape: Shape { d: 1, ..view.shape }, ..view } } else { view },
    )
}
