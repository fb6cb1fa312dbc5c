//! The calls' compound operands, as the kernels take them. One that is absent has null pointers.

use crate::backend::cuda::args::common::{Gating, Map, Moments};
use crate::backend::cuda::args::norm::Normalization;
use crate::backend::cuda::args::prologue::{Planes, Prologue};
use crate::backend::cuda::args::sweep::FusedOperand;
use crate::backend::cuda::args::{Pointer, input, output};
use crate::backend::{self, LANES, Shape, View};

/// The two views of some moments.
pub fn pair(moments: Option<backend::Moments>) -> [Option<View>; 2] {
    [moments.map(|moments| moments.first), moments.map(|moments| moments.second)]
}

impl From<Pointer> for Map {
    fn from(data: Pointer) -> Self {
        let Some(View { stride, shape: Shape { n, c, h, w, .. }, .. }) = data.view else { return Self::default() };
        Self { data, stride: stride / LANES, n, c, h, w }
    }
}

impl From<[Pointer; 2]> for Moments {
    fn from([first, second]: [Pointer; 2]) -> Self {
        Self { first, second }
    }
}

impl From<backend::Planes<Pointer>> for Planes {
    fn from(backend::Planes { channels, rows, columns, pixels }: backend::Planes<Pointer>) -> Self {
        Self { channels, rows, columns, pixels }
    }
}

pub fn gating(gating: Option<backend::Gating>) -> Gating {
    gating.map_or_else(Gating::default, |gating| Gating { out: output(gating.out), factor: gating.factor })
}

pub fn normalization(norm: Option<backend::Normalization>) -> Normalization {
    norm.map_or_else(Normalization::default, |norm| Normalization {
        weight: input(norm.weight),
        bias: input(norm.bias),
        moments: pair(Some(norm.moments)).map(input).into(),
        count: norm.count.unwrap_or(0) as f64,
        epsilon: norm.epsilon,
    })
}

pub fn prologue(x: backend::Prologue) -> Prologue {
    Prologue {
        map: input(x.map),
        scale: input(x.scale),
        mean_gradient: input(x.mean_gradient),
        gate: x.gate.unwrap_or_default().map(input).into(),
        gated: x.gate.is_some().into(),
    }
}

pub fn fused(x: backend::FusedOperand) -> FusedOperand {
    FusedOperand {
        map: input(x.map),
        addend: input(x.addend),
        scale: input(x.scale),
        mean_gradient: input(x.mean_gradient),
        indices: input(x.indices),
    }
}
