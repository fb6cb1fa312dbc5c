use crate::backend::cuda::gpu::TensorMapSpec;
use crate::backend::cuda::launcher::{Args, Launcher};
use crate::backend::{LANES, Shape, View};

/// Bytes of one pixel of one block.
const PIXEL: usize = 16;
/// A tensor map's elements in those bytes.
const WORDS: usize = PIXEL / 4;

impl<'a> Launcher<'a> {
    /// Starts a launch of this chip's variant of `name`, in which `consumers` threads multiply. As many blocks as
    /// `per_sm` gives for sm_80 and for Hopper stay resident, and take the `units` in turn. The grid has `rows` of them.
    pub(super) fn pipelined<'l>(
        &'l mut self,
        name: &str,
        [units, rows]: [usize; 2],
        consumers: usize,
        per_sm: [usize; 2],
    ) -> Args<'l, 'a> {
        let per_sm = per_sm[usize::from(self.chip().has_wgmma)];
        let (chip, threads, shared_kb) = match (self.chip().has_wgmma, per_sm) {
            (true, _) => ("sm90", consumers + 32, 220 / per_sm),
            (false, 1) => ("sm80", consumers, 96),
            (false, _) => ("sm80", consumers, 80),
        };
        let blocks = units.min(self.chip().multiprocessors as usize * per_sm);
        self.kernel(&format!("{name}_{chip}"), [blocks, rows, 1]).block(threads, shared_kb << 10)
    }
}

impl Args<'_, '_> {
    /// A `Source` of boxes of `[rows, blocks, columns]`, from every `step`-th pixel of a feature map.
    pub(super) fn source(self, view: View, step: usize, [rows, blocks, columns]: [usize; 3]) -> Self {
        let shape @ Shape { n, h, w, .. } = view.shape;
        let ([inner, outer], [inner_box, outer_box], outer_stride) = if step == 1 {
            ([w * WORDS, 1], [columns * WORDS, 1], w)
        } else {
            ([WORDS, w], [WORDS, columns * step], 1)
        };
        let spec = |address| TensorMapSpec {
            address,
            dims: [inner, outer, shape.blocks(), h, n].map(|len| len as u64),
            strides: [outer_stride, h * w, w, view.stride / LANES].map(|pixels| (pixels * PIXEL) as u64),
            box_dims: [inner_box, outer_box, blocks, rows * step, 1].map(|len| len as u32),
            element_strides: [1, step, 1, step, 1].map(|step| step as u32),
        };
        self.tensor_map(view, spec).map(view).ints([step]).align(64)
    }
}
