//! The tables that give a run more to learn from than rewards: `[sft]` and `[teacher]`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Recipe;
use super::validate::{count, not_negative};
use crate::error::bad_input;
use crate::quant::Quantization;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct SftSettings {
    /// Rows a step.
    pub batch: usize,
    pub completion_field: Option<String>,
}

impl Default for SftSettings {
    fn default() -> Self {
        Self { batch: 32, completion_field: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct TeacherSettings {
    pub name: String,
    pub weights: Quantization,
    pub weight: f64,
}

impl Default for TeacherSettings {
    fn default() -> Self {
        Self { name: String::new(), weights: Quantization::NATIVE, weight: 1.0 }
    }
}

impl TeacherSettings {
    /// Names the run's starting model.
    pub const SELF: &str = "self";
}

impl Recipe {
    pub(super) fn validate_supervision(&self) -> Result<()> {
        if let Some(sft) = &self.sft {
            count("sft.batch", sft.batch, 1)?;
            if self.teacher.is_some() || self.loss.kl > 0.0 {
                let other = if self.teacher.is_some() { "[teacher]" } else { "`loss.kl`" };
                return Err(bad_input!("{other} needs sampled answers, and [sft] samples none: leave one of them out"));
            }
        }
        let Some(teacher) = &self.teacher else { return Ok(()) };
        if teacher.name.is_empty() {
            return Err(bad_input!("[teacher] has no `name`: give it a hub id, a folder, or \"self\""));
        }
        not_negative("teacher.weight", teacher.weight)
    }
}
