use super::{Backward, Lowering, Operation};
use crate::backend::{Activation, LANES, Layout, Moments, Normalization, Shape, View, call};
use crate::engine::{Init, Scope, Tensor, TensorId};

/// PyTorch's default.
pub const BATCH_NORM_EPSILON: f64 = 1e-5;

/// The parameters of one batch norm.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    pub weight: TensorId,
    pub bias: TensorId,
    pub running_mean: TensorId,
    pub running_var: TensorId,
    pub epsilon: f64,
    /// The batch's sums and sums of squares.
    sums: [TensorId; 2],
}

impl BatchNorm {
    /// Declares a batch norm for `x`, to be used once.
    pub fn new(scope: &Scope, x: Tensor, epsilon: f64) -> Self {
        let channels = x.shape.c;
        Self {
            weight: scope.parameter("weight", &[channels], Init::Constant(1.0)).id,
            bias: scope.parameter("bias", &[channels], Init::Constant(0.0)).id,
            running_mean: scope.statistic("running_mean", channels, 0.0).id,
            running_var: scope.statistic("running_var", channels, 1.0).id,
            epsilon,
            sums: [(); 2].map(|()| x.dense(Shape::vector(channels)).id),
        }
    }

    /// In a training step, makes the buffers that a call must fill with the batch's sums.
    pub(super) fn create_sums(&self, pass: &mut Lowering) -> Option<Moments> {
        let [first, second] = pass.training.map(|_| self.sums.map(|id| pass.create(id)))?;
        Some(Moments { first, second })
    }

    /// Once a call has filled those `sums`, puts the whole batch's in their place.
    pub(super) fn complete_sums(&self, pass: &mut Lowering, sums: Moments) {
        let Moments { first, second } = pass.moments_over_ranks(sums);
        pass.bind(self.sums[0], first);
        pass.bind(self.sums[1], second);
    }

    /// The operand that normalizes `x`, which is the channels from `start` on.
    pub(super) fn operand(&self, pass: &Lowering, start: usize, x: View) -> Normalization {
        let part = |id| pass.value(id).part(start, Shape::vector(x.shape.c));
        let count = pass.training.map(|_| pass.graph.whole_batch.unwrap_or(x.shape.n) * x.shape.area());
        let [first, second] = if count.is_some() { self.sums } else { [self.running_mean, self.running_var] }.map(part);
        Normalization {
            weight: part(self.weight),
            bias: part(self.bias),
            moments: Moments { first, second },
            count,
            epsilon: self.epsilon,
        }
    }

    /// In a training step, where the statistics of `x` wait for the update of the running ones.
    pub(super) fn observed(&self, pass: &Lowering, start: usize, x: View) -> Option<Moments> {
        let observed = pass.training?.observed;
        let part = |id| observed.part(pass.value(id).offset + start, Shape::vector(x.shape.c));
        Some(Moments { first: part(self.running_mean), second: part(self.running_var) })
    }

    /// Buffers for the gradients of the bias and the weight.
    pub(super) fn fresh_gradients(&self, pass: &mut Backward) -> Moments {
        Moments { first: pass.fresh(self.bias), second: pass.fresh(self.weight) }
    }

    pub(super) fn accumulate(&self, pass: &mut Backward, gradients: Moments) {
        pass.accumulate(self.bias, gradients.first);
        pass.accumulate(self.weight, gradients.second);
    }
}

/// Batch norm, if any, then an activation, over a feature map.
///
/// The result may be cut into equal runs of channels. Each is then a call of its own, which can write into a
/// concatenation or take an addend, so the cut costs no pass over memory.
#[derive(Clone, Debug)]
pub struct Norm {
    pub x: TensorId,
    pub norm: Option<BatchNorm>,
    pub activation: Activation,
    pub parts: Vec<TensorId>,
}

impl Tensor<'_> {
    /// Batch norm with the parameters of `scope`, then `activation`.
    pub fn batch_norm(self, scope: &Scope, activation: Activation) -> Self {
        let [out] = self.normalized(Some(BatchNorm::new(scope, self, BATCH_NORM_EPSILON)), activation);
        out
    }

    /// Applies `activation` to a feature map or a dense tensor.
    pub fn activated(self, activation: Activation) -> Self {
        if self.is_map() { self.normalized::<1>(None, activation)[0] } else { self.activate(None, activation, None) }
    }

    /// `activation(norm(self))`, cut into `PARTS` along the channels.
    pub fn normalized<const PARTS: usize>(self, norm: Option<BatchNorm>, activation: Activation) -> [Self; PARTS] {
        let fits = PARTS == 1 || self.shape.c.is_multiple_of(PARTS * LANES);
        self.graph
            .require(fits, || format!("{} channels cannot be cut into {PARTS} multiples of {LANES}", self.shape.c));
        let parts = [(); PARTS].map(|()| self.similar(Shape { c: self.shape.c / PARTS, ..self.shape }));
        self.graph.record(Norm {
            x: self.expect(Layout::Blocked),
            norm,
            activation,
            parts: parts.map(|part| part.id).into(),
        });
        parts
    }
}

impl Norm {
    /// Each part, its first channel, and its slice of `whole`.
    fn slices(&self, whole: View) -> impl Iterator<Item = (TensorId, usize, View)> {
        let width = whole.shape.c / self.parts.len();
        self.parts
            .iter()
            .zip((0..).step_by(width))
            .map(move |(&part, start)| (part, start, whole.channels(start..start + width)))
    }
}

impl Operation for Norm {
    fn forward(&self, pass: &mut Lowering) {
        let whole = pass.value(self.x);
        if let Some(sums) = self.norm.and_then(|norm| norm.create_sums(pass)) {
            pass.emit(call::ChannelSums::moments(whole, sums));
            self.norm.inspect(|norm| norm.complete_sums(pass, sums));
        }
        for (part, start, x) in self.slices(whole) {
            let (norm, observed) =
                (self.norm.map(|n| n.operand(pass, start, x)), self.norm.and_then(|n| n.observed(pass, start, x)));
            let out = pass.create(part);
            pass.emit(call::Norm { x, norm, addend: None, out, observed, means: None, activation: self.activation });
        }
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        self.parts.iter().find_map(|&part| pass.gradient(part))?;
        let (dx, gradients, activation) =
            (pass.fresh(self.x), self.norm.map(|norm| norm.fresh_gradients(pass)), self.activation);
        for ((part, start, x), (_, _, out)) in self.slices(pass.value(self.x)).zip(self.slices(dx)) {
            let (dy, norm) = (pass.gradient_or_zeros(part), self.norm.map(|norm| norm.operand(pass, start, x)));
            // A ReLU's result has the slopes of its input, which then need not be stored.
            let x = if norm.is_none() && activation == Activation::Relu { pass.value(part) } else { x };
            let cut = |view: View| view.part(start, Shape::vector(x.shape.c));
            let sums = gradients.map(|all| Moments { first: cut(all.first), second: cut(all.second) });
            if let Some(sums) = sums {
                pass.emit(call::ChannelSums { x, dy, norm, sums, activation });
            }
            let sums = sums.map(|own| pass.moments_over_ranks(own));
            pass.emit(call::NormGradient { x, dy, norm, sums, out, activation });
        }
        pass.accumulate(self.x, dx);
        self.norm?.accumulate(pass, gradients?);
        Some(())
    }
}
