//! The two steps of data-parallel training: the same start, and the same gradients.

use std::cmp::Reverse;
use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use super::collective::{Announcement, Collective, ensure_rank};
use super::communicator::contiguous;
use super::{Communicator, Reduction};
use crate::dispatch::sum_dtype;
use crate::error::{Error, Result};
use crate::nn::by_name;
use crate::nn::statistics::{self, Wanted};
use crate::ops::channel_norm::running;
use crate::ops::gradients::overwrite;
use crate::tensor::{converted, zeros_on};

const AVERAGE: &str = "average_gradients";
/// Each gradient starts at a multiple of this in its bucket, so kernels can read it in packets.
const ALIGNMENT: usize = 16;
/// candle's copies index with 32 bits.
const MAX_BUCKET_SIZE: usize = 1 << 30;

impl Communicator {
    /// Sets how many bytes of gradients share one NCCL call, up to 1 GiB. The default is 25 MiB.
    /// All ranks must agree.
    #[must_use]
    pub fn with_bucket_size(mut self, bytes: usize) -> Self {
        self.bucket_size = bytes.min(MAX_BUCKET_SIZE);
        self
    }

    /// Sets every variable to its value on rank `root`. Running statistics that were in no `VarMap` join `vars` first.
    ///
    /// # Errors
    /// [`Error::Distributed`] on every rank, with nothing changed, if the ranks differ in their
    /// variables' names, shapes or dtypes, or in their bucket size. Otherwise as
    /// [`broadcast`](Self::broadcast), and the error says so if some variables were set already.
    pub fn broadcast_vars(&self, vars: &VarMap, root: usize) -> Result<()> {
        const OP: &str = "broadcast_vars";
        self.jointly(OP, || {
            ensure_rank(OP, root, self.world_size())?;
            if self.world_size() == 1 {
                return Ok(());
            }
            statistics::adopt(vars, Wanted::All)?;
            let mut vars = by_name(vars);
            // If there is room for a copy of the largest, memory does not run out halfway.
            vars.sort_by_key(|(_, var)| Reverse(var.elem_count() * var.dtype().size_in_bytes()));
            let call = format!("{OP}({}, root {root})", self.outline(&vars));
            self.agree(Announcement::of(call))?;
            for (done, (_, var)) in vars.iter().enumerate() {
                let set = || {
                    let collective = Collective::Broadcast { root };
                    let values = self.run_for(Some(OP), collective, &var.as_detached_tensor())?;
                    Ok::<_, Error>(overwrite(var, &values)?)
                };
                // Keeping the old values until the end would take room for a second model.
                set().map_err(|cause| match done {
                    0 => cause,
                    _ => cause.context(format!(
                        "{OP} stopped after {done} of {} variables",
                        vars.len()
                    )),
                })?;
            }
            self.synchronize()
        })
    }

    /// Replaces each floating-point variable's gradient by its mean over the ranks.
    ///
    /// A gradient that only some ranks have counts as zero on the others. A variable for which no rank
    /// has one gets none, so optimisers leave it alone. Running statistics become their own mean.
    /// There is one NCCL call per bucket and one for the statistics, and the host waits for no GPU.
    ///
    /// # Errors
    /// If the ranks differ in their variables or their bucket size, the variables are not all on one
    /// handle, or a gradient differs from its variable in shape or dtype. Otherwise as
    /// [`all_reduce`](Self::all_reduce). The gradients are then as they were.
    pub fn average_gradients(&self, vars: &VarMap, grads: &mut GradStore) -> Result<()> {
        self.jointly(AVERAGE, || self.average(vars, grads, None))
    }

    /// As [`average_gradients`](Self::average_gradients), where each rank's loss is a mean over its own number of
    /// `rows`, or of tokens. The result is the gradient of the mean over them all.
    ///
    /// A rank without rows may skip its passes and give `GradStore::default()`: its gradients are ignored.
    ///
    /// # Errors
    /// As there.
    pub fn average_gradients_by_rows(
        &self,
        vars: &VarMap,
        grads: &mut GradStore,
        rows: usize,
    ) -> Result<()> {
        self.jointly(AVERAGE, || {
            if rows > 0 {
                return self.average(vars, grads, Some(rows));
            }
            let mut means = GradStore::default();
            self.average(vars, &mut means, Some(rows))?;
            *grads = means;
            Ok(())
        })
    }

    fn average(&self, vars: &VarMap, grads: &mut GradStore, rows: Option<usize>) -> Result<()> {
        if self.world_size() > 1 {
            statistics::adopt(vars, Wanted::Changed)?;
        }
        let (mut floats, ids) = (by_name(vars), statistics::ids());
        floats.retain(|(_, var)| var.dtype().is_float());
        let (running, mut vars): (Vec<_>, Vec<_>) = floats
            .into_iter()
            .partition(|(_, var)| ids.contains(&var.id()));
        ensure_packable(&vars, grads)?;
        if self.world_size() == 1 {
            return Ok(());
        }
        // Stable, so each dtype's variables stay in order of name.
        vars.sort_by_key(|(_, var)| var.dtype().as_str());

        let held = vars.iter().map(|(_, var)| grads.get(var).is_some().into());
        let mut sums = self.agree(Announcement {
            counts: held.chain([rows.unwrap_or(0) as u64]).collect(),
            ..Announcement::of(format!(
                "{AVERAGE}{}({}, and {} running statistics{})",
                if rows.is_some() { "_by_rows" } else { "" },
                self.outline(&vars),
                running.len(),
                digest(&running),
            ))
        })?;
        // If no rank has rows, they all count alike.
        let total = sums.pop().filter(|&total| total > 0);
        let share = rows
            .zip(total)
            .map(|(own, total)| own as f64 / total as f64);

        let used = vars.iter().zip(sums).filter(|&(_, holders)| holders > 0);
        let mut means = Vec::new();
        for bucket in Bucket::plan(used.map(|((_, var), _)| var), self.bucket_size) {
            let mean = self.mean(&bucket.pack(grads)?, share)?;
            for (var, start) in bucket.places {
                means.push((
                    var,
                    mean.narrow(0, start, var.elem_count())?
                        .reshape(var.shape())?,
                ));
            }
        }
        self.equalise(&running, share)?;
        for (var, mean) in means {
            grads.insert(var, mean);
        }
        Ok(())
    }

    /// Flattened. `share` is this rank's weight, unless all count alike.
    fn mean(&self, values: &Tensor, share: Option<f64>) -> Result<Tensor> {
        let values = values.detach();
        let (part, reduction) = match share.filter(|_| values.elem_count() > 0) {
            Some(share) => {
                let part = (converted(&values, sum_dtype(values.dtype()))? * share)?;
                (converted(&part, values.dtype())?, Reduction::Sum)
            }
            None => (values, Reduction::Mean),
        };
        let mean = self.run_for(Some(AVERAGE), Collective::AllReduce(reduction), &part)?;
        Ok(mean.flatten_all()?)
    }

    /// One of 16 bits travels as its F32 copy, and is rounded from that again.
    fn equalise(&self, running: &[(String, Var)], share: Option<f64>) -> Result<()> {
        let masters = statistics::masters();
        let pairs = Vec::from_iter(
            running
                .iter()
                .filter_map(|(_, var)| Some((var, masters.get(&var.id())?))),
        );
        for (narrow, master) in &pairs {
            running::update(narrow, Some(master), master, [1.0, 0.0])?;
        }
        let wide = Vec::from_iter(
            running
                .iter()
                .map(|(_, var)| var)
                .filter(|var| !masters.contains_key(&var.id())),
        );
        let Some(dtype) = wide
            .iter()
            .map(|var| var.dtype())
            .max_by_key(DType::size_in_bytes)
        else {
            return Ok(());
        };
        let parts = wide
            .iter()
            .map(|var| converted(&var.as_detached_tensor(), dtype));
        let all = Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
        let (mean, mut start) = (self.mean(&all, share)?, 0);
        let mut values = HashMap::new();
        for var in wide {
            let part = converted(&mean.narrow(0, start, var.elem_count())?, var.dtype())?;
            values.insert(var.id(), (var, part));
            start += var.elem_count();
        }
        for (narrow, master) in pairs {
            if let Some((_, exact)) = values.get(&master.id()) {
                values.insert(narrow.id(), (narrow, converted(exact, narrow.dtype())?));
            }
        }
        // Nothing is left that could run out of memory.
        Ok(values
            .values()
            .try_for_each(|(var, mean)| overwrite(var, mean))?)
    }

    fn outline(&self, vars: &[(String, Var)]) -> String {
        let (count, bytes) = (vars.len(), self.bucket_size);
        format!(
            "buckets of {bytes} bytes, {count} variables{}",
            digest(vars)
        )
    }
}

/// Tells lists apart whose names, shapes or dtypes differ.
fn digest(vars: &[(String, Var)]) -> String {
    if vars.is_empty() {
        return String::new();
    }
    let outline = Vec::from_iter(
        vars.iter()
            .map(|(name, var)| (name, var.dims(), var.dtype())),
    );
    let checksum = crc32fast::hash(format!("{outline:?}").as_bytes());
    format!(" whose names, shapes and dtypes hash to {checksum:08x}")
}

fn ensure_packable(vars: &[(String, Var)], grads: &GradStore) -> Result<()> {
    for (name, var) in vars {
        let (first_name, first) = &vars[0];
        let grad = grads.get(var).unwrap_or(var);
        let reason = if [var.device(), grad.device()]
            .iter()
            .any(|device| !device.same_device(first.device()))
        {
            format!("{name:?} and its gradient must be on the same device handle as {first_name:?}")
        } else if (grad.shape(), grad.dtype()) != (var.shape(), var.dtype()) {
            let [var, grad] = [var.as_tensor(), grad]
                .map(|tensor| format!("{:?} {:?}", tensor.dtype(), tensor.dims()));
            format!("{name:?} is {var}, but its gradient is {grad}")
        } else {
            continue;
        };
        return Err(Error::argument(AVERAGE, reason));
    }
    Ok(())
}

fn gradient(var: &Var, grads: &GradStore) -> candle_core::Result<Tensor> {
    match grads.get(var) {
        Some(grad) => Ok(grad.clone()),
        None => zeros_on(var.device(), var.shape().clone(), var.dtype()),
    }
}

/// Variables of one dtype whose gradients travel together. It is never empty.
struct Bucket<'a> {
    /// Each variable with the index of its first element.
    places: Vec<(&'a Var, usize)>,
    len: usize,
}

impl<'a> Bucket<'a> {
    fn plan(vars: impl Iterator<Item = &'a Var>, max_bytes: usize) -> Vec<Self> {
        let mut buckets: Vec<Self> = Vec::new();
        for var in vars {
            if !buckets
                .last_mut()
                .is_some_and(|last| last.try_add(var, max_bytes))
            {
                buckets.push(Self {
                    places: vec![(var, 0)],
                    len: var.elem_count(),
                });
            }
        }
        buckets
    }

    fn try_add(&mut self, var: &'a Var, max_bytes: usize) -> bool {
        let width = var.dtype().size_in_bytes().max(1);
        let start = self.len.next_multiple_of(ALIGNMENT / width);
        let end = start + var.elem_count();
        let fits = var.dtype() == self.places[0].0.dtype() && end * width <= max_bytes;
        if fits {
            self.places.push((var, start));
            self.len = end;
        }
        fits
    }

    fn pack(&self, grads: &GradStore) -> Result<Tensor> {
        let first = self.places[0].0;
        if self.places.len() == 1 {
            return Ok(gradient(first, grads)?);
        }
        let packed = zeros_on(first.device(), self.len.into(), first.dtype())?;
        for &(var, start) in &self.places {
            if let Some(grad) = grads.get(var).filter(|grad| grad.elem_count() > 0) {
                packed.slice_set(&contiguous(grad)?.flatten_all()?, 0, start)?;
            }
        }
        Ok(packed)
    }
}
