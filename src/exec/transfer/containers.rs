//! The containers that transfers, prefetching and `no_grad` see through.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::{PReLU, VarMap};

use crate::fp8::Quantized;

thread_local!(static IN_VAR: Cell<bool> = const { Cell::new(false) });

/// Whether the tensor that is being visited is held as a `Var`, which must stay a variable.
pub(super) fn is_visiting_var() -> bool {
    IN_VAR.get()
}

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

/// It is replaced only by another variable.
impl HoldsTensors for Var {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        let mut tensor = self.as_tensor().clone();
        IN_VAR.set(true);
        visit(&mut tensor);
        IN_VAR.set(false);
        if tensor.is_variable()
            && let Ok(variable) = Self::from_tensor(&tensor)
        {
            *self = variable;
        }
    }
}

/// Its clones share its variables, and so see the change.
impl HoldsTensors for VarMap {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        let lock = || self.data().lock().unwrap_or_else(PoisonError::into_inner);
        // The visitor is the user's, and may want the lock.
        let mut by_name = BTreeMap::from_iter(lock().clone());
        by_name.visit_tensors(visit);
        lock().extend(by_name);
    }
}

impl HoldsTensors for PReLU {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        let mut weight = self.weight().clone();
        visit(&mut weight);
        *self = Self::new(weight, self.is_scalar());
    }
}

/// Implements [`HoldsTensors`] for a struct whose tensors are in these fields.
macro_rules! holds_tensors {
    ($type:ty { $($field:ident),* }) => {
        impl $crate::HoldsTensors for $type {
            fn visit_tensors(&mut self, _visit: &mut dyn FnMut(&mut candle_core::Tensor)) {
                $($crate::HoldsTensors::visit_tensors(&mut self.$field, _visit);)*
            }
        }
    };
}
pub(crate) use holds_tensors;

holds_tensors!(Quantized {
    codes,
    scale_inv,
    tensor_scale
});

/// Visits the one value that a matrix repeats, so that a transfer does not spell the matrix out.
pub(crate) fn visit_broadcast(matrix: &mut Tensor, visit: &mut dyn FnMut(&mut Tensor)) {
    let Ok(mut value) = matrix.get(0).and_then(|row| row.get(0)) else {
        return visit(matrix);
    };
    let before = value.id();
    visit(&mut value);
    if value.id() != before
        && let Ok(repeated) = value.broadcast_as(matrix.shape())
    {
        *matrix = repeated;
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
