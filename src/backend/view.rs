//! How a kernel call names memory: a [`View`] of a buffer, and the [`Placement`] that gives buffers addresses.

use std::fmt;
use std::ops::Range;

/// Channels in one block of a feature map.
pub const LANES: usize = 8;

/// The label of a pixel that the loss ignores.
pub const IGNORED: u8 = 255;

/// The four axes of every tensor. Dense tensors that need fewer set the others to 1.
///
/// A volume's slices lie one below the other, as one tall image. Only calls that read a pixel's neighbours need to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Samples.
    pub n: usize,
    /// Channels, without padding.
    pub c: usize,
    /// The slices that share the rows evenly: 1, unless it is a volume.
    pub d: usize,
    /// Rows, of all slices together.
    pub h: usize,
    /// Columns.
    pub w: usize,
}

impl Shape {
    /// A single value.
    pub const SCALAR: Self = Self::vector(1);

    /// The shape `[n, c, h, w]`.
    pub const fn new(n: usize, c: usize, h: usize, w: usize) -> Self {
        Self::volume(n, c, [1, h, w])
    }

    /// PyTorch's shape `[n, c, d, h, w]`.
    pub const fn volume(n: usize, c: usize, [d, h, w]: [usize; 3]) -> Self {
        Self { n, c, d, h: d * h, w }
    }

    /// The slices, the rows of each, and the columns.
    pub fn sides(self) -> [usize; 3] {
        [self.d, self.h / self.d, self.w]
    }

    /// The same samples and channels with other [`Shape::sides`].
    pub fn with_sides(self, sides: [usize; 3]) -> Self {
        Self::volume(self.n, self.c, sides)
    }

    /// One row of `len` values.
    pub const fn vector(len: usize) -> Self {
        Self::new(1, 1, 1, len)
    }

    /// The number of values, without padding.
    pub fn count(self) -> usize {
        self.n * self.c * self.h * self.w
    }

    /// Pixels in one channel of one sample.
    pub fn area(self) -> usize {
        self.h * self.w
    }

    /// What turns a sum over one channel's pixels into their mean.
    pub fn mean_factor(self) -> f64 {
        (self.area() as f64).recip()
    }

    /// Channel blocks in a feature map of this shape.
    pub fn blocks(self) -> usize {
        self.c.div_ceil(LANES)
    }

    /// Rows when a dense tensor is read as a matrix, whose columns are the last axis.
    pub fn rows(self) -> usize {
        self.n * self.c * self.h
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", [&[self.n, self.c], &self.sides()[usize::from(self.d == 1)..]].concat())
    }
}

/// A tensor's order in memory, which also decides the type of its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A feature map, `[N][C/8][H][W][8]`, whose padding channels are zero. bf16 on a GPU.
    Blocked,
    /// Dense `[N][C][H][W]` numbers. fp32 on a GPU.
    Contiguous,
    /// Dense `u32` positions of maxima.
    Index,
    /// Dense `u8` class indices.
    Label,
}

/// The bytes that a backend spends on each kind of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// Of a [`Layout::Blocked`].
    pub blocked: usize,
    /// Of a [`Layout::Contiguous`].
    pub contiguous: usize,
}

impl Precision {
    /// bf16 feature maps, and fp32 for all else.
    pub const GPU: Self = Self { blocked: 2, contiguous: 4 };

    /// The size of one element.
    pub fn bytes(self, layout: Layout) -> usize {
        match layout {
            Layout::Blocked => self.blocked,
            Layout::Contiguous => self.contiguous,
            Layout::Index => 4,
            Layout::Label => 1,
        }
    }
}

/// A tensor's place within a buffer. Only feature maps and their means are ever strided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// The buffer's index in its [`Placement`].
    pub buffer: usize,
    /// The buffer's order and type.
    pub layout: Layout,
    /// The tensor's axes.
    pub shape: Shape,
    /// Elements before the first one.
    pub offset: usize,
    /// Elements from one sample to the next.
    pub stride: usize,
}

impl View {
    /// A tensor that fills `buffer`.
    pub fn whole(buffer: usize, layout: Layout, shape: Shape) -> Self {
        let view = Self { buffer, layout, shape, offset: 0, stride: 0 };
        Self { stride: view.sample_len(), ..view }
    }

    /// Stored elements of one sample.
    pub fn sample_len(self) -> usize {
        let channels = if self.layout == Layout::Blocked { self.shape.blocks() * LANES } else { self.shape.c };
        channels * self.shape.area()
    }

    /// Stored elements of all samples.
    pub fn stored_len(self) -> usize {
        self.shape.n * self.sample_len()
    }

    /// Some channels of a feature map, from the start of a block.
    pub fn channels(self, range: Range<usize>) -> Self {
        let ends_with_block = range.end.is_multiple_of(LANES) || range.end == self.shape.c;
        assert!(range.start.is_multiple_of(LANES) && ends_with_block, "channels {range:?} split a block of {LANES}");
        let shape = Shape { c: range.len(), ..self.shape };
        Self { shape, offset: self.offset + range.start * shape.area(), ..self }
    }

    /// Some columns of a dense `[N, 1, 1, C]` tensor.
    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(self.sample_len() == self.shape.w && range.end <= self.shape.w);
        Self { shape: Shape { w: range.len(), ..self.shape }, offset: self.offset + range.start, ..self }
    }

    /// The values of a dense tensor from `start` on, as a tensor of `shape`.
    pub fn part(self, start: usize, shape: Shape) -> Self {
        assert!(self.layout != Layout::Blocked && start + shape.count() <= self.shape.count());
        Self { offset: self.offset + start, ..Self::whole(self.buffer, self.layout, shape) }
    }
}

/// Where each buffer lies in a backend's one block of memory.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The sizes of elements.
    pub precision: Precision,
    /// The byte address of each buffer.
    pub addresses: Vec<usize>,
}

impl Placement {
    /// The address of a view's first element.
    pub fn address(&self, view: View) -> usize {
        self.addresses[view.buffer] + view.offset * self.precision.bytes(view.layout)
    }

    /// The bytes that a view covers: one range, or one for each sample of a channel slice.
    pub fn ranges(&self, view: View) -> impl Iterator<Item = Range<usize>> + use<> {
        let (start, size) = (self.address(view), self.precision.bytes(view.layout));
        let contiguous = view.stride == view.sample_len();
        let (count, len) = if contiguous { (1, view.stored_len()) } else { (view.shape.n, view.sample_len()) };
        (0..count).map(move |n| start + n * view.stride * size).map(move |at| at..at + len * size)
    }
}
