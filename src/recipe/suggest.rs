//! What someone may have meant by a key that no recipe has.

use strsim::normalized_damerau_levenshtein as likeness;

/// Below this, two names share letters only by chance, as `epochs` and `eps` do.
const LEAST_LIKENESS: f64 = 0.6;

/// Our keys, with the names that TRL, peft and verl give to the same setting.
const OTHER_NAMES: [(&str, &[&str]); 38] = [
    ("steps", &["max_steps", "total_training_steps"]),
    ("model.name", &["model_name", "model_name_or_path", "path"]),
    ("model.precision", &["bf16", "fp16", "dtype", "torch_dtype"]),
    ("lora.rank", &["r", "lora_r", "lora_rank", "use_peft"]),
    ("lora.alpha", &["lora_alpha"]),
    ("lora.base", &["load_in_4bit", "load_in_8bit", "quantization_config"]),
    ("data.train", &["dataset", "dataset_name", "train_dataset", "train_files"]),
    ("data.eval", &["eval_dataset", "val_files"]),
    ("data.config", &["dataset_config", "subset"]),
    ("data.train_split", &["dataset_train_split", "split"]),
    ("data.eval_split", &["dataset_test_split"]),
    ("data.prompt_field", &["prompt_key"]),
    ("data.system", &["system_prompt"]),
    ("data.thinking", &["enable_thinking"]),
    ("data.max_prompt_tokens", &["max_prompt_length"]),
    ("rollout.prompts", &["train_batch_size"]),
    ("rollout.answers", &["num_generations", "n", "group_size"]),
    ("rollout.max_tokens", &["max_completion_length", "max_response_length", "max_new_tokens"]),
    ("reward.weight", &["reward_weights"]),
    ("reward.function", &["reward_funcs", "custom_reward_function"]),
    ("log.tracker", &["report_to", "logger"]),
    ("loss.kind", &["loss_type", "importance_sampling_level", "loss_mode", "loss_agg_mode"]),
    ("loss.clip_low", &["epsilon", "clip_ratio", "clip_ratio_low"]),
    ("loss.clip_high", &["epsilon_high", "clip_ratio_high"]),
    ("loss.kl", &["beta", "kl_coef", "kl_loss_coef"]),
    ("loss.scale", &["scale_rewards"]),
    ("loss.mask_truncated", &["mask_truncated_completions"]),
    ("loss.mismatch_cap", &["vllm_importance_sampling_clip_max"]),
    ("loss.updates", &["steps_per_generation"]),
    ("optimizer.lr", &["learning_rate"]),
    ("optimizer.betas", &["adam_beta1", "adam_beta2"]),
    ("optimizer.eps", &["adam_epsilon"]),
    ("optimizer.clip_norm", &["max_grad_norm", "grad_clip"]),
    ("optimizer.schedule", &["lr_scheduler_type"]),
    ("optimizer.warmup_steps", &["warmup_ratio", "lr_warmup_steps"]),
    ("eval.every", &["eval_steps", "test_freq"]),
    ("checkpoint.every", &["save_steps", "save_freq"]),
    ("checkpoint.keep", &["save_total_limit"]),
];

/// Their settings that have no one key here.
const WITHOUT_A_KEY: [(&str, &[&str]); 9] = [
    (
        "a run's length is `steps`, and one epoch is the data's rows divided by `rollout.prompts`",
        &["epoch", "epochs", "num_epochs", "num_train_epochs", "total_epochs"],
    ),
    (
        "the batch is `rollout.prompts` x `rollout.answers`, and the memory plan splits it into micro-batches",
        &["batch_size", "generation_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"],
    ),
    (
        "the memory plan chooses this, within `memory.gib`",
        &["gradient_checkpointing", "gpu_memory_utilization", "vllm_gpu_memory_utilization"],
    ),
    (
        "`rollout.temperature` is training's only sampling setting; evaluation also has `eval.top_p` and `eval.top_k`",
        &["top_p", "top_k", "min_p", "repetition_penalty"],
    ),
    ("a sequence is at most `data.max_prompt_tokens` and `rollout.max_tokens`", &["max_seq_length", "max_length"]),
    ("each answer is trained on once; `loss.updates` splits a step's answers", &["num_iterations", "ppo_epochs"]),
    ("the engine is built in; `rollout.weights` sets its format", &["use_vllm", "vllm_mode"]),
    ("every step is logged, in the run's folder", &["logging_steps"]),
    ("the flag --out names the run's folder", &["output_dir"]),
];

/// Finishes a sentence about the unknown `key`. `known` has every key and table name.
pub fn suggest(key: &str, known: &[String]) -> String {
    let key = key.to_lowercase().replace('-', "_");
    let name = last_part(&key);
    if let Some((advice, _)) = WITHOUT_A_KEY.iter().find(|(_, names)| names.contains(&name)) {
        return (*advice).to_owned();
    }
    if let Some(ours) = renamed(&key).or_else(|| misspelt(&key, known)) {
        return format!("the nearest known key is `{ours}`");
    }
    let table = key.split('.').next().unwrap_or_default();
    let in_table: Vec<&str> = known.iter().filter_map(|other| other.strip_prefix(table)?.strip_prefix('.')).collect();
    if in_table.is_empty() {
        let top_level: Vec<&str> = known.iter().map(String::as_str).filter(|other| !other.contains('.')).collect();
        format!("a recipe has `{}`", top_level.join("`, `"))
    } else {
        format!("[{table}] has `{}`", in_table.join("`, `"))
    }
}

fn renamed(key: &str) -> Option<&'static str> {
    match key {
        // Elsewhere these are the names of the loss's settings.
        "optimizer.epsilon" => Some("optimizer.eps"),
        "optimizer.beta" => Some("optimizer.betas"),
        "temperature" => Some("rollout.temperature"),
        "data.path" => Some("data.train"),
        _ => OTHER_NAMES.iter().find(|(_, names)| names.contains(&last_part(key))).map(|&(ours, _)| ours),
    }
}

/// The last part counts most, which also finds a key that stands in the wrong table.
fn misspelt<'a>(key: &str, known: &'a [String]) -> Option<&'a str> {
    let name = last_part(key);
    let is_near = |other: &&str| {
        let is_shortened = name.len() >= 4 && last_part(other).contains(name);
        is_shortened || likeness(name, last_part(other)) >= LEAST_LIKENESS
    };
    let score = |other: &str| likeness(key, other) + 2.0 * likeness(name, last_part(other));
    known.iter().map(String::as_str).filter(is_near).max_by(|a, b| score(a).total_cmp(&score(b)))
}

fn last_part(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::keys::known;

    #[test]
    fn every_suggested_key_exists() {
        let advised = WITHOUT_A_KEY.iter().flat_map(|(advice, _)| advice.split('`').skip(1).step_by(2));
        for key in OTHER_NAMES.iter().map(|&(ours, _)| ours).chain(advised) {
            assert!(known().iter().any(|known| known == key), "{key}");
        }
    }

    #[test]
    fn a_suggestion_goes_by_meaning_and_is_never_far_fetched() {
        for (key, wanted) in [
            ("epochs", "a run's length is `steps`"),
            ("optimizer.num_train_epochs", "a run's length is `steps`"),
            ("num_generations", "`rollout.answers`"),
            ("rollout.max_completion_length", "`rollout.max_tokens`"),
            ("beta", "`loss.kl`"),
            ("optimizer.beta", "`optimizer.betas`"),
            ("loss.epsilon", "`loss.clip_low`"),
            ("optimizer.epsilon", "`optimizer.eps`"),
            ("lora.r", "`lora.rank`"),
            ("rollout.top_p", "only sampling setting"),
            ("rollout.temp", "`rollout.temperature`"),
            ("temperature", "`rollout.temperature`"),
            ("model.load_in_4bit", "`lora.base`"),
            ("lora.dropout", "[lora] has `rank`, `alpha`"),
            ("colour", "a recipe has `seed`, `steps`"),
        ] {
            let suggestion = suggest(key, &known());
            assert!(suggestion.contains(wanted), "{key}: {suggestion}");
        }
    }
}
