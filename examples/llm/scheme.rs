//! A format and a scaling, as the command line names them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use candle_accelerator::fp8::{Format, Quantizer, Scaling};

/// What happens to the linear layers' weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    Original,
    Rounded(Format, Scaling),
}

impl Scheme {
    pub fn quantizer(self) -> Option<Quantizer> {
        match self {
            Self::Original => None,
            Self::Rounded(format, scaling) => Some(Quantizer::new(format).scaling(scaling)),
        }
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("original") {
            return Ok(Self::Original);
        }
        let (format, scaling) = text
            .split_once(':')
            .context("expected `original` or FORMAT:SCALING, such as e4m3:row")?;
        let (format, scaling) = (format.parse()?, scaling.parse()?);
        Quantizer::new(format).scaling(scaling).validate()?;
        Ok(Self::Rounded(format, scaling))
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Original => f.pad("original"),
            Self::Rounded(format, scaling) => f.pad(&format!("{format}:{scaling}")),
        }
    }
}
