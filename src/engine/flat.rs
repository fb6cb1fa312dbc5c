//! Between a flat buffer that holds a value for each weight, and arrays by name.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

use super::{Array, Arrays, Parameter, Recording};
use crate::backend::{Number, View};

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

    /// The buffer's values, from arrays that have passed [`Flat::check`].
    pub fn join<T: Number>(&self, graph: &Recording, arrays: &Arrays<T>) -> Vec<T> {
        self.build(graph, |parameter, values| {
            parameter.copy_from_checkpoint(&arrays[&self.name(parameter)].values, values)
        })
    }

    /// The buffer's values, with each parameter's part filled by `fill`.
    pub fn build<T: Number>(&self, graph: &Recording, fill: impl Fn(&Parameter, &mut [T]) + Sync) -> Vec<T> {
        let (mut values, mut parameters) = (bytemuck::zeroed_vec(self.view.stored_len()), self.parameters(graph));
        parameters.sort_by_key(|parameter| std::cmp::Reverse(parameter.offset));
        let mut rest = &mut values[..];
        let parts: Vec<_> = parameters.into_iter().filter_map(|p| Some((p, rest.split_off_mut(p.offset..)?))).collect();
        parts.into_par_iter().for_each(|(parameter, part)| fill(parameter, &mut part[..parameter.shape.count()]));
        values
    }
}
