//! The hub, against a mock on loopback, and `grpo score`.

pub mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use common::{Outcome, Project, TinyModel};
use xxhash_rust::xxh3::xxh3_64;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "made-up-token";
const MODEL: &str = "model.name=org/tiny";
const DATA: &str = "data.train=hf://datasets/org/rows/train.jsonl";

/// Serves a project's `model/` as `org/tiny` and `org/gated`, and its other files as the data set `org/rows`.
struct Hub {
    project: Project,
    endpoint: String,
    /// The first line of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn new(model: &TinyModel) -> Self {
        let (project, listener) = (Project::new(model), TcpListener::bind("127.0.0.1:0").unwrap());
        let hub =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), project, requests: Arc::default() };
        let (root, requests) = (hub.project.path(""), hub.requests.clone());
        thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &root, &requests)));
        hub
    }

    fn check(&self, settings: &[&str]) -> Command {
        let mut command = self.project.command(&["check", "--recipe", "recipe.toml"]);
        command.args(settings.iter().flat_map(|setting| ["--set", setting]));
        for variable in ["HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH", "HUGGINGFACE_HUB_CACHE"] {
            command.env_remove(variable);
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("NO_PROXY", "127.0.0.1");
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn serve(mut stream: TcpStream, root: &Path, requests: &Mutex<Vec<String>>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    requests.lock().unwrap().push(head[0].clone());
    let (repository, rest) = head[0].split(' ').nth(1).unwrap().split_once("/resolve/").unwrap();
    let file = rest.split_once('/').unwrap().1;
    let authorized = head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let read = |folder| fs::read(root.join(folder).join(file)).map_err(|_| (404, "EntryNotFound"));
    let found = match repository {
        "/org/gated" if !authorized => Err((401, "GatedRepo")),
        "/org/tiny" | "/org/gated" => read("model"),
        "/datasets/org/rows" => read(""),
        "/datasets/org/flaky" if head[0].starts_with("HEAD") => read(""),
        "/datasets/org/flaky" => Err((403, "Expired")),
        _ => Err((401, "RepoNotFound")),
    };
    let (status, header, body) = match found {
        Ok(body) => (200, format!("ETag: \"{:x}\"", xxh3_64(&body)), body),
        Err((status, code)) => (status, format!("X-Error-Code: {code}"), code.into()),
    };
    let common = format!("X-Repo-Commit: {COMMIT}\r\nContent-Length: {}\r\nConnection: close", body.len());
    write!(stream, "HTTP/1.1 {status} Mock\r\n{header}\r\n{common}\r\n\r\n").unwrap();
    if head[0].starts_with("GET") {
        stream.write_all(&body).unwrap();
    }
}

#[test]
fn a_model_and_its_data_come_from_the_hub_and_then_from_its_cache() {
    let mut model = TinyModel::qwen3().with("intermediate_size", 1024);
    model.shards = 2;
    let hub = Hub::new(&model);
    let first = Outcome::of(&mut hub.check(&[MODEL, DATA]));
    first.succeeds().says("Downloading model-00001-of-00002.safetensors of org/tiny");
    assert!(first.stdout.contains(COMMIT) && first.stdout.contains("20 problems"), "{}", first.stdout);
    assert!(hub.project.path(&format!("hub/hub/models--org--tiny/snapshots/{COMMIT}/config.json")).exists());

    hub.take_requests();
    Outcome::of(&mut hub.check(&[MODEL, DATA])).succeeds();
    let requests = hub.take_requests();
    assert!(
        requests.iter().all(|line| line.contains("/config.json") || line.starts_with("HEAD /datasets")),
        "{requests:?}"
    );

    assert_eq!(Outcome::of(hub.check(&[MODEL, DATA]).env("HF_HUB_OFFLINE", "1")).succeeds().stdout, first.stdout);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_gated_model_needs_the_token() {
    let hub = Hub::new(&TinyModel::qwen2());
    Outcome::of(&mut hub.check(&["model.name=org/gated"])).is_refused("org/gated is gated").says("HF_TOKEN");
    Outcome::of(hub.check(&["model.name=org/gated"]).env("HF_TOKEN", TOKEN)).succeeds();
}

#[test]
fn what_is_missing_is_named() {
    let hub = Hub::new(&TinyModel::qwen2());
    for (setting, cause) in [
        ("model.name=org/other", "org/other is neither a folder nor a model on the hub"),
        ("model.name=./no/such/folder", "neither a folder nor a hub id"),
        ("data.train=hf://datasets/org/other/a.csv", "org/other is not a data set on the hub"),
        ("data.train=hf://datasets/org/rows/a.csv", "org/rows on the hub has no file a.csv"),
        ("data.train=hf://org/a.csv", "hf://datasets/OWNER/NAME/FILE"),
    ] {
        Outcome::of(&mut hub.check(&[setting])).is_refused(cause);
    }
    let offline = Outcome::of(hub.check(&[MODEL]).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(offline.says("not in the Hugging Face cache, and HF_HUB_OFFLINE is set").code, Some(1));
}

#[test]
fn a_silent_hub_leaves_the_cache() {
    let hub = Hub::new(&TinyModel::qwen2());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let cut_off = || Outcome::of(hub.check(&[MODEL]).env("HF_ENDPOINT", &endpoint).env("HF_HUB_ETAG_TIMEOUT", "1"));
    assert_eq!(cut_off().says("the hub is unreachable (no answer for 1 s)").code, Some(1));
    Outcome::of(&mut hub.check(&[MODEL])).succeeds();
    cut_off().succeeds();
}

#[test]
fn an_error_page_is_not_cached_as_the_file() {
    let hub = Hub::new(&TinyModel::qwen2());
    for _ in 0..2 {
        Outcome::of(&mut hub.check(&["data.train=hf://datasets/org/flaky/train.jsonl"])).says("sent 7 bytes");
        assert!(hub.take_requests().iter().any(|line| line.starts_with("GET")));
    }
}

#[test]
fn score_prints_one_reward_a_line() {
    let project = Project::new(&TinyModel::qwen2());
    let lines = r#"{"completion": "\\boxed{123456789012345678901}", "answer": 123456789012345678901}
{"completion": "", "answer": 0}
{"completion": "So 3/4", "answer": 0.75}
{"completion": "So 3/4", "answer": 0.75, "truncated": true}
"#;
    project.write("answers.jsonl", lines);
    assert_eq!(project.grpo(&["score", "answers.jsonl"]).succeeds().stdout, "1\n0\n1\n0\n");
    project.write("answers.jsonl", format!("{lines}{{\"completion\": \"1\"}}"));
    project.grpo(&["score", "answers.jsonl"]).is_refused("answers.jsonl: line 5: it has no `answer`");
}
