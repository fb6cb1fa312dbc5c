//! The kernels' arguments, constants and tiles, which `build/bindings.rs` generates from `cuda/`, and their packing.

use super::gpu::TensorMapSpec;
use super::launcher::Packer;
use crate::backend::{Activation, Resampling, View};

/// The host's side of a C type.
pub trait Field {
    /// Its alignment on the device.
    const ALIGN: usize;

    /// Appends its bytes.
    fn pack(&self, packer: &mut Packer);
}

macro_rules! kernel_struct {
    ($name:ident { $($field:ident: $type:ty,)+ }) => {
        #[derive(Clone, Copy, Default)]
        pub struct $name {
            $(pub $field: $type,)+
        }

        impl Field for $name {
            // Alignments are powers of two.
            const ALIGN: usize = 1 << (0 $(| <$type>::ALIGN)+).ilog2();

            fn pack(&self, packer: &mut Packer) {
                $(packer.field(&self.$field);)+
            }
        }
    };
}

macro_rules! kernel_enum {
    ($name:ident { $($variant:ident = $number:literal,)+ }) => {
        scalar!($name => i32: |value| match value { $($name::$variant => $number,)+ });
    };
}

macro_rules! scalar {
    ($host:ty => $device:ty: $convert:expr) => {
        impl Field for $host {
            const ALIGN: usize = size_of::<$device>();

            fn pack(&self, packer: &mut Packer) {
                let convert: fn(Self) -> $device = $convert;
                packer.bytes(&convert(*self).to_le_bytes());
            }
        }
    };
}

scalar!(usize => i32: |value| value.try_into().expect("the limits on a network keep this within 32 bits"));
scalar!(f64 => f32: |value| value as f32);
scalar!(u64 => u64: |value| value);
scalar!(i16 => i16: |value| value);
scalar!(i8 => i8: |value| value);

impl<T: Field, const N: usize> Field for [T; N] {
    const ALIGN: usize = T::ALIGN;

    fn pack(&self, packer: &mut Packer) {
        self.iter().for_each(|element| packer.field(element));
    }
}

/// An address, with what the kernel does there. The graph's edges come from these. It is null without a view.
#[derive(Clone, Copy, Default)]
pub struct Pointer {
    pub view: Option<View>,
    pub writes: bool,
    /// Whether a stage's block touches only its own sample.
    pub by_sample: bool,
}

/// A pointer or a `Map` that the kernel only reads.
pub fn input<T: From<Pointer>>(view: impl Into<Option<View>>) -> T {
    Pointer { view: view.into(), ..Pointer::default() }.into()
}

/// One that it writes, and may read.
pub fn output<T: From<Pointer>>(view: impl Into<Option<View>>) -> T {
    Pointer { writes: true, ..input(view) }.into()
}

impl Field for Pointer {
    const ALIGN: usize = 8;

    fn pack(&self, packer: &mut Packer) {
        packer.pointer(*self);
    }
}

/// A TMA descriptor. Its spec gets the view's address once that is known.
#[derive(Clone, Copy, Default)]
pub struct TensorMap(pub Option<(View, TensorMapSpec)>);

impl Field for TensorMap {
    const ALIGN: usize = 64;

    fn pack(&self, packer: &mut Packer) {
        let encoded = self.0.and_then(|(view, spec)| packer.encode(view, spec));
        packer.bytes(&encoded.unwrap_or([0; 128]));
    }
}

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
