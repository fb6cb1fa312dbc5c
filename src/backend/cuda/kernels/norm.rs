use super::operands::{fused, normalization, pair};
use super::reduce::{in_parts, in_sample_parts};
use super::sweep;
use crate::backend::call::{BatchNorm, BatchNormGradient, ChannelSums, Norm, NormGradient};
use crate::backend::cuda::args::norm::{NormArgs, SampleSums};
use crate::backend::cuda::args::{input, output};
use crate::backend::cuda::launcher::Launcher;
use crate::backend::{Activation, Expansion, FusedOperand, Moments, Normalization, View};

const FORWARD: &str = "norm_forward";
const GRADIENT: &str = "norm_gradient";

/// What decides a kernel's variant and its [`NormArgs`].
#[derive(Clone, Copy)]
struct Operands {
    x: View,
    dy: Option<FusedOperand>,
    norm: Option<Normalization>,
    /// With their number for each channel.
    parts: ([Option<View>; 2], usize),
    sums: [Option<View>; 2],
    observed: Option<Moments>,
    out: Option<View>,
    means: SampleSums,
    activation: Activation,
}

impl Operands {
    fn new(x: View, dy: Option<FusedOperand>, norm: Option<Normalization>, activation: Activation) -> Self {
        let (parts, sums, observed, out, means) = Default::default();
        Self { x, dy, norm, parts, sums, observed, out, means, activation }
    }

    /// With sums that are already added up, if there are any.
    fn given(self, sums: Option<Moments>) -> Self {
        Self { parts: (pair(sums), sums.iter().len()), ..self }
    }

    fn launch(self, name: &str, grid: [usize; 3], launcher: &mut Launcher) {
        let args = NormArgs {
            x: input(self.x),
            dy: self.dy.map(fused).unwrap_or_default(),
            norm: normalization(self.norm),
            parts: self.parts.0.map(input).into(),
            sums: self.sums.map(output).into(),
            observed: pair(self.observed).map(output).into(),
            out: output(self.out),
            means: self.means,
            count: self.parts.1,
            activation: self.activation,
        };
        launcher.launch(name, grid, args);
    }

    fn expansion(self) -> Expansion {
        self.dy.map_or(Expansion::None, |dy| dy.expansion(self.x.shape))
    }

    /// The variant of the kernel `name` for this `dy`, and its grid.
    fn variant(self, name: &str) -> (String, [usize; 3]) {
        let is_fused = self.dy.is_some_and(|dy| dy != dy.map.into()) && name != FORWARD;
        let (suffix, per_sm) = match self.expansion() {
            Expansion::Broadcast => ("_of_broadcast", 2),
            Expansion::Unpooled => ("_of_unpooled", 2),
            Expansion::None if is_fused => ("_of_fused", 2),
            Expansion::None => ("", 3),
        };
        (format!("{name}{suffix}"), sweep::resident_grid(self.x.shape, per_sm))
    }

    fn apply(self, name: &str, launcher: &mut Launcher) {
        let (name, grid) = self.variant(name);
        self.launch(&name, grid, launcher);
    }

    /// The kernel that leaves parts of the sums, and its grid. Without `dy`, they are the moments.
    fn summing_kernel(self) -> (String, [usize; 3]) {
        self.variant(if self.dy.is_some() { "channel_sums" } else { "channel_moments" })
    }

    /// Launches the kernel `name`, which applies the sums that `summed` gives, and also writes them to `sums`.
    fn launch_with_sums(self, name: &str, summed: Self, sums: Moments, launcher: &mut Launcher) {
        let (shape, applying) = (self.x.shape, Self { sums: pair(Some(sums)), ..self });
        if BatchNorm::is_small(shape) && self.expansion() == Expansion::None {
            return applying.launch(&format!("small_{name}"), [shape.blocks(), 1, 1], launcher);
        }
        let (summing, grid) = summed.summing_kernel();
        let parts = [(); 2].map(|()| Some(launcher.scratch(shape.c * grid[1])));
        Self { sums: parts, ..summed }.launch(&summing, grid, launcher);
        Self { parts: (parts, grid[1]), ..applying }.apply(name, launcher);
    }
}

pub fn channel_sums(call: &ChannelSums, launcher: &mut Launcher) {
    let operands = Operands::new(call.x, (!call.takes_moments()).then(|| call.dy.into()), call.norm, call.activation);
    let (name, grid) = operands.summing_kernel();
    in_parts(launcher, pair(Some(call.sums)), grid[1], |launcher, sums| {
        Operands { sums, ..operands }.launch(&name, grid, launcher);
    });
}

/// Hands `launch` the forward kernels' operands, and then finishes the means.
fn forward(call: &Norm, launcher: &mut Launcher, launch: impl FnOnce(&mut Launcher, Operands)) {
    let (shape, with_addend) = (call.x.shape, FusedOperand { addend: call.addend, ..call.x.into() });
    in_sample_parts(launcher, call.means, sweep::strips(shape), shape.mean_factor(), |launcher, means| {
        let operands = Operands::new(call.x, Some(with_addend), call.norm, call.activation);
        launch(launcher, Operands { observed: call.observed, out: Some(call.out), means, ..operands });
    });
}

pub fn norm(call: &Norm, launcher: &mut Launcher) {
    forward(call, launcher, |launcher, operands| {
        operands.given(call.norm.map(|norm| norm.moments)).apply(FORWARD, launcher);
    });
}

pub fn batch_norm(call: &BatchNorm, launcher: &mut Launcher) {
    forward(&call.norm(), launcher, |launcher, operands| {
        operands.launch_with_sums(
            FORWARD,
            Operands::new(call.x, None, None, Activation::Identity),
            call.sums,
            launcher,
        );
    });
}

pub fn norm_gradient(call: &NormGradient, launcher: &mut Launcher) {
    let operands =
        Operands { out: Some(call.out), ..Operands::new(call.x, Some(call.dy.into()), call.norm, call.activation) };
    operands.given(call.sums).apply(GRADIENT, launcher);
}

pub fn batch_norm_gradient(call: &BatchNormGradient, launcher: &mut Launcher) {
    let summed = Operands::new(call.x, Some(call.dy), Some(call.norm), call.activation);
    Operands { out: Some(call.out), ..summed }.launch_with_sums(GRADIENT, summed, call.sums, launcher);
}
