//! `grpo serve`, and with it the endpoint's HTTP.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::common::Project;
use crate::{list, project};

const CHAT: &str = "POST /v1/chat/completions";

struct Server {
    child: Child,
    address: String,
}

impl Server {
    fn start(project: &Project, model: &str) -> Self {
        let arguments = ["serve", model, "--port", "0", "--set", "device=cpu", "--set", "agent.max_context=300"];
        let mut child = project.command(&arguments).stdout(Stdio::piped()).spawn().unwrap();
        let base_url = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let address = base_url.strip_prefix("http://").unwrap().strip_suffix("/v1").unwrap().to_owned();
        assert!(address.starts_with("127.0.0.1:"));
        Self { child, address }
    }

    /// In HTTP/1.0, whose responses have no chunks.
    fn send(&self, route: &str, host: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        write!(stream, "{route} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    fn ask(&self, route: &str, body: &str) -> (u16, String) {
        receive(self.send(route, &self.address, body))
    }

    fn chat(&self, fields: &Value) -> Value {
        let (status, body) = self.ask(CHAT, &request(fields));
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn receive(mut stream: TcpStream) -> (u16, String) {
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn request(fields: &Value) -> String {
    let mut request = json!({"model": "any", "messages": [{"role": "user", "content": "bab"}], "max_tokens": 60});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request.to_string()
}

#[test]
fn a_request_sets_the_sampling_and_the_limits() {
    let project = project();
    let server = Server::start(&project, "model");
    let text = |fields: Value| server.chat(&fields)["choices"][0]["message"]["content"].as_str().unwrap().to_owned();
    let greedy = text(json!({"temperature": 0}));
    assert_eq!([text(json!({"top_k": 1})), text(json!({"top_p": 1e-6}))], [greedy.as_str(); 2]);
    let seeded: Vec<_> = [1, 1, 2, 3].map(|seed| text(json!({"seed": seed}))).into();
    assert!(seeded[0] == seeded[1] && seeded[1] != seeded[2] && seeded[0] != greedy);

    let (seed, whole) = (1..).zip(&seeded[1..]).max_by_key(|(_, text)| text.len()).unwrap();
    let stop = whole.chars().rfind(char::is_ascii).unwrap();
    assert_eq!(text(json!({"seed": seed, "stop": stop})), whole.split(stop).next().unwrap());
    let cut = server.chat(&json!({"seed": seed, "max_completion_tokens": 1}));
    assert!(cut["choices"][0]["finish_reason"] == "length" && cut["usage"]["completion_tokens"] == 1, "{cut}");
    assert!(server.ask("GET /v1/models", "").1.contains(r#""id":"model""#));
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let project = project();
    let (server, mut calls) = (Server::start(&project, "model"), 0);
    for seed in 0..12 {
        let mut fields = json!({"seed": seed, "tools": [{"type": "function", "function": {"name": "add"}}]});
        let whole = server.chat(&fields);
        (fields["stream"], fields["stream_options"]) = (true.into(), json!({"include_usage": true}));
        let events = server.ask(CHAT, &request(&fields)).1;
        let events = events.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let mut chunks: Vec<Value> = events.map(|event| serde_json::from_str(&event[6..]).unwrap()).collect();
        assert_eq!(chunks.pop().unwrap()["usage"], whole["usage"]);

        let (choice, deltas) = (&whole["choices"][0], chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]));
        let content: String = deltas.clone().filter_map(|delta| delta["content"].as_str()).collect();
        assert_eq!(content, choice["message"]["content"].as_str().unwrap_or_default());
        for call in deltas.filter_map(|delta| delta.get("tool_calls")).flat_map(list) {
            let wanted = &choice["message"]["tool_calls"][call["index"].as_u64().unwrap() as usize];
            assert!(call["function"] == wanted["function"] && call["function"]["arguments"].is_string());
            calls += 1;
        }
        assert_eq!(chunks.pop().unwrap()["choices"][0]["finish_reason"], choice["finish_reason"]);
    }
    assert!(calls > 3);
}

#[test]
fn bad_requests_get_errors_in_openais_shape_and_the_server_goes_on() {
    let project = project();
    let server = Server::start(&project, "model");
    let says = |text: String| request(&json!({"messages": [{"role": "user", "content": text}]}));
    let image = json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]});
    for (route, body, status, code) in [
        (CHAT, "{".to_owned(), 400, "invalid_request"),
        (CHAT, "[]".to_owned(), 400, "invalid_request"),
        (CHAT, request(&image), 400, "invalid_request"),
        (CHAT, request(&json!({"messages": [{"role": "cook", "content": ""}]})), 400, "invalid_request"),
        (CHAT, request(&json!({"messages": [{"role": "user", "text": "bab"}]})), 400, "invalid_request"),
        (CHAT, request(&json!({"max_tokens": 0})), 400, "invalid_request"),
        (CHAT, request(&json!({"n": 2})), 400, "invalid_request"),
        (CHAT, request(&json!({"tools": [3]})), 400, "invalid_request"),
        (CHAT, request(&json!({"temperature": -1, "stream": true})), 400, "invalid_request"),
        (CHAT, says("x".repeat(300)), 400, "context_length_exceeded"),
        (CHAT, " ".repeat(9 << 20), 413, "request_too_large"),
        ("GET /v1/chat/completions", String::new(), 405, "unknown_url"),
        ("POST /v1/embeddings", String::new(), 404, "unknown_url"),
    ] {
        let (found, text) = server.ask(route, &body);
        let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
        assert!(found == status && error["code"] == code && error["message"].is_string(), "{found} {text}");
    }
    let (status, untokenized) = server.ask(CHAT, &says("x".repeat(7 << 20)));
    assert!(status == 400 && untokenized.contains("bytes") && untokenized.contains("context_length_exceeded"));
    assert_eq!(receive(server.send("GET /v1/models", "other.example", "")).0, 403);
    drop(server.send(CHAT, "localhost", &request(&json!({}))));
    server.chat(&json!({}));
    let port = server.address.split_once(':').unwrap().1;
    project.grpo(&["serve", "model", "--port", port]).is_refused("cannot listen on port");
}

#[test]
fn a_run_is_served_with_its_system_prompt_unless_a_request_has_one() {
    let project = Project::new(&crate::TinyModel::qwen2());
    project.train("run", &["steps=1", "rollout.max_tokens=4", "data.system=dad dad"]).succeeds();
    let server = Server::start(&project, "run");
    let prompt_tokens = |system: Option<&str>| {
        let system = system.map(|text| json!({"role": "system", "content": text}));
        let messages: Vec<_> = system.into_iter().chain([json!({"role": "user", "content": "bab"})]).collect();
        server.chat(&json!({"messages": messages, "max_tokens": 1}))["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert_eq!(prompt_tokens(None), prompt_tokens(Some("dad dad")));
    assert!(prompt_tokens(Some("dad")) < prompt_tokens(None));
    project.grpo(&["serve", "run", "--step", "7"]).is_refused("no checkpoint of step 7");
}

#[test]
fn a_run_whose_recipe_rules_out_agents_is_served_with_a_context_limit() {
    let project = Project::new(&crate::TinyModel::qwen2());
    for (run, settings) in [
        ("warm-start", &["sft.batch=2", "sft.completion_field=question"][..]),
        ("prefill", &["data.prefill=bab"]),
        ("no-chat", &["data.chat=false"]),
    ] {
        project.train(run, &[&["steps=1", "rollout.max_tokens=4"], settings].concat()).succeeds();
        let (status, body) = Server::start(&project, run).ask(CHAT, &request(&json!({"max_tokens": 1})));
        assert_eq!(status, 200, "{run}: {body}");
    }
}

#[test]
fn a_run_is_served_to_a_thousand_clients_at_once() {
    rlimit::increase_nofile_limit(4096).unwrap();
    let project = Project::new(&crate::TinyModel::qwen2());
    project.train("run", &["steps=1", "lora.rank=2", "rollout.max_tokens=4"]).succeeds();
    let server = Server::start(&project, "run");
    let body = request(&json!({"max_tokens": 1}));
    let waiting: Vec<_> = (0..1024).map(|_| server.send(CHAT, "localhost", &body)).collect();
    assert!(waiting.into_iter().all(|stream| receive(stream).0 == 200));
}
