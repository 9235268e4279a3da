//! The groups' settings, and how one learning rate moves them all.

use super::Rule;

#[derive(Clone, Debug, Default)]
pub(crate) struct Rates {
    /// What each group steps with now. There is at least one.
    pub groups: Vec<Rule>,
    /// The rate that each was made with.
    pub base: Vec<f64>,
}

impl Rates {
    pub(super) fn add(&mut self, rule: Rule) {
        self.base.push(rule.rate());
        self.groups.push(rule);
        self.set_first(self.groups[0].rate());
    }

    pub(super) fn set_first(&mut self, rate: f64) {
        let first = self.base[0];
        for (group, &base) in self.groups.iter_mut().zip(&self.base) {
            *group = group.at_rate(match first {
                _ if base == first => rate,
                // Nothing is a multiple of zero.
                0.0 => base,
                _ => base * (rate / first),
            });
        }
    }
}
