//! The updates in F32. They round in the order of candle's and PyTorch's, and `kernels/optimiser.cu` is their twin.

use super::Rule;

/// `Settings` in `optimiser.cu`. SGD's momentum is the first beta.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Settings {
    exact_betas: [f64; 2],
    betas: [f32; 2],
    one_minus_betas: [f32; 2],
    rate: f32,
    /// What AdamW keeps of a parameter, or what SGD adds of it to its gradient.
    decay: f32,
    epsilon: f32,
    /// Two for AdamW, and one or none for SGD.
    pub moments: u16,
    nesterov: u16,
}

const _: () = assert!(size_of::<Settings>() == 48);

impl Settings {
    pub(super) fn new(rule: &Rule) -> Self {
        let shared = Self {
            rate: rule.rate() as f32,
            moments: rule.moments() as u16,
            ..Self::default()
        };
        match rule {
            Rule::AdamW(params) => {
                let exact_betas = [params.beta1, params.beta2];
                Self {
                    exact_betas,
                    betas: exact_betas.map(|beta| beta as f32),
                    one_minus_betas: exact_betas.map(|beta| (1.0 - beta) as f32),
                    decay: (1.0 - params.lr * params.weight_decay) as f32,
                    epsilon: params.eps as f32,
                    ..shared
                }
            }
            Rule::Sgd(params) => Self {
                betas: [params.momentum as f32, 0.0],
                decay: params.weight_decay as f32,
                nesterov: params.nesterov.into(),
                ..shared
            },
        }
    }

    /// What takes each moment's bias towards zero away, in the step with this number.
    pub(super) fn corrections(&self, steps: u64) -> [f32; 2] {
        self.exact_betas.map(|beta| correction(beta, steps))
    }

    /// Updates the moments, of which the rule has `N`, and gives the new parameter.
    #[inline(always)]
    pub(super) fn update<const N: usize>(
        &self,
        corrections: [f32; 2],
        parameter: f32,
        gradient: f32,
        moments: &mut [f32; N],
    ) -> f32 {
        match &mut moments[..] {
            [first, second] => {
                *first = *first * self.betas[0] + gradient * self.one_minus_betas[0];
                *second = *second * self.betas[1] + gradient * gradient * self.one_minus_betas[1];
                let direction =
                    *first * corrections[0] / ((*second * corrections[1]).sqrt() + self.epsilon);
                parameter * self.decay - direction * self.rate
            }
            [velocity] => {
                let gradient = gradient + parameter * self.decay;
                *velocity = *velocity * self.betas[0] + gradient;
                let direction = if self.nesterov == 1 {
                    gradient + *velocity * self.betas[0]
                } else {
                    *velocity
                };
                parameter - direction * self.rate
            }
            _ => parameter - (gradient + parameter * self.decay) * self.rate,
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
