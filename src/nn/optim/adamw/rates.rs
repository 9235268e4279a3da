//! The groups' settings, and how one learning rate moves them all.

use candle_nn::ParamsAdamW;

use super::OP;
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Rates {
    /// What each group steps with now. There is at least one.
    pub groups: Vec<ParamsAdamW>,
    /// The rate that each was made with.
    pub base: Vec<f64>,
}

impl Rates {
    pub(super) fn add(&mut self, params: ParamsAdamW) {
        self.base.push(params.lr);
        self.groups.push(params);
        self.set_first(self.groups[0].lr);
    }

    pub(super) fn set_first(&mut self, rate: f64) {
        let first = self.base[0];
        for (group, &base) in self.groups.iter_mut().zip(&self.base) {
            group.lr = match first {
                _ if base == first => rate,
                // Nothing is a multiple of zero.
                0.0 => base,
                _ => base * (rate / first),
            };
        }
    }
}

pub(crate) fn check(params: &ParamsAdamW) -> Result<()> {
    let limits = [
        ("lr", params.lr, f64::INFINITY),
        ("beta1", params.beta1, 1.0),
        ("beta2", params.beta2, 1.0),
        ("eps", params.eps, f64::INFINITY),
        ("weight_decay", params.weight_decay, f64::INFINITY),
    ];
    match limits
        .into_iter()
        .find(|&(_, value, end)| !(0.0..end).contains(&value))
    {
        Some((name, value, end)) => Err(Error::argument(
            OP,
            format!("{name} must be in [0, {end}), but is {value}"),
        )),
        None => Ok(()),
    }
}
