//! Values that are no measurements, such as a no-data mark of -1e9 or a hot pixel. One of them is enough to move a
//! scan's mean and deviation, and the statistics of every batch that holds it.

use super::scan::{Samples, Scan};

/// Outliers lie beyond this many powers of two in which there is no value at all.
const GAP: usize = 4;
/// At most one value in this many is an outlier, unless it is a no-data mark.
const RARE: usize = 1000;
/// A scan's lowest or highest value may be a no-data mark if it lies outside this. CT's padding lies inside.
const MEASURABLE: std::ops::RangeInclusive<f32> = -4096.0..=65535.0;

/// For each channel of a scan that has outliers, the range to which its values are clamped.
pub(crate) struct Outliers(Vec<[f32; 2]>);

impl Outliers {
    pub fn of(scan: &Scan) -> Option<Self> {
        let Samples::F32(values) = &scan.samples else { return None };
        let limits: Vec<_> =
            (0..scan.channels).map(|first| limits(values[first..].iter().step_by(scan.channels).copied())).collect();
        let any = limits.iter().any(Option::is_some);
        any.then(|| Self(limits.into_iter().map(|own| own.unwrap_or([f32::MIN, f32::MAX])).collect()))
    }

    pub fn clamp(&self, mut scan: Scan) -> Scan {
        if let Samples::F32(values) = &mut scan.samples {
            values
                .iter_mut()
                .zip(self.0.iter().cycle())
                .for_each(|(value, &[low, high])| *value = value.clamp(low, high));
        }
        scan
    }
}

fn exponent(value: f32) -> usize {
    usize::from((value.to_bits() >> 23) as u8)
}

fn range(values: impl Iterator<Item = f32>) -> [f32; 2] {
    values.fold([f32::MAX, f32::MIN], |[low, high], value| [low.min(value), high.max(value)])
}

fn limits(values: impl ExactSizeIterator<Item = f32> + Clone) -> Option<[f32; 2]> {
    let mut counts = [0usize; 256];
    values.clone().for_each(|value| counts[exponent(value)] += 1);
    // Zero has the exponent 0, and says nothing of the scale.
    let used: Vec<usize> = (1..256).filter(|&exponent| counts[exponent] > 0).collect();
    let mut starts = used.windows(2).filter(|pair| pair[1] - pair[0] > GAP).map(|pair| pair[1]).peekable();
    starts.peek()?;
    let ends = range(values.clone());
    let is_mark = |value: f32| ends.contains(&value) && !MEASURABLE.contains(&value);
    values.clone().filter(|&value| is_mark(value)).for_each(|value| counts[exponent(value)] -= 1);
    let start = starts.find(|&start| {
        let (inside, outside) = (counts[1..start].iter().sum::<usize>(), counts[start..].iter().sum::<usize>());
        outside <= values.len().div_ceil(RARE) && outside < inside
    })?;
    let [low, high] = range(values.filter(|&value| exponent(value) < start));
    // A bright speck may be a structure, so it stays the brightest by far.
    Some([low, high + (high - low).max(high.abs())])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits_with(extra: &[f32]) -> Option<[f32; 2]> {
        let values: Vec<f32> = (0..4000).map(|at| (10 + at % 91) as f32).chain(extra.iter().copied()).collect();
        limits(values.into_iter())
    }

    #[test]
    fn stray_values_and_no_data_areas_are_outliers_and_structures_are_not() {
        for extra in [&[-1e9][..], &[1e4], &[f32::MAX, -3e7, 1e5], &[-9999.0; 9000], &[f32::MIN; 500]] {
            assert_eq!(limits_with(extra), Some([10.0, 200.0]), "{}", extra[0]);
        }
        for extra in [&[][..], &[900.0], &[65535.0; 40], &[-3024.0; 900]] {
            assert_eq!(limits_with(extra), None);
        }
    }
}
