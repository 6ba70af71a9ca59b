//! The KV pages that conversations hold, during their turns and between them.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeBounds;
use std::rc::{Rc, Weak};

use super::pages::Pool;
use crate::backend::{Append, KvCache, PAGE_TOKENS, Paged};

/// Tokens that are cached once for all conversations that start with them.
pub struct Prefix {
    tokens: Vec<u32>,
    pages: Vec<u32>,
}

impl Prefix {
    pub fn prefill(&self) -> Append<'_> {
        let own = Paged { tokens: 0, pages: &self.pages, slot: 0 };
        Append { cache: KvCache { prefix: Paged::default(), own }, tokens: &self.tokens }
    }
}

struct Cache {
    prefix: Rc<Prefix>,
    /// The cached tokens after the prefix.
    own: Vec<u32>,
    pages: Vec<u32>,
}

/// One cache for each owner, a conversation's number.
pub struct Caches {
    pool: Pool,
    pub free_pages: usize,
    caches: BTreeMap<usize, Cache>,
    prefixes: HashMap<Vec<u32>, Weak<Prefix>>,
}

impl Caches {
    pub fn new(pages: usize) -> Self {
        Self { pool: Pool::new(), free_pages: pages, caches: BTreeMap::new(), prefixes: HashMap::new() }
    }

    pub fn view(&self, owner: usize) -> KvCache<'_> {
        let Cache { prefix, own, pages } = &self.caches[&owner];
        KvCache {
            prefix: Paged { tokens: prefix.tokens.len(), pages: &prefix.pages, slot: 0 },
            own: Paged { tokens: own.len(), pages, slot: 0 },
        }
    }

    pub fn cached_tokens(&self, owner: usize) -> Option<usize> {
        self.caches.get(&owner).map(|cache| cache.prefix.tokens.len() + cache.own.len())
    }

    /// The highest of these owners that has a cache.
    pub fn youngest(&self, owners: impl RangeBounds<usize>) -> Option<usize> {
        self.caches.range(owners).next_back().map(|(&owner, _)| owner)
    }

    /// The pages that `reserve` would take.
    pub fn missing_pages(&self, owner: usize, prefix: &[u32], tokens: usize) -> usize {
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
        let mut fresh = None;
        let cache = self.caches.entry(owner).or_insert_with(|| {
            let prefix = self.prefixes.get(prefix).and_then(Weak::upgrade).unwrap_or_else(|| {
                let pages = (0..prefix.len().div_ceil(PAGE_TOKENS)).map(|_| self.pool.take()).collect();
                let new = fresh.insert(Rc::new(Prefix { tokens: prefix.to_vec(), pages }));
                self.prefixes.insert(prefix.to_vec(), Rc::downgrade(new));
                Rc::clone(new)
            });
            Cache { prefix, own: Vec::new(), pages: Vec::new() }
        });
        while cache.pages.len() * PAGE_TOKENS < tokens - cache.prefix.tokens.len() {
            cache.pages.push(self.pool.take());
        }
        fresh
    }

    /// Notes that the engine has brought the cache up to `tokens`.
    pub fn record(&mut self, owner: usize, tokens: &[u32]) {
        let cache = self.caches.get_mut(&owner).expect("its pages were reserved");
        cache.own.extend(&tokens[cache.prefix.tokens.len() + cache.own.len()..]);
    }

    /// Keeps only what `tokens` starts with.
    pub fn rewind(&mut self, owner: usize, tokens: &[u32]) {
        let Some(cache) = self.caches.get_mut(&owner) else { return };
        let Some(rest) = tokens.strip_prefix(&cache.prefix.tokens[..]) else { return self.release(owner) };
        let common = cache.own.iter().zip(rest).take_while(|(cached, wanted)| cached == wanted).count();
        cache.own.truncate(common);
        let spare = cache.pages.split_off(common.div_ceil(PAGE_TOKENS));
        self.give_back(spare);
    }

    pub fn release(&mut self, owner: usize) {
        let Some(cache) = self.caches.remove(&owner) else { return };
        self.give_back(cache.pages);
        if let Some(prefix) = Rc::into_inner(cache.prefix) {
            self.prefixes.remove(&prefix.tokens);
            self.give_back(prefix.pages);
        }
    }

    fn give_back(&mut self, mut pages: Vec<u32>) {
        self.free_pages += pages.len();
        self.pool.give_back(&mut pages);
    }
}
