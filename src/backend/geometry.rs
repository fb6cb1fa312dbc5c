//! Which input pixel each tap of a convolution reads.

use super::Shape;

/// A kernel's footprint, which is the same along each of its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Taps along one axis.
    pub size: usize,
    /// 1 or 2.
    pub stride: usize,
    /// Pixels between neighbouring taps.
    pub dilation: usize,
    /// Zeros before the first pixel, and after the last.
    pub padding: [usize; 2],
    /// Whether it has a third axis, across slices. Without one, it convolves each slice of a volume alone.
    pub is_3d: bool,
}

/// A kernel position along one axis, and how far from the output pixel's own position it reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tap {
    pub index: usize,
    pub offset: isize,
}

/// A convolution or its transpose along one axis, in the one form that the kernels implement: output pixel
/// `j * phases.len() + p` is the sum over `phases[p]` of the tap's weight times input pixel `j * step + offset`.
#[derive(Clone, Debug)]
pub(crate) struct Taps {
    pub step: usize,
    pub phases: Vec<Vec<Tap>>,
}

/// The most taps across slices.
pub const MAX_DEPTH_TAPS: usize = 7;

impl Geometry {
    /// Keeps the size of its input, for an odd `size`.
    pub const fn same(size: usize) -> Self {
        Self::dilated(size, 1)
    }

    /// Keeps the size of its input, with taps `dilation` pixels apart.
    pub const fn dilated(size: usize, dilation: usize) -> Self {
        Self { size, stride: 1, dilation, padding: [size / 2 * dilation; 2], is_3d: false }
    }

    /// Stride 2, with `padding` on every side.
    pub const fn halving(size: usize, padding: usize) -> Self {
        Self { size, stride: 2, dilation: 1, padding: [padding; 2], is_3d: false }
    }

    /// The same, across slices too if it `is_3d`.
    pub const fn in_3d(self, is_3d: bool) -> Self {
        Self { is_3d, ..self }
    }

    /// The footprint across slices.
    pub fn depth(self) -> Self {
        if self.is_3d { self } else { Self::same(1) }
    }

    /// The weights between one input and one output channel.
    pub fn tap_count(self) -> usize {
        self.depth().size * self.size * self.size
    }

    /// The shape of `channels` outputs of the convolution of `x`, or of the transposed one.
    pub fn output(self, x: Shape, channels: usize, transposed: bool) -> Shape {
        let side = |axis: Self, side| if transposed { axis.transposed_side(side) } else { axis.output_side(side) };
        let [d, h, w] = x.sides();
        Shape::volume(x.n, channels, [side(self.depth(), d), side(self, h), side(self, w)])
    }

    fn reach(self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The length of a side after the convolution.
    pub fn output_side(self, input: usize) -> usize {
        (input + self.padding[0] + self.padding[1] + self.stride).saturating_sub(self.reach()) / self.stride
    }

    /// The length of a side after the transposed convolution.
    pub fn transposed_side(self, input: usize) -> usize {
        ((input - 1) * self.stride + self.reach()).saturating_sub(self.padding[0] + self.padding[1])
    }

    pub(crate) fn taps(self, transposed: bool) -> Taps {
        let forward = (0..self.size)
            .map(|index| Tap { index, offset: (index * self.dilation) as isize - self.padding[0] as isize });
        if !transposed {
            return Taps { step: self.stride, phases: vec![forward.collect()] };
        }
        let stride = self.stride as isize;
        let phase = |phase: isize| {
            let landing = forward.clone().rev().filter(|tap| (phase - tap.offset) % stride == 0);
            landing.map(|tap| Tap { offset: (phase - tap.offset) / stride, ..tap }).collect()
        };
        Taps { step: 1, phases: (0..stride).map(phase).collect() }
    }
}
