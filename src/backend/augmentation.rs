//! What augmentation does to one sample. The host draws it, and the [`Warp`](super::call::Warp) call applies it.

use super::LANES;

/// Gamma bends the normalized values within this of zero, and leaves the others alone.
pub const GAMMA_RANGE: f64 = 3.0;

/// One sample's changes, in the order in which they are applied. `Augmentation` in `cuda/warp.cu` has the same fields.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Augmentation {
    /// `[a, b, tx, c, d, ty]`: the output pixel at offset `(x, y)` from the centre is read from the offset
    /// `(a·x + b·y + tx, c·x + d·y + ty)`, in pixels. Outside the image, values and labels are zero.
    pub affine: [f32; 6],
    /// For x and for y, the 4×4 control points of a bicubic Bézier patch over the output: a further shift, in pixels.
    pub bend: [[[f32; 4]; 4]; 2],
    /// The image is the mean of four samples, this far off along both axes.
    pub blur: f32,
    /// The exponent for values from -3 to 3, taken as 0 to 1.
    pub gamma: f32,
    /// Channel `c` is multiplied by `gain[c % 8]`.
    pub gain: [f32; LANES],
    /// Then `shift[c % 8]` is added.
    pub shift: [f32; LANES],
    /// The standard deviation of nearly normal noise.
    pub noise: f32,
    /// A whole number below 2²⁴ that decides the noise.
    pub seed: f32,
    /// For a volume, `[p, q, r, s, t, tz]` completes `affine`: the offset `z` adds `(p·z, q·z)` to what that gives, and
    /// the slice at the offset `r·x + s·y + t·z + tz` is read. Each slice is bent and blurred alike.
    pub depth: [f32; 6],
}

impl Augmentation {
    /// Its size as dense values.
    pub const LEN: usize = size_of::<Self>() / size_of::<f32>();

    /// Leaves a sample as it is.
    pub const NONE: Self = Self {
        affine: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0],
        bend: [[[0.0; 4]; 4]; 2],
        blur: 0.0,
        gamma: 1.0,
        gain: [1.0; LANES],
        shift: [0.0; LANES],
        noise: 0.0,
        seed: 0.0,
        depth: [0.0, 0.0, 0.0, 0.0, 1.0, 0.0],
    };
}
