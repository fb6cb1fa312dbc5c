//! The sizes of network that the planner chooses among, and how each is laid over a dataset.

use crate::data::{DataOptions, Fit, MAX_DOWNSAMPLE, Size, Survey};
use crate::nets::{Architecture, D2huNet, DoubleUnetPlus, EfficientNet};
use crate::train::ModelOptions;

/// A size of network and sample. `docs/accuracy.md` has what these were chosen by.
#[derive(Clone, Copy)]
pub struct Tier {
    /// With fewer steps, the tier before does better.
    pub least_steps: usize,
    /// Of the network's first level, in its own pixels.
    side: usize,
    most_stride: usize,
    /// D2HU-Net's, at the first level and at most.
    widths: [usize; 2],
    experts: usize,
    /// DoubleU-NetPlus's.
    backbone: usize,
    pub batch: usize,
}

const fn tier(
    least_steps: usize,
    side: usize,
    most_stride: usize,
    widths: [usize; 2],
    backbone: usize,
    batch: usize,
) -> Tier {
    Tier { least_steps, side, most_stride, widths, experts: 2, backbone, batch }
}

/// From the cheapest on.
pub const TIERS: [Tier; 8] = [
    tier(0, 24, 4, [16, 32], 0, 8),
    tier(1_000, 32, 4, [16, 32], 0, 8),
    tier(2_500, 48, 4, [16, 32], 0, 8),
    tier(5_000, 48, 4, [16, 64], 0, 8),
    tier(8_000, 64, 4, [16, 64], 0, 8),
    tier(12_000, 96, 2, [32, 128], 0, 16),
    tier(20_000, 128, 2, [32, 256], 3, 16),
    Tier { experts: 8, ..tier(60_000, 256, 1, [32, 512], 7, 16) },
];

/// A patch is this many times as wide as the thinnest class is thick. Organs are known by their surroundings, and
/// vessels and nuclei by their looks.
const CONTEXT_OF_VOLUMES: f64 = 28.0;
const CONTEXT_OF_PICTURES: f64 = 12.0;
/// And at least this many times as wide as the thickest.
const CONTEXT_OF_THICKEST: f64 = 4.0;
/// Resampling by less than this would blur a scan, and save little.
const LEAST_DOWNSAMPLE: f64 = 1.25;
/// The bottleneck's shorter side has at least this many pixels.
const LEAST_BOTTLENECK: usize = 3;

/// What is given, and what a tier may choose.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub survey: &'a Survey,
    pub reading: &'a DataOptions,
    /// The network that the flags describe, with the paper's shape where they are silent.
    pub base: Architecture,
    /// Those flags, unless all of `base` is to stay.
    pub given: Option<&'a ModelOptions>,
}

impl Tier {
    /// The network, and the reading of the data with its fit, size and resolution filled in. The text is the reason for
    /// that fit.
    pub fn lay_out(&self, choice: Choice) -> (Architecture, DataOptions, String) {
        let Choice { survey, reading, base, given } = choice;
        let (fit, reason) = survey.fit(reading, reading.size.unwrap_or(Size::square(self.side)));
        let slice = [survey.size.width, survey.size.height].map(|side| side as f64);
        let view = slice.map(|side| if fit == Fit::Resize { side } else { side.min(context(survey)) });
        let typical = |[width, height]: [f64; 2]| (width * height).sqrt();
        let given_size = reading.size.map(|size| [size.width, size.height].map(|side| side as f64));

        // The first level is coarser than the scan by as much as lets it see the whole view. The stem does that as far
        // as it can, since it keeps the texture, and resampling does the rest.
        let scaled_view = typical(view) / reading.downsample.filter(|_| fit == Fit::Patches).unwrap_or(1.0);
        let coarseness = given_size.map_or(scaled_view, typical) / self.side as f64;
        let planned = (1 << ((coarseness * LEAST_DOWNSAMPLE).max(1.0) as usize).ilog2()).min(self.most_stride);
        let stride = given.map_or(base.stride(), |given| given.stride.unwrap_or(planned));
        let side = (self.side * stride) as f64;
        let shrink = typical(view) / given_size.map_or(side, typical);
        let downsample = match fit {
            Fit::Resize => shrink.max(1.0),
            Fit::Patches if shrink < LEAST_DOWNSAMPLE => reading.downsample.unwrap_or(1.0),
            Fit::Patches => reading.downsample.unwrap_or(((4.0 * shrink).round() / 4.0).min(MAX_DOWNSAMPLE)),
        };
        let whole = slice.map(|side| side / downsample);
        // A slice that is little larger than a patch is taken whole, which spares prediction its sliding window.
        let is_whole = fit == Fit::Resize || typical(whole) <= LEAST_DOWNSAMPLE * side;
        let sides = given_size.unwrap_or(if is_whole { whole } else { whole.map(|own| own.min(side)) });

        let shortest = sides[0].min(sides[1]) as usize / stride;
        let architecture = given.map_or(base, |given| self.network(base, given, stride, shortest));
        let multiple = architecture.multiple() as f64;
        let round = |side: f64| {
            if fit == Fit::Patches && is_whole { (side / multiple).ceil() } else { (side / multiple).round() }
        };
        let [width, height] = sides.map(|side| (round(side).max(2.0) * multiple) as usize);
        let (size, downsample) =
            (reading.size.or(Some(Size { width, height })), (fit == Fit::Patches).then_some(downsample));
        (architecture, DataOptions { fit: Some(fit), size, downsample, ..reading.clone() }, reason)
    }

    /// `shortest` is the shorter side of its first level.
    fn network(&self, base: Architecture, given: &ModelOptions, stride: usize, shortest: usize) -> Architecture {
        match base {
            Architecture::D2hu(net) => {
                let width = given.width.unwrap_or(self.widths[0]);
                let halvings = (shortest / LEAST_BOTTLENECK).max(1).ilog2() as usize;
                let levels = given.levels.unwrap_or((halvings + 1).clamp(3, D2huNet::PAPER.levels));
                let (max_width, experts) = (self.widths[1].max(width), given.experts.unwrap_or(self.experts));
                Architecture::D2hu(D2huNet { width, max_width, levels, stride, experts, ..net })
            }
            Architecture::DoubleUnetPlus(net) => {
                let variant = given.backbone.map_or(self.backbone, |backbone| backbone as usize);
                Architecture::DoubleUnetPlus(DoubleUnetPlus {
                    backbone: EfficientNet { variant, ..net.backbone },
                    stride,
                })
            }
        }
    }
}

/// The side of what a patch should show, in pixels of the scans.
fn context(survey: &Survey) -> f64 {
    let (Some(&thickest), all) = (survey.thicknesses.last(), &survey.thicknesses) else { return f64::INFINITY };
    // Of many classes, the few thinnest do not decide for all.
    let thin = all[(all.len() - 1) / 4].pixels;
    let times = if survey.volumes { CONTEXT_OF_VOLUMES } else { CONTEXT_OF_PICTURES };
    f64::max(times * thin, CONTEXT_OF_THICKEST * thickest.pixels)
}
