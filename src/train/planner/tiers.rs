//! The sizes of network that the planner chooses among, and how each is laid over a dataset.

use crate::data::{DataOptions, Fit, MAX_DOWNSAMPLE, Size, Survey};
use crate::nets::{Architecture, D2huNet, DoubleUnetPlus, EfficientNet, Volume};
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

/// The same for 3D networks, whose first level is about a cube of that side.
pub const VOLUME_TIERS: [Tier; 6] = [
    tier(0, 16, 2, [16, 32], 0, 2),
    tier(1_000, 24, 2, [16, 32], 0, 2),
    tier(3_000, 24, 2, [16, 64], 0, 2),
    tier(5_000, 32, 2, [16, 64], 0, 2),
    tier(8_000, 48, 2, [32, 128], 0, 2),
    tier(15_000, 64, 2, [32, 256], 0, 2),
];

/// What a patch needs, in thicknesses of the thinnest class.
struct Needs {
    /// The side of what it shows.
    view: f64,
    /// The most that a pixel of the first level covers.
    pixel: f64,
    /// And a pixel of the resampled scan, whose loss no stem makes up for.
    resampled: f64,
}

/// Organs are known by their surroundings, and vessels and nuclei by their looks.
const OF_VOLUMES: Needs = Needs { view: 28.0, pixel: 2.0 / 3.0, resampled: 1.0 / 4.0 };
const OF_PICTURES: Needs = Needs { view: 12.0, pixel: 1.0 / 3.0, resampled: 1.0 / 8.0 };
/// A patch should show this many times the thickness of the thickest class, and must show half of that.
const VIEW_OF_THICKEST: f64 = 4.0;
/// Resampling by less than this would blur a scan, and save little.
const LEAST_DOWNSAMPLE: f64 = 1.25;
/// Sides that differ by no more than this factor count as equal.
const LITTLE_MORE: f64 = 1.25;
/// A network that is given cannot shrink with the time, so its first level has at least this side.
const LEAST_SIDE_OF_GIVEN: usize = 48;
/// A 3D patch has at least this many slices, however thick they are.
const LEAST_DEPTH: f64 = 8.0;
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
    pub is_3d: bool,
}

impl Tier {
    /// The network, and the reading of the data with its fit, size and resolution filled in. The text is the reason for
    /// that fit.
    pub fn lay_out(&self, choice: Choice) -> (Architecture, DataOptions, String) {
        let Choice { survey, reading, base, given, is_3d } = choice;
        let (fit, reason) = survey.fit(reading, reading.size.unwrap_or(Size::square(self.side)));
        let slice = [survey.size.width, survey.size.height].map(|side| side as f64);
        let given_size = reading.size.map(|size| [size.width, size.height].map(|side| side as f64));
        let given_downsample = reading.downsample.filter(|_| fit == Fit::Patches);
        let coarseness =
            |side: f64| if fit == Fit::Resize { typical(slice) / side } else { coarseness(survey, slice, side) };

        // The first level is coarser than the scan by as much as lets it see enough. The stem does that as far as it can,
        // since it keeps the texture, and resampling does the rest.
        let least = match given {
            Some(given) => given.levels.map_or(0, |levels| 1 << levels),
            None => (2 * base.multiple() / base.stride()).max(LEAST_SIDE_OF_GIVEN),
        };
        let level = self.side.max(least) as f64;
        let wanted = given_size.map_or(coarseness(level) / given_downsample.unwrap_or(1.0), |own| typical(own) / level);
        let planned = (wanted.max(1.0).log2().round().exp2() as usize).min(self.most_stride);
        let stride = given.map_or(base.stride(), |given| given.stride.unwrap_or(planned));
        let side = given_size.map_or(level * stride as f64, typical);
        let shrink = coarseness(side / stride as f64) / stride as f64;
        let shrink = if fit == Fit::Resize { shrink } else { shrink.min(thin(survey) * needs(survey).resampled) };
        let is_resampled =
            shrink >= LEAST_DOWNSAMPLE && (given_size.is_some() || stride < planned || stride == self.most_stride);
        let downsample = given_downsample.unwrap_or(match fit {
            Fit::Resize => shrink.max(1.0),
            Fit::Patches if is_resampled => ((4.0 * shrink).round() / 4.0).min(MAX_DOWNSAMPLE),
            Fit::Patches => 1.0,
        });
        let whole = slice.map(|side| side / downsample);
        // A slice that is little larger than a patch is taken whole, which spares prediction its sliding window.
        let is_whole = fit == Fit::Resize || typical(whole) <= LITTLE_MORE * side;
        let sides = given_size.unwrap_or(if is_whole { whole } else { whole.map(|own| own.min(side)) });

        let shortest = (typical(sides).min(LITTLE_MORE * sides[0].min(sides[1])) / stride as f64).round() as usize;
        let architecture = given.map_or(base, |given| self.network(base, given, stride, shortest));
        let multiple = architecture.multiple() as f64;
        let round = |side: f64| {
            if fit == Fit::Patches && is_whole { (side / multiple).ceil() } else { (side / multiple).round() }
        };
        let [width, height] = sides.map(|side| (round(side).max(2.0) * multiple) as usize);
        let (size, downsample) =
            (reading.size.or(Some(Size { width, height })), (fit == Fit::Patches).then_some(downsample));
        let reading = DataOptions { fit: Some(fit), size, downsample, ..reading.clone() };
        let (architecture, depth) =
            if is_3d { across_slices(architecture, survey, &reading, side) } else { (architecture, None) };
        (architecture, DataOptions { depth, ..reading }, reason)
    }

    /// `shortest` is about the shorter side of its first level.
    fn network(&self, base: Architecture, given: &ModelOptions, stride: usize, shortest: usize) -> Architecture {
        match base {
            Architecture::Custom { .. } => base,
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

/// Gives a network its third dimension, with patches about as deep as they are wide. `side` is that width in pixels.
fn across_slices(
    mut architecture: Architecture,
    survey: &Survey,
    reading: &DataOptions,
    side: f64,
) -> (Architecture, Option<usize>) {
    let downsample = reading.downsample.unwrap_or(1.0);
    let fewer = survey.depth_downsample(downsample);
    let (whole, anisotropy) = (survey.depth as f64 / fewer, survey.anisotropy() * fewer / downsample);
    let is_whole = whole <= LITTLE_MORE * side / anisotropy;
    let slices = reading
        .depth
        .map_or(if is_whole { whole } else { (side / anisotropy).max(LEAST_DEPTH.min(whole)) }, |own| own as f64);
    let all = architecture.multiple().ilog2() as usize;
    if let Architecture::D2hu(net) = &mut architecture {
        net.volume.get_or_insert(Volume::new(all, slices.round() as usize, anisotropy));
    }
    let multiple = architecture.depth_multiple().unwrap_or(1) as f64;
    let count =
        if is_whole || reading.depth.is_some() { (slices / multiple).ceil() } else { (slices / multiple).round() };
    (architecture, Some(((count.max(1.0) * multiple) as usize).max(2)))
}

fn typical([width, height]: [f64; 2]) -> f64 {
    (width * height).sqrt()
}

fn needs(survey: &Survey) -> Needs {
    if survey.volumes { OF_VOLUMES } else { OF_PICTURES }
}

/// The thickness of the thinnest class. Of many classes, the few thinnest do not decide for all.
fn thin(survey: &Survey) -> f64 {
    survey.thicknesses.get(survey.thicknesses.len().saturating_sub(1) / 4).map_or(f64::INFINITY, |own| own.pixels)
}

/// How many pixels of the scans each pixel of a patch's first level should span, where that has this `side`.
fn coarseness(survey: &Survey, slice: [f64; 2], side: f64) -> f64 {
    let thickest = VIEW_OF_THICKEST * survey.thicknesses.last().map_or(0.0, |own| own.pixels);
    let (thin, needs) = (thin(survey), needs(survey));
    let view = typical(slice.map(|own| own.min(f64::max(needs.view * thin, thickest))));
    (view / side).min(f64::max(needs.pixel * thin, thickest / 2.0 / side))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Thickness;

    fn survey(volumes: bool, [width, height]: [usize; 2], thicknesses: &[f64]) -> Survey {
        let thicknesses =
            thicknesses.iter().map(|&pixels| Thickness { pixels, share: pixels / width as f64 }).collect();
        Survey {
            classes: 1,
            volumes,
            spacing: None,
            size: Size { width, height },
            slice_spacing: None,
            depth: 40,
            cases: 10,
            slices: 400,
            thicknesses,
        }
    }

    /// The sizing, and the network's stride.
    fn lay_out(tier: &Tier, survey: &Survey, reading: &str) -> (String, usize) {
        let (reading, given) = (&toml::from_str(reading).unwrap(), Some(&ModelOptions::default()));
        let (network, reading, _) =
            tier.lay_out(Choice { survey, reading, base: Architecture::default(), given, is_3d: false });
        network.check().unwrap();
        (survey.sizing(&reading, network.multiple()).0.to_string(), network.stride())
    }

    #[test]
    fn thick_structures_are_seen_whole_and_thin_ones_keep_their_pixels() {
        for (survey, reading, expected, stride) in [
            (survey(false, [620, 530], &[110.0]), "", "resized to 192x192", 4),
            (survey(false, [1000, 960], &[8.0]), "", "patches of 96x96 at full resolution", 2),
            (survey(true, [38, 54], &[7.0, 8.0]), "", "patches of 40x56 at full resolution", 1),
            (survey(true, [576, 576], &[40.0]), "", "patches of 192x192 at 1/3 of the resolution", 4),
            (survey(true, [192, 192], &[25.0]), "size = 64", "patches of 64x64 at 1/3 of the resolution", 1),
        ] {
            assert_eq!(lay_out(&TIERS[2], &survey, reading), (expected.into(), stride), "{survey:?}");
        }
    }

    #[test]
    fn a_network_that_is_given_costs_thin_structures_no_resolution() {
        for survey in [survey(false, [1000, 960], &[8.0]), survey(true, [38, 54], &[7.0, 8.0])] {
            let choice = Choice {
                survey: &survey,
                reading: &DataOptions::default(),
                base: Architecture::default(),
                given: None,
                is_3d: false,
            };
            let (_, reading, _) = TIERS[0].lay_out(choice);
            assert_eq!((reading.size, reading.downsample), (Some(Size::square(64)), Some(1.0)));
        }
    }

    #[test]
    fn no_tier_resamples_vessels_or_fails_on_an_odd_dataset() {
        for tier in &TIERS {
            assert!(lay_out(tier, &survey(false, [1000, 960], &[8.0]), "").0.ends_with("full resolution"));
            for (size, thicknesses) in [([1, 1], &[][..]), ([8000, 3], &[1.0]), ([9000, 9000], &[1.0, 4000.0])] {
                [true, false]
                    .into_iter()
                    .for_each(|volumes| drop(lay_out(tier, &survey(volumes, size, thicknesses), "")));
            }
        }
    }
}
