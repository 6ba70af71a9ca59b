//! Everything that a back end is built from.

use serde::{Deserialize, Serialize};

use super::PAGE_TOKENS;
use crate::model::{Config, Formats, Layout};
use crate::sequence::Transcript;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvFormat {
    #[default]
    Native,
    Int8,
}

/// Each projection is `base + alpha / rank * B A`. The adapter starts at zero: `write_state` gives it its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f32,
    /// Whether the sum is formed after each update, and then takes the engine's format. Otherwise the base alone takes
    /// that format, for the learner too, and is held once.
    pub merged: bool,
}

impl Lora {
    pub fn scale(self) -> f32 {
        self.alpha / self.rank as f32
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Training {
    /// The learner runs on the engine's dequantized weights, and passes gradients straight through.
    pub matched: bool,
    /// Keeps the starting weights for `Scorer::Reference`.
    pub reference: bool,
    pub lora: Option<Lora>,
}

#[derive(Clone, Debug)]
pub struct TeacherSetup {
    pub config: Config,
    pub weights: Formats,
}

/// The largest work that the back end will be given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workload {
    /// Prompts in one step.
    pub prompts: usize,
    pub answers_per_prompt: usize,
    pub longest_prompt: usize,
    pub max_tokens: usize,
    /// Evaluation's limit. Its answers need KV pages, but never reach the learner.
    pub eval_max_tokens: usize,
}

impl Workload {
    /// The most tokens that follow a prompt in the engine.
    pub fn longest_decode(&self) -> usize {
        self.max_tokens.max(self.eval_max_tokens)
    }

    /// The state slots that go with so many tokens of KV pages: one for each of a step's answers that those hold at
    /// full length, and one for each of their prompts.
    pub fn state_slots(&self, kv_tokens: usize) -> usize {
        let answers = (kv_tokens / self.max_tokens.max(1)).min(self.prompts * self.answers_per_prompt).max(1);
        answers + answers.div_ceil(self.answers_per_prompt.max(1))
    }

    /// For sequences of up to `max_context` tokens, of which any number may be the prompt.
    pub fn of_episodes(self, max_context: usize) -> Self {
        // Long enough for the engine to prepare for cascades. A longer prompt is prefilled in parts.
        let longest_prompt = max_context.div_ceil(2).min(512);
        // The rest of a prompt's last page stays unused.
        Self { longest_prompt, max_tokens: max_context - longest_prompt + PAGE_TOKENS, eval_max_tokens: 0, ..self }
    }

    /// For steps of `rows` of these transcripts, while evaluation still needs what it did.
    pub fn of_transcripts<'a>(self, rows: usize, transcripts: impl Iterator<Item = &'a Transcript>) -> Self {
        let widen = |workload: Self, transcript: &Transcript| Self {
            longest_prompt: workload.longest_prompt.max(transcript.prompt.len()),
            max_tokens: workload.max_tokens.max(transcript.sequence.tokens.len()),
            ..workload
        };
        transcripts.fold(Self { prompts: rows, answers_per_prompt: 1, ..self }, widen)
    }
}

/// Where a GPU run keeps the f32 weights and Adam's moments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerPlace {
    /// On the card, unless the run then does not fit.
    #[default]
    Auto,
    Gpu,
    Host,
}

/// The recipe's `[memory]` table: what is unset is planned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryLimits {
    pub gib: Option<f64>,
    pub micro_batch_tokens: Option<usize>,
    pub kv_tokens: Option<usize>,
    pub optimizer: OptimizerPlace,
}

/// The choices that fix the order of sums, and so a run's bits. A run stores them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryPlan {
    /// Rows in one micro-batch; never less than one prompt with one answer.
    pub micro_batch_tokens: usize,
    pub kv_tokens: usize,
    /// 0 for a model without recurrent layers.
    #[serde(default)]
    pub state_slots: usize,
    /// The backward pass computes each layer's activations again instead of keeping them.
    pub recompute: bool,
    /// The optimizer's state is in host memory.
    #[serde(default)]
    pub host_optimizer: bool,
    /// An adapter that would be merged into a copy of its 16-bit base stays beside the base.
    #[serde(default)]
    pub unmerged: bool,
}

impl MemoryPlan {
    pub fn gives_the_bits_of(self, other: Self) -> bool {
        Self { host_optimizer: other.host_optimizer, ..self } == other
    }
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub config: Config,
    pub precision: Precision,
    /// The engine's.
    pub weights: Formats,
    pub kv: KvFormat,
    /// Larger batches decode eagerly; 0 turns graphs off.
    pub max_graph_batch: usize,
    /// The most tokens that are guessed ahead of a row.
    pub draft: usize,
    /// `None` builds the engine alone, for evaluation.
    pub training: Option<Training>,
    pub teacher: Option<TeacherSetup>,
    pub workload: Workload,
    pub memory: MemoryLimits,
    /// A resumed run's plan, which is kept while it fits and agrees with `memory`.
    pub earlier_plan: Option<MemoryPlan>,
}

impl Setup {
    pub fn lora(&self) -> Option<Lora> {
        self.training.and_then(|training| training.lora)
    }

    /// With the model held once, in `weights`, and any adapter beside it.
    pub fn with_frozen_weights(self, weights: Formats) -> Self {
        let training = self.training.map(|training| Training {
            matched: false,
            lora: training.lora.map(|lora| Lora { merged: false, ..lora }),
            ..training
        });
        Self { weights, training, ..self }
    }

    /// The teacher as a model of its own, which is not trained. An evaluation has none.
    pub fn of_teacher(&self) -> Option<Self> {
        let TeacherSetup { config, weights } = self.training.and(self.teacher.clone())?;
        Some(Self { config, weights, training: None, teacher: None, ..self.clone() })
    }

    pub fn unmerged_lora(&self) -> Option<Lora> {
        self.lora().filter(|lora| !lora.merged)
    }

    /// The model's matrices never change, so the engine's copy is the only one.
    pub fn holds_weights_once(&self) -> bool {
        self.training.is_none() || self.unmerged_lora().is_some()
    }

    /// The tensors that training changes.
    pub fn trained_layout(&self) -> Layout {
        self.lora().map_or_else(|| Layout::model(&self.config), |lora| Layout::adapter(&self.config, lora.rank))
    }
}
