//! Copies within the host.

use candle_core::{Device, Storage};

use crate::dispatch::{Element, View, cpu_storage};
use crate::error::Result;

pub(super) fn copy<T: Element>(_target: &Device, source: View) -> Result<Storage> {
    to_host::<T>(source)
}

pub(super) fn to_host<T: Element>(source: View) -> Result<Storage> {
    Ok(cpu_storage(source.values::<T>()?.into_owned()))
}
