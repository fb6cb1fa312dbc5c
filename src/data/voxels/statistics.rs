//! Order statistics.

/// The upper median.
pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// The values at the given shares of the sorted list, which must not be empty.
pub(crate) fn quantiles<const N: usize>(mut values: Vec<f32>, shares: [f64; N]) -> [f32; N] {
    let last = (values.len() - 1) as f64;
    shares.map(|share| *values.select_nth_unstable_by((share * last).round() as usize, f32::total_cmp).1)
}

/// The least and the greatest.
pub(crate) fn bounds<T: Copy + PartialOrd>(values: impl Iterator<Item = T>) -> Option<[T; 2]> {
    let widen = |[a, b]: [T; 2], [c, d]: [T; 2]| [if c < a { c } else { a }, if d > b { d } else { b }];
    values.map(|value| [value; 2]).reduce(widen)
}
