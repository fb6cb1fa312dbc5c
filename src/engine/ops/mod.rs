//! The ops of a graph. Each file holds one: its data, the [`Tensor`](super::Tensor) methods that check shapes
//! and record it, and its forward and backward calls.

mod activate;
mod add;
mod batch;
mod channel_mix;
mod concat;
mod conv;
mod depthwise;
mod gate;
mod linear;
mod loss;
mod mean;
mod norm;
mod plane_conv;
mod pool;
mod pool_depth;
mod relayout;
mod resample;
mod reshape;
mod softmax;

pub use activate::Activate;
pub use add::Add;
pub(super) use add::sum_call;
pub use batch::Batch;
pub use channel_mix::ChannelMix;
pub use concat::Concat;
pub use conv::{Conv, ConvOptions};
pub use depthwise::Depthwise;
pub use gate::Gate;
pub use linear::Linear;
pub use loss::BceDice;
pub use mean::Mean;
pub use norm::{BATCH_NORM_EPSILON, BatchNorm, Norm};
pub use plane_conv::PlaneConv;
pub use pool::Pool;
pub use pool_depth::PoolDepth;
pub use relayout::Relayout;
pub use resample::Resample;
pub use reshape::Reshape;
pub use softmax::Softmax;

use super::autograd::Backward;
use super::lowering::Lowering;

/// How an op becomes kernel calls.
trait Operation {
    /// Emits the calls that compute the outputs.
    fn forward(&self, pass: &mut Lowering);

    /// Emits the calls that add to the inputs' gradients. Returns `None` where the loss does not depend on the op.
    fn backward(&self, pass: &mut Backward) -> Option<()>;
}

macro_rules! ops {
    ($($name:ident),+) => {
        /// Any op.
        #[derive(Clone, Debug)]
        #[allow(missing_docs, reason = "each op's type is documented")]
        pub enum Op {
            $($name($name),)+
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })+

        impl Op {
            pub(super) fn forward(&self, pass: &mut Lowering) {
                match self {
                    $(Self::$name(op) => op.forward(pass),)+
                }
            }

            pub(super) fn backward(&self, pass: &mut Backward) {
                match self {
                    $(Self::$name(op) => op.backward(pass),)+
                };
            }
        }
    };
}

ops!(
    Activate, Add, Batch, ChannelMix, Concat, Conv, Depthwise, Gate, Linear, BceDice, Mean, Norm, PlaneConv, Pool,
    PoolDepth, Relayout, Resample, Reshape, Softmax
);
