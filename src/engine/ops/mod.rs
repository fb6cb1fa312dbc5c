//! The ops of a graph. Each file holds one: its data, the [`Tensor`](super::Tensor) methods that check shapes
//! and record it, and its forward and backward calls.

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
    ($($file:ident: $($name:ident),+;)+) => {
        $(mod $file; pub use $file::{$($name),+};)+

        /// Any op.
        #[derive(Clone, Debug)]
        #[allow(missing_docs, reason = "each op's type is documented")]
        pub enum Op {
            $($($name($name),)+)+
        }

        $($(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })+)+

        impl Op {
            pub(super) fn forward(&self, pass: &mut Lowering) {
                match self {
                    $($(Self::$name(op) => op.forward(pass),)+)+
                }
            }

            pub(super) fn backward(&self, pass: &mut Backward) {
                match self {
                    $($(Self::$name(op) => op.backward(pass),)+)+
                };
            }
        }
    };
}

ops! {
    activate: Activate;
    add: Add;
    batch: Batch;
    concat: Concat;
    conv: Conv;
    depthwise: Depthwise;
    gate: Gate;
    linear: Linear;
    loss: BceDice;
    mean: Mean;
    norm: Norm;
    plane_conv: PlaneConv;
    pool: Pool;
    relayout: Relayout;
    remix: Remix;
    resample: Resample;
    reshape: Reshape;
    softmax: Softmax;
}

pub(super) use add::sum_call;
pub use conv::ConvOptions;
pub use norm::{BATCH_NORM_EPSILON, BatchNorm};
