//! Paged keys and values, and decode attention over them. An int8 cache is imitated: f32 holds its rounded values.

use crate::backend::{KvFormat, PAGE_TOKENS, Row, Setup};
use crate::model::Config;

pub struct Pages {
    config: Config,
    format: KvFormat,
    /// Each is `[layer][token][keys, then values]`, and is allocated when it is first written.
    pages: Vec<Vec<f32>>,
}

impl Pages {
    pub fn new(setup: &Setup) -> Self {
        Self { config: setup.config.clone(), format: setup.kv, pages: Vec::new() }
    }

    pub fn release(&mut self) {
        self.pages.clear();
    }

    /// Brings a row of queries, keys and values into the form that the cache holds and is searched with.
    pub fn encode(&self, qkv: &mut [f32], qk_norm: Option<&[f32]>) {
        if self.format == KvFormat::Native {
            return;
        }
        let config = &self.config;
        let (queries, kv) = qkv.split_at_mut(config.q_width());
        let keys = &mut kv[..config.kv_width()];
        // Both steps spread the keys' outlier channels, and leave every product of a query and a key as it was.
        if let Some(weights) = qk_norm {
            let scales = balancing_scales(weights);
            queries.iter_mut().zip(scales.iter().cycle()).for_each(|(query, scale)| *query *= scale);
            keys.iter_mut().zip(scales.iter().cycle()).for_each(|(key, scale)| *key /= scale);
        }
        queries.chunks_mut(config.head_dim).chain(keys.chunks_mut(config.head_dim)).for_each(hadamard);
        kv.chunks_mut(config.head_dim).for_each(round_to_int8);
    }

    /// Keeps the keys and values of an encoded row as token number `index` of `pages`.
    pub fn store(&mut self, layer: usize, pages: &[u32], index: usize, qkv: &[f32]) {
        let (page, kv) = (pages[index / PAGE_TOKENS] as usize, &qkv[self.config.q_width()..]);
        if page >= self.pages.len() {
            self.pages.resize(page + 1, Vec::new());
        }
        self.pages[page].resize(self.config.layers * PAGE_TOKENS * kv.len(), 0.0);
        self.pages[page][(layer * PAGE_TOKENS + index % PAGE_TOKENS) * kv.len()..][..kv.len()].copy_from_slice(kv);
    }

    fn tokens(&self, layer: usize, pages: &[u32], count: usize) -> impl Iterator<Item = &[f32]> {
        let width = 2 * self.config.kv_width();
        let of_page =
            move |&page: &u32| self.pages[page as usize][layer * PAGE_TOKENS * width..].chunks(width).take(PAGE_TOKENS);
        pages.iter().flat_map(of_page).take(count)
    }

    /// Adds to `output` what an encoded row's queries read from `row`'s prefix and the first `own` tokens after it.
    pub fn attend(&self, layer: usize, row: &Row<'_>, own: usize, qkv: &[f32], output: &mut [f32]) {
        let config = &self.config;
        let prefix = self.tokens(layer, row.prefix.pages, row.prefix.tokens.len());
        let tokens: Vec<&[f32]> = prefix.chain(self.tokens(layer, row.pages, own)).collect();
        let (size, group) = (config.head_dim, config.heads / config.kv_heads);
        for (head, (output, query)) in output.chunks_mut(size).zip(qkv.chunks(size)).enumerate() {
            let key = head / group * size;
            let scores: Vec<f32> =
                tokens.iter().map(|token| dot(query, &token[key..]) / (size as f32).sqrt()).collect();
            let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let mut total = 0.0;
            for (token, score) in tokens.iter().zip(scores) {
                let weight = (score - largest).exp();
                total += weight;
                output
                    .iter_mut()
                    .zip(&token[config.kv_width() + key..])
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            output.iter_mut().for_each(|sum| *sum /= total);
        }
    }
}

/// In eight separate sums, which the compiler can vectorize.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (left, right) in left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.iter().sum()
}

/// One scale for each RoPE pair, from the weights of the query norm and the key norm, which stand side by side.
fn balancing_scales(qk_norm: &[f32]) -> Vec<f32> {
    let pairs = qk_norm.len() / 4;
    let size = |first: usize| qk_norm[first].abs().max(qk_norm[first + pairs].abs()).max(1e-6);
    (0..pairs).map(|pair| (size(2 * pairs + pair) / size(pair)).sqrt().clamp(1.0 / 64.0, 64.0)).collect()
}

/// The orthonormal Walsh-Hadamard transform.
fn hadamard(head: &mut [f32]) {
    for stride in (0..head.len().ilog2()).map(|level| 1 << level) {
        for block in head.chunks_mut(2 * stride) {
            let (low, high) = block.split_at_mut(stride);
            low.iter_mut().zip(high).for_each(|(low, high)| (*low, *high) = (*low + *high, *low - *high));
        }
    }
    let scale = (head.len() as f32).sqrt().recip();
    head.iter_mut().for_each(|value| *value *= scale);
}

fn round_to_int8(head: &mut [f32]) {
    let largest = head.iter().fold(0.0, |largest, value| value.abs().max(largest));
    if largest > 0.0 {
        head.iter_mut().for_each(|value| *value = (*value * 127.0 / largest).round_ties_even() * (largest / 127.0));
    }
}
