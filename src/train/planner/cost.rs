//! How long a step takes on each kind of device, counted from the network's graph and never timed.

use anyhow::Result;

use crate::backend::{Device, Layout};
use crate::engine::Optimizer;
use crate::engine::ops::Op;
use crate::nets::{BatchShape, NetworkSpec};

/// A device that plans are made for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reference {
    /// Two cores with AVX2 or less.
    Cpu,
    /// Two cores with AVX-512.
    WideCpu,
    H100,
}

/// What the time of a training step follows from.
#[derive(Clone, Copy, Debug, Default)]
struct Work {
    ops: f64,
    /// Of the convolutions and both their gradients, and of Muon's products.
    flops: f64,
    /// In feature maps.
    values: f64,
    parameters: f64,
}

impl Reference {
    pub fn of(device: &Device) -> Self {
        #[cfg(target_arch = "x86_64")]
        let is_wide = pulp::x86::V4::is_available();
        #[cfg(not(target_arch = "x86_64"))]
        let is_wide = false;
        match (device.is_gpu(), is_wide) {
            (true, _) => Self::H100,
            (false, true) => Self::WideCpu,
            (false, false) => Self::Cpu,
        }
    }

    pub fn name(self) -> &'static str {
        if self == Self::H100 { "an H100" } else { "two cores" }
    }

    /// The time of a run that has no limit.
    pub fn default_seconds(self) -> f64 {
        if self == Self::H100 { 300.0 } else { 600.0 }
    }

    /// The seconds of a training step. The prices are least-squares fits to `d2hu bench` over networks of all sizes,
    /// on an AMD Zen 3 and an H100, and are within 16% of each. A Zen 5, which has AVX-512, is 2.2 times as fast.
    pub fn step_seconds(self, network: NetworkSpec, shape: BatchShape, optimizer: Optimizer) -> Result<f64> {
        const CPU: Work = Work { ops: 1.2e-5, flops: 3.8e-12, values: 7.2e-10, parameters: 1.6e-8 };
        const H100: Work = Work { ops: 4.3e-6, flops: 6.8e-16, values: 4.1e-12, parameters: 4.1e-11 };
        let (price, speed) = match self {
            Self::Cpu => (CPU, 1.0),
            Self::WideCpu => (CPU, 1.8),
            Self::H100 => (H100, 1.0),
        };
        let Work { ops, flops, values, parameters } = work(network, shape, optimizer)?;
        Ok((ops * price.ops + flops * price.flops + values * price.values + parameters * price.parameters) / speed)
    }
}

fn work(network: NetworkSpec, shape: BatchShape, optimizer: Optimizer) -> Result<Work> {
    let graph = network.trace(shape)?.graph;
    let shape = |id: crate::engine::TensorId| graph.tensors[id.0].1;
    let products = graph.nodes.iter().map(|node| match &node.op {
        Op::Conv(conv) => {
            let (kernel, map) = (shape(conv.kernel), shape(if conv.transposed { conv.x } else { conv.out }));
            (kernel.count() / kernel.n) as f64 * (map.n * map.area()) as f64
        }
        _ => 0.0,
    });
    let maps = graph.tensors.iter().filter(|(layout, _)| *layout == Layout::Blocked);
    Ok(Work {
        ops: graph.nodes.len() as f64,
        flops: 6.0 * products.sum::<f64>() + optimizer.flops(&graph) as f64,
        values: maps.map(|(_, map)| (map.n * map.blocks() * map.area() * crate::backend::LANES) as f64).sum(),
        parameters: graph.parameters.iter().map(|parameter| parameter.shape.count() as f64).sum(),
    })
}
