//! What this crate's ops tell the capture that is in progress on their thread.
//!
//! A generator's position lives on the host. A captured kernel holds only its distance from the
//! graph's first draw, and the address of a slot. Each replay reserves the graph's whole need from
//! the generator and writes the start into that slot, so it draws what eager code would have.

use std::cell::RefCell;
use std::hash::Hash;
use std::ptr;
use std::sync::Arc;

use candle_core::CudaDevice;
use candle_core::backend::BackendDevice;
use cudarc::driver::DeviceRepr;
use cudarc::driver::sys::CUdeviceptr;

use super::outline::Outline;
use crate::error::{Error, Result};
use crate::runtime::{Draw, Position, Sequence};

pub(super) const MAX_GENERATORS: usize = 1024;

thread_local! {
    pub(super) static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

pub(super) struct Recording {
    pub device: CudaDevice,
    pub slots: CUdeviceptr,
    pub notes: Notes,
}

#[derive(Default)]
pub(super) struct Notes {
    /// Each slot's generator, and the blocks that one run takes from it.
    pub needs: Vec<(Arc<dyn Sequence>, u64)>,
    pub preparations: Vec<Arc<dyn Preparation>>,
    pub outline: Outline,
}

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Draw {}

/// What the host must do before a replay, such as bringing settings on the device up to date.
pub(crate) trait Preparation {
    fn prepare(&self) -> Result<()>;
}

/// If this thread is capturing, the graph keeps `preparation`. Otherwise it runs now.
pub(crate) fn before_each_replay(preparation: Arc<dyn Preparation>) -> Result<()> {
    RECORDING.with_borrow_mut(|recording| match recording {
        Some(recording) => {
            recording.notes.preparations.push(preparation);
            Ok(())
        }
        None => preparation.prepare(),
    })
}

/// If this thread is capturing, the step's other capture must have `fact` too. This is for what a
/// kernel takes inside a struct, where the comparison of the two graphs does not look.
pub(crate) fn must_repeat(fact: impl Hash) {
    RECORDING.with_borrow_mut(|recording| {
        if let Some(recording) = recording {
            recording.notes.outline.add(fact);
        }
    });
}

/// Takes `blocks` from `sequence` for a kernel on `device`: now, or at each replay if this thread
/// is capturing.
pub(crate) fn reserve<S: Sequence + 'static>(
    device: &CudaDevice,
    sequence: &Arc<S>,
    blocks: u64,
) -> Result<Draw> {
    RECORDING.with_borrow_mut(|recording| {
        let Some(Recording {
            device: captured,
            slots,
            notes: Notes { needs, outline, .. },
        }) = recording
        else {
            return Ok(sequence.reserve(blocks).into());
        };
        if !captured.same_device(device) {
            return Err(Error::Capturing {
                op: "a draw on another device",
            });
        }
        if sequence.is_from_capture() {
            let position = sequence.reserve(blocks);
            outline.add(position);
            return Ok(position.into());
        }
        let known = needs
            .iter()
            .position(|(other, _)| ptr::addr_eq(&**other, &**sequence));
        let index = known.unwrap_or(needs.len());
        if index == MAX_GENERATORS {
            let reason = format!("a graph may draw from at most {MAX_GENERATORS} generators");
            return Err(Error::unsupported("Graph::run", reason));
        }
        if known.is_none() {
            needs.push((sequence.clone(), 0));
        }
        let offset = needs[index].1;
        needs[index].1 = offset.wrapping_add(blocks);
        outline.add((Arc::as_ptr(sequence), blocks));
        Ok(Draw {
            position: Position { seed: 0, offset },
            replay: slot(*slots, index),
        })
    })
}

pub(super) fn slot(slots: CUdeviceptr, index: usize) -> CUdeviceptr {
    slots + (index * size_of::<Position>()) as u64
}
