//! The update. It rounds in the order of candle's `AdamW`, and `kernels/adamw.cu` is its twin.

use candle_nn::ParamsAdamW;

/// What changes from step to step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Schedule {
    pub steps: u64,
    pub rate: f32,
    pub decay: f32,
    first_correction: f32,
    second_correction: f32,
}

impl Schedule {
    pub(super) fn new(params: &ParamsAdamW, steps: u64) -> Self {
        Self {
            steps,
            rate: params.lr as f32,
            decay: (1.0 - params.lr * params.weight_decay) as f32,
            first_correction: correction(params.beta1, steps),
            second_correction: correction(params.beta2, steps),
        }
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

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Constants {
    beta1: f32,
    beta2: f32,
    one_minus_beta1: f32,
    one_minus_beta2: f32,
    epsilon: f32,
}

impl Constants {
    pub(super) fn new(params: &ParamsAdamW) -> Self {
        Self {
            beta1: params.beta1 as f32,
            beta2: params.beta2 as f32,
            one_minus_beta1: (1.0 - params.beta1) as f32,
            one_minus_beta2: (1.0 - params.beta2) as f32,
            epsilon: params.eps as f32,
        }
    }

    /// Its fields' bits, in order.
    #[cfg(feature = "cuda")]
    pub(super) fn words(&self) -> [u32; 5] {
        let Self {
            beta1,
            beta2,
            one_minus_beta1,
            one_minus_beta2,
            epsilon,
        } = *self;
        [beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon].map(f32::to_bits)
    }

    /// Updates both moments, and gives the new parameter.
    #[inline(always)]
    pub(super) fn update(
        &self,
        now: &Schedule,
        parameter: f32,
        gradient: f32,
        first: &mut f32,
        second: &mut f32,
    ) -> f32 {
        *first = *first * self.beta1 + gradient * self.one_minus_beta1;
        *second = *second * self.beta2 + gradient * gradient * self.one_minus_beta2;
        let direction = *first * now.first_correction
            / ((*second * now.second_correction).sqrt() + self.epsilon);
        parameter * now.decay - direction * now.rate
    }
}
