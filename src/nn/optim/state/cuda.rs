//! An optimiser on a GPU.

use std::sync::Arc;

use candle_core::{CudaDevice, Tensor};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{DeviceRepr, result};
use parking_lot::Mutex;

use super::settings::Settings;
use super::{Counts, Engine, MAX_SKIPPED, Rule, Tally, Work};
use crate::dispatch::gpu::{Entry, Table, address};
use crate::error::{During, Result};
use crate::runtime::{self, Grid, Module, Preparation, Scratch, module, outside_capture};

static MODULE: Module = module!("optimiser");

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Settings {}

/// The words of a [`Tally`], and those of a `Clock` in `optimiser.cu`, whose first is the step count.
const TALLY_WORDS: usize = 3;
const CLOCK_WORDS: usize = 2;
const _: () = assert!(size_of::<Tally>() == TALLY_WORDS * size_of::<u64>());

/// A graph that has captured a step shares this.
#[derive(Debug)]
pub(super) struct CudaEngine(Arc<State>);

#[derive(Debug)]
struct State {
    device: CudaDevice,
    /// All that may change between replays: the [`Settings`], the [`Tally`], and each slot's clock.
    memory: Scratch,
    slots: usize,
    /// The settings that are wanted, and those that the memory holds.
    settings: Mutex<(Rule, Option<Settings>)>,
}

impl CudaEngine {
    pub(super) fn new(device: &CudaDevice, slots: usize, rule: &Rule) -> Result<Self> {
        let bytes = size_of::<Settings>() + (TALLY_WORDS + slots * CLOCK_WORDS) * size_of::<u64>();
        Ok(Self(Arc::new(State {
            device: device.clone(),
            memory: Scratch::zeroed(device, bytes)?,
            slots,
            settings: Mutex::new((rule.clone(), None)),
        })))
    }
}

impl State {
    fn tally(&self) -> CUdeviceptr {
        self.memory.address() + size_of::<Settings>() as u64
    }

    fn clock(&self, slot: usize) -> CUdeviceptr {
        self.tally() + ((TALLY_WORDS + slot * CLOCK_WORDS) * size_of::<u64>()) as u64
    }

    /// Runs `copy` once the stream has nothing left to do.
    fn when_idle<R>(&self, op: &'static str, copy: impl FnOnce() -> Result<R>) -> Result<R> {
        let (_pass, stream) = (
            outside_capture(op, runtime::ordinal(&self.device))?,
            self.device.cuda_stream(),
        );
        stream.synchronize().during("cuStreamSynchronize")?;
        let result = copy()?;
        stream.synchronize().during("cuStreamSynchronize")?;
        Ok(result)
    }
}

impl Preparation for State {
    /// A kernel writes the settings in stream order, without making the host wait.
    fn prepare(&self) -> Result<()> {
        runtime::aborted::refuse("an optimiser's step")?;
        let (wanted, written) = &mut *self.settings.lock();
        wanted.check()?;
        let settings = Settings::new(wanted);
        if *written != Some(settings) {
            let kernel = MODULE.kernel(&self.device, "optimiser_configure")?;
            kernel
                .arg(&self.memory.address())
                .arg(&settings)
                .launch(Grid::new(1, 1))?;
            *written = Some(settings);
        }
        Ok(())
    }
}

impl Engine for CudaEngine {
    fn prepare(&mut self) -> Result<()> {
        runtime::report_fault(runtime::ordinal(&self.0.device))?;
        runtime::before_each_replay(self.0.clone())
    }

    fn count(&mut self, norm: &Tensor) -> Result<()> {
        MODULE
            .kernel(&self.0.device, "optimiser_count")?
            .arg(&self.0.tally())
            .arg(&address(norm)?)
            .arg(&MAX_SKIPPED)
            .arg(&runtime::fault_address(&self.0.device)?)
            .launch(Grid::new(1, 1))
    }

    fn update(&mut self, work: &[Work], norm: &Tensor) -> Result<()> {
        let State { device, memory, .. } = &*self.0;
        let entry = |(index, slot, gradient): &Work| {
            let addresses = [
                address(&slot.parameter)?,
                address(gradient)?,
                address(&slot.state)?,
                self.0.clock(*index),
            ];
            Ok(Entry::new(gradient, addresses))
        };
        let (entries, norm) = (
            work.iter().map(entry).collect::<Result<Vec<_>>>()?,
            address(norm)?,
        );
        let handles = work
            .iter()
            .filter_map(|(.., gradient)| gradient.device().as_cuda_device().ok());
        runtime::ordered(device, handles, || {
            let [advance, update] = [
                MODULE.kernel(device, "optimiser_advance")?,
                MODULE.kernel(device, "optimiser_update")?,
            ];
            for (table, blocks) in Table::all(&entries, 1) {
                for (kernel, grid) in [
                    (&advance, Grid::new(1, Table::CAPACITY as u32)),
                    (&update, Table::grid(blocks)),
                ] {
                    kernel
                        .arg(&table)
                        .arg(&memory.address())
                        .arg(&norm)
                        .launch(grid)?;
                }
            }
            Ok(())
        })
    }

    fn configure(&mut self, rule: &Rule) {
        self.0.settings.lock().0 = rule.clone();
    }

    fn counts(&self) -> Result<Counts> {
        let mut words = vec![0u64; TALLY_WORDS + self.0.slots * CLOCK_WORDS];
        self.0.when_idle("reading an optimiser's steps", || {
            // SAFETY: these words end the memory, and synchronising bound the context.
            unsafe { result::memcpy_dtoh_sync(&mut words, self.0.tally()) }.during("cuMemcpyDtoH")
        })?;
        Ok(Counts {
            tally: Tally {
                taken: words[0],
                skipped: words[1],
                skipped_in_a_row: words[2],
            },
            steps: words[TALLY_WORDS..]
                .iter()
                .step_by(CLOCK_WORDS)
                .copied()
                .collect(),
        })
    }

    fn set_counts(&mut self, Counts { tally, steps }: Counts) -> Result<()> {
        assert_eq!(steps.len(), self.0.slots);
        let clocks = steps.into_iter().flat_map(|steps| [steps, 0]);
        let words = Vec::from_iter(
            [tally.taken, tally.skipped, tally.skipped_in_a_row]
                .into_iter()
                .chain(clocks),
        );
        self.0.when_idle("restoring an optimiser", || {
            let stream = self.0.device.cuda_stream().cu_stream();
            // SAFETY: these words end the memory, and they outlive the wait for the copy.
            unsafe { result::memcpy_htod_async(self.0.tally(), &words, stream) }
                .during("cuMemcpyHtoDAsync")
        })
    }

    fn is_in_graph(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
