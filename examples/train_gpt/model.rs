//! A small decoder-only transformer.

use candle_accelerator::nn::loss::CrossEntropy;
use candle_accelerator::nn::{
    self, Activation, AttentionOptions, Dropout, Embedding, Fp8Linear, Init, Linear, RmsNorm,
    VarBuilder,
};
use candle_core::{Module, Result, Tensor};

pub const CONTEXT: usize = 32;
pub const HEAD_SIZE: usize = 32;
const HEADS: usize = 2;
const WIDTH: usize = HEADS * HEAD_SIZE;
const LAYERS: usize = 2;

pub struct Config {
    pub alphabet: usize,
    pub attention: nn::AttentionBackend,
    pub dropout: f64,
    /// Whether the blocks multiply in FP8. The embeddings and the head never do.
    pub fp8: bool,
}

pub struct Gpt {
    characters: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

impl Gpt {
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let block = |index| Block::new(config, vb.pp("blocks").pp(index));
        Ok(Self {
            characters: Embedding::new(matrix(config.alphabet, WIDTH, "characters", &vb)?, WIDTH),
            positions: matrix(CONTEXT, WIDTH, "positions", &vb)?,
            blocks: (0..LAYERS).map(block).collect::<Result<_>>()?,
            norm: norm("norm", &vb)?,
            head: Linear::new(matrix(config.alphabet, WIDTH, "head", &vb)?, None),
        })
    }

    /// For ids of `(batch, CONTEXT)`, and the `batch * CONTEXT` ids that follow them.
    pub fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        CrossEntropy::new().of_linear(&self.hidden(ids, true)?, self.head.weight(), targets)
    }

    /// The logits of what follows one window.
    pub fn next_logits(&self, window: &Tensor) -> Result<Tensor> {
        self.hidden(window, false)?
            .get(CONTEXT - 1)?
            .apply(&self.head)
    }

    fn hidden(&self, ids: &Tensor, train: bool) -> Result<Tensor> {
        let mut x = ids
            .apply(&self.characters)?
            .broadcast_add(&self.positions)?
            .flatten_to(1)?;
        for block in &self.blocks {
            x = block.forward(&x, train)?;
        }
        x.apply(&self.norm)
    }
}

struct Block {
    attention_norm: RmsNorm,
    qkv: [Box<dyn Module>; 3],
    attention: AttentionOptions,
    merge: Box<dyn Module>,
    mlp_norm: RmsNorm,
    up: Box<dyn Module>,
    down: Box<dyn Module>,
    dropout: Dropout,
}

impl Block {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let linear = |inputs, outputs, name| -> Result<Box<dyn Module>> {
            let weight = matrix(outputs, inputs, name, &vb)?;
            Ok(match config.fp8 {
                true => Box::new(Fp8Linear::new(weight, None)),
                false => Box::new(Linear::new(weight, None)),
            })
        };
        let square = |name| linear(WIDTH, WIDTH, name);
        Ok(Self {
            attention_norm: norm("attention_norm", &vb)?,
            qkv: [square("q")?, square("k")?, square("v")?],
            attention: AttentionOptions::new()
                .causal(true)
                .backend(config.attention),
            merge: square("merge")?,
            mlp_norm: norm("mlp_norm", &vb)?,
            up: linear(WIDTH, 2 * WIDTH, "up")?,
            down: linear(2 * WIDTH, WIDTH, "down")?,
            dropout: Dropout::new(config.dropout),
        })
    }

    fn forward(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let normed = x.apply(&self.attention_norm)?;
        let [q, k, v] = self.qkv.each_ref().map(|layer| {
            let heads = layer
                .forward(&normed)?
                .reshape(((), CONTEXT, HEADS, HEAD_SIZE))?;
            heads.transpose(1, 2)
        });
        let heads = nn::attention(&q?, &k?, &v?, &self.attention)?;
        let merged = self
            .merge
            .forward(&heads.transpose(1, 2)?.reshape(x.shape())?)?;
        let x = (x + self.dropout.forward(&merged, train)?)?;

        let hidden = self
            .up
            .forward(&x.apply(&self.mlp_norm)?)?
            .apply(&Activation::Relu)?;
        x + self.dropout.forward(&self.down.forward(&hidden)?, train)?
    }
}

fn norm(name: &str, vb: &VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm::new(
        vb.get_with_hints(WIDTH, name, Init::Const(1.0))?,
        1e-5,
    ))
}

fn matrix(rows: usize, columns: usize, name: &str, vb: &VarBuilder) -> Result<Tensor> {
    vb.get_with_hints(
        (rows, columns),
        name,
        Init::Randn {
            mean: 0.0,
            stdev: 0.05,
        },
    )
}
