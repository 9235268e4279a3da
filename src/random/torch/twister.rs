//! MT19937, a whole state at a time so that its loops vectorise.

use crate::dispatch::simd::vectorised;

const WORDS: usize = 624;
const SHIFT: usize = 397;

/// The 32-bit Mersenne Twister.
#[derive(Clone)]
pub(super) struct Twister {
    state: [u32; WORDS],
    /// How many words of `state` have been handed out.
    used: usize,
}

impl Twister {
    pub(super) fn new(seed: u32) -> Self {
        let mut state = [seed; WORDS];
        for i in 1..WORDS {
            let last = state[i - 1];
            state[i] = (last ^ (last >> 30))
                .wrapping_mul(1_812_433_253)
                .wrapping_add(i as u32);
        }
        Self { state, used: WORDS }
    }

    /// The next `words.len()` words.
    pub(super) fn fill(&mut self, mut words: &mut [u32]) {
        while !words.is_empty() {
            if self.used == WORDS {
                vectorised!(twist(&mut self.state));
                self.used = 0;
            }
            let (now, later) = words.split_at_mut(words.len().min(WORDS - self.used));
            vectorised!(temper(&self.state[self.used..], now));
            self.used += now.len();
            words = later;
        }
    }
}

#[inline(always)]
fn twist(state: &mut [u32; WORDS]) {
    let next = |word: u32, following: u32, far: u32| {
        let joined = word & 0x8000_0000 | following & 0x7FFF_FFFF;
        far ^ joined >> 1 ^ (joined & 1).wrapping_neg() & 0x9908_B0DF
    };
    for i in 0..WORDS - SHIFT {
        state[i] = next(state[i], state[i + 1], state[i + SHIFT]);
    }
    for i in WORDS - SHIFT..WORDS - 1 {
        state[i] = next(state[i], state[i + 1], state[i + SHIFT - WORDS]);
    }
    state[WORDS - 1] = next(state[WORDS - 1], state[0], state[SHIFT - 1]);
}

#[inline(always)]
fn temper(state: &[u32], words: &mut [u32]) {
    for (word, &y) in words.iter_mut().zip(state) {
        let y = y ^ y >> 11;
        let y = y ^ y << 7 & 0x9D2C_5680;
        let y = y ^ y << 15 & 0xEFC6_0000;
        *word = y ^ y >> 18;
    }
}
