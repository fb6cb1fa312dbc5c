//! The flags that `predict` and `test` share: which models, and how they predict.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::backend::{Device, DeviceChoice};
use crate::checkpoint;
use crate::messages::usage;
use crate::predict::{Member, Postprocessing, Predictor};

#[derive(clap::Args)]
#[command(next_help_heading = "Model", about = None, long_about = None)]
pub struct ModelArgs {
    /// Average with another run of the same classes. Repeat it for more
    #[arg(long, value_name = "RUN")]
    ensemble: Vec<PathBuf>,
    /// Average over four mirrored views, at four times the cost [default: as the run was tested]
    #[arg(long, visible_alias = "tta")]
    mirror: bool,
    /// Predict from one view
    #[arg(long, conflicts_with = "mirror")]
    no_mirror: bool,
    /// The probability above which a voxel gets a class [default: as the run was tested, usually 0.5]
    #[arg(long, value_name = "P")]
    threshold: Option<f64>,
    /// Remove connected components of fewer voxels [default: as the run was tested, usually 0]
    #[arg(long, value_name = "VOXELS")]
    min_size: Option<usize>,
    /// Keep only the largest connected component of each class [default: as the run was tested]
    #[arg(long)]
    largest_component: bool,
    /// Keep the other components too
    #[arg(long, conflicts_with = "largest_component")]
    all_components: bool,
    /// Images or windows in one pass [default: as suits the device]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: DeviceChoice,
}

impl ModelArgs {
    /// A processor pays in full for the empty part of a batch, and one picture fills only one place.
    #[cfg(feature = "python")]
    pub fn for_single_scans(self) -> Result<Self> {
        let own = NonZeroUsize::new(usize::from(!Device::open(self.device)?.is_gpu()));
        Ok(Self { batch: self.batch.or(own), ..self })
    }

    /// The checkpoints of `run` and of the rest of the ensemble.
    pub fn checkpoints(&self, run: &Path) -> Result<Vec<PathBuf>> {
        let runs = [run].into_iter().chain(self.ensemble.iter().map(PathBuf::as_path));
        Ok(runs.map(checkpoint::find).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn load(&self, checkpoints: &[PathBuf]) -> Result<Vec<Member>> {
        usage(
            self.threshold.is_none_or(|threshold| threshold > 0.0 && threshold < 1.0),
            "--threshold must be between 0 and 1",
        )?;
        let device = Device::open(self.device)?;
        let members = Member::load_all(checkpoints, &device, self.batch.map(usize::from))?;
        usage(
            !self.mirror || members.iter().all(|member| member.preprocessing.mirror),
            "this model was trained without mirroring, which could swap its left and right classes; leave out --mirror",
        )?;
        log::info!("device     {device}");
        checkpoints.iter().for_each(|path| log::info!("model      {}", path.display()));
        Ok(members)
    }

    pub fn predictor<'a>(&self, members: &'a mut [Member]) -> Predictor<'a> {
        let mut predictor = Predictor::new(members);
        let own = predictor.postprocessing;
        predictor.mirror = self.mirror || predictor.mirror && !self.no_mirror;
        predictor.postprocessing = Postprocessing {
            threshold: self.threshold.unwrap_or(own.threshold),
            min_size: self.min_size.unwrap_or(own.min_size),
            largest_component: self.largest_component || own.largest_component && !self.all_components,
        };
        if predictor.postprocessing != Postprocessing::default() {
            log::info!("masks      at {}", predictor.postprocessing);
        }
        predictor
    }
}
