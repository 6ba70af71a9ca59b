//! The `HF_*` variables and the saved token, with the meanings that `huggingface_hub` gives them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use ureq::http::Uri;

use crate::error::bad_input;

pub fn is_offline() -> bool {
    flag("HF_HUB_OFFLINE")
}

pub fn cache_root() -> Result<PathBuf> {
    let chosen = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    chosen.or_else(|| Some(home()?.join("hub"))).context("there is no home folder for the hub's cache: set HF_HOME")
}

pub fn endpoint() -> Result<Uri> {
    let text = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    let parsed = text.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    parsed.ok_or_else(|| bad_input!("HF_ENDPOINT is not a URL such as https://huggingface.co: {text}"))
}

pub fn token() -> Result<Option<String>> {
    if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
    if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(bad_input!("the token in HF_TOKEN or its file holds a space or another character that none has"));
    }
    Ok(token)
}

/// How long the hub may take to describe a file.
pub fn metadata_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT", 20)
}

/// How long a download may stay silent.
pub fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60)
}

fn saved_token() -> Option<String> {
    let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
    trimmed(&fs::read_to_string(file).ok()?)
}

fn home() -> Option<PathBuf> {
    let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// A `~` that no shell expanded, as in a Dockerfile, still means the home folder.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn flag(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on"))
}

fn seconds(name: &str, default: u32) -> Duration {
    let chosen = variable(name).and_then(|value| value.parse().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(chosen.unwrap_or(default).into())
}

fn variable(name: &str) -> Option<String> {
    trimmed(&env::var(name).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    (!text.is_empty()).then(|| text.to_owned())
}
