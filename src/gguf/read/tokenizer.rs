//! The tokenizer's files that a GGUF's metadata stands for. They tokenize as llama.cpp does.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::file::Metadata;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::gguf::vocabulary::{Kind, SPLITTERS};
use crate::model::{ModelFiles, Tokenizer};

const CURE: &str = "Set `model.tokenizer` to the hub id or folder of the model that the file was made from";
/// Other names of the ways to split text in `SPLITTERS`.
const ALIASES: [(&str, &[&str]); 3] = [
    ("smollm", &["refact", "starcoder"]),
    ("qwen2", &["deepseek-r1-qwen"]),
    ("llama-bpe", &["llama3", "llama-v3", "dbrx", "smaug-bpe"]),
];
/// These take a word that is a token as it is, and start a text with the BOS token unless the file says otherwise.
const LIKE_LLAMA_3: [&str; 4] = ["llama-bpe", "llama3", "llama-v3", "tekken"];
/// llama.cpp also stops at control tokens with these texts.
const ENDS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"];
const SPACE: &str = "\u{2581}";

struct Token {
    id: usize,
    text: String,
    kind: i32,
}

impl Token {
    fn is(&self, kind: Kind) -> bool {
        self.kind == kind as i32
    }
}

/// Without the unused ones, which only fill the embedding's spare rows.
fn tokens(metadata: &Metadata) -> Result<Vec<Token>> {
    let texts: Vec<String> = metadata.get("tokenizer.ggml.tokens")?.unwrap_or_default();
    let kinds = metadata.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![Kind::Normal as i32; texts.len()]);
    if kinds.len() != texts.len() {
        return Err(metadata.refuse("tokenizer.ggml.token_type", "it must have an entry for each token"));
    }
    let tokens = texts.into_iter().zip(kinds).enumerate().map(|(id, (text, kind))| Token { id, text, kind });
    Ok(tokens.filter(|token| !token.is(Kind::Unused)).collect())
}

fn special<'a>(metadata: &Metadata, tokens: &'a [Token], name: &str) -> Result<Option<&'a Token>> {
    let id = metadata.get::<usize>(&format!("tokenizer.ggml.{name}_token_id"))?;
    Ok(tokens.iter().find(|token| Some(token.id) == id))
}

pub fn describe(metadata: &Metadata) -> Result<ModelFiles> {
    let tokens = tokens(metadata)?;
    let (mut tokenizer, adds_start) = match metadata.get::<String>("tokenizer.ggml.model")?.as_deref() {
        Some("gpt2") => byte_level(metadata)?,
        Some("llama") => (sentencepiece(metadata, &tokens)?, true),
        _ => {
            let reason = format!("only byte-level and SentencePiece BPE tokenizers are read. {CURE}");
            return Err(metadata.refuse("tokenizer.ggml.model", &reason));
        }
    };
    tokenizer["model"]["type"] = "BPE".into();
    tokenizer["model"]["vocab"] = tokens.iter().map(|token| (token.text.as_str(), token.id)).collect();
    let added = tokens
        .iter()
        .filter(|token| [Kind::Control, Kind::UserDefined, Kind::Unknown].iter().any(|&kind| token.is(kind)));
    let entry = |token: &Token| {
        json!({
            "id": token.id, "content": token.text, "special": !token.is(Kind::UserDefined),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    tokenizer["added_tokens"] = added.map(entry).collect();
    tokenizer["post_processor"] = framing(metadata, &tokens, adds_start)?;

    let mut settings = Map::from_iter([("tokenizer_class".into(), "PreTrainedTokenizerFast".into())]);
    for (key, name) in [("bos_token", "bos"), ("eos_token", "eos"), ("pad_token", "padding"), ("unk_token", "unknown")]
    {
        settings.extend(special(metadata, &tokens, name)?.map(|token| (key.into(), token.text.as_str().into())));
    }
    let template = metadata.get::<String>("tokenizer.chat_template")?;
    settings.extend(template.map(|template| ("chat_template".into(), template.into())));
    let mut files = ModelFiles::default();
    files.set_json("tokenizer.json", serde_json::from_value(tokenizer)?);
    files.set_json("tokenizer_config.json", settings);
    Ok(files)
}

/// Also says whether a text starts with the BOS token by default.
fn byte_level(metadata: &Metadata) -> Result<(Value, bool)> {
    let name: &str = &metadata.get::<String>("tokenizer.ggml.pre")?.unwrap_or_default();
    let usual_name = ALIASES.iter().find(|(_, others)| others.contains(&name)).map_or(name, |(usual, _)| usual);
    let Some((_, splits)) = SPLITTERS.iter().find(|(known, _)| *known == usual_name) else {
        return Err(metadata.refuse("tokenizer.ggml.pre", &format!("this way to split text is not known. {CURE}")));
    };
    let to_bytes = |splits_words: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_words});
    let steps = splits.iter().flat_map(|&split| match split {
        "words" => vec![to_bytes(true)],
        "digits" => vec![json!({"type": "Digits", "individual_digits": true})],
        pattern => vec![
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
            to_bytes(false),
        ],
    });
    let is_like_llama_3 = LIKE_LLAMA_3.contains(&name);
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps.collect::<Vec<_>>()},
        "decoder": to_bytes(true),
        "model": {"merges": metadata.require::<Value>("tokenizer.ggml.merges")?, "ignore_merges": is_like_llama_3},
    });
    Ok((tokenizer, is_like_llama_3))
}

/// The file has no merges: llama.cpp joins the two neighbours whose result scores highest.
fn sentencepiece(metadata: &Metadata, tokens: &[Token]) -> Result<Value> {
    let scores: Vec<f64> = metadata.require("tokenizer.ggml.scores")?;
    let score = |token: &Token| scores.get(token.id).copied().unwrap_or(f64::MIN);
    let mut pieces: Vec<&Token> = tokens.iter().filter(|token| token.is(Kind::Normal)).collect();
    pieces.sort_by(|left, right| score(right).total_cmp(&score(left)));
    let ids: HashMap<&str, usize> = pieces.iter().map(|token| (token.text.as_str(), token.id)).collect();
    let halves =
        pieces.iter().flat_map(|token| token.text.char_indices().skip(1).map(|(at, _)| token.text.split_at(at)));
    let merges: Vec<_> = halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();

    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders = vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if metadata.get("tokenizer.ggml.add_space_prefix")? != Some(false) {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let unknown = tokens.iter().find(|token| token.is(Kind::Unknown)).map(|token| &token.text);
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
    }))
}

/// The tokens that are put around a text that has no chat template.
fn framing(metadata: &Metadata, tokens: &[Token], adds_start: bool) -> Result<Value> {
    let added = |name: &str, default: bool| -> Result<_> {
        let is_added = metadata.get(&format!("tokenizer.ggml.add_{name}_token"))?.unwrap_or(default);
        Ok(special(metadata, tokens, name)?.filter(|_| is_added))
    };
    let (start, end) = (added("bos", adds_start)?, added("eos", false)?);
    let around = |text: &str| -> Vec<Value> {
        let piece = |token: &Token| json!({"SpecialToken": {"id": token.text, "type_id": 0}});
        let text = json!({"Sequence": {"id": text, "type_id": 0}});
        [start.map(piece), Some(text), end.map(piece)].into_iter().flatten().collect()
    };
    let listed =
        |token: &Token| (token.text.clone(), json!({"id": token.text, "ids": [token.id], "tokens": [token.text]}));
    Ok(json!({
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": ([around("A"), around("B")].concat()),
        "special_tokens": start.into_iter().chain(end).map(listed).collect::<Map<_, _>>(),
    }))
}

/// Names every token that llama.cpp stops at.
pub fn generation_config(metadata: &Metadata) -> Result<Map<String, Value>> {
    let tokens = tokens(metadata)?;
    let by_text = tokens.iter().filter(|token| token.is(Kind::Control) && ENDS.contains(&token.text.as_str()));
    let mut ids: BTreeSet<usize> = by_text.map(|token| token.id).collect();
    for name in ["eos", "eot", "eom"] {
        ids.extend(metadata.get::<u32>(&format!("tokenizer.ggml.{name}_token_id"))?.map(|id| id as usize));
    }
    Ok(Map::from_iter([("eos_token_id".into(), ids.into_iter().collect())]))
}

/// Converters respell some added tokens, so only the ordinary ones are compared.
pub fn require_same_tokens(metadata: &Metadata, tokenizer: &Tokenizer, folder: &Path) -> Result<()> {
    let differs =
        |token: &&Token| token.is(Kind::Normal) && tokenizer.token(token.id as u32).as_ref() != Some(&token.text);
    let tokens = tokens(metadata)?;
    let Some(Token { id, text, .. }) = tokens.iter().find(differs) else { return Ok(()) };
    let theirs = tokenizer.token(*id as u32).map_or("unused".into(), |text| excerpt(&text));
    Err(bad_input!(
        "token {id} is {} in {}, and {theirs} in {}. {CURE}",
        excerpt(text),
        metadata.path.display(),
        folder.display()
    ))
}
