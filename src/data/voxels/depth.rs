//! Resampling across slices, where the first and the last slice keep their outer faces.

use super::scan::Samples;

/// From one number of slices to another.
#[derive(Clone, Copy, Debug)]
pub struct DepthResampling {
    pub from: usize,
    pub to: usize,
    /// Takes the nearest slice, as nnU-Net does for thick ones: a mix of those shows anatomy that neither has.
    pub is_nearest: bool,
}

impl DepthResampling {
    /// The way back.
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    /// The old slice that is nearest to the new one `index`. Where two are, the first and the second.
    pub fn nearest(self, index: usize) -> [usize; 2] {
        let (centre, scale) = ((2 * index + 1) * self.from, 2 * self.to);
        [(centre - 1) / scale, centre / scale]
    }

    /// The old slices that make the new one `index`, in order, with their weights. The filter is linear, and as wide as
    /// the thicker slices.
    pub fn weights(self, index: usize) -> Vec<(usize, f32)> {
        if self.is_nearest || self.from == self.to {
            return vec![(self.nearest(index)[1], 1.0)];
        }
        let scale = self.from as f64 / self.to as f64;
        let (centre, reach) = ((index as f64 + 0.5) * scale, scale.max(1.0));
        let weight = |old: usize| (old, (1.0 - (old as f64 + 0.5 - centre).abs() / reach) as f32);
        let near = (centre - reach) as usize..self.from.min((centre + reach) as usize + 1);
        let weights: Vec<_> = near.map(weight).filter(|&(_, weight)| weight > 0.0).collect();
        let total: f32 = weights.iter().map(|(_, weight)| weight).sum();
        weights.into_iter().map(|(old, weight)| (old, weight / total)).collect()
    }

    /// The new slices of an image, of which `slice` gives each old one once.
    pub fn images(self, slice: impl Fn(usize) -> Samples) -> impl Iterator<Item = Samples> {
        let mut held: Vec<(usize, Samples)> = Vec::new();
        (0..self.to).map(move |index| {
            if self.from == self.to {
                return slice(index);
            }
            let weights = self.weights(index);
            held.retain(|(old, _)| *old >= weights[0].0);
            held.extend(Vec::from_iter(weights[held.len()..].iter().map(|&(old, _)| (old, slice(old)))));
            let mut sums = vec![0.0; held[0].1.len()];
            for ((_, old), (_, weight)) in held.iter().zip(weights) {
                match old {
                    Samples::U8(old) => {
                        sums.iter_mut().zip(old).for_each(|(sum, &old)| *sum += weight * f32::from(old))
                    }
                    Samples::F32(old) => sums.iter_mut().zip(old).for_each(|(sum, old)| *sum += weight * old),
                }
            }
            match held[0].1 {
                Samples::U8(_) => Samples::U8(sums.into_iter().map(|sum| sum.round() as u8).collect()),
                Samples::F32(_) => Samples::F32(sums),
            }
        })
    }

    /// The new slice `index` of labels. Midway between two slices it is a chequerboard of both, so that no border moves.
    pub fn labels(self, index: usize, width: usize, slice: impl Fn(usize) -> Vec<u8>) -> Vec<u8> {
        let [first, second] = self.nearest(index);
        let mut labels = slice(second);
        if first != second && !self.is_nearest {
            for (y, (row, other)) in labels.chunks_mut(width).zip(slice(first).chunks(width)).enumerate() {
                row.iter_mut().zip(other).skip(y % 2).step_by(2).for_each(|(label, &other)| *label = other);
            }
        }
        labels
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resampled(values: &[f32], to: usize, is_nearest: bool) -> Vec<f32> {
        let resampling = DepthResampling { from: values.len(), to, is_nearest };
        resampling
            .images(|old| Samples::F32(vec![values[old]]))
            .map(|slice| (1e3 * slice.at(0)).round() / 1e3)
            .collect()
    }

    /// The expected values are those of PyTorch's bilinear `interpolate` with `antialias=True`, and of `nearest-exact`.
    #[test]
    fn slices_are_mixed_as_pytorch_mixes_them() {
        assert_eq!(resampled(&[0.0, 8.0], 4, false), [0.0, 2.0, 6.0, 8.0]);
        assert_eq!(resampled(&[0.0, 7.0, 14.0, 0.0, 8.0, 1.0], 3, false), [5.0, 7.125, 3.857]);
        assert_eq!(resampled(&[1.0, 2.0, 3.0], 5, true), [1.0, 1.0, 2.0, 3.0, 3.0]);
    }

    #[test]
    fn halving_labels_favours_neither_slice() {
        let halving = DepthResampling { from: 4, to: 2, is_nearest: false };
        assert_eq!(halving.labels(1, 2, |old| vec![old as u8; 4]), [2, 3, 3, 2]);
    }
}
