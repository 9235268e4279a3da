//! A build without CUDA, in which every world has one rank.

use candle_core::{CudaDevice, Device, Storage, Tensor};

use super::Config;
use super::collective::{Announcement, Collective};
use crate::error::{Result, Unavailable};

#[derive(Debug)]
pub(super) enum Rank {}

impl Rank {
    pub(super) fn of_process(_: &Config, _: &CudaDevice) -> Result<Self> {
        Err(Unavailable::NotCompiled.into())
    }

    pub(super) fn of_threads(_: &Config, _: &[CudaDevice]) -> Result<Vec<Self>> {
        Err(Unavailable::NotCompiled.into())
    }

    pub(super) fn place(&self) -> (usize, usize, Device) {
        match *self {}
    }

    pub(super) fn agree(&self, _: Announcement) -> Result<Vec<u64>> {
        match *self {}
    }

    pub(super) fn run(
        &self,
        _: Collective,
        _: &str,
        _: &Tensor,
        _: usize,
    ) -> Result<(Storage, u64)> {
        match *self {}
    }

    pub(super) fn wait(&self) -> Result<()> {
        match *self {}
    }
}
