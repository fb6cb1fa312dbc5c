//! The networks, written once over symbolic tensors. Nothing here names a device.

mod d2hu_net;
mod double_unet_plus;
mod efficientnet;
pub mod layers;
mod registry;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

pub use d2hu_net::{D2huNet, Volume};
pub use double_unet_plus::DoubleUnetPlus;
pub use efficientnet::EfficientNet;
pub use registry::{Registered, register};

use crate::backend::call::MAX_EXPERTS;
use crate::backend::{Backend, IGNORED, LANES, Layout, Rank, Shape};
use crate::engine::{Blueprint, Graph, Objective, Optimizer, Recording, Scope, Tensor, TensorId};

/// The limits below keep one sample of any feature map, and every grid of a kernel, within 32-bit indices.
pub(crate) const MAX_SIDE: usize = 4096;
const MAX_WIDTH: usize = 4096;
const MAX_BATCH: usize = 1024;
const MAX_SAMPLE_LEN: usize = 1 << 31;

/// A network that can be trained on a folder, stored, used to predict and exported, once [`register`] has named it.
pub trait Network: Send + Sync {
    /// Records the layers from `image` to the logits of `classes` foreground classes, and declares their parameters in
    /// `net`. The first head is the prediction, at the image's size. Any others, at that size over a whole number, only add to
    /// the loss.
    fn forward<'g>(&self, net: &Scope<'g>, image: Tensor<'g>, classes: usize) -> Vec<Tensor<'g>>;

    /// The image's sides will be multiples of this, so that every halving is whole. They are also at least twice this,
    /// since batch norm needs more than one pixel at a batch of 1.
    fn multiple(&self) -> usize;

    /// How many times smaller than the image the first level is. The planner gives such a network larger images.
    fn stride(&self) -> usize {
        1
    }

    /// For a 3D network, what a patch's slices will be a multiple of. Without it, volumes go through slice by slice.
    fn depth_multiple(&self) -> Option<usize> {
        None
    }

    /// The weight of cross-entropy in each head's loss, beside 1 for Dice.
    fn bce_weight(&self) -> f64 {
        0.5
    }
}

/// Which network, with its own settings. By default it is D2HU-Net as published.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case")]
pub enum Architecture {
    /// D2HU-Net, one of its ablations, or the U-Net.
    D2hu(D2huNet),
    /// DoubleU-NetPlus.
    DoubleUnetPlus(DoubleUnetPlus),
    /// One that is defined elsewhere.
    Custom {
        /// Which.
        network: Registered,
    },
}

impl Default for Architecture {
    fn default() -> Self {
        Self::D2hu(D2huNet::PAPER)
    }
}

impl std::ops::Deref for Architecture {
    type Target = dyn Network;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::D2hu(net) => net,
            Self::DoubleUnetPlus(net) => net,
            Self::Custom { network } => network.network,
        }
    }
}

impl Architecture {
    /// Says which setting is out of range.
    pub fn check(self) -> Result<()> {
        ensure!([1, 2, 4].contains(&self.stride()), "the stride is {}, and must be 1, 2 or 4", self.stride());
        match self {
            Self::D2hu(net) => {
                within("the network's width", net.width, LANES, LANES, MAX_WIDTH)?;
                within("the network's maximum width", net.max_width, LANES, net.width, MAX_WIDTH)?;
                within("the number of levels", net.levels, 1, 3, 6)?;
                if let Some(Volume { planar, halvings }) = net.volume {
                    ensure!(net.stride < 4, "the stride of a 3D network is 1 or 2; --downsample shrinks scans further");
                    let all = net.multiple().ilog2() as usize;
                    within("the number of planar halvings", planar, 1, 0, all)?;
                    within("the number of halvings in depth", halvings, 1, 0, all - planar)?;
                }
                within("the number of experts", net.experts, 1, 2, MAX_EXPERTS)
            }
            Self::DoubleUnetPlus(net) => within("the backbone", net.backbone.variant, 1, 0, EfficientNet::VARIANTS - 1),
            Self::Custom { .. } => within("the multiple of the image's sides", self.multiple(), 1, 1, MAX_SIDE / 2),
        }
    }
}

/// All that decides a network's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkSpec {
    /// Of the input.
    pub channels: usize,
    /// Foreground classes, each with a sigmoid of its own.
    pub classes: usize,
    /// The layers between the two.
    pub architecture: Architecture,
}

/// The size of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchShape {
    /// Samples.
    pub batch: usize,
    /// The slices of each: 1, or a multiple of [`Network::depth_multiple`].
    pub depth: usize,
    /// A multiple of [`Network::multiple`].
    pub height: usize,
    /// Likewise.
    pub width: usize,
}

/// What a model is built for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// Prediction alone.
    Infer,
    /// Training steps, and prediction between them.
    Train(Optimizer),
    /// The same, predicting with an average of the weights: see [`Blueprint::averaging`].
    TrainAveraging(Optimizer),
}

/// A network's graph for one batch shape.
pub struct Traced {
    /// The ops and parameters.
    pub graph: Recording,
    /// The dense logits of every head, the prediction first.
    pub heads: Vec<TensorId>,
    /// BCE + Dice, summed over the heads.
    pub loss: TensorId,
}

impl NetworkSpec {
    /// Records the network and its loss, or says which setting is out of range.
    pub fn trace(&self, shape: BatchShape) -> Result<Traced> {
        self.check(shape)?;
        self.record(Graph::default(), shape)
    }

    /// As [`NetworkSpec::trace`], for one rank's samples of the whole batch `shape`.
    fn trace_shard(&self, shape: BatchShape, rank: Rank) -> Result<Traced> {
        self.check(shape)?;
        ensure!(shape.batch >= rank.count, "a batch of {} cannot be shared among {} ranks", shape.batch, rank.count);
        self.record(Graph::shard(shape.batch), BatchShape { batch: rank.samples(shape.batch).len(), ..shape })
    }

    fn record(&self, graph: Graph, shape: BatchShape) -> Result<Traced> {
        let (image, labels) =
            graph.batch(Shape::volume(shape.batch, self.channels, [shape.depth, shape.height, shape.width]));
        let heads = self.architecture.forward(&graph.root(), image, self.classes);
        let losses = heads.iter().map(|head| head.bce_dice(labels, self.architecture.bce_weight()));
        let loss = losses.reduce(|sum, loss| sum + loss).context("the network has no head")?.id;
        let wanted = Shape { c: self.classes, ..image.shape };
        let misfit =
            heads.iter().enumerate().find(|&(at, head)| head.shape.c != wanted.c || at == 0 && head.shape != wanted);
        let misfit =
            misfit.map(|(at, head)| format!("head {at} of the network is {}, for logits of {wanted}", head.shape));
        let heads = heads.into_iter().map(|head| head.to_dense().id).collect();
        let graph = graph.finish()?;
        misfit.map_or(Ok(()), |misfit| Err(anyhow!(misfit)))?;
        let fits = graph.tensors.iter().all(|(_, shape)| shape.count() / shape.n < MAX_SAMPLE_LEN);
        ensure!(fits, "a layer would hold over 2^31 values for one image: choose a smaller size or width");
        let fits =
            graph.tensors.iter().all(|&(layout, shape)| layout == Layout::Blocked || shape.count() < MAX_SAMPLE_LEN);
        ensure!(fits, "a batch's images or logits would hold over 2^31 values: choose a smaller batch or size");
        Ok(Traced { graph, heads, loss })
    }

    /// Compiles the network for `backend`. The model's first output is the prediction's logits.
    ///
    /// On a backend that has a rank, a model that trains takes only that rank's samples of the batch. Its further
    /// outputs are the sums of each loss, from which the loss of more samples than that can be worked out.
    pub fn blueprint(&self, shape: BatchShape, purpose: Purpose, backend: Box<dyn Backend>) -> Result<Blueprint> {
        let rank = backend.rank().filter(|_| purpose != Purpose::Infer);
        let Traced { graph, heads, loss } =
            rank.map_or_else(|| self.trace(shape), |rank| self.trace_shard(shape, rank))?;
        let sums = graph.losses().filter(|_| rank.is_some()).map(|loss| loss.sums);
        let outputs: Vec<_> = [heads[0]].into_iter().chain(sums).collect();
        let objective = |optimizer| Objective { loss, optimizer, watched: Vec::new() };
        Ok(match purpose {
            Purpose::Infer => Blueprint::new(graph, &outputs, None, backend),
            Purpose::Train(optimizer) => Blueprint::new(graph, &outputs, Some(objective(optimizer)), backend),
            Purpose::TrainAveraging(optimizer) => Blueprint::averaging(graph, &outputs, objective(optimizer), backend),
        })
    }

    /// Says which setting, or which side of `shape`, is out of range.
    pub fn check(&self, shape: BatchShape) -> Result<()> {
        self.architecture.check()?;
        let multiple = self.architecture.multiple();
        within("the batch size", shape.batch, 1, 1, MAX_BATCH)?;
        let (step, most) = self.architecture.depth_multiple().map_or((1, 1), |multiple| (multiple, MAX_SIDE));
        within("the number of slices in a patch", shape.depth, step, step, most)?;
        within("the image height", shape.height, multiple, 2 * multiple, MAX_SIDE)?;
        within("the image width", shape.width, multiple, 2 * multiple, MAX_SIDE)?;
        within("the number of input channels", self.channels, 1, 1, MAX_WIDTH)?;
        within("the number of classes", self.classes, 1, 1, usize::from(IGNORED) - 1)
    }
}

fn within(name: &str, value: usize, step: usize, least: usize, most: usize) -> Result<()> {
    let kind = if step > 1 { format!("a multiple of {step} ") } else { String::new() };
    let valid = value.is_multiple_of(step) && (least..=most).contains(&value);
    ensure!(valid, "{name} is {value}, and must be {kind}from {least} to {most}");
    Ok(())
}
