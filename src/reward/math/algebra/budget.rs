//! Bounds the work on one answer with no timer, so that a score never depends on the machine.

pub struct Budget {
    /// Bits of exact intermediate results. With none left, floats decide.
    bits: u64,
    /// Operations and comparisons. With none left, nothing more is equal.
    steps: u64,
}

impl Budget {
    pub fn new() -> Self {
        Self { bits: 1 << 18, steps: 1 << 17 }
    }

    /// `None` if no step is left.
    pub fn step(&mut self) -> Option<()> {
        self.steps = self.steps.checked_sub(1)?;
        Some(())
    }

    pub fn has_bits(&self) -> bool {
        self.bits > 0
    }

    pub fn spend_bits(&mut self, bits: u64) {
        self.bits = self.bits.saturating_sub(bits);
    }
}
