//! The pool of KV pages, and how many of them the running answers may yet need.

use crate::backend::{BURST_STEPS, MOST_ROW_STEPS, PAGE_TOKENS};

// `Demand` counts on a running answer filling exactly one page a burst.
const _: () = assert!(BURST_STEPS == PAGE_TOKENS);

/// With drafts, answers fill pages at their own pace. One may then hold so many more than `Demand` would give it.
pub const LEAD_PAGES: usize = MOST_ROW_STEPS / PAGE_TOKENS;

pub struct Pool {
    free: Vec<u32>,
    /// Pages from this one on were never handed out, so that a large pool costs nothing to set up.
    untouched: u32,
}

impl Pool {
    pub fn new() -> Self {
        Self { free: Vec::new(), untouched: 0 }
    }

    /// Admission, by way of `Demand`, makes sure that a page is left.
    pub fn take(&mut self) -> u32 {
        if let Some(page) = self.free.pop() {
            return page;
        }
        let page = self.untouched;
        self.untouched += 1;
        page
    }

    pub fn give_back(&mut self, pages: &mut Vec<u32>) {
        self.free.extend(pages.drain(..).rev());
    }
}

/// The pages in use in each coming burst, if every answer runs to `max_tokens`. Old answers return their pages before
/// young ones need all of theirs, so the peak is less than the sum of the answers' worst cases.
///
/// With a `lead`, each answer counts as holding so many more pages. If that fits, then whatever a burst with drafts does
/// to the answers' ages, plain bursts can still finish them all.
pub struct Demand {
    pages: Vec<usize>,
    lead: usize,
}

impl Demand {
    /// An answer lasts `answers_by_age.len()` bursts at most. `answers_by_age[age]` answers have filled `age` pages, and
    /// prefixes of `prefix_pages_by_age[age]` pages in all have their youngest answer among those.
    pub fn new(answers_by_age: &[usize], prefix_pages_by_age: &[usize], lead: usize) -> Self {
        let mut pages = vec![0; answers_by_age.len()];
        let (mut answers, mut held) = (0, 0);
        for age in 0..pages.len() {
            // The last burst that an answer of this age can run in. All younger answers can run in it too.
            let burst = pages.len() - 1 - age;
            answers += answers_by_age[age];
            held += answers_by_age[age] * age + prefix_pages_by_age[age];
            // No lead takes an answer past its last page.
            let oldest = answers_by_age[..=age].iter().rev().zip((1..=lead).rev());
            let excess: usize = oldest.map(|(answers, pages)| answers * pages).sum();
            pages[burst] = held + answers * (burst + 1 + lead) - excess;
        }
        Self { pages, lead }
    }

    pub fn fits(&self, pool: usize) -> bool {
        self.pages.iter().all(|&used| used <= pool)
    }

    /// What a new answer holds in each burst.
    fn own_pages(&self) -> impl Iterator<Item = usize> + use<> {
        let last = self.pages.len();
        (1 + self.lead..).map(move |pages| pages.min(last))
    }

    /// How many new answers fit in a pool of `pool` pages, beside a new prefix.
    pub fn room(&self, pool: usize, prefix_pages: usize) -> usize {
        let fitting = self.pages.iter().zip(self.own_pages());
        fitting.map(|(used, own)| pool.saturating_sub(used + prefix_pages) / own).min().unwrap_or(0)
    }

    pub fn add(&mut self, answers: usize, prefix_pages: usize) {
        let own_pages = self.own_pages();
        self.pages.iter_mut().zip(own_pages).for_each(|(used, own)| *used += prefix_pages + answers * own);
    }
}
