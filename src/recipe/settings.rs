//! Every key of a recipe, with its default. A default that follows from other keys is an `Option` and a method.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{EvalSettings, SftSettings, TeacherSettings};
use crate::agent::AgentSettings;
use crate::backend::draft::DraftLimit;
use crate::backend::{DeviceChoice, KvFormat, Lora, MemoryLimits, Precision, Sampling, Setup, Training, Workload};
use crate::data::DataSettings;
use crate::model::{Config, Formats, StoredType};
use crate::quant::Quantization;
use crate::reward::RewardSettings;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    pub seed: u64,
    pub steps: u64,
    pub device: DeviceChoice,
    /// Where the user's programs start: the recipe's folder, written out so that a run's copy of the recipe keeps it.
    pub reward_folder: Option<PathBuf>,
    /// The interpreter; `python3` if unset.
    pub python: Option<String>,
    pub memory: MemoryLimits,
    pub model: ModelSettings,
    pub lora: Option<LoraSettings>,
    pub data: DataSettings,
    pub rollout: RolloutSettings,
    pub reward: Vec<RewardSettings>,
    pub agent: Option<AgentSettings>,
    pub sft: Option<SftSettings>,
    pub teacher: Option<TeacherSettings>,
    pub loss: LossSettings,
    pub optimizer: OptimizerSettings,
    pub eval: EvalSettings,
    pub checkpoint: CheckpointSettings,
    pub log: LogSettings,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            seed: 1234,
            steps: 200,
            device: DeviceChoice::Auto,
            reward_folder: None,
            python: None,
            memory: MemoryLimits::default(),
            model: ModelSettings::default(),
            lora: None,
            data: DataSettings::default(),
            rollout: RolloutSettings::default(),
            reward: vec![RewardSettings::default()],
            agent: None,
            sft: None,
            teacher: None,
            loss: LossSettings::default(),
            optimizer: OptimizerSettings::default(),
            eval: EvalSettings::default(),
            checkpoint: CheckpointSettings::default(),
            log: LogSettings::default(),
        }
    }
}

impl Recipe {
    /// Where the user's programs start.
    pub fn folder(&self) -> &Path {
        self.reward_folder.as_deref().unwrap_or(Path::new("."))
    }

    pub fn lora(&self) -> Option<Lora> {
        self.lora.as_ref().map(|lora| Lora {
            rank: lora.rank,
            alpha: lora.alpha.unwrap_or(2.0 * lora.rank as f64) as f32,
            merged: lora.base == Quantization::NATIVE,
        })
    }

    pub fn quantized_base(&self) -> Option<Quantization> {
        self.lora.as_ref().map(|lora| lora.base).filter(|&base| base != Quantization::NATIVE)
    }

    pub fn engine_format(&self) -> Quantization {
        self.quantized_base().unwrap_or(self.rollout.weights)
    }

    /// Whether the learner runs on the engine's rounding of weights that it trains.
    pub fn matched(&self) -> bool {
        let rollout = &self.rollout;
        let rounds_updates = rollout.weights != Quantization::NATIVE && self.quantized_base().is_none();
        rounds_updates && rollout.matched.unwrap_or(rollout.needs_matching())
    }

    /// The type that models are written in, unless the user asks for another.
    pub fn stored_type(&self) -> StoredType {
        match self.model.precision {
            Precision::Bf16 => StoredType::Bf16,
            Precision::Fp16 => StoredType::F16,
        }
    }

    /// What a back end needs to train this recipe, but for what only its inputs tell.
    pub fn setup(&self, config: &Config, longest_prompt: usize) -> Setup {
        let rollout = &self.rollout;
        let (prompts, answers_per_prompt) = (rollout.prompts, rollout.answers);
        let workload = Workload {
            prompts,
            answers_per_prompt,
            longest_prompt,
            max_tokens: rollout.max_tokens,
            eval_max_tokens: self.eval_max_tokens(),
        };
        Setup {
            config: config.clone(),
            precision: self.model.precision,
            weights: Formats::new(self.engine_format(), config),
            kv: rollout.kv,
            max_graph_batch: if rollout.graphs { rollout.max_graph_batch } else { 0 },
            draft: rollout.draft.tokens(),
            training: Some(Training { matched: self.matched(), reference: self.loss.kl > 0.0, lora: self.lora() }),
            teacher: None,
            workload: self.agent.as_ref().map_or(workload, |agent| workload.of_episodes(agent.max_context)),
            memory: self.memory,
            earlier_plan: None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSettings {
    pub name: String,
    pub tokenizer: Option<String>,
    pub precision: Precision,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct LoraSettings {
    pub rank: usize,
    pub alpha: Option<f64>,
    pub base: Quantization,
    /// The run whose adapter this one starts from.
    pub start: Option<String>,
}

impl Default for LoraSettings {
    fn default() -> Self {
        Self { rank: 16, alpha: None, base: Quantization::NATIVE, start: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct RolloutSettings {
    pub prompts: usize,
    pub answers: usize,
    pub max_tokens: usize,
    pub temperature: f64,
    pub stop: Vec<String>,
    pub weights: Quantization,
    pub matched: Option<bool>,
    pub kv: KvFormat,
    pub graphs: bool,
    pub max_graph_batch: usize,
    pub draft: DraftLimit,
    pub refill: usize,
}

impl Default for RolloutSettings {
    fn default() -> Self {
        Self {
            prompts: 32,
            answers: 8,
            max_tokens: 1024,
            temperature: 1.0,
            stop: Vec::new(),
            weights: Quantization::NATIVE,
            matched: None,
            kv: KvFormat::Native,
            graphs: true,
            max_graph_batch: 256,
            draft: DraftLimit::Auto,
            refill: 0,
        }
    }
}

impl RolloutSettings {
    /// Training samples from the whole distribution, as the loss assumes.
    pub fn sampling(&self) -> Sampling {
        Sampling::at(self.temperature as f32)
    }

    /// Below 6 bits the engine strays further from the trainer than a capped importance weight can correct.
    pub fn needs_matching(&self) -> bool {
        self.weights.bits() < 6
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    #[default]
    Dapo,
    Grpo,
    DrGrpo,
    Gspo,
    Cispo,
}

impl fmt::Display for LossKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Whose standard deviation divides an advantage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    Group,
    Batch,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossSettings {
    pub kind: LossKind,
    pub clip_low: Option<f64>,
    pub clip_high: Option<f64>,
    pub kl: f64,
    pub scale: Option<Scale>,
    pub mismatch_cap: f64,
    pub mask_truncated: bool,
    pub updates: usize,
}

impl Default for LossSettings {
    fn default() -> Self {
        Self {
            kind: LossKind::Dapo,
            clip_low: None,
            clip_high: None,
            kl: 0.0,
            scale: None,
            mismatch_cap: 2.0,
            mask_truncated: false,
            updates: 1,
        }
    }
}

impl LossSettings {
    pub fn clip_low(&self) -> f64 {
        self.clip_low.unwrap_or(if self.kind == LossKind::Gspo { 3e-4 } else { 0.2 })
    }

    pub fn clip_high(&self) -> f64 {
        self.clip_high.unwrap_or(match self.kind {
            LossKind::Gspo => 4e-4,
            LossKind::Cispo => 4.0,
            _ => 0.28,
        })
    }

    pub fn scale(&self) -> Scale {
        self.scale.unwrap_or(if self.kind == LossKind::DrGrpo { Scale::None } else { Scale::Group })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct OptimizerSettings {
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    pub clip_norm: f64,
    pub schedule: Schedule,
    pub warmup_steps: u64,
}

impl Default for OptimizerSettings {
    fn default() -> Self {
        Self {
            lr: 1e-6,
            betas: [0.9, 0.98],
            eps: 1e-8,
            weight_decay: 0.1,
            clip_norm: 1.0,
            schedule: Schedule::Constant,
            warmup_steps: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckpointSettings {
    pub every: u64,
    pub keep: usize,
}

impl Default for CheckpointSettings {
    fn default() -> Self {
        Self { every: 50, keep: 2 }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct LogSettings {
    /// -1 keeps all, with their token ids and log-probs.
    pub samples: i64,
    pub tracker: TrackerKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrackerKind {
    None,
    Trackio,
    Wandb,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { samples: 8, tracker: TrackerKind::None }
    }
}
