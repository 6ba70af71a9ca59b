//! A model's `tokenizer.json` and chat template as llama.cpp wants them.

use std::collections::HashMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::header::Header;
use crate::model::{JsonFile, Model};

#[derive(Clone, Copy)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

/// llama.cpp knows the ways to split text before merging by name alone.
pub const SPLITTERS: [(&str, &[&str]); 6] = [
    ("gpt-2", &["words"]),
    ("smollm", &["digits", "words"]),
    (
        "qwen2",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "qwen35",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "llama-bpe",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "tekken",
        &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
];

/// Returns a warning if llama.cpp may not turn text into the same tokens.
pub fn describe(model: &Model, header: &mut Header) -> Result<Option<String>> {
    let path = model.folder.join("tokenizer.json");
    let file = JsonFile::read(&path)?;
    let splitting = steps(&file, "pre_tokenizer", "pretokenizers");
    let byte_level = splitting.iter().any(|step| step["type"] == "ByteLevel");
    let sentencepiece = file.get("model.byte_fallback")? == Some(true);
    if let Some(template) = model.tokenizer.chat_template() {
        header.set("tokenizer.chat_template", template);
    }
    if file.value("model.merges").is_none() || !(byte_level || sentencepiece) {
        header.set("tokenizer.ggml.model", "none");
        return Ok(Some(format!(
            "{} is no byte-level or SentencePiece BPE tokenizer, so the GGUF has none and takes token ids only",
            path.display()
        )));
    }
    let tokens = tokens(model, &file, byte_level)?;
    let merges = file.require::<Vec<Merge>>("model.merges")?.into_iter().map(|merge| match merge {
        Merge::Spaced(text) => text,
        Merge::Pair(left, right) => format!("{left} {right}"),
    });
    let merges: Vec<String> = merges.collect();
    header.set("tokenizer.ggml.tokens", tokens.iter().map(|(text, _)| text.as_str()).collect::<Vec<_>>());
    header.set("tokenizer.ggml.token_type", tokens.iter().map(|&(_, kind)| kind as i32).collect::<Vec<_>>());
    describe_special_tokens(model, header)?;

    if !byte_level {
        // llama.cpp merges the pair whose result scores highest.
        let ranks: HashMap<String, usize> =
            merges.iter().enumerate().rev().map(|(rank, merge)| (merge.replacen(' ', "", 1), rank)).collect();
        let scores = tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&merges.len()) as f32));
        let prepends = |step: &&Value| {
            step["type"] == "Prepend" || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        };
        let prefix = splitting.iter().chain(&steps(&file, "normalizer", "normalizers")).any(prepends);
        header.set("tokenizer.ggml.model", "llama");
        header.set("tokenizer.ggml.scores", scores.collect::<Vec<_>>());
        header.set("tokenizer.ggml.add_space_prefix", prefix);
        return Ok(None);
    }
    let splitter = match splitter_name(&splitting) {
        // Both split alike. Llama 3's then takes a word that is a token as it is, where Granite 4's merges up to it.
        Some("llama-bpe") if file.get("model.ignore_merges")? != Some(true) => Some("dbrx"),
        name => name,
    };
    header.set("tokenizer.ggml.model", "gpt2");
    header.set("tokenizer.ggml.pre", splitter.unwrap_or("gpt-2"));
    header.set("tokenizer.ggml.merges", merges.iter().map(String::as_str).collect::<Vec<_>>());
    Ok(splitter.is_none().then(|| {
        format!(
            "the `pre_tokenizer` of {} is not Qwen's, Llama 3's, Mistral's, SmolLM's or GPT-2's: llama.cpp will split \
             text as GPT-2 does, and may get other tokens than training did",
            path.display()
        )
    }))
}

/// A stage of the tokenizer is one step, or a sequence of them.
fn steps<'a>(file: &'a JsonFile, stage: &str, list: &str) -> Vec<&'a Value> {
    let Some(stage) = file.value(stage) else { return Vec::new() };
    stage[list].as_array().map_or_else(|| vec![stage], |steps| steps.iter().collect())
}

fn splitter_name(steps: &[&Value]) -> Option<&'static str> {
    let splits = steps.iter().filter_map(|step| match step["type"].as_str() {
        Some("ByteLevel") if step["add_prefix_space"] != true => (step["use_regex"] != false).then_some("words"),
        Some("Digits") if step["individual_digits"] == true => Some("digits"),
        _ => Some(step["pattern"]["Regex"].as_str().unwrap_or("other")),
    });
    let splits: Vec<&str> = splits.collect();
    SPLITTERS.iter().find(|(_, known)| *known == splits).map(|&(name, _)| name)
}

/// One token for each row of the embedding, which may have more rows than the tokenizer has ids.
fn tokens(model: &Model, file: &JsonFile, byte_level: bool) -> Result<Vec<(String, Kind)>> {
    let is_byte = |text: &str| !byte_level && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
    let merged = file.require::<HashMap<String, usize>>("model.vocab")?.into_iter().map(|(text, id)| {
        let kind = if is_byte(&text) { Kind::Byte } else { Kind::Normal };
        (id, text, kind)
    });
    let unknown = file.get::<String>("model.unk_token")?;
    let added = file.get::<Vec<AddedToken>>("added_tokens")?.unwrap_or_default().into_iter().map(|token| {
        let kind = match token.special {
            true if !byte_level && unknown.as_ref() == Some(&token.content) => Kind::Unknown,
            true => Kind::Control,
            false => Kind::UserDefined,
        };
        (token.id, token.content, kind)
    });
    let mut tokens: Vec<_> = (0..model.config.vocab).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
    for (id, text, kind) in merged.chain(added).filter(|&(id, ..)| id < model.config.vocab) {
        tokens[id] = (text, kind);
    }
    Ok(tokens)
}

fn describe_special_tokens(model: &Model, header: &mut Header) -> Result<()> {
    let id_of = |name| model.tokenizer.special_id(name).filter(|&id| (id as usize) < model.config.vocab);
    // llama.cpp stops at all three of its end tokens, so they can hold the model's other stop ids.
    let mut stops = model.stop_ids.clone();
    let end_of_turn = model.tokenizer.end_of_turn();
    stops.sort_by_key(|&id| (Some(id) != id_of("eos_token"), Some(id) != end_of_turn));
    let (plain, framed) = (model.tokenizer.encode("a", false)?, model.tokenizer.encode("a", true)?);
    let added_start = framed.first().copied().filter(|_| !framed.starts_with(&plain));
    for (name, id) in [
        // Unset, it would default to an ordinary token.
        ("bos", added_start.or(id_of("bos_token")).or(stops.first().copied())),
        ("eos", stops.first().copied()),
        ("eot", stops.get(1).copied()),
        ("eom", stops.get(2).copied()),
        ("padding", id_of("pad_token")),
        ("unknown", id_of("unk_token")),
    ] {
        if let Some(id) = id {
            header.set(&format!("tokenizer.ggml.{name}_token_id"), id);
        }
    }
    header.set("tokenizer.ggml.add_bos_token", added_start.is_some());
    header.set("tokenizer.ggml.add_eos_token", !framed.ends_with(&plain));
    Ok(())
}
