//! The checks that ops share.

use candle_core::{DType, Shape, Tensor};

use crate::error::{Error, Location, Result};

/// The number of elements of a new tensor, if neither its bytes nor its strides overflow.
pub(crate) fn checked_len(shape: &Shape, dtype: DType) -> Result<usize> {
    shape
        .dims()
        .iter()
        .try_fold(dtype.size_in_bytes().max(1), |bytes, &dim| {
            bytes.checked_mul(dim.max(1))
        })
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .map(|_| shape.elem_count())
        .ok_or_else(|| Error::TooLarge {
            dims: shape.dims().to_vec(),
            dtype,
        })
}

/// Refuses inputs that are not all on one CPU or GPU.
pub(crate) fn ensure_same_location<'a>(
    op: &'static str,
    tensors: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    let mut locations = tensors.into_iter().map(|tensor| tensor.device().location());
    let first = locations.next();
    match first.zip(locations.find(|&other| Some(other) != first)) {
        Some((a, b)) => Err(Error::argument(
            op,
            format!(
                "its inputs must share a device, but are on {} and {}",
                Location(a),
                Location(b)
            ),
        )),
        None => Ok(()),
    }
}

/// Refuses inputs that differ in dtype.
pub(crate) fn ensure_same_dtype<'a>(
    op: &'static str,
    tensors: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    let mut dtypes = tensors.into_iter().map(Tensor::dtype);
    let first = dtypes.next();
    match first.zip(dtypes.find(|&other| Some(other) != first)) {
        Some((a, b)) => Err(Error::argument(
            op,
            format!("its inputs must share a dtype, but are {a:?} and {b:?}"),
        )),
        None => Ok(()),
    }
}
