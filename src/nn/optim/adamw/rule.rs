//! The update. It rounds in the order of candle's `AdamW`, and `kernels/adamw.cu` is its twin.

use candle_nn::ParamsAdamW;

/// `Settings` in `adamw.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(super) struct Settings {
    exact_betas: [f64; 2],
    betas: [f32; 2],
    one_minus_betas: [f32; 2],
    rate: f32,
    decay: f32,
    epsilon: f32,
    padding: u32,
}

const _: () = assert!(size_of::<Settings>() == 48);

impl Settings {
    pub(super) fn new(params: &ParamsAdamW) -> Self {
        let exact_betas = [params.beta1, params.beta2];
        Self {
            exact_betas,
            betas: exact_betas.map(|beta| beta as f32),
            one_minus_betas: exact_betas.map(|beta| (1.0 - beta) as f32),
            rate: params.lr as f32,
            decay: (1.0 - params.lr * params.weight_decay) as f32,
            epsilon: params.eps as f32,
            padding: 0,
        }
    }

    /// What takes each moment's bias towards zero away, in the step with this number.
    pub(super) fn corrections(&self, steps: u64) -> [f32; 2] {
        self.exact_betas.map(|beta| correction(beta, steps))
    }

    /// Updates both moments, and gives the new parameter.
    #[inline(always)]
    pub(super) fn update(
        &self,
        corrections: [f32; 2],
        parameter: f32,
        gradient: f32,
        first: &mut f32,
        second: &mut f32,
    ) -> f32 {
        *first = *first * self.betas[0] + gradient * self.one_minus_betas[0];
        *second = *second * self.betas[1] + gradient * gradient * self.one_minus_betas[1];
        let direction =
            *first * corrections[0] / ((*second * corrections[1]).sqrt() + self.epsilon);
        parameter * self.decay - direction * self.rate
    }
}

/// `1 / (1 - beta^steps)`. Unlike `powi`, this rounds alike on every device.
fn correction(mut beta: f64, mut steps: u64) -> f32 {
    let mut power = 1.0;
    while steps > 0 {
        if steps & 1 == 1 {
            power *= beta;
        }
        (steps, beta) = (steps >> 1, beta * beta);
    }
    (1.0 / (1.0 - power)) as f32
}
