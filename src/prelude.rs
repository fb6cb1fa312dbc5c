//! What most programs need: `use d2hu::prelude::*;`.

pub use crate::backend::{Activation, DeviceChoice, Geometry, Resampling};
pub use crate::engine::{Init, Scope, Tensor};
pub use crate::nets::layers::{conv, conv_bn, mlp, pointwise, up};
pub use crate::nets::{Network, register};
pub use crate::predict::TrainedModel;
pub use crate::train::{Event, ModelName, Observer, Options, Outcome, Row, State, Training};
pub use crate::{CancellationToken, Cancelled};
