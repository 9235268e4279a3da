//! The runtime of a build without CUDA: no GPU can be opened, so none is ever in use.

use candle_core::Device;

use super::MemoryStats;
use crate::error::{Result, Unavailable};

pub(crate) fn open(_ordinal: usize) -> Result<&'static Device> {
    Err(Unavailable::NotCompiled.into())
}

pub(crate) fn registered(_ordinal: usize) -> Option<&'static Device> {
    None
}

pub(crate) fn seed_candle(_ordinal: Option<usize>, _seed: u64) {}

pub(crate) enum Gpu {}

impl Gpu {
    pub(crate) fn in_use(_ordinal: usize) -> Result<Option<Self>> {
        Err(Unavailable::NotCompiled.into())
    }

    pub(crate) fn opened(_ordinal: usize) -> Result<Self> {
        Err(Unavailable::NotCompiled.into())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn trim(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn stats(&self) -> Result<MemoryStats> {
        match *self {}
    }

    pub(crate) fn reset_peaks(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn set_limit(&self, _bytes: usize) -> Result<()> {
        match *self {}
    }
}

pub(crate) fn must_repeat(_fact: impl std::hash::Hash) {}
