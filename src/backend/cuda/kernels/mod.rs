//! Turns calls into launches. Each file here fills the arguments of the file of the same name in `cuda/`, and
//! chooses its tiles and grids by rules that read only the shape and the kind of tensor cores.

mod activate;
mod conv;
mod conv_gradient;
mod conv_weights;
mod dense;
mod depthwise;
mod fused_operand;
mod gate;
mod loss;
mod muon;
mod norm;
mod operands;
mod optimizer;
mod per_sample;
mod pipeline;
mod plane_conv;
mod pool;
mod reduce;
mod resample;
mod sweep;
mod warp;
mod windows;

use super::args::common::THREADS;
use super::launcher::Launcher;
use crate::backend::{Call, Shape};

pub fn lower(call: &Call, launcher: &mut Launcher) {
    match call {
        Call::Warp(call) => warp::warp(call, launcher),
        Call::Unblock(call) => warp::unblock(call, launcher),
        Call::Conv(call) => conv::conv(call, launcher),
        Call::ConvGradient(call) => conv_gradient::gradient(call, launcher),
        Call::Depthwise(call) => depthwise::depthwise(call, launcher),
        Call::DepthwiseGradient(call) => depthwise::gradient(call, launcher),
        Call::ChannelSums(call) => norm::channel_sums(call, launcher),
        Call::Norm(call) => norm::norm(call, launcher),
        Call::NormGradient(call) => norm::norm_gradient(call, launcher),
        Call::BatchNorm(call) => norm::batch_norm(call, launcher),
        Call::BatchNormGradient(call) => norm::batch_norm_gradient(call, launcher),
        Call::Resample(call) => resample::resample(call, launcher),
        Call::ResampleGradient(call) => resample::gradient(call, launcher),
        Call::PoolDepth(call) => resample::pool_depth(call, launcher),
        Call::PoolDepthGradient(call) => resample::pool_depth_gradient(call, launcher),
        Call::Pool(call) => pool::pool(call, launcher),
        Call::Combine(call) => gate::combine(call, launcher),
        Call::Dot(call) => gate::dot(call, launcher),
        Call::GateGradient(call) => pool::gate_gradient(call, launcher),
        Call::Matmul(call) => dense::matmul(call, launcher),
        Call::ChannelMix(call) => dense::channel_mix(call, launcher),
        Call::Softmax(call) => dense::softmax(call.x, None, call.out, launcher),
        Call::SoftmaxGradient(call) => dense::softmax(call.y, Some(call.dy), call.out, launcher),
        Call::PlaneConv(call) => plane_conv::plane_conv(call, launcher),
        Call::PlaneConvGradient(call) => plane_conv::gradient(call, launcher),
        Call::ActivateSums(call) => activate::sums(call, launcher),
        Call::Activate(call) => activate::activate(call, launcher),
        Call::ActivateGradient(call) => activate::gradient(call, launcher),
        Call::LossSums(call) => loss::sums(call, launcher),
        Call::LossValue(call) => loss::value(call, launcher),
        Call::LossGradient(call) => loss::gradient(call, launcher),
        Call::AllReduce(call) => launcher.all_reduce(call),
        Call::FiniteCheck(call) => optimizer::finite_check(call, launcher),
        Call::Adam(call) => optimizer::adam(call, launcher),
        Call::Momentum(call) => muon::momentum(call, launcher),
        Call::Polynomial(call) => muon::polynomial(call, launcher),
        Call::MuonUpdate(call) => muon::update(call, launcher),
        Call::UpdateRunning(call) => optimizer::update_running(call, launcher),
    }
}

/// (pixels, channel block, sample), with `per_thread` pixels to a thread.
fn pixel_grid(shape: Shape, per_thread: usize) -> [usize; 3] {
    [shape.area().div_ceil(per_thread * THREADS), shape.blocks(), shape.n]
}

/// The square tiles that cover a plane.
fn tiles(shape: Shape, side: usize) -> usize {
    shape.h.div_ceil(side) * shape.w.div_ceil(side)
}

/// Multiprocessors of the card that work is cut for. The cut sets the order of sums, so it must not follow the card
/// at hand.
const TYPICAL_SMS: usize = 132;
