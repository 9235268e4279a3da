//! How a group's parameters move.

use candle_nn::ParamsAdamW;

use crate::error::{Error, Result};
use crate::nn::ParamsSGD;

/// All groups of one optimiser have the same variant.
#[derive(Clone, Debug)]
pub(crate) enum Rule {
    AdamW(ParamsAdamW),
    Sgd(ParamsSGD),
}

impl Rule {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::AdamW(_) => "AdamW",
            Self::Sgd(_) => "SGD",
        }
    }

    pub(crate) fn adamw(&self) -> Option<&ParamsAdamW> {
        if let Self::AdamW(params) = self {
            Some(params)
        } else {
            None
        }
    }

    pub(crate) fn sgd(&self) -> Option<&ParamsSGD> {
        if let Self::Sgd(params) = self {
            Some(params)
        } else {
            None
        }
    }

    pub(crate) fn rate(&self) -> f64 {
        match self {
            Self::AdamW(ParamsAdamW { lr, .. }) | Self::Sgd(ParamsSGD { lr, .. }) => *lr,
        }
    }

    pub(crate) fn at_rate(&self, lr: f64) -> Self {
        match self {
            Self::AdamW(params) => Self::AdamW(ParamsAdamW { lr, ..*params }),
            Self::Sgd(params) => Self::Sgd(ParamsSGD { lr, ..*params }),
        }
    }

    /// The running sums that it keeps for each value.
    pub(crate) fn moments(&self) -> usize {
        self.sgd()
            .map_or(2, |params| (params.momentum != 0.0).into())
    }

    pub(crate) fn check(&self) -> Result<()> {
        const ANY: f64 = f64::INFINITY;
        let limits = match *self {
            Self::AdamW(ParamsAdamW {
                lr,
                beta1,
                beta2,
                eps,
                weight_decay,
            }) => {
                vec![
                    ("lr", lr, ANY),
                    ("beta1", beta1, 1.0),
                    ("beta2", beta2, 1.0),
                    ("eps", eps, ANY),
                    ("weight_decay", weight_decay, ANY),
                ]
            }
            Self::Sgd(ParamsSGD {
                nesterov: true,
                momentum: 0.0,
                ..
            }) => return Err(Error::argument(self.name(), "nesterov needs a momentum")),
            Self::Sgd(ParamsSGD {
                lr,
                momentum,
                weight_decay,
                ..
            }) => vec![
                ("lr", lr, ANY),
                ("momentum", momentum, 1.0),
                ("weight_decay", weight_decay, ANY),
            ],
        };
        match limits
            .into_iter()
            .find(|&(_, value, end)| !(0.0..end).contains(&value))
        {
            Some((name, value, end)) => Err(Error::argument(
                self.name(),
                format!("{name} must be in [0, {end}), but is {value}"),
            )),
            None => Ok(()),
        }
    }
}
