//! A model's state as it comes off the device, so that all other work on it can be left to another thread.

use super::flat::Flat;
use super::{Lent, Parameter, Recording};

/// What [`Model::snapshot`](super::Model::snapshot) fills. Filling one again takes no new memory, whose first touch
/// would cost more than the copy.
#[derive(Default)]
pub struct Snapshot {
    values: Vec<f32>,
    entries: Vec<Entry>,
    /// Where the next part goes.
    end: usize,
}

struct Entry {
    name: String,
    dims: Vec<usize>,
    start: usize,
    /// While the values are in memory's order: the parameter that says what that is.
    stored_as: Option<Parameter>,
}

impl Snapshot {
    /// Starts again, with room for `len` values.
    pub(super) fn reset(&mut self, len: usize) {
        if self.values.len() < len {
            self.values = bytemuck::zeroed_vec(len);
        }
        self.entries.clear();
        self.end = 0;
    }

    /// Returns the place for the values of `flat`.
    pub(super) fn add_flat(&mut self, flat: &Flat, graph: &Recording) -> &mut [f32] {
        self.entries.extend(flat.parameters(graph).into_iter().map(|parameter| Entry {
            name: flat.name(parameter),
            dims: parameter.dims.clone(),
            start: self.end + parameter.offset,
            stored_as: Some(parameter.clone()),
        }));
        self.next_part(flat.view.stored_len())
    }

    /// Returns the place for an array of one value.
    pub(super) fn add_scalar(&mut self, name: &str) -> &mut [f32] {
        self.entries.push(Entry { name: name.into(), dims: vec![1], start: self.end, stored_as: None });
        self.next_part(1)
    }

    fn next_part(&mut self, len: usize) -> &mut [f32] {
        self.end += len;
        &mut self.values[self.end - len..self.end]
    }

    /// The arrays as a checkpoint has them, in the order of their names.
    pub fn arrays(&mut self) -> Vec<Lent<'_>> {
        for entry in &mut self.entries {
            if let Some(parameter) = entry.stored_as.take() {
                parameter.put_in_checkpoint_order(&mut self.values[entry.start..][..parameter.shape.count()]);
            }
        }
        self.entries.sort_by(|a, b| a.name.cmp(&b.name));
        let values = |entry: &Entry| &self.values[entry.start..][..entry.dims.iter().product()];
        self.entries.iter().map(|entry| (&entry.name[..], &entry.dims[..], values(entry))).collect()
    }
}
