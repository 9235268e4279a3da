//! One Llama in three forms, each with the same weights, batch and optimiser settings.
//! `scripts/llama_step.py` is the same in PyTorch.

use candle_accelerator::nn::loss::CrossEntropy;
use candle_accelerator::nn::{self, AttentionOptions, Optimizer};
use candle_accelerator::random::Generator;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor, Var};

const EPS: f32 = 1e-5;
const LEARNING_RATE: f64 = 1e-3;

#[derive(Clone, Copy)]
pub struct Config {
    pub layers: usize,
    pub heads: usize,
    pub head_size: usize,
    pub mlp: usize,
    pub vocabulary: usize,
    pub batch: usize,
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Variant {
    /// Written with `attention`, `silu_mul` and `of_linear`.
    Fused,
    /// Written as candle-transformers writes it, on our `nn`.
    ChangedLine,
    /// The same on candle-nn, with those forms of its ops that have gradients.
    Stock,
}

/// The weights, in the order in which they are drawn.
pub struct Weights {
    pub embedding: Var,
    /// The attention's norm, q, k, v and o, then the MLP's norm, gate, up and down.
    pub layers: Vec<[Var; 9]>,
    pub norm: Var,
    pub head: Var,
}

impl Weights {
    fn new(config: Config, dtype: DType, device: &Device) -> Result<Self> {
        let (width, mlp, mut generator) = (
            config.heads * config.head_size,
            config.mlp,
            Generator::new(0),
        );
        let mut matrix = |rows: usize, cols: usize| {
            Var::from_tensor(&generator.normal(0.0, 0.02, (rows, cols), dtype, device)?)
        };
        let norm = || Var::ones(width, dtype, device);
        let embedding = matrix(config.vocabulary, width)?;
        let mut layers = Vec::new();
        for _ in 0..config.layers {
            let [q, k, v, o] = [(); 4].map(|()| matrix(width, width));
            layers.push([
                norm()?,
                q?,
                k?,
                v?,
                o?,
                norm()?,
                matrix(mlp, width)?,
                matrix(mlp, width)?,
                matrix(width, mlp)?,
            ]);
        }
        let head = matrix(config.vocabulary, width)?;
        Ok(Self {
            embedding,
            layers,
            norm: norm()?,
            head,
        })
    }

    pub fn all(&self) -> Vec<Var> {
        let layers = self.layers.iter().flatten();
        [&self.embedding]
            .into_iter()
            .chain(layers)
            .chain([&self.norm, &self.head])
            .cloned()
            .collect()
    }
}

type Update = Box<dyn FnMut(&GradStore) -> Result<()>>;

pub struct Trainer {
    config: Config,
    variant: Variant,
    pub weights: Weights,
    /// One more than the length, since each token is the target of the one before it.
    pub tokens: Tensor,
    cos: Tensor,
    sin: Tensor,
    /// Minus infinity where a key is hidden.
    mask: Tensor,
    update: Update,
}

impl Trainer {
    pub fn new(config: Config, variant: Variant, dtype: DType, device: &Device) -> Result<Self> {
        fn boxed(mut optimiser: impl Optimizer + 'static) -> Update {
            Box::new(move |gradients| optimiser.step(gradients))
        }
        let weights = Weights::new(config, dtype, device)?;
        let (length, pairs) = (config.length, config.head_size / 2);
        let angle = |index: usize| {
            (index / pairs) as f32 * 1e4f32.powf(-((index % pairs) as f32) / pairs as f32)
        };
        let angles =
            Tensor::from_iter((0..length * pairs).map(angle), device)?.reshape((length, pairs))?;
        let ids = 0..config.vocabulary as i64;
        Ok(Self {
            config,
            variant,
            tokens: Generator::new(1).randint(
                ids,
                (config.batch, length + 1),
                DType::U32,
                device,
            )?,
            cos: angles.cos()?.to_dtype(dtype)?,
            sin: angles.sin()?.to_dtype(dtype)?,
            mask: Tensor::tril2(length, DType::F32, device)?.log()?,
            update: match variant {
                Variant::Stock => boxed(candle_nn::AdamW::new_lr(weights.all(), LEARNING_RATE)?),
                _ => boxed(nn::AdamW::new_lr(weights.all(), LEARNING_RATE)?),
            },
            weights,
        })
    }

    /// Forward, backward and the update. It gives the loss.
    pub fn step(&mut self) -> Result<Tensor> {
        let loss = self.loss()?;
        (self.update)(&loss.backward()?)?;
        Ok(loss.detach())
    }

    fn loss(&self) -> Result<Tensor> {
        let (weights, length) = (&self.weights, self.config.length);
        let (ids, targets) = (
            self.tokens.narrow(1, 0, length)?,
            self.tokens.narrow(1, 1, length)?,
        );
        let (table, width) = (
            weights.embedding.as_tensor().clone(),
            weights.embedding.dim(1)?,
        );
        let mut x = match self.variant {
            Variant::Stock => candle_nn::Embedding::new(table, width).forward(&ids)?,
            _ => nn::Embedding::new(table, width).forward(&ids)?,
        };
        for [attention_norm, q, k, v, o, mlp_norm, gate, up, down] in &weights.layers {
            let attended = self.attend(&self.norm(&x, attention_norm)?, [q, k, v])?;
            x = (x + self.linear(&attended, o)?)?;
            let normed = self.norm(&x, mlp_norm)?;
            let (gate, up) = (self.linear(&normed, gate)?, self.linear(&normed, up)?);
            let gated = match self.variant {
                Variant::Fused => nn::ops::silu_mul(&gate, &up)?,
                Variant::ChangedLine => (nn::ops::silu(&gate)? * up)?,
                Variant::Stock => (candle_nn::ops::silu(&gate)? * up)?,
            };
            x = (x + self.linear(&gated, down)?)?;
        }
        let x = self.norm(&x, &weights.norm)?;
        let cross_entropy = match self.variant {
            Variant::Fused => return CrossEntropy::new().of_linear(&x, &weights.head, &targets),
            Variant::ChangedLine => nn::loss::cross_entropy,
            Variant::Stock => candle_nn::loss::cross_entropy,
        };
        let logits = self.linear(&x, &weights.head)?.to_dtype(DType::F32)?;
        cross_entropy(&logits.flatten_to(1)?, &targets.flatten_all()?)
    }

    fn linear(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        match self.variant {
            Variant::Stock => candle_nn::Linear::new(weight.clone(), None).forward(x),
            _ => nn::Linear::new(weight.clone(), None).forward(x),
        }
    }

    fn norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        match self.variant {
            Variant::Stock => candle_nn::ops::rms_norm_slow(x, weight, EPS),
            _ => nn::ops::rms_norm(x, weight, EPS),
        }
    }

    fn attend(&self, x: &Tensor, weights: [&Var; 3]) -> Result<Tensor> {
        let Config {
            batch,
            length,
            heads,
            head_size,
            ..
        } = self.config;
        let [q, k, v] = weights.map(|weight| {
            let heads = self
                .linear(x, weight)?
                .reshape((batch, length, heads, head_size))?
                .transpose(1, 2)?;
            if self.variant == Variant::Fused {
                Ok(heads)
            } else {
                heads.contiguous()
            }
        });
        let rope = match self.variant {
            Variant::Stock => candle_nn::rotary_emb::rope_slow,
            _ => nn::rotary_emb::rope,
        };
        let (q, k, v) = (
            rope(&q?, &self.cos, &self.sin)?,
            rope(&k?, &self.cos, &self.sin)?,
            v?,
        );
        let attended = if self.variant == Variant::Fused {
            nn::attention(&q, &k, &v, &AttentionOptions::new().causal(true))?
        } else {
            let [q, k, v] = [q, k, v].map(|x| x.to_dtype(DType::F32));
            let scores =
                (q?.matmul(&k?.t()?)? / (head_size as f64).sqrt())?.broadcast_add(&self.mask)?;
            let weights = match self.variant {
                Variant::Stock => candle_nn::ops::softmax(&scores, 3)?,
                _ => nn::ops::softmax_last_dim(&scores)?,
            };
            weights.matmul(&v?)?.to_dtype(x.dtype())?
        };
        attended.transpose(1, 2)?.reshape(x.shape())
    }
}
