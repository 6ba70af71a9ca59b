//! A batch of rows in the middle of decoding: their pages, and what the model's projection gave for every token.

use super::super::*;
use crate::backend::PAGE_TOKENS;
use crate::model::Rotary;

/// How much larger than the rest a key's outlier channels are. Queries are smaller there, as in real models.
const OUTLIER_GAIN: f32 = 40.0;
const LARGE_BIAS: f32 = 300.0;
pub const NORM_EPS: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys {
    Plain,
    /// One RoPE pair is far larger than the rest: through the norm's weight where there is one, as in Qwen3.
    Outliers,
    /// One pair has a bias in the hundreds, as in Qwen2.5.
    LargeBias,
}

#[derive(Clone, Copy)]
pub enum State {
    /// With this many tokens of its own in the cache.
    Running(usize),
    Finished(usize),
}

/// The tokens of a prefix, and the rows that share it.
pub type Group = (usize, &'static [State]);

#[derive(Clone)]
pub struct Row {
    pub prefix_tokens: usize,
    pub own_tokens: usize,
    pub running: bool,
    pub prefix_pages: Vec<u32>,
    pub own_pages: Vec<u32>,
}

impl Row {
    /// With the token that it feeds, which is the last.
    pub fn tokens(&self) -> usize {
        self.prefix_tokens + self.own_tokens + usize::from(self.running)
    }

    /// `PAGE_TOKENS * page + token`.
    pub fn slot(&self, position: usize) -> u32 {
        let (pages, index) = match position.checked_sub(self.prefix_tokens) {
            None => (&self.prefix_pages, position),
            Some(own) => (&self.own_pages, own),
        };
        pages[index / PAGE_TOKENS] * PAGE_TOKENS as u32 + (index % PAGE_TOKENS) as u32
    }
}

pub struct Scene {
    pub heads: Heads,
    pub keys: Keys,
    pub rows: Vec<Row>,
    pub pages: usize,
    pub cos_sin: Vec<f32>,
    /// A norm's are its gains, whether or not it is zero-centred.
    pub norms_or_bias: Vec<f32>,
    /// `[slots, qkv_width]`, of deviation 1.
    noise: Vec<f32>,
}

impl Scene {
    /// `peak` is about the score of a query with the key that it is aimed at.
    pub fn new(config: &Config, keys: Keys, groups: &[Group], peak: f32) -> Self {
        // Queries have a row of their own in the table, which this makes differ from the keys'.
        const QUERY_SCALE: f32 = 1.25;
        let heads = config.heads();
        let (mut rows, mut pages) = (Vec::new(), 0);
        // Backwards, so that no table is just a run of pages.
        let mut take_pages = |tokens: usize| {
            let count = tokens.div_ceil(PAGE_TOKENS);
            pages += count;
            (pages - count..pages).rev().map(|page| page as u32).collect::<Vec<_>>()
        };
        for &(prefix_tokens, states) in groups {
            let prefix_pages = take_pages(prefix_tokens);
            for &state in states {
                let (State::Running(own_tokens) | State::Finished(own_tokens)) = state;
                let running = matches!(state, State::Running(_));
                // A finished row has no room for another token.
                let own_pages = take_pages(own_tokens + usize::from(running));
                rows.push(Row { prefix_tokens, own_tokens, running, prefix_pages: prefix_pages.clone(), own_pages });
            }
        }
        let positions = rows.iter().map(Row::tokens).max().unwrap() + 1;
        let rotary = Rotary { query_scale: QUERY_SCALE, ..config.layers[0].attention().unwrap().rotary };
        Self {
            heads,
            keys,
            rows,
            pages,
            cos_sin: rotary.cos_sin(heads.rotary_dim, 0..positions),
            norms_or_bias: norms_or_bias(heads, keys, peak / QUERY_SCALE),
            noise: noise(1, pages * PAGE_TOKENS * heads.qkv_width(), 1.0),
        }
    }

    /// Heads are numbered as in a row of qkv.
    pub fn key_head(&self, kv_head: usize) -> usize {
        self.heads.query + kv_head
    }

    pub fn value_head(&self, kv_head: usize) -> usize {
        self.heads.query + self.heads.kv + kv_head
    }

    fn noise(&self, row: &Row, position: usize, head: usize) -> Vec<f32> {
        let start = row.slot(position) as usize * self.heads.qkv_width() + head * self.heads.dim;
        self.noise[start..][..self.heads.dim].to_vec()
    }

    /// A token's row of qkv, from each of its heads, with any gates between them.
    pub fn qkv(&self, row: &Row, position: usize, vector: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
        let with_gate = |head| [vector(head), self.gate(row, position, head).unwrap_or_default()].concat();
        (0..self.value_head(self.heads.kv)).flat_map(with_gate).collect()
    }

    /// Before its sigmoid.
    pub fn gate(&self, row: &Row, position: usize, head: usize) -> Option<Vec<f32>> {
        let has_gate = self.heads.gated && head < self.heads.query;
        has_gate.then(|| self.noise(row, position, self.value_head(self.heads.kv) + head))
    }

    /// A key or a value as the projection gives it.
    pub fn projected(&self, row: &Row, position: usize, head: usize) -> Vec<f32> {
        let mut vector = self.noise(row, position, head);
        if self.keys == Keys::Outliers && !self.heads.qk_norm && head < self.value_head(0) {
            outlier_channels(self.heads).into_iter().for_each(|channel| vector[channel] *= OUTLIER_GAIN);
        }
        vector
    }

    /// A projected query of the row's newest token, whose score with the key at `target` is about `peak`.
    pub fn query_aimed_at(&self, row: &Row, target: usize, head: usize, peak: f32) -> Vec<f32> {
        let key_head = self.key_head(head / self.heads.group());
        let mut query = self.noise(row, target, key_head);
        let length = peak * (self.heads.dim as f32).sqrt() / l2_norm(&query).powi(2);
        query.iter_mut().for_each(|value| *value *= length);
        let weakening = match self.keys {
            Keys::Outliers if !self.heads.qk_norm => OUTLIER_GAIN,
            Keys::LargeBias => 10.0,
            _ => 1.0,
        };
        outlier_channels(self.heads).into_iter().for_each(|channel| query[channel] /= weakening);
        self.rotate(&mut query, target, key_head, 1.0);
        self.rotate(&mut query, row.tokens() - 1, key_head, -1.0);
        if self.heads.qkv_bias {
            query.iter_mut().zip(self.weights(head)).for_each(|(value, bias)| *value -= bias);
        }
        query
    }

    /// A head's norm weight or bias.
    pub fn weights(&self, head: usize) -> &[f32] {
        let index = if self.heads.qk_norm { usize::from(head >= self.heads.query) } else { head };
        &self.norms_or_bias[index * self.heads.dim..][..self.heads.dim]
    }

    /// Bias, norm and RoPE.
    pub fn prepare(&self, mut vector: Vec<f32>, position: usize, head: usize) -> Vec<f32> {
        if self.heads.qkv_bias {
            vector.iter_mut().zip(self.weights(head)).for_each(|(value, bias)| *value += bias);
        }
        if head >= self.value_head(0) {
            return vector;
        }
        if self.heads.qk_norm {
            let rms = (l2_norm(&vector).powi(2) / vector.len() as f32 + NORM_EPS).sqrt();
            vector.iter_mut().zip(self.weights(head)).for_each(|(value, weight)| *value *= weight / rms);
        }
        self.rotate(&mut vector, position, head, 1.0);
        vector
    }

    /// A key or a value as attention reads it.
    pub fn cached(&self, row: &Row, position: usize, head: usize) -> Vec<f32> {
        self.prepare(self.projected(row, position, head), position, head)
    }

    fn rotate(&self, vector: &mut [f32], position: usize, head: usize, direction: f32) {
        let (dim, half) = (self.heads.rotary_dim, self.heads.rotary_dim / 2);
        let cos_sin = &self.cos_sin[(2 * position + usize::from(head >= self.heads.query)) * dim..];
        for pair in 0..half {
            let (cos, sin) = (cos_sin[pair], direction * cos_sin[half + pair]);
            let (first, second) = (vector[pair], vector[half + pair]);
            vector[pair] = first * cos - second * sin;
            vector[half + pair] = second * cos + first * sin;
        }
    }
}

/// The pair that RoPE turns slowest, and a channel that it does not turn, if there is one.
fn outlier_channels(heads: Heads) -> Vec<usize> {
    let unturned = (heads.rotary_dim < heads.dim).then_some(heads.dim - 3);
    [heads.rotary_dim / 2 - 1, heads.rotary_dim - 1].into_iter().chain(unturned).collect()
}

fn norms_or_bias(heads: Heads, keys: Keys, peak: f32) -> Vec<f32> {
    if heads.qk_norm {
        // The norm takes away a query's length, so its weight sets the peak.
        let mut weights: Vec<f32> = noise(2, 2 * heads.dim, 0.1).iter().map(|offset| 1.0 + offset).collect();
        weights[..heads.dim].iter_mut().for_each(|weight| *weight *= peak / (heads.dim as f32).sqrt());
        if keys == Keys::Outliers {
            for channel in outlier_channels(heads) {
                weights[channel] /= OUTLIER_GAIN;
                weights[heads.dim + channel] *= OUTLIER_GAIN;
            }
        }
        return weights;
    }
    let mut bias = noise(2, if heads.qkv_bias { heads.qkv_width() } else { 0 }, 0.3);
    if keys == Keys::LargeBias {
        for key in bias[heads.q_width()..][..heads.kv_width()].chunks_mut(heads.dim) {
            outlier_channels(heads).into_iter().for_each(|channel| key[channel] = LARGE_BIAS);
        }
    }
    bias
}
