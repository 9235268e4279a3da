//! The two steps of data-parallel training: the same start, and the same gradients.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;

use super::collective::ensure_rank;
use super::communicator::contiguous;
use super::{Communicator, Reduction};
use crate::dispatch::sum_dtype;
use crate::error::{Error, Result};
use crate::exec::moved;
use crate::nn::by_name;
use crate::nn::statistics::{self, Wanted};
use crate::ops::channel_norm::running;
use crate::tensor::{converted, full_on, zeros_on};

/// Each gradient starts at a multiple of this in its bucket, so kernels can read it in packets.
const ALIGNMENT: usize = 16;
/// candle's copies index with 32 bits.
const MAX_BUCKET_SIZE: usize = 1 << 30;

impl Communicator {
    /// The bytes in a bucket of gradients, unless [`with_bucket_size`](Self::with_bucket_size)
    /// changes it.
    pub const DEFAULT_BUCKET_SIZE: usize = 25 << 20;

    /// Sets how many bytes of gradients share one NCCL call, up to 1 GiB. All ranks must agree.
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
    /// [`broadcast`](Self::broadcast).
    pub fn broadcast_vars(&self, vars: &VarMap, root: usize) -> Result<()> {
        ensure_rank("broadcast_vars", root, self.world_size())?;
        if self.world_size() == 1 {
            return Ok(());
        }
        statistics::adopt(vars, Wanted::All)?;
        let vars = by_name(vars);
        self.ensure_agreement(&vars)?;
        for (_, var) in &vars {
            var.set(&self.broadcast(var, root)?)?;
        }
        self.synchronize()
    }

    /// Replaces each floating-point variable's gradient by its mean over the ranks.
    ///
    /// A missing gradient counts as zero, so afterwards every such variable has one, also in a
    /// world of one, unless none had. Running statistics get none, and become their own mean instead.
    /// There is one NCCL call per bucket and one for the statistics, and the host waits for none of them.
    ///
    /// # Errors
    /// If the variables are not all on one handle, or a gradient differs from its variable in shape
    /// or dtype. Otherwise as [`all_reduce`](Self::all_reduce).
    pub fn average_gradients(&self, vars: &VarMap, grads: &mut GradStore) -> Result<()> {
        self.average(vars, grads, None)
    }

    /// As [`average_gradients`](Self::average_gradients), where each rank's loss is a mean over its own number of
    /// `rows`, or of tokens. The result is the gradient of the mean over them all. It takes one more call.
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
        if rows == 0 {
            *grads = GradStore::default();
        }
        self.average(vars, grads, Some(rows))
    }

    fn average(&self, vars: &VarMap, grads: &mut GradStore, rows: Option<usize>) -> Result<()> {
        if self.world_size() > 1 {
            statistics::adopt(vars, Wanted::Changed)?;
        }
        let (floats, ids) = (
            by_name(vars)
                .into_iter()
                .filter(|(_, var)| var.dtype().is_float()),
            statistics::ids(),
        );
        let (running, mut vars): (Vec<_>, Vec<_>) =
            floats.partition(|(_, var)| ids.contains(&var.id()));
        ensure_packable(&vars, grads)?;
        if self.world_size() == 1 {
            // With no gradient at all, zeros would only hide the mistake from the optimiser.
            if vars.iter().any(|(_, var)| grads.get(var).is_some()) {
                for (_, var) in &vars {
                    grads.insert(var, gradient(var, grads)?);
                }
            }
            return Ok(());
        }
        let share = rows.map(|rows| self.share_of(rows)).transpose()?;
        // Stable, so each dtype's variables stay in order of name.
        vars.sort_by_key(|(_, var)| var.dtype().as_str());
        for bucket in Bucket::plan(vars.iter().map(|(_, var)| var), self.bucket_size) {
            let mean = self.mean(&bucket.pack(grads)?, share.as_ref())?;
            for (var, start) in bucket.places {
                grads.insert(
                    var,
                    mean.narrow(0, start, var.elem_count())?
                        .reshape(var.shape())?,
                );
            }
        }
        self.equalise(&running, share.as_ref())
    }

    /// This rank's part of all the rows. If no rank has any, the parts are equal.
    fn share_of(&self, rows: usize) -> Result<Tensor> {
        let own = full_on(self.device(), (rows as f32).max(1e-20), ().into())?;
        Ok((&own / self.all_reduce(&own, Reduction::Sum)?)?)
    }

    /// Flattened.
    fn mean(&self, values: &Tensor, share: Option<&Tensor>) -> Result<Tensor> {
        let mean = match share.filter(|_| values.elem_count() > 0) {
            Some(share) => {
                let dtype = sum_dtype(values.dtype());
                let part = converted(&values.detach(), dtype)?
                    .broadcast_mul(&moved(share, values.device())?.to_dtype(dtype)?)?;
                self.all_reduce(&converted(&part, values.dtype())?, Reduction::Sum)?
            }
            None => self.all_reduce(values, Reduction::Mean)?,
        };
        Ok(mean.flatten_all()?)
    }

    /// One of 16 bits travels as its F32 copy, and is rounded from that again.
    fn equalise(&self, running: &[(String, Var)], share: Option<&Tensor>) -> Result<()> {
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
        for var in wide {
            var.set(&converted(
                &mean.narrow(0, start, var.elem_count())?,
                var.dtype(),
            )?)?;
            start += var.elem_count();
        }
        for (narrow, master) in pairs {
            narrow.set(&converted(&master.as_detached_tensor(), narrow.dtype())?)?;
        }
        Ok(())
    }

    /// NCCL hangs or mixes up values if the ranks' calls differ, and cannot tell that they do.
    fn ensure_agreement(&self, vars: &[(String, Var)]) -> Result<()> {
        let outline: Vec<_> = vars
            .iter()
            .map(|(name, var)| (name, var.dims(), var.dtype()))
            .collect();
        let digest = crc32fast::hash(format!("{outline:?} {}", self.bucket_size).as_bytes());
        let digests = self.all_gather(&Tensor::new(digest, self.device())?)?;
        self.synchronize()?;
        let digests = digests.to_vec1::<u32>()?;
        match digests.iter().position(|&digest| digest != digests[0]) {
            None => Ok(()),
            Some(rank) => Err(Error::Distributed {
                reason: format!(
                    "ranks 0 and {rank} differ in the names, shapes or dtypes of their variables, \
                     or in their bucket size"
                ),
            }),
        }
    }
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
        return Err(Error::argument("average_gradients", reason));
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
    /// Depends on the variables alone, so ranks agree whichever gradients they have.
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
            if let Some(grad) = grads.get(var) {
                packed.slice_set(&contiguous(grad)?.flatten_all()?, 0, start)?;
            }
        }
        Ok(packed)
    }
}
