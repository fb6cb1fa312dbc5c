//! Between a flat buffer that holds a value for each weight, and arrays by name.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

use super::{Array, Arrays, Parameter, Recording};
use crate::backend::{Number, Shape, View};

/// A buffer is filled about this many values at a time, in memory that is used again. Touching fresh memory for all of
/// it would take longer than making the values.
const ROUND: usize = 1 << 22;
/// One core's share of that, unless a kernel's matrix is larger.
const PIECE: usize = 1 << 15;

/// A buffer that is laid out as the trained parameters or as the statistics, as far as it goes.
pub(super) struct Flat {
    pub view: View,
    pub trained: bool,
    /// What its arrays' names have before those of their parameters.
    pub prefix: &'static str,
}

impl Flat {
    pub fn trained(view: View, prefix: &'static str) -> Self {
        Self { view, trained: true, prefix }
    }

    pub fn parameters<'a>(&self, graph: &'a Recording) -> Vec<&'a Parameter> {
        graph.parameters.iter().filter(|p| p.trained == self.trained && p.offset < self.view.stored_len()).collect()
    }

    pub fn name(&self, parameter: &Parameter) -> String {
        format!("{}{}", self.prefix, parameter.name)
    }

    pub fn split<T: Number>(&self, graph: &Recording, values: &[T]) -> Arrays<T> {
        let array = |p: &Parameter| Array {
            shape: p.dims.clone(),
            values: p.to_checkpoint_order(&values[p.offset..][..p.shape.count()]),
        };
        self.parameters(graph).into_par_iter().map(|parameter| (self.name(parameter), array(parameter))).collect()
    }

    /// Names the first array that is missing or does not fit.
    pub fn check<T>(&self, graph: &Recording, arrays: &Arrays<T>) -> Result<()> {
        for parameter @ Parameter { dims, shape, .. } in self.parameters(graph) {
            let name = self.name(parameter);
            let Some(array) = arrays.get(&name) else { bail!("{name} is missing") };
            let fits = array.shape == *dims && array.values.len() == shape.count();
            ensure!(fits, "{name} has the shape {:?}, where this network has {dims:?}", array.shape);
        }
        Ok(())
    }

    /// Fills the buffer from arrays that have passed [`Flat::check`].
    pub fn join<T: Number>(
        &self,
        graph: &Recording,
        arrays: &Arrays<T>,
        store: impl FnMut(View, &[T]) -> Result<()>,
    ) -> Result<()> {
        let fill = |parameter: &Parameter, start: usize, values: &mut [T]| {
            parameter.copy_from_checkpoint(&arrays[&self.name(parameter)].values[start..][..values.len()], values);
        };
        self.build(graph, fill, store)
    }

    /// Has `store` fill the buffer, part by part. `fill` makes some values of a parameter, from the given one on.
    pub fn build<T: Number>(
        &self,
        graph: &Recording,
        fill: impl Fn(&Parameter, usize, &mut [T]) + Sync,
        mut store: impl FnMut(View, &[T]) -> Result<()>,
    ) -> Result<()> {
        let mut memory = Vec::new();
        for round in self.pieces(graph).chunk_by(|a, b| a.span.start / ROUND == b.span.start / ROUND) {
            let span = round[0].span.start..round[round.len() - 1].span.end;
            memory.resize(memory.len().max(span.len()), T::zeroed());
            let mut rest = &mut memory[..];
            let parts: Vec<_> = round.iter().filter_map(|piece| rest.split_off_mut(..piece.span.len())).collect();
            round.par_iter().zip(parts).for_each(|(Piece { parameter, span }, part)| {
                let start = span.start - parameter.offset;
                let (values, padding) = part.split_at_mut(span.len().min(parameter.shape.count() - start));
                fill(parameter, start, values);
                padding.fill(T::zeroed());
            });
            store(self.view.part(span.start, Shape::vector(span.len())), &memory[..span.len()])?;
        }
        Ok(())
    }

    /// The whole buffer, in order.
    fn pieces<'a>(&self, graph: &'a Recording) -> Vec<Piece<'a>> {
        let mut starts = Vec::new();
        for parameter in self.parameters(graph) {
            let len = if parameter.swapped { PIECE.next_multiple_of(parameter.shape.area()) } else { PIECE };
            starts.extend((0..parameter.shape.count()).step_by(len).map(|start| (parameter, parameter.offset + start)));
        }
        starts.sort_by_key(|&(_, start)| start);
        let ends = starts.iter().skip(1).map(|&(_, start)| start).chain([self.view.stored_len()]);
        starts.iter().zip(ends).map(|(&(parameter, start), end)| Piece { parameter, span: start..end }).collect()
    }
}

/// Part of one parameter, with whole matrices if it is a kernel. The last also has the padding that follows.
struct Piece<'a> {
    parameter: &'a Parameter,
    span: Range<usize>,
}
