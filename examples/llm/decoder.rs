//! Llama, Qwen2 and Qwen3, written with the fused ops. The weights have transformers' names.

use std::sync::Arc;

use candle_accelerator::nn::kv_cache::DecodeCache;
use candle_accelerator::nn::loss::{CrossEntropy, Reduction};
use candle_accelerator::nn::{self, AttentionOptions, Embedding, Linear, RmsNorm, VarBuilder};
use candle_core::{DType, Module, Result, Tensor};

use super::config::{Config, Family};

pub struct Decoder {
    embedding: Embedding,
    padding: Option<i64>,
    blocks: Vec<Arc<Block>>,
    norm: RmsNorm,
    head: Linear,
    /// The cosines and the sines of each position.
    rotation: [Embedding; 2],
    /// The key and value heads, and their size.
    kv_heads: [usize; 2],
    recomputes: bool,
}

/// Attention, given the queries, the keys and the values.
type Attend<'a> = &'a dyn Fn([&Tensor; 3]) -> Result<Tensor>;

impl Decoder {
    /// For sequences of at most `positions` tokens.
    pub fn new(config: &Config, positions: usize, vb: VarBuilder) -> Result<Self> {
        let (width, body) = (config.hidden_size, vb.pp("model"));
        let embedding = nn::narrow_embedding(config.vocab_size, width, body.pp("embed_tokens"))?;
        let block = |index| Block::new(config, body.pp("layers").pp(index)).map(Arc::new);
        let blocks = (0..config.num_hidden_layers)
            .map(block)
            .collect::<Result<_>>()?;
        let head = match config.tie_word_embeddings {
            true => embedding.tied_head(),
            false => nn::linear_no_bias(width, config.vocab_size, vb.pp("lm_head"))?,
        };
        let frequencies = config.frequencies();
        let table = |function: fn(f32) -> f32| {
            let row = |position: usize| {
                frequencies
                    .iter()
                    .map(move |turn| function(position as f32 * turn))
            };
            let values = (0..positions).flat_map(row).collect();
            let table = Tensor::from_vec(values, (positions, frequencies.len()), vb.device())?;
            table
                .to_dtype(vb.dtype())
                .map(|table| Embedding::new(table, frequencies.len()))
        };
        Ok(Self {
            embedding,
            padding: config.pad_token_id,
            blocks,
            norm: nn::rms_norm(width, config.rms_norm_eps, body.pp("norm"))?,
            head,
            rotation: [table(f32::cos)?, table(f32::sin)?],
            kv_heads: [config.key_value_heads(), config.head_size()],
            recomputes: false,
        })
    }

    /// Whether the backward pass runs each block again, in place of keeping its activations.
    pub fn recomputing(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// The cross-entropy of `targets`, summed over those that are not -100. Both are `[batch, length]`.
    pub fn summed_loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let loss = CrossEntropy::new().reduction(Reduction::Sum);
        loss.of_linear(
            &self.norm.forward(&self.hidden(tokens)?)?,
            self.head.try_weight()?,
            targets,
        )
    }

    /// The logits of what follows whole sequences, as `[batch, vocabulary]`.
    pub fn last_logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(&self.hidden(tokens)?)
    }

    /// With room for `batch` sequences, as long as the decoder takes them.
    pub fn cache(&self, batch: usize) -> Result<DecodeCache> {
        let (table, [heads, size]) = (self.rotation[0].embeddings(), self.kv_heads);
        DecodeCache::new(
            self.blocks.len(),
            [batch, heads, table.dim(0)?, size],
            table.dtype(),
            table.device(),
        )
    }

    /// As [`last_logits`](Self::last_logits), for tokens that follow those in the cache.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut DecodeCache) -> Result<Tensor> {
        cache.extend(tokens.dim(1)?, |step| {
            let [cos, sin] = self
                .rotation
                .each_ref()
                .map(|table| table.forward(step.positions()));
            let (mut x, rotation) = (self.embed(tokens)?, [cos?, sin?]);
            for (layer, block) in self.blocks.iter().enumerate() {
                x = block.forward(&x, &rotation, &|[q, k, v]| {
                    step.attend(layer, q, k, v, &AttentionOptions::new())
                })?;
            }
            self.logits(&x)
        })
    }

    fn hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        let (mut x, rotation) = (
            self.embed(tokens)?,
            self.rotation
                .each_ref()
                .map(|table| table.embeddings().clone()),
        );
        for block in &self.blocks {
            let (block, rotation) = (block.clone(), rotation.clone());
            let causal = |[q, k, v]: [&Tensor; 3]| {
                nn::attention(q, k, v, &AttentionOptions::new().causal(true))
            };
            let run = move |x: &Tensor| block.forward(x, &rotation, &causal);
            x = if self.recomputes {
                nn::recompute(&x, run)?
            } else {
                run(&x)?
            };
        }
        Ok(x)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.head.forward(
            &self
                .norm
                .forward(&hidden.get_on_dim(1, hidden.dim(1)? - 1)?)?,
        )
    }

    /// As in transformers, looking the padding token up does not train it.
    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.embedding.forward(tokens)?;
        let Some(padding) = self.padding.filter(|_| x.track_op()) else {
            return Ok(x);
        };
        let is_padding = tokens.to_dtype(DType::I64)?.eq(padding)?.unsqueeze(2)?;
        is_padding
            .broadcast_as(x.shape())?
            .where_cond(&x.detach(), &x)
    }
}

struct Block {
    attention_norm: RmsNorm,
    /// For the queries, the keys and the values.
    projections: [Linear; 3],
    /// Qwen3 has one for each query head, and one for each key head.
    head_norms: Vec<RmsNorm>,
    output: Linear,
    head_size: usize,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (width, inner, head_size) = (
            config.hidden_size,
            config.intermediate_size,
            config.head_size(),
        );
        let [queries, keys] =
            [config.num_attention_heads, config.key_value_heads()].map(|heads| heads * head_size);
        let (attention, mlp, family) = (vb.pp("self_attn"), vb.pp("mlp"), config.model_type);
        let norm = |size, vb| nn::rms_norm(size, config.rms_norm_eps, vb);
        let [input_bias, output_bias] = match family {
            Family::Qwen2 => [true, false],
            _ => [config.attention_bias; 2],
        };
        let project = |name, size| nn::linear_b(width, size, input_bias, attention.pp(name));
        let head_norms = ["q_norm", "k_norm"]
            .into_iter()
            .filter(|_| family == Family::Qwen3);
        let mlp_bias = config.mlp_bias && family == Family::Llama;
        Ok(Self {
            attention_norm: norm(width, vb.pp("input_layernorm"))?,
            projections: [
                project("q_proj", queries)?,
                project("k_proj", keys)?,
                project("v_proj", keys)?,
            ],
            head_norms: head_norms
                .map(|name| norm(head_size, attention.pp(name)))
                .collect::<Result<_>>()?,
            output: nn::linear_b(queries, width, output_bias, attention.pp("o_proj"))?,
            head_size,
            mlp_norm: norm(width, vb.pp("post_attention_layernorm"))?,
            gate: nn::linear_b(width, inner, mlp_bias, mlp.pp("gate_proj"))?,
            up: nn::linear_b(width, inner, mlp_bias, mlp.pp("up_proj"))?,
            down: nn::linear_b(inner, width, mlp_bias, mlp.pp("down_proj"))?,
        })
    }

    fn forward(&self, x: &Tensor, rotation: &[Tensor; 2], attend: Attend) -> Result<Tensor> {
        let x = (x + self.attend(&self.attention_norm.forward(x)?, rotation, attend)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        let gated = nn::ops::silu_mul(&self.gate.forward(&normed)?, &self.up.forward(&normed)?)?;
        x + self.down.forward(&gated)?
    }

    fn attend(&self, x: &Tensor, [cos, sin]: &[Tensor; 2], attend: Attend) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads = |index: usize| {
            let heads =
                self.projections[index]
                    .forward(x)?
                    .reshape((batch, length, (), self.head_size))?;
            heads.apply(&self.head_norms.get(index))?.transpose(1, 2)
        };
        let turned = |index| nn::rotary_emb::rope(&heads(index)?, cos, sin);
        let attended = attend([&turned(0)?, &turned(1)?, &heads(2)?])?;
        self.output
            .forward(&attended.transpose(1, 2)?.reshape((batch, length, ()))?)
    }
}
