//! Low-rank adapters on a stock model.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, PoisonError};

use candle_core::{DType, Device, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use super::choice::{Change, Choice};
use super::offer;
use crate::checkpoint::peft::{self, PARTS, Settings};
use crate::error::{Error, Result};
use crate::ops::given::given;
use crate::ops::linear::{Adapter, Weight};

const OP: &str = "Lora";

/// Low-rank adapters for some of a model's linear layers, as PEFT has them.
///
/// A layer with the weight `W` acts as if it had `W + (alpha / rank) B A`. Only `A` and `B` are
/// trained. They are F32 variables, and `B` starts at zero. There is no dropout on the adapters.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::nn::{self, AdamW, Lora};
///
/// let model = |vb: nn::VarBuilder| nn::linear(16, 16, vb.pp("layers.0.q_proj"));
/// # let pretrained = nn::var_builder(&nn::VarMap::new(), DType::F32, &Device::Cpu);
/// # let folder = tempfile::tempdir()?;
/// let lora = Lora::new(4, 8.0, ["q_proj"]);
/// let tuned = lora.attach(pretrained.clone(), model)?;
/// let optimiser = AdamW::new_lr(lora.variables().all_vars(), 1e-4)?;
/// lora.save(&folder)?;
///
/// let merged = Lora::load(&folder, &Device::Cpu)?.merge(pretrained, model)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Lora {
    settings: Settings,
    layers: Choice,
    variables: VarMap,
}

impl Lora {
    /// Adapters for the layers of these names. A name is a layer's whole one or its last parts, such
    /// as `q_proj`. They are made when a model is [attached](Self::attach).
    pub fn new(rank: usize, alpha: f64, layers: impl IntoIterator<Item: Into<String>>) -> Self {
        let settings = Settings {
            r: rank,
            lora_alpha: alpha,
            use_rslora: false,
            base_model_name_or_path: None,
            task_type: None,
        };
        Self {
            settings,
            layers: Choice::by_endings(layers),
            variables: VarMap::new(),
        }
    }

    /// Names the pretrained model and PEFT's type of task, such as `CAUSAL_LM`, in what is
    /// [saved](Self::save). Its `AutoPeftModelFor..` classes need both.
    #[must_use]
    pub fn base_model(mut self, name: &str, task: &str) -> Self {
        self.settings.base_model_name_or_path = Some(name.into());
        self.settings.task_type = Some(task.into());
        self
    }

    /// Each adapter's `LAYER.lora_A.weight` and `LAYER.lora_B.weight`.
    pub fn variables(&self) -> &VarMap {
        &self.variables
    }

    /// Builds a model with the adapters, and with all of `vb`'s tensors frozen. A new adapter draws
    /// its `A` from the device's default generator.
    ///
    /// # Errors
    /// That of `build`. Also if the rank is zero, a name matches no layer, an adapter does not fit its
    /// layer, or the model uses a chosen weight other than through this crate's `Linear`.
    pub fn attach<Model>(
        &self,
        vb: VarBuilder,
        build: impl FnOnce(VarBuilder) -> candle_core::Result<Model>,
    ) -> candle_core::Result<Model> {
        let adapt = |layer: &str, weight: &Tensor| {
            let adapter = self.adapter(layer, offer::frozen(weight))?;
            Ok((
                stand_in(layer, &adapter)?,
                Some(Change::Adapt(Arc::new(adapter), weight.id())),
            ))
        };
        self.layers.build(OP, self.frozen(vb)?, adapt, build)
    }

    /// Builds a model from `vb`'s weights with the adapters added to them, which then cost no time.
    /// Those weights are wide, even if `vb` has codes for them.
    ///
    /// # Errors
    /// That of `build`. Also if a name matches no layer, or an adapter is missing or does not fit.
    pub fn merge<Model>(
        &self,
        vb: VarBuilder,
        build: impl FnOnce(VarBuilder) -> candle_core::Result<Model>,
    ) -> candle_core::Result<Model> {
        let merge = |layer: &str, weight: &Tensor| {
            if !self
                .variables
                .contains_tensor(&peft::part_name(layer, PARTS[0]))
            {
                Err(Error::argument(
                    OP,
                    format!("{layer:?} has no adapter yet; attach a model first"),
                ))?;
            }
            Ok((
                self.adapter(layer, Weight::Wide(weight.clone()))?
                    .merged()?,
                None,
            ))
        };
        self.layers.build(OP, self.frozen(vb)?, merge, build)
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors` into `folder`, which is made if
    /// need be. `peft` loads them.
    ///
    /// # Errors
    /// If no model has been attached, or a file cannot be written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        match self.tensors() {
            none if none.is_empty() => Err(Error::argument(
                OP,
                "there are no adapters yet; attach a model first",
            )),
            tensors => peft::save(folder.as_ref(), &self.settings, tensors),
        }
    }

    /// Reads the adapters that [`save`](Self::save) or `peft` wrote into `folder`.
    ///
    /// # Errors
    /// If a file cannot be read, or holds more than plain or rank-stabilised LoRA on linear layers.
    /// The message names the setting or the tensor.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let (settings, adapters) = peft::load(folder.as_ref(), device)?;
        let (variables, names) = (VarMap::new(), adapters.keys().cloned().collect());
        for (layer, parts) in adapters {
            for (part, tensor) in PARTS.into_iter().zip(parts) {
                let mut all = variables
                    .data()
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                all.insert(peft::part_name(&layer, part), Var::from_tensor(&tensor)?);
            }
        }
        Ok(Self {
            settings,
            layers: Choice { names, exact: true },
            variables,
        })
    }

    fn tensors(&self) -> BTreeMap<String, Tensor> {
        let variables = crate::nn::by_name(&self.variables).into_iter();
        variables
            .map(|(name, variable)| (name, variable.as_detached_tensor()))
            .collect()
    }

    fn frozen<'a>(&self, vb: VarBuilder<'a>) -> Result<VarBuilder<'a>> {
        self.settings
            .check()
            .map_err(|reason| Error::argument(OP, reason))?;
        Ok(super::wrap(vb, |_, tensor| Ok(tensor.detach())))
    }

    fn adapter(&self, layer: &str, frozen: Weight) -> candle_core::Result<Adapter> {
        let weight = &frozen.outline().clone();
        let (&[outputs, inputs], rank) = (weight.dims(), self.settings.r) else {
            let reason = format!(
                "{layer:?} is no linear layer: its weight is {:?}",
                weight.dims()
            );
            return Err(Error::argument(OP, reason).into());
        };
        let vb = super::var_builder(&self.variables, DType::F32, weight.device());
        let bound = 1.0 / (inputs.max(1) as f64).sqrt();
        let [down, up] = PARTS.map(|part| peft::part_name(layer, part));
        let adapter = Adapter {
            weight: frozen,
            down: vb.get_with_hints(
                (rank, inputs),
                &down,
                Init::Uniform {
                    lo: -bound,
                    up: bound,
                },
            )?,
            up: vb.get_with_hints((outputs, rank), &up, Init::Const(0.0))?,
            scale: self.settings.scale(),
        };
        crate::dispatch::ensure_same_location(OP, [weight, &adapter.down])?;
        Ok(adapter)
    }
}

impl std::fmt::Debug for Lora {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (f.debug_struct("Lora").field("settings", &self.settings))
            .field("layers", &self.layers.names)
            .finish_non_exhaustive()
    }
}

/// What the model gets for an adapted weight. Whatever computes with it would miss the adapter, so
/// it gives no plausible number.
fn stand_in(layer: &str, Adapter { weight, down, .. }: &Adapter) -> candle_core::Result<Tensor> {
    let weight = weight.outline();
    let nan = Tensor::new(f32::NAN, weight.device())?.to_dtype(weight.dtype())?;
    let reason = format!(
        "the model computes with the weight of {layer:?} itself, and so misses its adapter"
    );
    let refuse =
        move |_: crate::dispatch::Backward<()>| Err(Error::unsupported(OP, reason.clone()));
    given(OP, &nan, &[down], refuse)?.broadcast_as(weight.shape())
}
