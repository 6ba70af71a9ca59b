//! The KV pages and state slots that conversations hold, during their turns and between them.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeBounds;
use std::rc::{Rc, Weak};

use super::pages::Pool;
use super::slots::Slots;
use crate::backend::{Append, Capacity, KvCache, PAGE_TOKENS, Paged};

/// Tokens that are cached once for all conversations that start with them.
pub struct Prefix {
    tokens: Vec<u32>,
    pages: Vec<u32>,
    slot: u32,
}

impl Prefix {
    pub fn prefill(&self) -> Append<'_> {
        let own = Paged { tokens: 0, pages: &self.pages, slot: self.slot };
        Append { cache: KvCache { prefix: Paged::default(), own }, tokens: &self.tokens }
    }
}

struct Cache {
    prefix: Rc<Prefix>,
    /// The cached tokens after the prefix.
    own: Vec<u32>,
    pages: Vec<u32>,
    slot: u32,
}

/// One cache for each owner, a conversation's number.
pub struct Caches {
    pool: Pool,
    free_pages: usize,
    slots: Slots,
    is_recurrent: bool,
    caches: BTreeMap<usize, Cache>,
    prefixes: HashMap<Vec<u32>, Weak<Prefix>>,
}

impl Caches {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            pool: Pool::new(),
            free_pages: capacity.pages,
            slots: Slots::new(capacity.slots),
            is_recurrent: capacity.slots.is_some(),
            caches: BTreeMap::new(),
            prefixes: HashMap::new(),
        }
    }

    pub fn view(&self, owner: usize) -> KvCache<'_> {
        let Cache { prefix, own, pages, slot } = &self.caches[&owner];
        KvCache {
            prefix: Paged { tokens: prefix.tokens.len(), pages: &prefix.pages, slot: prefix.slot },
            own: Paged { tokens: own.len(), pages, slot: *slot },
        }
    }

    pub fn cached_tokens(&self, owner: usize) -> Option<usize> {
        self.caches.get(&owner).map(|cache| cache.prefix.tokens.len() + cache.own.len())
    }

    /// The highest of these owners that has a cache.
    pub fn youngest(&self, owners: impl RangeBounds<usize>) -> Option<usize> {
        self.caches.range(owners).next_back().map(|(&owner, _)| owner)
    }

    /// Whether `reserve` would find its slots, and leave `spare_pages`.
    pub fn has_room(&self, owner: usize, prefix: &[u32], tokens: usize, spare_pages: usize) -> bool {
        let missing_slots =
            if self.caches.contains_key(&owner) { 0 } else { 1 + usize::from(!self.prefixes.contains_key(prefix)) };
        missing_slots <= self.slots.free && self.missing_pages(owner, prefix, tokens) + spare_pages <= self.free_pages
    }

    /// The pages that `reserve` would take.
    fn missing_pages(&self, owner: usize, prefix: &[u32], tokens: usize) -> usize {
        let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS);
        match self.caches.get(&owner) {
            Some(cache) => pages(tokens - cache.prefix.tokens.len()).saturating_sub(cache.pages.len()),
            None if self.prefixes.contains_key(prefix) => pages(tokens - prefix.len()),
            None => pages(prefix.len()) + pages(tokens - prefix.len()),
        }
    }

    /// Makes room for `tokens` in all. An owner without a cache starts one from `prefix`, which is returned if it has
    /// yet to be prefilled.
    pub fn reserve(&mut self, owner: usize, prefix: &[u32], tokens: usize) -> Option<Rc<Prefix>> {
        self.free_pages -= self.missing_pages(owner, prefix, tokens);
        let mut new_prefix = None;
        if !self.caches.contains_key(&owner) {
            let prefix = match self.prefixes.get(prefix).and_then(Weak::upgrade) {
                Some(shared) => shared,
                None => {
                    let allocated = self.allocate_prefix(prefix);
                    new_prefix = Some(Rc::clone(&allocated));
                    allocated
                }
            };
            self.caches.insert(owner, Cache { prefix, own: Vec::new(), pages: Vec::new(), slot: self.slots.take() });
        }
        let cache = self.caches.get_mut(&owner).expect("it has one by now");
        while cache.pages.len() * PAGE_TOKENS < tokens - cache.prefix.tokens.len() {
            cache.pages.push(self.pool.take());
        }
        new_prefix
    }

    fn allocate_prefix(&mut self, tokens: &[u32]) -> Rc<Prefix> {
        let pages = (0..tokens.len().div_ceil(PAGE_TOKENS)).map(|_| self.pool.take()).collect();
        let prefix = Rc::new(Prefix { tokens: tokens.to_vec(), pages, slot: self.slots.take() });
        self.prefixes.insert(tokens.to_vec(), Rc::downgrade(&prefix));
        prefix
    }

    /// Notes that the engine has brought the cache up to `tokens`.
    pub fn record(&mut self, owner: usize, tokens: &[u32]) {
        let cache = self.caches.get_mut(&owner).expect("its pages were reserved");
        cache.own.extend(&tokens[cache.prefix.tokens.len() + cache.own.len()..]);
    }

    /// Keeps only what `tokens` starts with. A recurrent state cannot go back, so it then starts over from the prefix.
    pub fn rewind(&mut self, owner: usize, tokens: &[u32]) {
        let Some(cache) = self.caches.get_mut(&owner) else { return };
        let Some(rest) = tokens.strip_prefix(&cache.prefix.tokens[..]) else { return self.release(owner) };
        let common = cache.own.iter().zip(rest).take_while(|(cached, wanted)| cached == wanted).count();
        let kept = if self.is_recurrent && common < cache.own.len() { 0 } else { common };
        cache.own.truncate(kept);
        let spare = cache.pages.split_off(kept.div_ceil(PAGE_TOKENS));
        self.give_back(spare);
    }

    pub fn release(&mut self, owner: usize) {
        let Some(cache) = self.caches.remove(&owner) else { return };
        self.give_back(cache.pages);
        self.slots.give_back(cache.slot);
        if let Some(prefix) = Rc::into_inner(cache.prefix) {
            self.prefixes.remove(&prefix.tokens);
            self.give_back(prefix.pages);
            self.slots.give_back(prefix.slot);
        }
    }

    fn give_back(&mut self, mut pages: Vec<u32>) {
        self.free_pages += pages.len();
        self.pool.give_back(&mut pages);
    }
}
