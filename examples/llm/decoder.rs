//! Llama, Qwen2 and Qwen3, written with the fused ops. The weights have transformers' names.

use std::sync::Arc;

use candle_accelerator::nn::kv_cache::KvCache;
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
    rotation: [Tensor; 2],
    recomputes: bool,
}

/// The keys and values of the positions so far, for each block.
pub struct Cache(Vec<KvCache>);

impl Decoder {
    /// For sequences of at most `positions` tokens.
    pub fn new(config: &Config, positions: usize, vb: VarBuilder) -> Result<Self> {
        let (width, body) = (config.hidden_size, vb.pp("model"));
        let embedding = nn::embedding(config.vocab_size, width, body.pp("embed_tokens"))?;
        let block = |index| Block::new(config, body.pp("layers").pp(index)).map(Arc::new);
        let blocks = (0..config.num_hidden_layers)
            .map(block)
            .collect::<Result<_>>()?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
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
            Tensor::from_vec(values, (positions, frequencies.len()), vb.device())?
                .to_dtype(vb.dtype())
        };
        Ok(Self {
            embedding,
            padding: config.pad_token_id,
            blocks,
            norm: nn::rms_norm(width, config.rms_norm_eps, body.pp("norm"))?,
            head,
            rotation: [table(f32::cos)?, table(f32::sin)?],
            recomputes: false,
        })
    }

    /// Whether the backward pass runs each block again, in place of keeping its activations.
    pub fn recomputing(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// The cross-entropy of `targets`, summed over those that are not -100. Both are `[batch, length]`.
    pub fn summed_loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let (mut x, rotation) = (self.embed(tokens)?, self.rotation(0, tokens)?);
        for block in &self.blocks {
            let (block, rotation) = (block.clone(), rotation.clone());
            let run = move |x: &Tensor| block.forward(x, &rotation, None);
            x = if self.recomputes {
                nn::recompute(&x, run)?
            } else {
                run(&x)?
            };
        }
        let loss = CrossEntropy::new().reduction(Reduction::Sum);
        loss.of_linear(&self.norm.forward(&x)?, self.head.weight(), targets)
    }

    pub fn cache(&self) -> Cache {
        Cache(vec![
            KvCache::new(2, self.rotation[0].dims()[0]);
            self.blocks.len()
        ])
    }

    /// The logits of what follows `tokens`, which follow those in the cache, as `[batch, vocabulary]`.
    pub fn next_logits(&self, tokens: &Tensor, Cache(caches): &mut Cache) -> Result<Tensor> {
        let rotation = self.rotation(caches.first().map_or(0, KvCache::current_seq_len), tokens)?;
        let mut x = self.embed(tokens)?;
        for (block, cache) in self.blocks.iter().zip(caches) {
            x = block.forward(&x, &rotation, Some(cache))?;
        }
        self.head
            .forward(&self.norm.forward(&x.get_on_dim(1, x.dim(1)? - 1)?)?)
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

    fn rotation(&self, start: usize, tokens: &Tensor) -> Result<[Tensor; 2]> {
        let [cos, sin] = self
            .rotation
            .each_ref()
            .map(|table| table.narrow(0, start, tokens.dim(1)?));
        Ok([cos?, sin?])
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

    fn forward(
        &self,
        x: &Tensor,
        rotation: &[Tensor; 2],
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let x = (x + self.attend(&self.attention_norm.forward(x)?, rotation, cache)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        let gated = nn::ops::silu_mul(&self.gate.forward(&normed)?, &self.up.forward(&normed)?)?;
        x + self.down.forward(&gated)?
    }

    fn attend(
        &self,
        x: &Tensor,
        [cos, sin]: &[Tensor; 2],
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads = |index: usize| {
            let heads =
                self.projections[index]
                    .forward(x)?
                    .reshape((batch, length, (), self.head_size))?;
            heads.apply(&self.head_norms.get(index))?.transpose(1, 2)
        };
        let turned = |index| nn::rotary_emb::rope(&heads(index)?, cos, sin);
        let (q, mut k, mut v) = (turned(0)?, turned(1)?, heads(2)?);
        if let Some(cache) = cache {
            (k, v) = cache.append(&k, &v)?;
        }
        let attended = nn::attention(&q, &k, &v, &AttentionOptions::new().causal(true))?;
        self.output
            .forward(&attended.transpose(1, 2)?.reshape((batch, length, ()))?)
    }
}
