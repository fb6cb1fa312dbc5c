//! What a scan's values are like, and how they are brought to mean 0 and variance 1.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::scan::{Samples, Scan};
use super::statistics::quantiles;

/// How one channel is normalized.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Normalization {
    /// `(clamp(x, window) - mean) / std`
    Fixed { mean: f32, std: f32, window: Option<[f32; 2]> },
    /// By the mean and standard deviation of all the scan's slices, after resizing.
    PerScan,
}

/// A [`Normalization`] made concrete for one scan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scaling {
    window: [f32; 2],
    mean: f32,
    gain: f32,
}

impl Normalization {
    pub(crate) fn scaling(self, scan: impl FnOnce() -> Moments) -> Scaling {
        let (mean, std, window) = match self {
            Self::Fixed { mean, std, window } => (mean, std, window),
            Self::PerScan => {
                let scan = scan();
                (scan.mean as f32, scan.std(), None)
            }
        };
        Scaling { window: window.unwrap_or([f32::MIN, f32::MAX]), mean, gain: 1.0 / std }
    }
}

impl Scaling {
    pub fn apply(self, value: f32) -> f32 {
        (value.max(self.window[0]).min(self.window[1]) - self.mean) * self.gain
    }
}

/// The count, mean and spread of some values. Two of them join without loss of precision.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Moments {
    count: f64,
    pub mean: f64,
    /// The sum of squared distances from the mean.
    spread: f64,
}

impl Moments {
    /// Joins each of the interleaved channels of `samples` to its total.
    pub fn add_channels(totals: &mut [Self], samples: &Samples) {
        let channels = totals.len();
        let channel = |first: usize| Self::of((first..samples.len()).step_by(channels).map(|at| samples.at(at)));
        let own = match samples {
            Samples::U8(values) if channels <= 3 => pulp::Arch::new().dispatch(
                #[inline(always)]
                || Self::of_bytes(values, channels),
            ),
            _ => (0..channels).map(channel).collect(),
        };
        totals.iter_mut().zip(own).for_each(|(total, own)| *total = total.join(own));
    }

    pub fn of(values: impl Iterator<Item = f32> + Clone) -> Self {
        let (count, sum) = values.clone().fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + f64::from(value)));
        let mean = sum / f64::max(count, 1.0);
        Self { count, mean, spread: values.map(|value| (f64::from(value) - mean).powi(2)).sum() }
    }

    /// Exact integer sums, in lanes that vectorize and that each see one channel only.
    #[inline(always)]
    fn of_bytes(values: &[u8], channels: usize) -> Vec<Self> {
        const LANES: usize = 96;
        let mut totals = vec![[0u64; 2]; channels];
        for block in values.chunks(LANES * 256) {
            let (mut sums, mut squares) = ([0u16; LANES], [0u32; LANES]);
            let (rows, rest) = block.as_chunks::<LANES>();
            let mut last = [0; LANES];
            last[..rest.len()].copy_from_slice(rest);
            for row in rows.iter().chain([&last]) {
                for lane in 0..LANES {
                    let value = u16::from(row[lane]);
                    sums[lane] = sums[lane].wrapping_add(value);
                    squares[lane] = squares[lane].wrapping_add(value.wrapping_mul(value).into());
                }
            }
            for lane in 0..LANES {
                totals[lane % channels][0] += u64::from(sums[lane]);
                totals[lane % channels][1] += u64::from(squares[lane]);
            }
        }
        let count = (values.len() / channels) as f64;
        let moments = |[sum, squares]: [f64; 2]| Self { count, mean: sum / count, spread: squares - sum * sum / count };
        totals.into_iter().map(|totals| moments(totals.map(|total| total as f64))).collect()
    }

    pub fn join(self, other: Self) -> Self {
        let count = self.count + other.count;
        let (gap, share) = (other.mean - self.mean, other.count / count.max(1.0));
        Self {
            count,
            mean: self.mean + gap * share,
            spread: self.spread + other.spread + gap * gap * self.count * share,
        }
    }

    /// The sample standard deviation, or 1 for constant values so that dividing by it is safe.
    pub fn std(self) -> f32 {
        let std = (self.spread / (self.count - 1.0)).sqrt() as f32;
        if std.is_normal() { std } else { 1.0 }
    }
}

/// What is kept of one scan's values, before any window or normalization.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Intensities {
    /// The lowest and the highest value.
    pub range: [f32; 2],
    pub eight_bit: bool,
    /// One for each channel, or one for all three of a colour picture.
    pub channels: Vec<Values>,
}

impl Intensities {
    pub fn of(scan: &Scan) -> Self {
        let (eight_bit, grid) = (matches!(scan.samples, Samples::U8(_)), &scan.grid);
        // Three channels of a volume are modalities, unless it is a film or a stack of pictures.
        let colour = scan.channels == 3 && (!grid.is_volume() || eight_bit && grid.affine.is_none());
        let count = if colour { 1 } else { scan.channels };
        let ranges: Vec<[f32; 2]> = (0..count).map(|channel| range(&scan.samples, channel, count)).collect();
        Self {
            range: ranges.iter().fold(ranges[0], |[a, b], &[low, high]| [a.min(low), b.max(high)]),
            eight_bit,
            channels: (0..count).map(|channel| Values::of(&scan.samples, channel, count, ranges[channel])).collect(),
        }
    }

    /// A grey picture stands for each channel.
    pub fn channel(&self, channel: usize) -> &Values {
        &self.channels[channel % self.channels.len()]
    }
}

fn range(samples: &Samples, channel: usize, channels: usize) -> [f32; 2] {
    let widen = |[low, high]: [f32; 2], value: f32| [low.min(value), high.max(value)];
    match samples {
        Samples::U8(values) if channels == 1 => {
            values.iter().fold([u8::MAX, 0], |[low, high], &value| [low.min(value), high.max(value)]).map(f32::from)
        }
        Samples::F32(values) if channels == 1 => values.iter().copied().fold([f32::MAX, f32::MIN], widen),
        _ => (channel..samples.len()).step_by(channels).map(|at| samples.at(at)).fold([f32::MAX, f32::MIN], widen),
    }
}

/// Where the values of one channel lie.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Values {
    /// The 0.5th, the 90th and the 99.5th percentile.
    pub low: f32,
    pub upper: f32,
    pub high: f32,
    /// The greatest magnitude.
    pub most: f32,
    /// Whether 1% lie near -1000, as air does in CT.
    pub has_air: bool,
    /// Whether they are as few as a mask's.
    pub are_few: bool,
}

impl Values {
    fn of(samples: &Samples, channel: usize, channels: usize, [lowest, highest]: [f32; 2]) -> Self {
        let count = samples.len() / channels;
        // Bytes are all on one scale, so a rough idea of them is enough.
        let taken = count.min(if matches!(samples, Samples::U8(_)) { 1 << 10 } else { 1 << 14 });
        // One value from each stretch, at places that keep in step with no row or colour.
        let place = |at: usize| (at * count + at * 7919 % taken * count / taken) / taken;
        let values: Vec<f32> = (0..taken).map(|at| samples.at(place(at) * channels + channel)).collect();
        let air = values.iter().filter(|value| (-1100.0..-900.0).contains(*value)).count();
        let mut seen = BTreeSet::new();
        let are_few = values.iter().all(|value| !seen.insert(value.to_bits()) || seen.len() <= 16);
        let [low, upper, high] = quantiles(values, [0.005, 0.9, 0.995]);
        Self { low, upper, high, most: highest.max(-lowest), has_air: 100 * air >= taken, are_few }
    }

    /// The magnitude of the bright values. Where nearly all are 0, that of the few others.
    pub fn bright(&self) -> f32 {
        Some(self.high.max(-self.low)).filter(|&bright| bright > 0.0).unwrap_or(self.most)
    }

    /// CT that is cropped or clipped may show no air, but has fat or noise below 0, and its soft tissue is not at 1000.
    pub fn may_be_hounsfield(&self) -> bool {
        self.has_air || self.low <= -20.0 && self.upper < 850.0
    }

    pub fn why_not_hounsfield(&self) -> &'static str {
        match self.most {
            ..=255.0 => "it was probably windowed or normalized",
            _ if (850.0..1300.0).contains(&self.upper) => "it probably lacks the intercept of -1024, or is not CT",
            _ => "it is probably MRI, or CT in other units",
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} to {}", self.low, self.high)
    }
}
