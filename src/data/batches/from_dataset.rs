//! A dataset's [`Preprocessing`], and the network's inputs from its cache.

use anyhow::{Result, ensure};

use super::domain::Domain;
use super::preprocessing::{Planes, Preprocessing, Slices};
use crate::data::dataset::{Contents, Dataset, Split, defaults};
use crate::data::voxels::{Modality, Moments, Normalization, Plane, quantiles};

impl Dataset {
    /// The preprocessing for this dataset, with its normalization taken from the training cases alone.
    pub fn preprocessing(&self, split: &Split) -> Result<Preprocessing> {
        let Contents { prepared, classes, channels, options, layout, .. } = &*self.0;
        ensure!(!split.train.is_empty(), "the split has no training case");
        ensure!(
            prepared.iter().any(|case| !case.extents.is_empty()),
            "the masks hold no foreground, so there is nothing to learn; check the masks, --foreground and --ignore"
        );
        let training = || split.train.iter().map(|&case| &prepared[case]);
        let normalization = |(channel, modality): (usize, Modality)| -> Result<Normalization> {
            let mut tissue = Vec::new();
            for case in training().filter(|_| modality == Modality::Ct) {
                let values: &[f32] = bytemuck::cast_slice(self.store().get(case.tissue)?);
                tissue.extend(values.iter().skip(channel % case.channels).step_by(case.channels));
            }
            let window = (!tissue.is_empty()).then(|| quantiles(tissue.clone(), [0.005, 0.995]));
            let window = window.filter(|[low, high]| low < high);
            let moments = match (modality, window) {
                (Modality::Mri, _) => return Ok(Normalization::PerScan),
                (_, Some([low, high])) => Moments::of(tissue.iter().map(|value| value.clamp(low, high))),
                (_, None) => {
                    training().map(|case| case.moments[channel % case.channels]).fold(Moments::default(), Moments::join)
                }
            };
            Ok(Normalization::Fixed { mean: moments.mean as f32, std: moments.std(), window })
        };
        let (modalities, plane) = (self.modalities().0, self.0.truths.plane());
        Ok(Preprocessing {
            plane: plane.filter(|&plane| plane != Plane::Coarsest),
            domain: Some(Domain::of(prepared, &modalities)),
            channels: *channels,
            channel_files: layout.channel_files,
            channel_names: layout.channel_names.clone(),
            grid_channel: layout.grid_channel,
            classes: classes.clone(),
            normalization: modalities.into_iter().enumerate().map(normalization).collect::<Result<_>>()?,
            sizing: self.0.sizing.0,
            mirror: defaults::mirror(options, classes, prepared).0,
        })
    }

    /// The network's inputs for one case, as [`Preprocessing::slices`] gives them. They come from the cache, with no
    /// decoding, if `preprocessing` has this dataset's sizing, plane and channels.
    pub fn slices(&self, case: usize, preprocessing: &Preprocessing) -> Result<Slices> {
        let prepared = self.prepared(case);
        let same_plane =
            preprocessing.plane.is_none_or(|plane| prepared.grid.sliced_in(Some(plane)) == prepared.slicing);
        if preprocessing.sizing != self.0.sizing.0 || preprocessing.channels < self.0.channels || !same_plane {
            let image = &self.cases()[case].image;
            let mut scan = image.read()?;
            scan.grid.spacing = scan.grid.spacing.or(self.0.truths.spacing);
            ensure!(scan.grid == prepared.grid, "{} has changed since the dataset was opened", image.path().display());
            return preprocessing.slices(&scan);
        }
        let records = prepared.slices.iter().map(|slice| slice.image).collect();
        let planes = Planes::Cached { store: self.0.store.clone(), records, eight_bit: prepared.intensities.eight_bit };
        Ok(preprocessing.slices_from(&prepared.grid, prepared.slicing, prepared.size, &prepared.moments, planes))
    }
}
