//! RoPE, its scaling and the attention temperature as llama.cpp reads them.

use anyhow::Result;

use super::architecture::{Architecture, rotaries};
use super::header::Header;
use super::refuse;
use crate::model::{Model, Rope, RopeScaling, Rotary, Yarn};

/// The ramp of llama.cpp's YaRN. Most of its architectures read no other from a file.
pub const BETA_FAST: f64 = 32.0;
pub const BETA_SLOW: f64 = 1.0;

/// Returns what `rope_freqs.weight` must hold, if the model needs it: the number that divides each pair's frequency.
pub fn describe(model: &Model, architecture: Architecture, header: &mut Header) -> Result<Option<Vec<f32>>> {
    let (rotaries, rotary_dim) = (rotaries(&model.config), model.config.heads().rotary_dim);
    check_layers_without_rope(model, architecture, &rotaries)?;
    let Rotary { rope, attention_temperature, .. } = rotaries[0];
    let Some(rope) = rope else {
        // Granite's switch for RoPE, despite its name.
        architecture.set(header, "rope.scaling.finetuned", false);
        return Ok(None);
    };
    architecture.set(header, "rope.freq_base", rope.theta as f32);

    let yarn = built_in_yarn(rope, rotary_dim);
    // The temperature's period is read from YaRN's key.
    let period = attention_temperature.map(|temperature| temperature.period as u32);
    let original_context = yarn.map(|yarn| yarn.original_positions as u32);
    if period.zip(original_context).is_some_and(|(period, context)| period != context) {
        let reason = "llama.cpp has one such length for both YaRN and the attention temperature";
        return Err(refuse(model, "original_max_position_embeddings", reason));
    }
    if let Some(length) = original_context.or(period) {
        architecture.set(header, "rope.scaling.original_context_length", length);
    }
    if let Some(temperature) = attention_temperature {
        architecture.set(header, "attention.temperature_scale", temperature.beta);
    }
    if let Some(yarn) = yarn {
        describe_yarn(yarn, architecture, header);
        return Ok(None);
    }

    if rope.magnitude() != 1.0 {
        architecture.set(header, "rope.scaling.attn_factor", rope.magnitude());
    }
    let (plain, scaled) = (rope.unscaled().frequencies(rotary_dim), rope.frequencies(rotary_dim));
    if plain == scaled {
        return Ok(None);
    }
    if !architecture.reads_rope_divisors {
        let reason = format!("llama.cpp cannot scale RoPE that way in a {} model", architecture.name);
        return Err(refuse(model, unusual_scaling_key(rope.scaling), &reason));
    }
    Ok(Some(plain.iter().zip(&scaled).map(|(plain, scaled)| plain / scaled).collect()))
}

/// No key lists the layers that have RoPE: SmolLM3's are fixed.
fn check_layers_without_rope(model: &Model, architecture: Architecture, rotaries: &[Rotary]) -> Result<()> {
    let as_published = rotaries.iter().zip(1..).all(|(rotary, layer)| rotary.rope.is_none() == (layer % 4 == 0));
    if architecture.name == "smollm3" && !as_published {
        let reason = "llama.cpp leaves RoPE out of every fourth layer, and of no other";
        return Err(refuse(model, "no_rope_layers", reason));
    }
    Ok(())
}

/// The model's YaRN, if llama.cpp's own gives the same frequencies.
fn built_in_yarn(rope: Rope, rotary_dim: usize) -> Option<Yarn> {
    let RopeScaling::Yarn(yarn) = rope.scaling else { return None };
    let scaling = RopeScaling::Yarn(Yarn { beta_fast: BETA_FAST, beta_slow: BETA_SLOW, truncate: true, ..yarn });
    (Rope { scaling, ..rope }.frequencies(rotary_dim) == rope.frequencies(rotary_dim)).then_some(yarn)
}

fn describe_yarn(yarn: Yarn, architecture: Architecture, header: &mut Header) {
    architecture.set(header, "rope.scaling.type", "yarn");
    architecture.set(header, "rope.scaling.factor", yarn.factor as f32);
    // llama.cpp applies the paper's attention factor unasked. Either key amends it.
    let amendment = (yarn.attention_factor / (1.0 + 0.1 * yarn.factor.max(1.0).ln())) as f32;
    if architecture.name == "mistral3" && yarn.attention_factor == 1.0 {
        architecture.set(header, "rope.scaling.yarn_log_multiplier", 1.0_f32);
    } else if amendment != 1.0 {
        architecture.set(header, "rope.scaling.attn_factor", amendment);
    }
}

fn unusual_scaling_key(scaling: RopeScaling) -> &'static str {
    match scaling {
        RopeScaling::Yarn(yarn) if !yarn.truncate => "truncate",
        RopeScaling::Yarn(yarn) if yarn.beta_slow != BETA_SLOW => "beta_slow",
        RopeScaling::Yarn(_) => "beta_fast",
        RopeScaling::None | RopeScaling::Llama3(_) => "rope_type",
    }
}
