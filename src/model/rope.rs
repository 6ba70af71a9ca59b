//! RoPE's frequencies, from either of the spellings that transformers has used for its settings.

use std::f64::consts::TAU;

use anyhow::Result;

use super::json::JsonFile;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
}

/// Both methods slow down by `factor` the pairs that turn seldom within the original context, and leave quick ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Llama3(Llama3),
    Yarn(Yarn),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Llama3 {
    factor: f64,
    low_turns: f64,
    high_turns: f64,
    original_positions: f64,
}

/// Peng et al. 2023, "YaRN: Efficient Context Window Extension of Large Language Models".
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    pub factor: f64,
    pub original_positions: f64,
    /// Pairs that turn more often than this within the original context are left as they are.
    pub beta_fast: f64,
    /// Pairs that turn less often than this are slowed down in full.
    pub beta_slow: f64,
    /// The ramp between the two starts and ends at whole pairs.
    pub truncate: bool,
    /// Multiplies queries and keys alike.
    pub attention_factor: f64,
}

/// The table that holds a config's RoPE settings.
pub(super) struct RopeKeys<'a> {
    file: &'a JsonFile,
    table: &'static str,
}

impl<'a> RopeKeys<'a> {
    pub fn of(file: &'a JsonFile) -> Self {
        Self { file, table: if file.value("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" } }
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.table)
    }

    pub fn positive(&self, name: &str) -> Result<f64> {
        self.file.positive(&self.key(name), None)
    }

    /// transformers takes a 0 as unset here.
    fn nonzero(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.file.get(&self.key(name))?.filter(|&value: &f64| value != 0.0))
    }

    pub fn first_set(&self, keys: &[&str]) -> String {
        keys.iter().find(|key| self.file.value(key).is_some()).unwrap_or(&keys[0]).to_string()
    }
}

impl Rope {
    pub(super) fn parse(file: &JsonFile, default_theta: f64) -> Result<Self> {
        let keys = RopeKeys::of(file);
        let theta_key = keys.first_set(&[&keys.key("rope_theta"), "rope_parameters.rope_theta", "rope_theta"]);
        let type_key = keys.first_set(&[&keys.key("rope_type"), &keys.key("type")]);
        let scaling = match file.get::<String>(&type_key)?.as_deref() {
            None | Some("default") => RopeScaling::None,
            Some("llama3") => RopeScaling::Llama3(Llama3::parse(&keys)?),
            Some("yarn") => RopeScaling::Yarn(Yarn::parse(&keys)?),
            Some(_) => return Err(file.refuse(&type_key, "the supported RoPE types are default, llama3 and yarn")),
        };
        Ok(Self { theta: file.positive(&theta_key, Some(default_theta))?, scaling })
    }

    pub fn unscaled(self) -> Self {
        Self { scaling: RopeScaling::None, ..self }
    }

    /// Radians a position, for each of a head's pairs.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
            let (factor, kept) = match self.scaling {
                RopeScaling::None => return plain,
                RopeScaling::Llama3(llama3) => (llama3.factor, llama3.kept_share(plain)),
                RopeScaling::Yarn(yarn) => (yarn.factor, yarn.kept_share(self.theta, head_dim, pair)),
            };
            plain * (kept + (1.0 - kept) / factor)
        };
        (0..head_dim / 2).map(|pair| frequency(pair) as f32).collect()
    }

    /// Multiplies every cosine and sine.
    pub fn magnitude(&self) -> f32 {
        if let RopeScaling::Yarn(yarn) = self.scaling { yarn.attention_factor as f32 } else { 1.0 }
    }
}

impl Llama3 {
    fn parse(keys: &RopeKeys<'_>) -> Result<Self> {
        let scaling = Self {
            factor: keys.positive("factor")?,
            low_turns: keys.positive("low_freq_factor")?,
            high_turns: keys.positive("high_freq_factor")?,
            original_positions: keys.positive("original_max_position_embeddings")?,
        };
        if scaling.high_turns <= scaling.low_turns {
            return Err(keys.file.refuse(&keys.key("high_freq_factor"), "it must be above low_freq_factor"));
        }
        Ok(scaling)
    }

    /// Its ramp is linear in the number of turns.
    fn kept_share(&self, frequency: f64) -> f64 {
        let turns = self.original_positions * frequency / TAU;
        ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0.0, 1.0)
    }
}

impl Yarn {
    fn parse(keys: &RopeKeys<'_>) -> Result<Self> {
        let file = keys.file;
        let factor = keys.positive("factor")?;
        let original = "original_max_position_embeddings";
        let original_key = keys.first_set(&[original, &keys.key(original), "max_position_embeddings"]);
        let growth = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let default_attention_factor = match (keys.nonzero("mscale")?, keys.nonzero("mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) => growth(mscale) / growth(all_dim),
            _ => growth(1.0),
        };
        let yarn = Self {
            factor,
            original_positions: file.positive(&original_key, None)?,
            beta_fast: keys.nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: keys.nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: file.get(&keys.key("truncate"))?.unwrap_or(true),
            attention_factor: file.positive(&keys.key("attention_factor"), Some(default_attention_factor))?,
        };
        if !(0.0..=yarn.beta_fast).contains(&yarn.beta_slow) {
            return Err(file.refuse(&keys.key("beta_slow"), "it must be between 0 and beta_fast"));
        }
        Ok(yarn)
    }

    /// Its ramp is linear in the pair's number.
    fn kept_share(&self, theta: f64, head_dim: usize, pair: usize) -> f64 {
        let pair_with = |turns: f64| head_dim as f64 / 2.0 * (self.original_positions / (turns * TAU)).log(theta);
        let (mut start, mut end) = (pair_with(self.beta_fast), pair_with(self.beta_slow));
        if self.truncate {
            (start, end) = (start.floor(), end.ceil());
        }
        let (start, end) = (start.max(0.0), end.min(head_dim as f64 - 1.0));
        let length = if start == end { 1e-3 } else { end - start };
        1.0 - ((pair as f64 - start) / length).clamp(0.0, 1.0)
    }
}
