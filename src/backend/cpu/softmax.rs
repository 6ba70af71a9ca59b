//! The distribution that one row of logits stands for.

pub struct Distribution<'a> {
    logits: &'a [f32],
    temperature: f32,
    largest: f32,
    /// Proportional to the probabilities.
    masses: Vec<f32>,
    total: f64,
}

impl<'a> Distribution<'a> {
    pub fn new(logits: &'a [f32], temperature: f32) -> Self {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let masses: Vec<f32> = logits.iter().map(|logit| ((logit - largest) / temperature).exp()).collect();
        let total = masses.iter().map(|&mass| f64::from(mass)).sum();
        Self { logits, temperature, largest, masses, total }
    }

    pub fn logprob(&self, token: u32) -> f32 {
        (self.logits[token as usize] - self.largest) / self.temperature - self.total.ln() as f32
    }

    pub fn entropy(&self) -> f32 {
        let weighted =
            self.masses.iter().zip(self.logits).map(|(mass, logit)| f64::from(mass * (logit - self.largest)));
        (self.total.ln() - weighted.sum::<f64>() / self.total / f64::from(self.temperature)) as f32
    }

    /// The first of the likeliest tokens. Like `sample`, it gives `None` if the logits are not finite.
    pub fn likeliest(&self) -> Option<u32> {
        self.logits.iter().position(|&logit| logit == self.largest && self.total.is_finite()).map(|token| token as u32)
    }

    /// The token at which the cumulative probability passes `unit`, a number in [0, 1).
    pub fn sample(&self, unit: f32) -> Option<u32> {
        let (target, mut sum) = (f64::from(unit) * self.total, 0.0);
        let passes = |&mass: &f32| {
            sum += f64::from(mass);
            sum > target
        };
        self.masses.iter().position(passes).map(|token| token as u32)
    }

    /// Writes the loss's gradient by each logit, given that by the log-prob of `token`.
    pub fn backward(&self, token: u32, d_logprob: f32, d_logits: &mut [f32]) {
        let scale = d_logprob / self.temperature;
        let per_mass = -scale / self.total as f32;
        d_logits.iter_mut().zip(&self.masses).for_each(|(d_logit, mass)| *d_logit = per_mass * mass);
        d_logits[token as usize] += scale;
    }
}
