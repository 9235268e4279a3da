//! The containers that transfers, prefetching and `no_grad` see through.

use std::collections::{BTreeMap, HashMap, VecDeque};

use candle_core::Tensor;
use candle_core::backprop::GradStore;

/// A tensor, or a value that contains some. Implementing this gives a type
/// [`SupportsDeviceTransfer`](crate::SupportsDeviceTransfer) and [`Prefetch`](crate::Prefetch), and
/// lets [`no_grad`](crate::no_grad) return it.
///
/// ```
/// use candle_accelerator::{HoldsTensors, candle_core::Tensor};
///
/// struct Batch {
///     images: Tensor,
///     masks: Option<Tensor>,
///     names: Vec<String>,
/// }
///
/// impl HoldsTensors for Batch {
///     fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
///         visit(&mut self.images);
///         self.masks.visit_tensors(visit);
///     }
/// }
/// ```
pub trait HoldsTensors {
    /// Calls `visit` on each tensor, in the same order every time.
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor));
}

impl HoldsTensors for Tensor {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        visit(self);
    }
}

impl<T: HoldsTensors + ?Sized> HoldsTensors for Box<T> {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        (**self).visit_tensors(visit);
    }
}

impl HoldsTensors for GradStore {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        for id in Vec::from_iter(self.get_ids().copied()) {
            if let Some(mut gradient) = self.get_id(id).cloned() {
                visit(&mut gradient);
                self.insert_id(id, gradient);
            }
        }
    }
}

macro_rules! holds_none {
    ($($type:ty),+) => {$(
        impl HoldsTensors for $type {
            fn visit_tensors(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}
        }
    )+};
}

holds_none!((), bool, char, String, f32, f64, half::f16, half::bf16);
holds_none!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

macro_rules! collection {
    ($type:ty, $items:ident $(, $($generics:tt)+)?) => {
        impl<T: HoldsTensors, $($($generics)+)?> HoldsTensors for $type {
            fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
                self.$items().for_each(|item| item.visit_tensors(visit));
            }
        }
    };
}

collection!([T], iter_mut);
collection!([T; N], iter_mut, const N: usize);
collection!(Vec<T>, iter_mut);
collection!(VecDeque<T>, iter_mut);
collection!(Option<T>, iter_mut);
collection!(BTreeMap<K, T>, values_mut, K);
collection!(HashMap<K, T, S>, values_mut, K, S);

macro_rules! tuple {
    ($($type:ident $index:tt),+) => {
        impl<$($type: HoldsTensors),+> HoldsTensors for ($($type,)+) {
            fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
                $(self.$index.visit_tensors(visit);)+
            }
        }
    };
}

tuple!(A 0);
tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
