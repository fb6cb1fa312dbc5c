//! A trained network in one safetensors file, with all that prediction needs. `docs/checkpoints.md` has the format.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use memmap2::MmapOptions;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::atomic;
use crate::backend::copy_in_parallel;
use crate::data::{Preprocessing, SeenImages};
use crate::engine::{Array, Arrays, Lent};
use crate::nets::NetworkSpec;
use crate::postprocess::Postprocessing;

/// The weights that a run keeps, in its folder: the last of a finished schedule, or those of the best validation.
pub const BEST: &str = "best.safetensors";
/// The latest weights with the optimizer's state, in a run folder.
pub const LAST: &str = "last.safetensors";

/// Raise this when an older release would misread a new file, and keep reading every older version.
const VERSION: u32 = 2;
/// The one metadata entry. With several, their order and so the file's bytes would vary from run to run.
const KEY: &str = "d2hu";

/// What a checkpoint says about its tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub network: NetworkSpec,
    pub preprocessing: Preprocessing,
    /// How many epochs the weights have finished.
    pub epoch: usize,
    /// And how many steps. Version 1 does not say.
    #[serde(default)]
    pub step: usize,
    /// Whether predictions are the mean of four mirrored views.
    #[serde(default)]
    pub mirror: bool,
    /// What the weights have learned from, so that they are not tested on it. Older files leave that to their run's folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<SeenImages>,
    /// In [`BEST`]: what was chosen on the validation cases.
    #[serde(default)]
    pub postprocessing: Postprocessing,
    /// In [`LAST`]: where training stands. Only the trainer reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub training: Option<serde_json::Value>,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    version: u32,
    crc32c: u32,
    header: Box<RawValue>,
}

/// The contents of a checkpoint file.
pub struct Checkpoint {
    pub header: Header,
    pub arrays: Arrays,
}

impl Checkpoint {
    /// Writes the file whole or not at all. Values that are not finite are refused.
    pub fn write(&self, path: &Path) -> Result<()> {
        write(path, &self.header, &lend(&self.arrays))
    }

    /// Reads a file, and refuses it by name unless it is exactly what was written.
    pub fn read(path: &Path) -> Result<Self> {
        // The mapping is private, since some network file systems refuse a shared one.
        // SAFETY: d2hu never writes into a checkpoint, but only renames a new one over it.
        let bytes = File::open(path).and_then(|file| unsafe { MmapOptions::new().map_copy_read_only(&file) });
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&bytes).with_context(|| format!("cannot use the checkpoint {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "it is damaged or cut short; copy it again, or use another checkpoint";
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let (_, index) = SafeTensors::read_metadata(bytes).context(DAMAGED)?;
        let text = index.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let text = text.context("it has no d2hu metadata, so it is damaged or was not written by d2hu")?;
        let Versioned { version } = serde_json::from_str(text).context(DAMAGED)?;
        ensure!(
            (1..=VERSION).contains(&version),
            "it has format version {version}, and this d2hu reads up to {VERSION}; update d2hu"
        );
        let envelope: Envelope = serde_json::from_str(text).context(DAMAGED)?;
        let arrays = float_arrays(bytes).context(DAMAGED)?;
        ensure!(checksum(&envelope.header, &lend(&arrays)) == envelope.crc32c, "its checksum is wrong, so {DAMAGED}");
        let header = serde_json::from_str(envelope.header.get()).context("it may need a later release of d2hu")?;
        Ok(Self { header, arrays })
    }

    /// The one model of `run`, which is a checkpoint file or a run folder.
    pub fn of_run(run: &Path) -> Result<Self> {
        match &find(run)?[..] {
            [path] => Self::read(path),
            _ => bail!("{} has several folds; name one, such as {}", run.display(), fold_folder(run, 1).display()),
        }
    }
}

/// [`Checkpoint::write`] for arrays that lie elsewhere, given in the order of their names.
pub fn write(path: &Path, header: &Header, arrays: &[Lent]) -> Result<()> {
    check_finite(arrays).with_context(|| format!("{} was not written", path.display()))?;
    let header = serde_json::value::to_raw_value(header)?;
    let envelope = Envelope { version: VERSION, crc32c: checksum(&header, arrays), header };
    let mut end = 0;
    let entries = arrays.iter().map(|&(name, shape, values)| {
        let start = end;
        end += size_of_val(values);
        (name.to_owned(), TensorInfo { dtype: Dtype::F32, shape: shape.to_vec(), data_offsets: (start, end) })
    });
    let metadata = HashMap::from([(KEY.to_owned(), serde_json::to_string(&envelope)?)]);
    // The library's own writers copy all tensors or do not sync the file, so it only lays out the index.
    let mut index = serde_json::to_vec(&Metadata::new(Some(metadata), entries.collect())?)?;
    index.resize(index.len().next_multiple_of(8), b' ');
    atomic::write_with(path, |out| {
        out.write_all(&(index.len() as u64).to_le_bytes())?;
        out.write_all(&index)?;
        arrays.iter().try_for_each(|(_, _, values)| out.write_all(bytemuck::cast_slice(values)))
    })
}

/// Where the fold `fold`, counted from 1, of a cross-validated run lies.
pub fn fold_folder(run: &Path, fold: usize) -> PathBuf {
    run.join(format!("fold-{fold}"))
}

/// The checkpoints that `run` stands for: the file itself, a run folder's best, or the best of each of its folds.
pub fn find(run: &Path) -> Result<Vec<PathBuf>> {
    if fs::metadata(run).with_context(|| format!("cannot open the run {}", run.display()))?.is_file() {
        return Ok(vec![run.to_owned()]);
    }
    let mut folders: Vec<PathBuf> = (1..).map(|fold| fold_folder(run, fold)).take_while(|fold| fold.is_dir()).collect();
    if folders.is_empty() {
        folders.push(run.to_owned());
    }
    let best = |folder: &PathBuf| {
        // A run that stopped before its first validation has only its last weights.
        let found = [BEST, LAST].map(|name| folder.join(name)).into_iter().find(|path| path.exists());
        found.with_context(|| format!("{} holds no {BEST}; give a folder that `d2hu train` wrote", folder.display()))
    };
    folders.iter().map(best).collect()
}

/// The floating-point tensors of any safetensors file. Others, such as PyTorch's step counters, are passed over.
pub fn float_arrays(bytes: &[u8]) -> Result<Arrays> {
    let file = SafeTensors::deserialize(bytes)?;
    let arrays = file.iter().filter_map(|(name, tensor)| {
        let values = match tensor.dtype() {
            Dtype::F32 => {
                let mut values = bytemuck::zeroed_vec(tensor.data().len() / size_of::<f32>());
                copy_in_parallel(tensor.data(), bytemuck::cast_slice_mut(&mut values));
                values
            }
            Dtype::F16 => bytemuck::pod_collect_to_vec::<_, f16>(tensor.data()).into_iter().map(f32::from).collect(),
            Dtype::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(tensor.data()).into_iter().map(f32::from).collect(),
            _ => return None,
        };
        Some((name.to_owned(), Array { shape: tensor.shape().to_vec(), values }))
    });
    Ok(arrays.collect())
}

/// Names the first tensor with a NaN or an infinity.
pub fn refuse_non_finite(arrays: &Arrays) -> Result<()> {
    check_finite(&lend(arrays))
}

fn check_finite(arrays: &[Lent]) -> Result<()> {
    for (name, _, values) in arrays {
        ensure!(values.iter().fold(true, |all, value| all & value.is_finite()), "{name} is not finite");
    }
    Ok(())
}

fn lend(arrays: &Arrays) -> Vec<Lent<'_>> {
    arrays.iter().map(|(name, array)| (&name[..], &array.shape[..], &array.values[..])).collect()
}

/// Over the header's text, and then each tensor's name, shape and values in the order of the names.
fn checksum(header: &RawValue, arrays: &[Lent]) -> u32 {
    arrays.iter().fold(crc32c::crc32c(header.get().as_bytes()), |sum, (name, shape, values)| {
        let shape: Vec<u8> = shape.iter().flat_map(|&side| (side as u64).to_le_bytes()).collect();
        [name.as_bytes(), &shape, bytemuck::cast_slice(values)].into_iter().fold(sum, crc32c::crc32c_append)
    })
}
