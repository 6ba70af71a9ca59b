//! How many tokens a GPU's passes feed. It follows from counts and never from a clock, so a seed still fixes the run.

use super::LEVELS;

/// Drafts by their level, summed over passes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub offered: [usize; LEVELS],
    pub taken: [usize; LEVELS],
    /// The running rows of each pass.
    pub row_passes: usize,
    pub accepted: usize,
}

/// A pass's time, as the bytes that the card could read in it. The constants are an H100's, and other cards' ratios of
/// arithmetic to bandwidth are near enough.
#[derive(Clone, Copy, Debug)]
pub struct PassCost {
    pub layers: usize,
    /// Of the matrices that a token is multiplied by.
    pub weights: usize,
    pub weight_bytes: usize,
    /// What the mixers read for the batch: KV pages, and recurrent states.
    pub kv_bytes: usize,
}

impl PassCost {
    const FLOPS_PER_BYTE: f64 = 200.0;
    /// The starts and ends of a layer's kernels.
    const LAYER_BYTES: f64 = 50e6;
    /// The drafter's kernels, and wider attention.
    const DRAFTING_FACTOR: f64 = 1.08;

    fn of(self, tokens: usize) -> f64 {
        let arithmetic = (2 * self.weights * whole_tiles(tokens)) as f64 / Self::FLOPS_PER_BYTE;
        self.layers as f64 * Self::LAYER_BYTES + arithmetic.hypot(self.weight_bytes as f64) + self.kv_bytes as f64
    }
}

/// A product takes as long for these many tokens.
fn whole_tiles(tokens: usize) -> usize {
    [8, 16, 32, 64, 96, 128, 192].into_iter().find(|&tile| tile >= tokens).unwrap_or(tokens.next_multiple_of(128))
}

/// What one turn of the engine has learned about its drafts.
#[derive(Default)]
pub struct Budget {
    /// Accepted drafts, and as many as their levels promised. Older bursts count less.
    accepted: f64,
    promised: f64,
    /// Coming bursts in which looking for drafts is not worth its time.
    resting: usize,
}

impl Budget {
    /// Drafts of this much promise are taken as having held, so that a few misses do not end drafting.
    const PRIOR: f64 = 8.0;
    const DECAY: f64 = 0.8;

    const REST_BURSTS: usize = 3;
    /// Tokens a row and pass.
    const HOPELESS: f64 = 0.02;

    /// Before every burst.
    pub fn looks_for_drafts(&mut self) -> bool {
        let was_resting = self.resting > 0;
        self.resting = self.resting.saturating_sub(1);
        !was_resting
    }

    /// Text that offers next to nothing now will hardly offer more a burst later. A few rows say too little.
    pub fn rest_if_hopeless(&mut self, rows: usize, recent: &Counts) {
        if rows >= 32 && promise(&recent.offered) < Self::HOPELESS * recent.row_passes as f64 {
            self.resting = Self::REST_BURSTS;
        }
    }

    /// After every burst, even one without drafts.
    pub fn observe(&mut self, counts: &Counts) {
        self.accepted = Self::DECAY * self.accepted + counts.accepted as f64;
        self.promised = Self::DECAY * self.promised + promise(&counts.taken);
    }

    /// The slots, up to `most`, that give the most tokens for the time. `None` if plain decoding does. `recent` stands
    /// for the drafts that the coming passes will offer.
    pub fn slots(&self, rows: usize, recent: &Counts, cost: PassCost, most: usize) -> Option<usize> {
        let trust = (self.accepted + Self::PRIOR) / (self.promised + Self::PRIOR);
        let tokens = |slots: usize| {
            let (mut spare, mut tokens) = ((slots - rows) as f64, rows as f64);
            for (level, &offered) in recent.offered.iter().enumerate().rev() {
                let taken = spare.min((offered * rows) as f64 / recent.row_passes.max(1) as f64);
                tokens += taken * (trust * chance(level)).min(1.0);
                spare -= taken;
            }
            tokens
        };
        let (mut best, mut best_rate) = (None, PassCost::DRAFTING_FACTOR * rows as f64 / cost.of(rows));
        for slots in (rows + 1..=most).filter(|&slots| slots == whole_tiles(slots)) {
            let rate = tokens(slots) / cost.of(slots);
            if rate > best_rate {
                (best, best_rate) = (Some(slots), rate);
            }
        }
        best
    }
}

/// How many of these drafts, counted by level, should hold.
fn promise(drafts: &[usize; LEVELS]) -> f64 {
    drafts.iter().enumerate().map(|(level, &count)| count as f64 * chance(level)).sum()
}

/// The middle of the level's range.
fn chance(level: usize) -> f64 {
    (level as f64 + 0.5) / LEVELS as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a 1.7B model in 8 bits, where each row offers three drafts of this level.
    fn slots(budget: &Budget, rows: usize, level: usize) -> Option<usize> {
        let cost = PassCost { layers: 24, weights: 17e8 as usize, weight_bytes: 18e8 as usize, kv_bytes: rows << 24 };
        let mut recent = Counts { row_passes: 10, ..Counts::default() };
        recent.offered[level] = 30;
        budget.slots(rows, &recent, cost, 1024)
    }

    #[test]
    fn a_small_batch_takes_unlikely_drafts_and_a_large_one_only_likely_ones() {
        let budget = Budget::default();
        assert_eq!([4, 256].map(|rows| slots(&budget, rows, 2)), [Some(16), None]);
        assert_eq!([4, 256].map(|rows| slots(&budget, rows, 14)), [Some(16), Some(1024)]);
    }

    #[test]
    fn text_without_repeats_is_searched_every_fourth_burst() {
        let looks = |offered| {
            let (mut budget, mut recent) = (Budget::default(), Counts { row_passes: 100, ..Counts::default() });
            recent.offered[8] = offered;
            let burst = |_: &usize| budget.looks_for_drafts().then(|| budget.rest_if_hopeless(100, &recent)).is_some();
            (0..6).filter(burst).collect::<Vec<_>>()
        };
        assert_eq!((looks(1), looks(20)), (vec![0, 4], (0..6).collect()));
    }

    #[test]
    fn misses_end_drafting_for_a_while() {
        let (mut budget, mut missed) = (Budget::default(), Counts::default());
        missed.taken[8] = 1000;
        budget.observe(&missed);
        assert_eq!(slots(&budget, 4, 8), None);
        (0..20).for_each(|_| budget.observe(&Counts::default()));
        assert_eq!(slots(&budget, 4, 8), Some(16));
    }
}
