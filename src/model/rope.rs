//! Rotary position settings, in both of the spellings that transformers has used.

use std::f64::consts::TAU;

use anyhow::Result;

use super::json::JsonFile;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    scaling: Option<Llama3Scaling>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Llama3Scaling {
    factor: f64,
    low_turns: f64,
    high_turns: f64,
    original_positions: f64,
}

impl Rope {
    pub(super) fn parse(file: &JsonFile, default_theta: f64) -> Result<Self> {
        let table = if file.value("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
        let inner = |key: &str| format!("{table}.{key}");
        let first_set = |keys: &[String]| keys.iter().find(|key| file.value(key).is_some()).cloned();
        let positive = |key: String| match file.require::<f64>(&key)? {
            value if value > 0.0 => Ok(value),
            _ => Err(file.refuse(&key, "it must be above 0")),
        };
        let theta_keys = [inner("rope_theta"), "rope_parameters.rope_theta".into(), "rope_theta".into()];
        let theta = first_set(&theta_keys).map_or(Ok(default_theta), positive)?;
        let type_key = first_set(&[inner("rope_type"), inner("type")]).unwrap_or_else(|| inner("rope_type"));
        let scaling = match file.get::<String>(&type_key)?.as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3Scaling {
                factor: positive(inner("factor"))?,
                low_turns: positive(inner("low_freq_factor"))?,
                high_turns: positive(inner("high_freq_factor"))?,
                original_positions: positive(inner("original_max_position_embeddings"))?,
            }),
            Some(_) => return Err(file.refuse(&type_key, "the supported RoPE types are default and llama3")),
        };
        if scaling.is_some_and(|scaling| scaling.high_turns <= scaling.low_turns) {
            return Err(file.refuse(&inner("high_freq_factor"), "it must be above low_freq_factor"));
        }
        Ok(Self { theta, scaling })
    }

    pub fn unscaled(self) -> Self {
        Self { scaling: None, ..self }
    }

    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let plain = (0..head_dim / 2).map(|pair| self.theta.powf(-2.0 * pair as f64 / head_dim as f64));
        plain.map(|frequency| self.scaling.map_or(frequency, |scaling| scaling.apply(frequency)) as f32).collect()
    }
}

impl Llama3Scaling {
    /// Pairs that turn seldom within the original context slow down by `factor`; quick ones stay as they are.
    fn apply(&self, frequency: f64) -> f64 {
        let turns = self.original_positions * frequency / TAU;
        let kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}
