//! Paged keys and values, and decode attention over them. An int8 cache is imitated: f32 holds its rounded values.

use crate::backend::{KvCache, KvFormat, PAGE_TOKENS, Paged, Setup};
use crate::model::Heads;

pub struct Pages {
    heads: Heads,
    layers: usize,
    format: KvFormat,
    /// Each is `[attention layer][token][keys, then values]`, and is allocated when it is first written.
    pages: Vec<Vec<f32>>,
}

impl Pages {
    pub fn new(setup: &Setup) -> Self {
        Self {
            heads: setup.config.heads(),
            layers: setup.config.attention_layers(),
            format: setup.kv,
            pages: Vec::new(),
        }
    }

    /// Brings a row of queries, keys and values into the form that the cache holds and is searched with.
    pub fn encode(&self, qkv: &mut [f32], qk_norm: Option<&[f32]>) {
        if self.format == KvFormat::Native {
            return;
        }
        let (queries, kv) = qkv.split_at_mut(self.heads.q_width());
        let keys = &mut kv[..self.heads.kv_width()];
        // Both steps spread the keys' outlier channels, and leave every product of a query and a key as it was.
        if let Some(weights) = qk_norm {
            let scales = balancing_scales(weights, self.heads);
            queries.iter_mut().zip(scales.iter().cycle()).for_each(|(query, scale)| *query *= scale);
            keys.iter_mut().zip(scales.iter().cycle()).for_each(|(key, scale)| *key /= scale);
        }
        queries.chunks_mut(self.heads.dim).chain(keys.chunks_mut(self.heads.dim)).for_each(hadamard);
        kv.chunks_mut(self.heads.dim).for_each(round_to_int8);
    }

    /// Keeps the keys and values of an encoded row as the token that follows those of `after`.
    pub fn store(&mut self, layer: usize, after: Paged<'_>, qkv: &[f32]) {
        let (page, slot) = (after.pages[after.tokens / PAGE_TOKENS] as usize, after.tokens % PAGE_TOKENS);
        let kv = &qkv[self.heads.q_width()..];
        if page >= self.pages.len() {
            self.pages.resize(page + 1, Vec::new());
        }
        self.pages[page].resize(self.layers * PAGE_TOKENS * kv.len(), 0.0);
        self.pages[page][(layer * PAGE_TOKENS + slot) * kv.len()..][..kv.len()].copy_from_slice(kv);
    }

    fn tokens(&self, layer: usize, paged: Paged<'_>) -> impl Iterator<Item = &[f32]> {
        let width = 2 * self.heads.kv_width();
        let of_page =
            move |&page: &u32| self.pages[page as usize][layer * PAGE_TOKENS * width..].chunks(width).take(PAGE_TOKENS);
        paged.pages.iter().flat_map(of_page).take(paged.tokens)
    }

    /// What an encoded row's queries read from a cache, `[q_width]`.
    pub fn attend(&self, layer: usize, cache: KvCache<'_>, qkv: &[f32]) -> Vec<f32> {
        let heads = self.heads;
        let tokens: Vec<&[f32]> = self.tokens(layer, cache.prefix).chain(self.tokens(layer, cache.own)).collect();
        let mut attended = vec![0.0; heads.q_width()];
        for (head, (output, query)) in attended.chunks_mut(heads.dim).zip(qkv.chunks(heads.dim)).enumerate() {
            let key = head / heads.group() * heads.dim;
            let value = heads.kv_width() + key;
            let scores: Vec<f32> =
                tokens.iter().map(|token| dot(query, &token[key..]) / (heads.dim as f32).sqrt()).collect();
            let row_max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let mut row_sum = 0.0;
            for (token, score) in tokens.iter().zip(scores) {
                let weight = (score - row_max).exp();
                row_sum += weight;
                output.iter_mut().zip(&token[value..]).for_each(|(sum, value)| *sum += weight * value);
            }
            output.iter_mut().for_each(|sum| *sum /= row_sum);
        }
        attended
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

/// One scale for each of a head's channels, from the weights of the query norm and the key norm, which stand side by
/// side. The two channels that RoPE mixes get the same.
fn balancing_scales(qk_norm: &[f32], heads: Heads) -> Vec<f32> {
    let (queries, keys) = qk_norm.split_at(heads.dim);
    let scale = |channel: usize| {
        let partner = if channel < heads.rotary_dim { channel ^ (heads.rotary_dim / 2) } else { channel };
        let size = |weights: &[f32]| weights[channel].abs().max(weights[partner].abs()).max(1e-6);
        (size(keys) / size(queries)).sqrt().clamp(1.0 / 64.0, 64.0)
    };
    (0..heads.dim).map(scale).collect()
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
