use super::{Backward, Lowering, Operation};
use crate::backend::{LANES, Layout, Shape, View, call};
use crate::engine::{Tensor, TensorId};

/// Feature maps joined along their channels. The planner has each part written straight into its slice.
#[derive(Clone, Debug)]
pub struct Concat {
    pub parts: Vec<TensorId>,
    pub out: TensorId,
}

impl Tensor<'_> {
    /// Joins feature maps along their channels. All but the last have a multiple of 8.
    pub fn concat(parts: &[Self]) -> Self {
        let shape = Shape { c: parts.iter().map(|part| part.shape.c).sum(), ..parts[0].shape };
        let (graph, shapes) =
            (parts[0].graph, || Vec::from_iter(parts.iter().map(|part| part.shape.to_string())).join(" and "));
        let is_aligned = parts.iter().rev().skip(1).all(|part| part.shape.c.is_multiple_of(LANES));
        graph.require(parts.iter().all(|part| Shape { c: shape.c, ..part.shape } == shape), || {
            format!("{} differ in size, so they cannot be joined", shapes())
        });
        graph.require(is_aligned, || {
            format!("to join {}, all but the last need a multiple of {LANES} channels", shapes())
        });
        let out = parts[0].similar(shape);
        out.graph
            .record(Concat { parts: parts.iter().map(|part| part.expect(Layout::Blocked)).collect(), out: out.id });
        out
    }
}

impl Concat {
    fn slices(&self, pass: &Lowering, whole: View) -> Vec<(TensorId, View)> {
        let mut end = 0;
        let slice = |&part: &TensorId| {
            let start = end;
            end += pass.shape(part).c;
            (part, whole.channels(start..end))
        };
        self.parts.iter().map(slice).collect()
    }
}

impl Operation for Concat {
    fn forward(&self, pass: &mut Lowering) {
        let whole = pass.create(self.out);
        for (part, out) in self.slices(pass, whole) {
            pass.emit(call::Combine::sum(vec![pass.value(part).into()], out));
        }
    }

    fn backward(&self, pass: &mut Backward) -> Option<()> {
        for (part, slice) in self.slices(pass, pass.gradient(self.out)?) {
            pass.accumulate(part, slice);
        }
        Some(())
    }
}
