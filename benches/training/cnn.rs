//! A step of a small residual CNN. `scripts/cnn_step.py` is the same in PyTorch.

use std::collections::HashMap;
use std::path::Path;

use candle_accelerator::nn::{
    self, Activation, BatchNorm, Conv2d, Conv2dConfig, Optimizer, ParamsSGD, SGD, VarBuilder,
    VarMap,
};
use candle_accelerator::random::Generator;
use candle_core::{DType, Device, Result, Tensor};

const IMAGES: (usize, usize, usize, usize) = (32, 3, 32, 32);
const CLASSES: usize = 10;
/// Each block's channels in and out, and its stride.
const BLOCKS: [[usize; 3]; 3] = [[32, 32, 1], [32, 64, 2], [64, 128, 2]];

struct Unit(Conv2d, BatchNorm);

impl Unit {
    fn new([inputs, outputs, stride]: [usize; 3], kernel: usize, vb: VarBuilder) -> Result<Self> {
        let config = Conv2dConfig {
            stride,
            padding: kernel / 2,
            ..Default::default()
        };
        Ok(Self(
            nn::conv2d_no_bias(inputs, outputs, kernel, config, vb.pp(0))?,
            nn::batch_norm(outputs, 1e-5, vb.pp(1))?,
        ))
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.1.forward_train(&x.apply(&self.0)?)
    }
}

struct Block {
    first: Unit,
    second: Unit,
    shortcut: Option<Unit>,
}

impl Block {
    fn new(sizes @ [_, outputs, stride]: [usize; 3], vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            first: Unit::new(sizes, 3, vb.pp("first"))?,
            second: Unit::new([outputs, outputs, 1], 3, vb.pp("second"))?,
            shortcut: (stride > 1)
                .then(|| Unit::new(sizes, 1, vb.pp("shortcut")))
                .transpose()?,
        })
    }

    fn forward(&self, x: Tensor) -> Result<Tensor> {
        let residual = self
            .second
            .forward(&self.first.forward(&x)?.apply(&Activation::Relu)?)?;
        let skipped = self
            .shortcut
            .as_ref()
            .map_or(Ok(x.clone()), |unit| unit.forward(&x))?;
        (residual + skipped)?.apply(&Activation::Relu)
    }
}

pub fn step(
    dtype: DType,
    device: &Device,
    save: Option<&Path>,
) -> Result<impl FnMut() -> Result<Tensor> + use<>> {
    let variables = VarMap::new();
    let vb = nn::var_builder_with(Generator::new(0), &variables, dtype, device);
    let stem = Unit::new([IMAGES.1, BLOCKS[0][0], 1], 3, vb.pp("stem"))?;
    let blocks = BLOCKS
        .into_iter()
        .enumerate()
        .map(|(index, sizes)| Block::new(sizes, vb.pp("blocks").pp(index)));
    let (blocks, head) = (
        blocks.collect::<Result<Vec<_>>>()?,
        nn::linear(BLOCKS[2][1], CLASSES, vb.pp("head"))?,
    );
    let images = Generator::new(1).randn(IMAGES, dtype, device)?;
    let labels = Generator::new(2).randint(0..CLASSES as i64, IMAGES.0, DType::I64, device)?;
    if let Some(folder) = save {
        variables.save(folder.join("start.safetensors"))?;
        let batch = HashMap::from([("images", images.clone()), ("labels", labels.clone())]);
        candle_core::safetensors::save(&batch, folder.join("batch.safetensors"))?;
    }
    let params = ParamsSGD {
        lr: 0.01,
        momentum: 0.9,
        weight_decay: 5e-4,
        ..Default::default()
    };
    let mut optimiser = SGD::with_params(variables.all_vars(), params)?;
    Ok(move || {
        let x = blocks.iter().try_fold(
            stem.forward(&images)?.apply(&Activation::Relu)?,
            |x, block| block.forward(x),
        )?;
        let pooled = nn::ops::avg_pool2d(&x, x.dim(2)?, 1, 0)?.flatten_from(1)?;
        let loss = nn::loss::CrossEntropy::new().of(&pooled.apply(&head)?, &labels)?;
        optimiser.backward_step(&loss)?;
        Ok(loss.detach())
    })
}
