//! Typed values into and out of a backend's memory.

use std::any::TypeId;
use std::borrow::Cow;

use anyhow::Result;
use half::bf16;
use num_traits::AsPrimitive;
use rayon::prelude::*;

use super::{Backend, Layout, Placement, Precision, View};

/// A number that can be stored in a tensor, or fetched from one, whatever the backend's precision.
pub trait Number: bytemuck::Pod + AsPrimitive<f64> + Send + Sync {
    /// The nearest value.
    fn from_f64(value: f64) -> Self;
}

impl<T: bytemuck::Pod + AsPrimitive<f64> + Send + Sync> Number for T
where
    f64: AsPrimitive<T>,
{
    fn from_f64(value: f64) -> Self {
        value.as_()
    }
}

/// A read that has its place among a backend's work. The call waits for it, and fills as many bytes as were asked for.
pub type Reading = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

/// A [`Reading`] that `read` does at once.
pub(super) fn read_at_once(len: usize, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Reading> {
    let mut held = vec![0; len];
    read(&mut held)?;
    Ok(Box::new(move |bytes| {
        copy_in_parallel(&held, bytes);
        Ok(())
    }))
}

/// One core copies at a fraction of the speed of a GPU's bus, and at far less into memory that is still untouched.
pub(crate) fn copy_in_parallel(from: &[u8], to: &mut [u8]) {
    const PART: usize = 1 << 20;
    assert_eq!(from.len(), to.len());
    if from.len() <= PART {
        return to.copy_from_slice(from);
    }
    to.par_chunks_mut(PART).zip(from.par_chunks(PART)).for_each(|(to, from)| to.copy_from_slice(from));
}

/// A result that a device may still be working on. Later work on the device does not change it.
#[must_use]
pub struct Pending<T>(Box<dyn FnOnce() -> Result<T> + Send>);

impl<T> Pending<T> {
    /// The result of `wait`.
    pub fn new(wait: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Box::new(wait))
    }

    /// Waits for this result, and for nothing that was started after it.
    pub fn wait(self) -> Result<T> {
        self.0()
    }
}

/// Evaluates `$body` with `$stored` as the Rust type of a view's elements.
macro_rules! with_stored_type {
    ($precision:expr, $view:expr, $stored:ident => $body:expr) => {
        with_stored_type!(($view.layout, $precision.bytes($view.layout)), $stored, $body,
            (Layout::Label, _) => u8, (Layout::Index, _) => u32, (_, 2) => bf16, (_, 4) => f32, _ => f64)
    };
    ($kind:expr, $stored:ident, $body:expr, $($pattern:pat => $type:ty),+) => {
        match $kind {
            $($pattern => { type $stored = $type; $body })+
        }
    };
}

/// Borrows `values` where they already have the wanted type.
fn convert<From: Number, To: Number>(values: &[From]) -> Cow<'_, [To]> {
    if TypeId::of::<From>() == TypeId::of::<To>() {
        return bytemuck::cast_slice(values).into();
    }
    values.iter().map(|value| To::from_f64(value.as_())).collect()
}

impl dyn Backend + '_ {
    /// Fills a view with `values`, in their stored order.
    pub fn store<T: Number>(&mut self, placement: &Placement, view: View, values: &[T]) -> Result<()> {
        assert_eq!(values.len(), view.stored_len(), "values for a tensor of {:?}", view.shape);
        with_stored_type!(placement.precision, view, Stored => {
            let values = convert::<T, Stored>(values);
            let mut rest: &[u8] = bytemuck::cast_slice(&values);
            placement.ranges(view).try_for_each(|range| {
                self.write(range.start, rest.split_off(..range.len()).expect("the lengths were compared"))
            })
        })
    }

    /// A view's values, in their stored order.
    pub fn fetch<T: Number>(&mut self, placement: &Placement, view: View) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(view.stored_len());
        self.fetch_into(placement, view, &mut values)?;
        Ok(values)
    }

    /// [`fetch`](Self::fetch) into the caller's memory.
    pub fn fetch_into<T: Number>(&mut self, placement: &Placement, view: View, values: &mut [T]) -> Result<()> {
        fill(placement.precision, view, values, |mut rest| {
            placement.ranges(view).try_for_each(|range| self.read(range.start, next_part(&mut rest, range.len())))
        })
    }

    /// [`fetch`](Self::fetch) without the wait.
    pub fn start_fetch<T: Number>(&mut self, placement: &Placement, view: View) -> Result<Pending<Vec<T>>> {
        let readings = placement.ranges(view).map(|range| self.start_read(range.start, range.len()));
        let (readings, stored) = (readings.collect::<Result<Vec<_>>>()?, placement.precision);
        let lengths: Vec<_> = placement.ranges(view).map(|range| range.len()).collect();
        Ok(Pending::new(move || {
            let mut values = bytemuck::zeroed_vec(view.stored_len());
            fill(stored, view, &mut values, |mut rest| {
                readings.into_iter().zip(lengths).try_for_each(|(reading, len)| reading(next_part(&mut rest, len)))
            })?;
            Ok(values)
        }))
    }
}

/// Has `read` fill the bytes of a view, in place where `values` have the stored type.
fn fill<T: Number>(
    precision: Precision,
    view: View,
    values: &mut [T],
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    assert_eq!(values.len(), view.stored_len(), "room for a tensor of {:?}", view.shape);
    with_stored_type!(precision, view, Stored => {
        if TypeId::of::<Stored>() == TypeId::of::<T>() {
            return read(bytemuck::cast_slice_mut(values));
        }
        let mut stored = bytemuck::zeroed_vec::<Stored>(values.len());
        read(bytemuck::cast_slice_mut(&mut stored))?;
        values.copy_from_slice(&convert(&stored));
        Ok(())
    })
}

fn next_part<'a>(rest: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    rest.split_off_mut(..len).expect("the ranges cover the view")
}
