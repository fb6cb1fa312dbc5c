use crate::backend::Geometry;
use crate::backend::cuda::args::windows::{self, Layers, MOST_LAYERS, MOST_WINDOW, MOST_WINDOWS};
use crate::backend::geometry::Tap;

/// Taps that read neighbouring pixels of one box, from `offset` on.
#[derive(Clone, Copy, Default)]
struct Window {
    offset: isize,
    taps: [Option<usize>; MOST_WINDOW],
}

/// One axis of a convolution, cut into windows of one length.
pub struct Axis {
    size: usize,
    /// Input pixels between those of a box.
    pub step: usize,
    /// Taps in a window.
    pub len: usize,
    /// For each phase, the same number of windows.
    phases: Vec<Vec<Window>>,
}

/// A convolution as the kernels take it.
pub struct Windows {
    /// Along rows, and the same along columns.
    pub planar: Axis,
    /// Across slices, in windows of one tap.
    pub layers: Axis,
}

impl Windows {
    pub fn new(geometry: Geometry, transposed: bool) -> Self {
        Self { planar: Axis::cheapest(geometry, transposed), layers: Axis::cut(geometry.depth(), transposed, 1) }
    }

    /// Parities of the output, along all axes.
    pub fn phases(&self) -> usize {
        self.layers.phases() * self.planar.phases().pow(2)
    }

    /// Windows of one phase, along all axes.
    pub fn groups(&self) -> usize {
        self.layers.groups() * self.planar.groups().pow(2)
    }

    pub fn args(&self) -> windows::Windows {
        let (Self { planar, layers }, index) = (self, |tap: Option<usize>| tap.map_or(-1, |index| index as i8));
        let (within, across) = (planar.all::<MOST_WINDOWS>(), layers.all::<MOST_LAYERS>());
        windows::Windows {
            size: planar.size,
            phases: planar.phases(),
            groups: planar.groups(),
            offsets: within.map(|window| window.offset.try_into().expect("a kernel reaches less far than this")),
            taps: within.map(|window| window.taps.map(index)),
            layers: Layers {
                size: layers.size,
                phases: layers.phases(),
                count: layers.groups(),
                step: layers.step,
                offsets: across.map(|layer| layer.offset.try_into().expect("a kernel reaches less far than this")),
                indices: across.map(|layer| index(layer.taps[0])),
            },
        }
    }
}

impl Axis {
    /// The cheapest cut, counting a box's load as one more tap. On a tie the longer window wins, since it loads less.
    fn cheapest(geometry: Geometry, transposed: bool) -> Self {
        let cuts = (1..=MOST_WINDOW).rev().map(|len| Self::cut(geometry, transposed, len));
        let best = cuts.min_by_key(|cut| cut.groups() * (cut.len + 1)).expect("there are three cuts");
        assert!(best.phases.len() * best.groups() <= MOST_WINDOWS, "{geometry:?} has too many taps");
        best
    }

    fn cut(geometry: Geometry, transposed: bool, len: usize) -> Self {
        let axis = geometry.taps(transposed);
        let windows_of = |mut taps: Vec<Tap>| {
            let mut windows = Vec::new();
            while let Some(offset) = taps.iter().map(|tap| tap.offset).min() {
                let mut take = |slot: usize| {
                    let position = taps.iter().position(|tap| tap.offset == offset + (slot * axis.step) as isize)?;
                    Some(taps.remove(position).index)
                };
                windows.push(Window { offset, taps: std::array::from_fn(|slot| (slot < len).then(|| take(slot))?) });
            }
            windows
        };
        let mut phases: Vec<_> = axis.phases.into_iter().map(windows_of).collect();
        let groups = phases.iter().map(Vec::len).max().unwrap_or(0);
        phases.iter_mut().for_each(|windows| windows.resize(groups, Window::default()));
        Self { size: geometry.size, step: axis.step, len, phases }
    }

    /// Parities of the output.
    pub fn phases(&self) -> usize {
        self.phases.len()
    }

    /// Windows of one phase.
    pub fn groups(&self) -> usize {
        self.phases[0].len()
    }

    fn all<const MOST: usize>(&self) -> [Window; MOST] {
        let all = self.phases.concat();
        std::array::from_fn(|index| all.get(index).copied().unwrap_or_default())
    }
}
