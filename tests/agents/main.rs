//! Episodes, and the endpoint, through the real binary.
#![cfg(unix)]

#[path = "../common/mod.rs"]
pub mod common;
mod episodes;
mod faults;
mod serve;

use common::{Project, TinyModel};
use serde_json::Value;

fn project() -> Project {
    common::agents::project(TinyModel::qwen2())
}

/// Writes `play(row, base_url, api_key, seed)` with this body, which has `chat` and `first`, a list of one message.
fn function(project: &Project, body: &str) -> &'static str {
    let head = "import os, sys, threading, time\nfrom client import *\nSTATE = {}\n\
        def play(row, base_url, api_key, seed):\n        \
        chat, first = client(base_url, api_key), [user(row['question'][:20])]\n";
    project.write("agent.py", format!("{head}{body}\n"));
    "agent.function=agent.py:play"
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// How many spans were sampled in each of a sample's sequences.
fn spans(sample: &Value) -> Vec<usize> {
    let count = |sequence: &Value| list(&sequence["sampled"]).windows(2).filter(|pair| pair == &[0, 1]).count();
    list(&sample["sequences"]).iter().map(count).collect()
}
