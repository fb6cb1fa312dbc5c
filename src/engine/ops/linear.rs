use super::{Backward, Lowering, Operation};
use crate::backend::call::Matmul;
use crate::backend::{Activation, Layout, Matrix, Shape};
use crate::engine::{Tensor, TensorId};

/// `activation(x) · weight + bias`, along the last axis of a dense tensor. The weight is a matrix whose columns are
/// its last axis, and is transposed first if `transposed`, as in PyTorch's linear layers.
#[derive(Clone, Debug)]
pub struct Linear {
    pub x: TensorId,
    pub activation: Activation,
    pub weight: TensorId,
    pub transposed: bool,
    pub bias: Option<TensorId>,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// `activation(self) · weightᵀ + bias`. Taking the activation here saves the layer before it a kernel.
    pub fn linear(self, activation: Activation, weight: Self, bias: Option<Self>) -> Self {
        self.product(activation, weight, true, bias)
    }

    /// `self · matrix`.
    pub fn matmul(self, matrix: Self) -> Self {
        self.product(Activation::Identity, matrix, false, None)
    }

    fn product(self, activation: Activation, weight: Self, transposed: bool, bias: Option<Self>) -> Self {
        let (rows, columns) = (weight.shape.rows(), weight.shape.w);
        let (inputs, outputs) = if transposed { (columns, rows) } else { (rows, columns) };
        self.graph.require(self.shape.w == inputs, || format!("a matrix of {inputs} inputs is given {}", self.shape));
        let (bias, out) =
            (bias.map(|bias| bias.expect_values(outputs)), self.dense(Shape { w: outputs, ..self.shape }));
        let [x, weight] = [self, weight].map(|tensor| tensor.expect(Layout::Contiguous));
        self.graph.record(Linear { x, activation, weight, transposed, bias, out: out.id });
        out
    }
}

impl Linear {
    fn factors(&self, pass: &Lowering) -> [Matrix; 2] {
        let x = Matrix { activation: self.activation, ..pass.value(self.x).into() };
        [x, Matrix { transposed: self.transposed, ..pass.value(self.weight).into() }]
    }
}

impl Operation for Linear {
    fn forward(&self, pass: &mut Lowering) {
        let ([a, b], out) = (self.factors(pass), pass.create(self.out));
        pass.emit(Matmul { bias: pass.optional(self.bias), ..Matmul::plain(a, b, out) });
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        let (dy, [x, weight]) = (Matrix::from(pass.gradient(self.out)?), self.factors(pass));
        let slope_at = Some(x).filter(|x| x.activation != Activation::Identity);
        pass.contribute(self.x, |out| Matmul { slope_at, ..Matmul::plain(dy, weight.t(), out) });
        // Only the transposed form has a bias, and there the rows of `a` are the outputs.
        let ((a, b), row_sums) =
            (if self.transposed { (dy.t(), x) } else { (x.t(), dy) }, self.bias.map(|bias| pass.fresh(bias)));
        pass.contribute(self.weight, |out| Matmul { row_sums, ..Matmul::plain(a, b, out) });
        pass.accumulate(self.bias?, row_sums?);
        Some(())
    }
}
