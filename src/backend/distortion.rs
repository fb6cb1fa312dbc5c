//! What augmentation does to one sample. The host draws it, and the [`Warp`](super::call::Warp) call applies it.

/// Where one sample's pixels are read from. `Distortion` in `cuda/warp.cu` has the same fields.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Distortion {
    /// `[a, b, tx, c, d, ty]`: the output pixel at offset `(x, y)` from the centre is read from the offset
    /// `(a·x + b·y + tx, c·x + d·y + ty)`, in pixels. Outside the image, values and labels are zero.
    pub affine: [f32; 6],
    /// For x and for y, the 4×4 control points of a bicubic Bézier patch over the output: a further shift, in pixels.
    pub bend: [[[f32; 4]; 4]; 2],
}

impl Distortion {
    /// Its size as dense values.
    pub const LEN: usize = size_of::<Self>() / size_of::<f32>();

    /// Leaves a sample as it is.
    pub const NONE: Self = Self { affine: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0], bend: [[[0.0; 4]; 4]; 2] };
}
