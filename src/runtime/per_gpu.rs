//! State that exists once for each GPU.

use std::sync::{Mutex, OnceLock, PoisonError};

use crate::error::{Error, Result};

pub(super) const MAX_GPUS: usize = 256;

/// One lazily made value per ordinal, for a `static`. Reading takes no lock.
pub(crate) struct PerGpu<T> {
    slots: [(OnceLock<Box<T>>, Mutex<()>); MAX_GPUS],
}

impl<T> PerGpu<T> {
    pub(crate) const fn new() -> Self {
        Self {
            slots: [const { (OnceLock::new(), Mutex::new(())) }; MAX_GPUS],
        }
    }

    pub(crate) fn get(&self, ordinal: usize) -> Option<&T> {
        self.slots.get(ordinal)?.0.get().map(|value| &**value)
    }

    /// Only one thread runs `make` at a time. If it fails, the next caller tries again.
    pub(crate) fn get_or_try_init(
        &self,
        ordinal: usize,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<&T> {
        if let Some(value) = self.get(ordinal) {
            return Ok(value);
        }
        let (value, making) = self
            .slots
            .get(ordinal)
            .ok_or_else(|| Error::InvalidDevice {
                input: format!("cuda:{ordinal}"),
                reason: format!("at most {MAX_GPUS} GPUs are supported"),
            })?;
        let _making = making.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = value.get() {
            return Ok(value);
        }
        let made = Box::new(make()?);
        Ok(value.get_or_init(|| made))
    }
}
