//! A thumbnail of a scan's fine detail, and the comparison of two.
//!
//! The thumbnail is high-pass filtered and divided by its local contrast. So brightness drops out, and each part of the
//! picture has the same say: the strong outlines that all patients share count for no more than the area they cover.

use std::array::from_fn;
use std::f64::consts::TAU;

use bytemuck::{Pod, Zeroable};

const SIDE: usize = 32;
const CELLS: usize = SIDE * SIDE;
/// How many cells a frame may have moved, each way.
const SHIFT: usize = 2;
const STRIDE: usize = SIDE + 2 * SHIFT;
/// A smaller picture, or one with detail in fewer cells, cannot be told from one that merely looks alike.
const LEAST_SIDE: usize = 20;
const LEAST_CELLS: f64 = 24.0;
/// The highest frequency in a [`Spectrum`], in cycles across the picture.
const CYCLES: usize = 10;

/// Magnitudes of Fourier coefficients, summed so that no mirroring, quarter turn or shift changes them.
pub type Spectrum = [u8; 64];
type Plane = [f64; CELLS];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    detail: [i8; CELLS],
    /// The same before the division, where the strongest outlines decide.
    edges: [i8; CELLS],
    pub spectrum: Spectrum,
}

impl Signature {
    /// Of values in `[z][y][x][channel]` order. Contrast below `noise` may be due to rounding.
    pub fn of<T: Copy + Into<f32>>(values: &[T], shape: [usize; 3], channels: usize, noise: f64) -> Option<Self> {
        let thumbnail = match shape {
            [width, height, 1] => thumbnail(values, [width, height], channels),
            _ => {
                let (plane, size) = projection(values, shape, channels);
                thumbnail(&plane, size, channels)
            }
        }?;
        let smooth = blurred(&thumbnail);
        let edges: Plane = from_fn(|at| thumbnail[at] - smooth[at]);
        let power = blurred(&edges.map(|edge| edge * edge));
        // The sums were in f32, which has its own rounding.
        let floor = |at: usize| noise.max(1e-5 * smooth[at].abs()).max(f32::MIN_POSITIVE.into());
        let detail: Plane = from_fn(|at| edges[at] / (power[at] + floor(at).powi(2)).sqrt());
        let energy: f64 = detail.iter().map(|value| value * value).sum();
        let spectrum = spectrum(&detail.map(|value| value / energy.sqrt()));
        (energy >= LEAST_CELLS).then(|| Self { detail: quantized(&detail), edges: quantized(&edges), spectrum })
    }
}

/// The mean along one axis, and its size. The shape alone picks the axis, so the order of the axes in the file does not
/// matter: it is the odd one beside two equal sides, and else the shortest.
fn projection<T: Copy + Into<f32>>(values: &[T], shape: [usize; 3], channels: usize) -> (Vec<f32>, [usize; 2]) {
    let others = |axis: usize| [[1, 2], [0, 2], [0, 1]][axis].map(|other: usize| shape[other]);
    let rank = |&axis: &usize| (others(axis)[0] != others(axis)[1], shape[axis]);
    let axis = [2, 1, 0].into_iter().min_by_key(rank).expect("there are axes");
    let (run, share) = (channels * shape[..axis].iter().product::<usize>(), 1.0 / shape[axis] as f32);
    let mut plane = vec![0.0; values.len() / shape[axis]];
    for (sums, block) in plane.chunks_mut(run).zip(values.chunks(run * shape[axis])) {
        block.chunks(run).for_each(|values| add(sums, values, share));
    }
    (plane, others(axis))
}

fn add<T: Copy + Into<f32>>(sums: &mut [f32], values: &[T], weight: f32) {
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += weight * value.into()),
    );
}

fn thumbnail<T: Copy + Into<f32>>(values: &[T], [width, height]: [usize; 2], channels: usize) -> Option<Plane> {
    if width.min(height) < LEAST_SIDE {
        return None;
    }
    let mut columns = vec![0.0; width * SIDE];
    for (y, row) in shrunk_rows(values, height).chunks(width * channels).enumerate() {
        for (column, pixel) in columns.chunks_exact_mut(SIDE).zip(row.chunks_exact(channels)) {
            column[y] = match *pixel {
                // Luma is what JPEG keeps best, and what a grey copy holds.
                [red, green, blue] => 0.299 * red + 0.587 * green + 0.114 * blue,
                _ => pixel.iter().sum(),
            };
        }
    }
    let cells = shrunk_rows::<f32>(&columns, width);
    Some(from_fn(|at| cells[at].into()))
}

/// Brings `height` rows to [`SIDE`]: by area to twice as many, and then with a filter against aliasing.
fn shrunk_rows<T: Copy + Into<f32>>(values: &[T], height: usize) -> Vec<f32> {
    const BANDS: usize = 2 * SIDE;
    let width = values.len() / height;
    let (mut bands, mut rows) = (vec![0.0; BANDS * width], vec![0.0; SIDE * width]);
    for (band, sums) in bands.chunks_mut(width).enumerate() {
        let (start, end) = (band * height, (band + 1) * height);
        for y in start / BANDS..end.div_ceil(BANDS) {
            let overlap = end.min((y + 1) * BANDS) - start.max(y * BANDS);
            add(sums, &values[y * width..], overlap as f32 / height as f32);
        }
    }
    for (row, sums) in rows.chunks_mut(width).enumerate() {
        for (tap, weight) in [0.125, 0.375, 0.375, 0.125].into_iter().enumerate() {
            add::<f32>(sums, &bands[((2 * row + tap).clamp(1, BANDS) - 1) * width..], weight);
        }
    }
    rows
}

/// With the kernel 1 2 1 along both axes.
fn blurred(plane: &Plane) -> Plane {
    let across_and_transposed = |plane: &Plane| -> Plane {
        from_fn(|at| {
            let (row, x) = (&plane[at % SIDE * SIDE..], at / SIDE);
            0.25 * (row[x.saturating_sub(1)] + row[(x + 1).min(SIDE - 1)]) + 0.5 * row[x]
        })
    };
    across_and_transposed(&across_and_transposed(plane))
}

fn quantized(plane: &Plane) -> [i8; CELLS] {
    let scale = 127.0 / plane.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    plane.map(|value| (value * scale + 0.5f64.copysign(value)) as i8)
}

/// `plane` has the norm 1.
fn spectrum(plane: &Plane) -> Spectrum {
    type Line = [f64; SIDE];
    // For each frequency, the sine and the cosine.
    static WAVES: std::sync::LazyLock<[[Line; 2]; CYCLES + 1]> = std::sync::LazyLock::new(|| {
        from_fn(|cycles| [f64::sin, f64::cos].map(|wave| from_fn(|at| wave(TAU * (cycles * at) as f64 / SIDE as f64))))
    });
    let dot = |line: &[f64], wave: &Line| line.iter().zip(wave).map(|(a, b)| a * b).sum::<f64>();
    let across = WAVES
        .each_ref()
        .map(|waves| waves.each_ref().map(|wave| -> Line { from_fn(|y| dot(&plane[y * SIDE..], wave)) }));
    let magnitudes = |u: usize, v: usize| {
        let [[ss, sc], [cs, cc]] = across[u].each_ref().map(|line| WAVES[v].each_ref().map(|wave| dot(line, wave)));
        ((cc - ss).powi(2) + (sc + cs).powi(2)).sqrt() + ((cc + ss).powi(2) + (sc - cs).powi(2)).sqrt()
    };
    // The filter has left next to nothing of the lowest two.
    let mut frequencies = (0..=CYCLES).flat_map(|u| (0..=u).map(move |v| (u, v))).skip(2);
    from_fn(|_| frequencies.next().map_or(0, |(u, v)| (16.0 * (magnitudes(u, v) + magnitudes(v, u))) as u8))
}

/// How alike two signatures are, as correlations.
#[derive(Clone, Copy)]
pub struct Likeness {
    /// Of the detail, under the mirroring and quarter turn that fit best.
    pub in_place: f32,
    /// The same, or under a small shift if that fits better.
    pub moved: f32,
    symmetry: usize,
}

/// Rows of [`STRIDE`] with zeros around them, so that a shift is an offset.
type Padded = [i16; (STRIDE + 1) * STRIDE];

/// A signature, ready to be compared with many others.
pub struct Probe<'a> {
    signature: &'a Signature,
    turned: [Padded; 8],
    /// Of the detail, and of its sum with itself one cell across, down, and both. Those stand for half a cell's shift.
    norms: [f32; 4],
}

impl<'a> Probe<'a> {
    pub fn new(signature: &'a Signature) -> Self {
        let turned: [Padded; 8] = from_fn(|symmetry| padded(&turned(&signature.detail, symmetry)));
        let summed = |offsets: &[usize]| -> Padded {
            from_fn(|at| offsets.iter().filter_map(|offset| turned[0].get(at + offset)).sum())
        };
        let norms =
            [&[0][..], &[0, 1], &[0, STRIDE], &[0, 1, STRIDE, STRIDE + 1]].map(|offsets| norm(&summed(offsets)));
        Self { signature, turned, norms }
    }

    pub fn compare(&self, other: &Signature) -> Likeness {
        const CENTRE: usize = SHIFT * STRIDE + SHIFT;
        let other = padded(&other.detail);
        let (window, own) = (&other[CENTRE..][..SIDE * STRIDE], &self.turned[0]);
        let fits = self.turned.iter().map(|own| dot(&own[CENTRE..], window)).zip(0..);
        let (in_place, symmetry) = fits.max().expect("there are symmetries");

        let shifted: [[i32; 2 * SHIFT + 1]; 2 * SHIFT + 1] =
            from_fn(|y| from_fn(|x| dot(&own[y * STRIDE + x..], window)));
        let mut best = [in_place, 0, 0, 0];
        for y in 0..2 * SHIFT {
            for x in 0..2 * SHIFT {
                let [[a, b], [c, d]] = [y, y + 1].map(|y| [shifted[y][x], shifted[y][x + 1]]);
                let sums = [a.max(b).max(c).max(d), (a + b).max(c + d), (a + c).max(b + d), a + b + c + d];
                best = from_fn(|kind| best[kind].max(sums[kind]));
            }
        }
        let scale = 1.0 / norm(&other);
        let moved = best.iter().zip(self.norms).map(|(&sum, norm)| sum as f32 * scale / norm).fold(0.0, f32::max);
        Likeness { in_place: in_place as f32 * scale / self.norms[0], moved, symmetry }
    }

    /// The correlation of the strong outlines. It falls where one structure has moved before a still background.
    pub fn compare_edges(&self, other: &Signature, likeness: Likeness) -> f32 {
        let (own, other) = (padded(&turned(&self.signature.edges, likeness.symmetry)), padded(&other.edges));
        dot(&own, &other) as f32 / (norm(&own) * norm(&other))
    }
}

/// The bits of `symmetry` mirror across, mirror down and transpose.
fn turned(cells: &[i8; CELLS], symmetry: usize) -> [i8; CELLS] {
    let flips = [0, SIDE - 1, CELLS - SIDE, CELLS - 1][symmetry % 4];
    from_fn(|at| cells[flips ^ if symmetry < 4 { at } else { at % SIDE * SIDE + at / SIDE }])
}

fn padded(cells: &[i8; CELLS]) -> Padded {
    let mut padded = [0; _];
    for (target, row) in padded.chunks_mut(STRIDE).skip(SHIFT).zip(cells.chunks(SIDE)) {
        target[SHIFT..].iter_mut().zip(row).for_each(|(target, &value)| *target = value.into());
    }
    padded
}

/// The values are small, so nothing wraps. Saying that it may lets the loop vectorize in checked builds too.
fn dot(a: &[i16], b: &[i16]) -> i32 {
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || a.iter().zip(b).fold(0, |sum: i32, (&a, &b)| sum.wrapping_add(i32::from(a).wrapping_mul(b.into()))),
    )
}

fn norm(values: &[i16]) -> f32 {
    (dot(values, values) as f32).sqrt()
}
