use crate::backend::Geometry;
use crate::backend::cuda::args::windows::{self, MOST_WINDOW, MOST_WINDOWS};
use crate::backend::geometry::Tap;

/// Taps that read neighbouring pixels of one box, from `offset` on.
#[derive(Clone, Copy, Default)]
struct Window {
    offset: isize,
    taps: [Option<usize>; MOST_WINDOW],
}

/// One axis of a convolution, cut into windows of one length.
pub struct Windows {
    size: usize,
    /// Input pixels between those of a box.
    pub step: usize,
    /// Taps in a window.
    pub len: usize,
    /// For each phase, the same number of windows.
    phases: Vec<Vec<Window>>,
}

impl Windows {
    /// The cheapest cut, counting a box's load as one more tap. On a tie the longer window wins, since it loads less.
    pub fn new(geometry: Geometry, transposed: bool) -> Self {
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

    /// As the kernels take them.
    pub fn args(&self) -> windows::Windows {
        let all = self.phases.concat();
        let all: [Window; MOST_WINDOWS] = std::array::from_fn(|index| all.get(index).copied().unwrap_or_default());
        windows::Windows {
            size: self.size,
            phases: self.phases(),
            groups: self.groups(),
            offsets: all.map(|window| window.offset.try_into().expect("a kernel reaches less far than this")),
            taps: all.map(|window| window.taps.map(|tap| tap.map_or(-1, |index| index as i8))),
        }
    }
}
