//! What a model stores: named weights and running statistics, their first values, and their order in files.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use xxhash_rust::xxh3::xxh3_64;

use super::TensorId;
use crate::backend::Shape;

/// Stems and heads have fewer, and gain nothing from an orthogonal update.
const LEAST_MATRIX_CHANNELS: usize = 8;

/// Values in row-major order, as a checkpoint holds them.
#[derive(Clone, Debug, PartialEq)]
pub struct Array<T = f32> {
    /// The axes, as PyTorch has them.
    pub shape: Vec<usize>,
    /// One for each position in `shape`.
    pub values: Vec<T>,
}

/// Arrays by name.
pub type Arrays<T = f32> = BTreeMap<String, Array<T>>;

/// An array's name, shape and values, wherever they lie.
pub type Lent<'a> = (&'a str, &'a [usize], &'a [f32]);

/// A parameter's first values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    /// All the same.
    Constant(f32),
    /// Uniform within ±1/√fan-in, which is PyTorch's default for convolutions and linear layers.
    FanIn(usize),
}

/// A named tensor that outlives a step.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// The name in a checkpoint.
    pub name: String,
    /// The axes in a checkpoint.
    pub dims: Vec<usize>,
    /// The axes in memory.
    pub shape: Shape,
    /// Whether memory has the last two axes of `shape` the other way round from a checkpoint. Convolution kernels
    /// do, which puts their input channels side by side.
    pub swapped: bool,
    /// Whether the optimizer updates it. Running statistics are not trained.
    pub trained: bool,
    /// The first values.
    pub init: Init,
    /// The tensor that stands for it in the graph.
    pub tensor: TensorId,
    /// Its place among all trained parameters, or among all statistics.
    pub(super) offset: usize,
}

impl Parameter {
    /// The rows and columns of each matrix, if this is a convolution kernel with enough channels for Muon.
    pub(super) fn matrix(&self) -> Option<[usize; 2]> {
        (self.swapped && self.shape.c.min(self.shape.w) >= LEAST_MATRIX_CHANNELS)
            .then_some([self.shape.c, self.shape.area()])
    }

    /// Fills `values` from the one at `start` on. A parameter's name chooses its random stream, which has one word
    /// for each value. So they can be filled in any order, and the rest of the network does not change them.
    pub(super) fn initialize(&self, seed: u64, start: usize, values: &mut [f32]) {
        match self.init {
            Init::Constant(value) => values.fill(value),
            Init::FanIn(fan_in) => {
                let (mut random, bound) = (ChaCha8Rng::seed_from_u64(seed), (fan_in as f32).sqrt().recip());
                random.set_stream(xxh3_64(self.name.as_bytes()));
                random.set_word_pos(start as u128);
                values.fill_with(|| bound * (2.0 * random.random::<f32>() - 1.0));
            }
        }
    }

    /// Values in memory's order, put in a checkpoint's.
    pub fn to_checkpoint_order<T: Copy>(&self, values: &[T]) -> Vec<T> {
        let mut out = values.to_vec();
        self.swap(values, self.shape.w, &mut out);
        out
    }

    /// [`Parameter::to_checkpoint_order`] in place.
    pub(super) fn put_in_checkpoint_order(&self, values: &mut [f32]) {
        let mut matrix = Vec::new();
        for out in values.chunks_mut(self.shape.area()).filter(|_| self.swapped && self.shape.h > 1) {
            out.clone_into(&mut matrix);
            self.swap(&matrix, self.shape.w, out);
        }
    }

    /// Writes values in a checkpoint's order to `out`, in memory's.
    pub(super) fn copy_from_checkpoint<T: Copy>(&self, values: &[T], out: &mut [T]) {
        out.copy_from_slice(values);
        self.swap(values, self.shape.h, out);
    }

    /// Transposes each matrix of `values`, whose rows have `columns` values.
    fn swap<T: Copy>(&self, values: &[T], columns: usize, out: &mut [T]) {
        if !self.swapped {
            return;
        }
        let area = self.shape.area();
        for (matrix, out) in values.chunks(area).zip(out.chunks_mut(area)) {
            for (column, out) in out.chunks_mut(area / columns).enumerate() {
                out.iter_mut().zip(matrix[column..].iter().step_by(columns)).for_each(|(out, value)| *out = *value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Graph;

    #[test]
    fn first_values_do_not_depend_on_how_they_are_cut() {
        let graph = Graph::default();
        graph.root().kernel(1, [8, 8], 3);
        let kernel = graph.finish().unwrap().parameters.remove(0);
        let (mut whole, mut pieces) = ([0.0; 576], [0.0; 576]);
        kernel.initialize(7, 0, &mut whole);
        pieces.chunks_mut(37).enumerate().for_each(|(index, piece)| kernel.initialize(7, 37 * index, piece));
        assert!(whole == pieces && whole[0] != whole[37]);
    }
}
