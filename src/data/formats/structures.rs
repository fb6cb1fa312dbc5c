//! Named regions that may overlap, which is what every annotation comes to, and the label map that they make.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};
use tiny_skia::{FillRule, PathBuilder, Transform};

use crate::data::voxels::{Grid, Samples, Scan, stretches};

/// No point of an outline lies further from the picture's corner than this many pixels.
const FARTHEST: f64 = 1e6;

/// Evenly spaced positions in the data of a grid: a part of a row, or of a column.
#[derive(Clone, Copy)]
pub struct Line {
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

/// One object, such as a polygon or a DICOM segment.
pub struct Structure {
    /// That of its class. It may be empty.
    pub name: String,
    pub value: i32,
    pub lines: Vec<Line>,
}

/// The names of the structures to read, in any letter case. None stands for all.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a>(pub &'a [String]);

impl Wanted<'_> {
    pub fn includes(self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|wanted| wanted.trim().to_lowercase() == name.trim().to_lowercase())
    }
}

/// Where structures overlap the smaller one wins, so that an organ does not erase its lesion.
pub fn label_map(grid: &Grid, mut structures: Vec<Structure>) -> Result<Scan> {
    fn paint<T: Copy + Default>(voxels: usize, structures: &[Structure], convert: fn(i32) -> T) -> Vec<T> {
        let mut values = vec![T::default(); voxels];
        for Structure { value, lines, .. } in structures {
            for line in lines {
                values[line.first..]
                    .iter_mut()
                    .step_by(line.step)
                    .take(line.count)
                    .for_each(|own| *own = convert(*value));
            }
        }
        values
    }
    // Background that is drawn erases what came before it, whatever its size.
    for between in structures.split_mut(|own| own.value == 0) {
        between.sort_by_cached_key(|own| Reverse(own.lines.iter().map(|line| line.count).sum::<usize>()));
    }
    let samples = match structures.iter().all(|own| u8::try_from(own.value).is_ok()) {
        true => Samples::U8(paint(grid.voxels(), &structures, |value| value as u8)),
        false => Samples::F32(paint(grid.voxels(), &structures, |value| value as f32)),
    };
    let class_names = structures.into_iter().map(|own| (own.value, own.name)).collect();
    Ok(Scan { class_names, ..Scan::new(grid.clone(), 1, samples)? })
}

/// The pixels of a slice of `grid` whose centres lie inside an odd number of the `rings`, so that one inside another is
/// a hole. The first pixel reaches from 0 to 1.
pub fn fill(rings: &[Vec<[f64; 2]>], grid: &Grid, slice: usize) -> Result<Vec<Line>> {
    let ([width, height, _], points) = (grid.shape, || rings.iter().flatten());
    ensure!(points().flatten().all(|part| part.abs() < FARTHEST), "a point of an outline lies far outside the image");
    let reach = |axis: usize, side: usize| {
        let all = || points().map(move |point| point[axis]);
        all().fold(f64::MAX, f64::min) as usize..(all().fold(0.0, f64::max).ceil() as usize).min(side)
    };
    let (columns, rows, mut path) = (reach(0, width), reach(1, height), PathBuilder::new());
    for ring in rings {
        for (at, [x, y]) in ring.iter().enumerate() {
            let (x, y) = ((x - columns.start as f64) as f32, (y - rows.start as f64) as f32);
            if at == 0 { path.move_to(x, y) } else { path.line_to(x, y) }
        }
        path.close();
    }
    let Some(path) = path.finish().filter(|_| !columns.is_empty() && !rows.is_empty()) else { return Ok(Vec::new()) };
    let mut canvas =
        tiny_skia::Mask::new(columns.len() as u32, rows.len() as u32).context("an outline is too large")?;
    canvas.fill_path(&path, FillRule::EvenOdd, false, Transform::identity());
    let starts = rows.map(|y| (slice * height + y) * width + columns.start);
    Ok(canvas
        .data()
        .chunks(columns.len())
        .zip(starts)
        .flat_map(|(row, start)| marked(row, start, |own| own != 0))
        .collect())
}

/// The stretches of `values` that pass the test, where the first value lies at `start`.
pub fn marked<T: Copy + PartialEq>(values: &[T], start: usize, test: impl Fn(T) -> bool) -> impl Iterator<Item = Line> {
    let passed = stretches(values).filter(move |(value, _)| test(*value));
    passed.map(move |(_, span)| Line { first: start + span.start, step: 1, count: span.len() })
}
