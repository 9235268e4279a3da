//! The model that is being trained: whole, or through its adapters.

use anyhow::Result;
use candle_accelerator::nn::{self, AdamW, Lora, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use candle_core::{Device, Var};

use super::args::Args;
use super::llm::decoder::Decoder;
use super::llm::pretrained::Pretrained;

pub struct Tuned {
    pub decoder: Decoder,
    pub variables: VarMap,
    pub sorted: Vec<Var>,
    lora: Option<Lora>,
}

impl Tuned {
    pub fn new(source: &Pretrained, args: &Args, device: &Device) -> Result<Self> {
        let vb = source.weights.var_builder(args.precision.dtype(), device);
        let build = |vb: VarBuilder| Decoder::new(&source.config, args.length.get(), vb);
        let lora = args.lora.map(|rank| {
            let alpha = args.alpha.unwrap_or(2.0 * rank.get() as f64);
            Lora::new(
                rank.get(),
                alpha,
                args.layers.iter().map(|layer| layer.trim()),
            )
            .base_model(&args.model, "CAUSAL_LM")
        });
        let variables = lora
            .as_ref()
            .map_or_else(VarMap::new, |lora| lora.variables().clone());
        let decoder = match &lora {
            Some(lora) => lora.attach(vb, build)?,
            None => build(nn::as_variables(vb, &variables, |_| true))?,
        };
        Ok(Self {
            decoder: decoder.recomputing(args.recompute),
            sorted: nn::optim::sorted_vars(&variables),
            variables,
            lora,
        })
    }

    /// Norms and biases have no weight decay.
    pub fn optimiser(&self, args: &Args) -> Result<AdamW> {
        let (matrices, vectors) = self
            .sorted
            .iter()
            .cloned()
            .partition(|variable| variable.rank() > 1);
        let params = |weight_decay| ParamsAdamW {
            lr: args.peak_rate(),
            weight_decay,
            ..Default::default()
        };
        let mut optimiser = AdamW::new(matrices, params(args.weight_decay))?;
        optimiser.add_group(vectors, params(0.0))?;
        Ok(optimiser)
    }

    /// Writes a whole model, and any adapters also by themselves.
    pub fn save(&self, source: &Pretrained, args: &Args, device: &Device) -> Result<()> {
        let (dtype, names) = (args.precision.dtype(), source.names());
        let trained = self
            .variables
            .data()
            .lock()
            .expect("no thread has panicked")
            .clone();
        // One weight at a time is on the device.
        let gather = |vb: VarBuilder| {
            let on_host = |&name: &_| {
                let weight = trained.get(name).map(Var::as_detached_tensor);
                let weight = weight.map_or_else(|| vb.get_unchecked(name), Ok)?;
                Ok((name, weight.to_device(&Device::Cpu)?.into()))
            };
            names
                .iter()
                .map(on_host)
                .collect::<candle_core::Result<Vec<_>>>()
        };
        let vb = source.weights.var_builder(dtype, device);
        let weights = match &self.lora {
            Some(lora) => {
                lora.save(args.output.join("adapter"))?;
                lora.merge(vb, gather)?
            }
            None => gather(vb)?,
        };
        source.write(&args.output, weights, dtype)
    }
}
