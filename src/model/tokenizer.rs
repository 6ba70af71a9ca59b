//! Text to token ids and back.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use tokenizers::Encoding;

use super::chat::{ChatOptions, ChatTemplate};
use super::json::{JsonFile, is_present};
use super::message::Message;
use crate::error::bad_input;
use crate::files::read_text;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    file: PathBuf,
    /// Rows of the model's embedding, which may be more or fewer than the tokenizer has ids.
    vocab: usize,
    special_tokens: Vec<(&'static str, String)>,
    /// The special tokens that are no part of an answer's text: all but the tags.
    control_ids: HashSet<u32>,
    chat: Option<ChatTemplate>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text")]
enum SpecialToken {
    Text(String),
    Table { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Tokenizer {
    /// No tokenizer averages this many, so a longer text is known to be too long without being tokenized.
    pub const MAX_BYTES_PER_TOKEN: usize = 64;

    pub fn open(folder: &Path, vocab: usize) -> Result<Self> {
        let file = folder.join("tokenizer.json");
        let mut inner: tokenizers::Tokenizer =
            read_text(&file)?.parse().map_err(|error| bad_input!("{} is no tokenizer: {error}", file.display()))?;
        // A tokenizer that was saved after a padded or truncated call keeps those settings.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let settings = JsonFile::read_optional(&folder.join("tokenizer_config.json"))?;
        let older_settings = JsonFile::read_optional(&folder.join("special_tokens_map.json"))?;
        let mut special_tokens = Vec::new();
        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            if let Some(SpecialToken::Text(content) | SpecialToken::Table { content }) =
                settings.get(name)?.or(older_settings.get(name)?)
            {
                special_tokens.push((name, content));
            }
        }
        let chat = find_template(folder, &settings)?.map(|(text, file)| ChatTemplate::new(text, file, &special_tokens));
        let added = inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        let controls = added.filter(|(_, token)| token.special && !is_tag(&inner, &token.content));
        let control_ids = controls.map(|(&id, _)| id).collect();
        Ok(Self { inner, file, vocab, special_tokens, control_ids, chat })
    }

    /// The id of `bos_token`, `eos_token`, `pad_token` or `unk_token`.
    pub fn special_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(&self.special_tokens.iter().find(|(known, _)| *known == name)?.1)
    }

    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub fn chat_template(&self) -> Option<&str> {
        self.chat.as_ref().map(|chat| chat.source.as_str())
    }

    pub fn has_chat_template(&self) -> bool {
        self.chat_template().is_some()
    }

    /// The text holds its own special tokens, so `encode` must add none.
    pub fn render_chat(&self, messages: &[Message], options: ChatOptions<'_>) -> Result<String> {
        self.chat.as_ref().context("the model has no chat template")?.render(messages, options)
    }

    /// The added token with which the chat template closes the assistant's turn, such as `<|im_end|>`.
    pub fn end_of_turn(&self) -> Option<u32> {
        let ending = self.chat.as_ref()?.after_answer()?;
        let ending = ending.trim_start();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        let (&id, token) = added
            .filter(|(_, token)| ending.starts_with(&token.content))
            .max_by_key(|(_, token)| token.content.len())?;
        (!is_tag(&self.inner, &token.content) && (id as usize) < self.vocab).then_some(id)
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.checked(self.inner.encode_fast(text, add_special_tokens)).map(|encoding| encoding.get_ids().to_vec())
    }

    /// Also gives the byte of `text` before which each token ends: 0 for one that the tokenizer adds.
    pub fn encode_with_ends(&self, text: &str, add_special_tokens: bool) -> Result<(Vec<u32>, Vec<usize>)> {
        let encoding = self.checked(self.inner.encode(text, add_special_tokens))?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().iter().map(|&(_, end)| end).collect()))
    }

    fn checked(&self, encoding: tokenizers::Result<Encoding>) -> Result<Encoding> {
        let file = self.file.display();
        let encoding = encoding.map_err(|error| bad_input!("{file} cannot encode the text: {error}"))?;
        match encoding.get_ids().iter().find(|&&id| id as usize >= self.vocab) {
            Some(id) => Err(bad_input!("{file} gives id {id}, but `vocab_size` in config.json is {}", self.vocab)),
            None => Ok(encoding),
        }
    }

    /// Special tokens other than tags, and ids past the tokenizer's last, decode to nothing.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.decode_keeping(ids, &[])
    }

    /// As `decode`, but these special tokens stay.
    pub fn decode_keeping(&self, ids: &[u32], kept: &[&str]) -> Result<String> {
        let is_text =
            |id: &u32| !self.control_ids.contains(id) || self.token(*id).is_some_and(|token| kept.contains(&&*token));
        self.decode_with_special_tokens(&ids.iter().copied().filter(is_text).collect::<Vec<_>>())
    }

    pub fn decode_with_special_tokens(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|error| anyhow!(error))
    }
}

/// Whether a token is one of a pair that marks up text, such as `<think>` and `</think>`, or `[THINK]` and `[/THINK]`.
fn is_tag(tokenizer: &tokenizers::Tokenizer, token: &str) -> bool {
    let Some(rest) = token.strip_prefix(['<', '[']) else { return false };
    let (bracket, name) = (&token[..1], rest.strip_prefix('/').unwrap_or(rest));
    let pair = [format!("{bracket}{name}"), format!("{bracket}/{name}")];
    // SentencePiece's start and end of a sequence only look like tags.
    pair != ["<s>", "</s>"] && pair.iter().all(|tag| tokenizer.token_to_id(tag).is_some())
}

/// The template's text and its file. As in transformers, a file of its own wins.
fn find_template(folder: &Path, settings: &JsonFile) -> Result<Option<(String, PathBuf)>> {
    let own_file = folder.join("chat_template.jinja");
    if is_present(&own_file)? {
        return Ok(Some((read_text(&own_file)?, own_file)));
    }
    let text = match settings.get("chat_template")? {
        None => return Ok(None),
        Some(Templates::One(text)) => text,
        Some(Templates::Named(templates)) => {
            let default = templates.into_iter().find(|template| template.name == "default");
            default.ok_or_else(|| settings.refuse("chat_template", "none of them is named default"))?.template
        }
    };
    Ok(Some((text, folder.join("tokenizer_config.json"))))
}
