//! Downloads and the cache, against a mock of the hub.

pub mod common;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use common::hub::{Mishap, NARROW_TOKEN, TOKEN, UNACCEPTED_TOKEN, etag};
use common::{Hub, Outcome, Project, TinyModel};

const MODEL: &str = "model.name=org/tiny";
const DATA: &str = "data.train=hf://datasets/org/rows/train.jsonl";
const CACHED_MODEL: &str = "hub/hub/models--org--tiny";
/// Where the second host serves the contents of the weights.
const STORED_WEIGHTS: &str = "/xet/";
const ALWAYS: usize = usize::MAX;

/// A hub with a project's `model/` as `org/tiny`, and its other files as the data set `org/rows`.
struct Setup {
    project: Project,
    hub: Hub,
    commit: String,
    data_commit: String,
}

impl Setup {
    fn new() -> Self {
        Self::of(&TinyModel::qwen2())
    }

    fn of(model: &TinyModel) -> Self {
        let (project, hub) = (Project::new(model), Hub::start());
        project.write("model/generation_config.json", "{}");
        let commit = hub.publish("org/tiny", &project.path("model"));
        let data_commit = hub.publish("datasets/org/rows", &project.path(""));
        Self { project, hub, commit, data_commit }
    }

    fn command(&self, settings: &[&str]) -> Command {
        let mut command = self.project.command(&["check", "--recipe", "recipe.toml"]);
        command.args(settings.iter().flat_map(|setting| ["--set", setting]));
        self.hub.connect(&mut command);
        command
    }

    fn check(&self, settings: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(settings))
    }

    fn plan_for_a_card(&self, settings: &[&str]) -> Outcome {
        Outcome::of(self.command(settings).args(["--gpu", "8"]))
    }

    fn check_with(&self, variable: &str, value: &str) -> Outcome {
        Outcome::of(self.command(&[MODEL]).env(variable, value))
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.project.path(CACHED_MODEL).join(path)
    }

    fn snapshot(&self, file: &str) -> PathBuf {
        self.cached(&format!("snapshots/{}/{file}", self.commit))
    }

    fn weights(&self) -> Vec<u8> {
        self.project.read("model/model.safetensors")
    }

    fn weights_blob(&self) -> PathBuf {
        self.cached(&format!("blobs/{}", etag("model.safetensors", &self.weights())))
    }

    fn has_right_weights(&self) -> bool {
        fs::read(self.snapshot("model.safetensors")).unwrap() == self.weights()
    }

    /// Where each download of the weights since the last call started.
    fn weights_offsets(&self) -> Vec<usize> {
        let requests = self.hub.take_requests().into_iter().filter(|request| request.path.starts_with(STORED_WEIGHTS));
        requests.map(|request| request.range_start.unwrap_or(0)).collect()
    }
}

fn files_under(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    files
}

#[test]
fn a_model_and_its_data_come_from_the_hub_and_then_from_its_cache() {
    let mut model = TinyModel::qwen3().with("intermediate_size", 1024);
    model.shards = 2;
    let setup = Setup::of(&model);
    let first = setup.check(&[MODEL, DATA]);
    first.succeeds().says("Downloading model-00001-of-00002.safetensors of org/tiny");
    assert!(first.stdout.contains(&setup.commit) && first.stdout.contains("20 problems"), "{}", first.stdout);

    setup.hub.take_requests();
    setup.check(&[MODEL, DATA]).succeeds();
    for request in setup.hub.take_requests() {
        let is_probe = request.path.ends_with("/config.json") || request.path.ends_with("/train.jsonl");
        assert!(request.method == "HEAD" && is_probe, "{request:?}");
    }

    let offline = Outcome::of(setup.command(&[MODEL, DATA]).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(offline.succeeds().stdout, first.stdout);
    assert!(setup.hub.take_requests().is_empty() && !offline.stderr.contains("HF_HUB_OFFLINE"));
}

#[test]
fn the_cache_has_the_layout_that_python_reads() {
    let setup = Setup::new();
    setup.check(&[MODEL]).succeeds();
    assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), setup.commit);
    for file in ["config.json", "model.safetensors"] {
        let etag = etag(file, &setup.project.read(&format!("model/{file}")));
        assert_eq!(fs::read_link(setup.snapshot(file)).unwrap(), Path::new("../../blobs").join(&etag));
        assert!(setup.project.path(&format!("hub/hub/.locks/models--org--tiny/{etag}.lock")).exists());
    }
    assert!(setup.cached(&format!(".no_exist/{}/special_tokens_map.json", setup.commit)).exists());
    let mut entries: Vec<_> = fs::read_dir(setup.cached("")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    entries.sort();
    assert_eq!(entries, [".no_exist", "blobs", "refs", "snapshots"]);
}

#[test]
fn a_failing_hub_never_makes_the_cache_worse() {
    let setup = Setup::new();
    setup.check(&[MODEL]).succeeds();
    let before = files_under(&setup.cached(""));
    setup.project.write("model/config.json", [setup.project.read("model/config.json"), b"\n".into()].concat());
    let moved = setup.hub.publish("org/tiny", &setup.project.path("model"));
    for (method, file, mishap) in [
        ("HEAD", "config.json", Mishap::Status(429)),
        ("HEAD", "config.json", Mishap::Status(404)),
        ("GET", "config.json", Mishap::Status(429)),
        ("GET", "config.json", Mishap::Status(500)),
        ("GET", "/api/", Mishap::Corrupt),
        ("HEAD", "model.safetensors", Mishap::Status(503)),
    ] {
        setup.hub.spoil(method, file, ALWAYS, mishap);
        let outcome = setup.check(&[MODEL]);
        outcome.succeeds().says(&format!("warning: using the cached commit {}", setup.commit));
        assert!(outcome.stdout.contains(&setup.commit));
        let after = files_under(&setup.cached(""));
        assert!(before.iter().all(|(path, contents)| after.get(path) == Some(contents)), "{method} {file}");
        setup.hub.mend();
    }
    setup.hub.take_requests();
    assert!(setup.check(&[MODEL]).succeeds().stdout.contains(&moved));
    assert!(setup.weights_offsets().is_empty(), "unchanged weights are shared between commits");
}

#[test]
fn a_cached_commit_needs_no_hub_after_main_has_moved() {
    let setup = Setup::new();
    let model = format!("{MODEL}@{}", setup.commit);
    let data = DATA.replace("rows", &format!("rows@{}", setup.data_commit));
    setup.check(&[MODEL, DATA]).succeeds();
    setup.project.write("train.jsonl", setup.project.read("test.jsonl"));
    setup.hub.publish("datasets/org/rows", &setup.project.path(""));
    let moved = setup.hub.publish("org/tiny", &setup.project.path("model"));
    let newest = setup.check(&[MODEL, DATA]);
    assert!(newest.succeeds().stdout.contains(&moved) && newest.stdout.contains("6 problems"));

    setup.hub.take_requests();
    let pinned = setup.check(&[&model, &data]);
    assert!(pinned.succeeds().stdout.contains(&setup.commit) && pinned.stdout.contains("20 problems"));
    assert!(setup.hub.take_requests().is_empty());

    fs::remove_dir_all(setup.project.path("hub")).unwrap();
    assert_eq!(setup.check(&[&model, &data]).succeeds().stdout, pinned.stdout);
}

#[test]
fn unchanged_files_that_others_cached_move_along_with_main() {
    let setup = Setup::new();
    let other = DATA.replace("train.jsonl", "test.jsonl");
    setup.check(&[&other]).succeeds();
    setup.hub.publish("datasets/org/rows", &setup.project.path(""));
    setup.check(&[DATA]).succeeds();
    for data in [DATA, &other] {
        Outcome::of(setup.command(&[data]).env("HF_HUB_OFFLINE", "1")).succeeds();
    }
}

#[test]
fn large_files_are_plain_downloads_whatever_is_said_of_xet() {
    for disabled in ["0", "1"] {
        let setup = Setup::new();
        setup.check_with("HF_HUB_DISABLE_XET", disabled).succeeds();
        assert!(setup.has_right_weights());
        assert_eq!(setup.weights_offsets(), [0]);
    }
}

#[test]
fn absolute_redirects_are_followed_and_the_token_stays_with_the_endpoint() {
    for status in [301, 302, 307, 308] {
        let setup = Setup::new();
        setup.hub.spoil("HEAD", "/resolve/", ALWAYS, Mishap::Redirect(status));
        setup.hub.spoil("GET", "/resolve/", ALWAYS, Mishap::Redirect(status));
        setup.check_with("HF_TOKEN", TOKEN).succeeds();
        assert!(setup.has_right_weights());
        let requests = setup.hub.take_requests();
        assert!(requests.iter().any(|request| request.to_storage && request.path.ends_with("/config.json")));
        assert!(requests.iter().all(|request| request.token.is_some() != request.to_storage), "{requests:?}");
    }
}

#[test]
fn a_second_process_waits_for_the_first_and_says_why() {
    let (setup, gate) = (Setup::new(), Arc::new(Mutex::new(())));
    let closed = gate.lock().unwrap();
    setup.hub.spoil("GET", STORED_WEIGHTS, 1, Mishap::Stall(gate.clone()));
    let start = || setup.command(&[MODEL]).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut first = start();
    while setup.weights_offsets().is_empty() {
        assert_eq!(first.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(10));
    }
    let mut second = start();
    let mut lines = BufReader::new(second.stderr.take().unwrap()).lines().map(Result::unwrap);
    let waited = lines.any(|line| line.contains("another process, which is downloading model.safetensors"));
    drop(closed);
    let codes = [first.wait().unwrap().code(), second.wait().unwrap().code()];
    assert_eq!((waited, codes), (true, [Some(0); 2]));
    assert!(setup.weights_offsets().is_empty(), "the second process downloads nothing");
}

#[test]
fn only_a_404_means_that_a_file_is_absent() {
    let setup = Setup::new();
    setup.project.write("model/chat_template.jinja", "{{ messages[-1].content }}");
    let commit = setup.hub.publish("org/tiny", &setup.project.path("model"));
    let whole = setup.check(&[MODEL]);
    for file in ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
        fs::remove_file(setup.cached(&format!("snapshots/{commit}/{file}"))).unwrap();
        for status in [403, 503] {
            setup.hub.spoil("HEAD", file, ALWAYS, Mishap::Status(status));
            let cause = format!("cannot get {file} of org/tiny: the hub answers {status}");
            assert_eq!(setup.check(&[MODEL]).says(&cause).code, Some(1));
            setup.hub.mend();
        }
        assert_eq!(setup.check(&[MODEL]).succeeds().stdout, whole.stdout);
    }
}

#[test]
fn offline_a_file_that_the_cache_knows_nothing_of_is_named() {
    let setup = Setup::new();
    setup.check(&[MODEL]).succeeds();
    fs::remove_dir_all(setup.cached(".no_exist")).unwrap();
    setup.check_with("HF_HUB_OFFLINE", "1").succeeds().says("is taken to have no special_tokens_map.json");
    fs::remove_file(setup.snapshot("tokenizer_config.json")).unwrap();
    assert_eq!(setup.check_with("HF_HUB_OFFLINE", "1").says("tokenizer_config.json of org/tiny").code, Some(1));
}

#[test]
fn a_mirrors_bare_404_is_not_recorded_for_good() {
    let setup = Setup::new();
    setup.hub.spoil("HEAD", "generation_config.json", 1, Mishap::Status(404));
    setup.check(&[MODEL]).succeeds();
    assert!(!setup.cached(&format!(".no_exist/{}/generation_config.json", setup.commit)).exists());
    setup.hub.take_requests();
    setup.check(&[&format!("{MODEL}@{}", setup.commit)]).succeeds();
    assert!(setup.hub.take_requests().is_empty());
    setup.check(&[MODEL]).succeeds();
    assert!(setup.snapshot("generation_config.json").exists());
}

#[test]
fn a_rate_limit_is_waited_out_as_told() {
    let setup = Setup::new();
    setup.hub.spoil("HEAD", "main/config.json", 1, Mishap::RateLimit("Retry-After: 2"));
    setup.hub.spoil("GET", "tokenizer.json", 1, Mishap::RateLimit("RateLimit: \"resolvers\";r=0;t=1"));
    setup.check(&[MODEL]).succeeds().says("429; trying again in 2 s").says("429; trying again in 1 s");
    let requests = setup.hub.take_requests();
    assert!(requests[1].at - requests[0].at >= Duration::from_secs(2));

    setup.hub.spoil("HEAD", "train.jsonl", 1, Mishap::RateLimit("Retry-After: 86400"));
    assert_eq!(setup.check(&[DATA]).says("asks to wait 86400 s").code, Some(1));
}

#[test]
fn a_cut_download_resumes_within_a_process() {
    let setup = Setup::new();
    setup.hub.spoil("GET", STORED_WEIGHTS, 1, Mishap::Cut(90));
    setup.check(&[MODEL]).succeeds();
    assert!(setup.has_right_weights());
    assert_eq!(setup.weights_offsets(), [0, setup.weights().len() * 9 / 10]);
}

#[test]
fn a_cut_download_resumes_in_the_next_process() {
    let setup = Setup::new();
    setup.hub.spoil("GET", STORED_WEIGHTS, 1, Mishap::Cut(90));
    setup.hub.spoil("GET", STORED_WEIGHTS, ALWAYS, Mishap::Status(503));
    assert_eq!(setup.check(&[MODEL]).says("cannot get model.safetensors").code, Some(1));
    assert!(!setup.weights_blob().exists() && !setup.cached("refs/main").exists());
    setup.hub.mend();
    setup.hub.take_requests();
    setup.check(&[MODEL]).succeeds();
    assert!(setup.has_right_weights());
    assert_eq!(setup.weights_offsets(), [setup.weights().len() * 9 / 10]);
}

#[test]
fn a_server_without_ranges_sends_the_file_again() {
    let setup = Setup::new();
    setup.hub.spoil("GET", STORED_WEIGHTS, 1, Mishap::Cut(50));
    setup.hub.spoil("GET", STORED_WEIGHTS, 1, Mishap::IgnoreRange);
    setup.check(&[MODEL]).succeeds();
    assert!(setup.has_right_weights());
}

#[test]
fn a_damaged_partial_download_is_started_again() {
    let setup = Setup::new();
    let size = setup.weights().len();
    for (length, offsets) in [(100, &[100, 0][..]), (size, &[0]), (size + 1, &[0])] {
        fs::create_dir_all(setup.cached("blobs")).unwrap();
        fs::write(setup.weights_blob().with_extension("incomplete"), vec![7; length]).unwrap();
        setup.check(&[MODEL]).succeeds();
        assert!(setup.has_right_weights());
        assert_eq!(setup.weights_offsets(), offsets);
        fs::remove_file(setup.weights_blob()).unwrap();
    }
}

#[test]
fn wrong_contents_never_enter_the_cache() {
    for (path, mishap, cause) in [
        ("/api/", Mishap::Corrupt, "size and hash"),
        (STORED_WEIGHTS, Mishap::Corrupt, "size and hash"),
        (STORED_WEIGHTS, Mishap::Status(200), "size and hash"),
        (STORED_WEIGHTS, Mishap::Status(404), "cannot get model.safetensors of org/tiny: the hub answers 404"),
    ] {
        let setup = Setup::new();
        setup.hub.spoil("GET", path, 1, mishap);
        assert_eq!(setup.check(&[MODEL]).says(cause).code, Some(1));
        setup.check(&[MODEL]).succeeds();
        assert!(setup.has_right_weights());
        assert_eq!(fs::read(setup.snapshot("config.json")).unwrap(), setup.project.read("model/config.json"));
    }
}

#[test]
fn a_cached_model_needs_no_ca_certificates() {
    let setup = Setup::new();
    setup.check(&[MODEL]).succeeds();
    fs::create_dir(setup.project.path("certificates")).unwrap();
    setup.project.write("certificates/none.pem", "");
    let mut command = setup.command(&[MODEL]);
    command.env("SSL_CERT_FILE", "certificates/none.pem").env("SSL_CERT_DIR", "certificates");
    command.env("HF_ENDPOINT", setup.hub.endpoint.replace("http", "https"));
    Outcome::of(&mut command).succeeds().says("using the cached commit").says("SSL_CERT_FILE");
    Outcome::of(command.env("HF_HUB_OFFLINE", "1")).succeeds();
}

#[test]
fn a_silent_hub_leaves_the_cache() {
    let setup = Setup::new();
    setup.check(&[MODEL]).succeeds();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = setup.command(&[MODEL]);
    command.env("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap())).env("HF_HUB_ETAG_TIMEOUT", "1");
    Outcome::of(&mut command).succeeds().says("the hub is unreachable (127.0.0.1: no answer for 1 s)");
}

#[test]
fn a_gated_model_says_what_is_wrong_with_the_token() {
    let setup = Setup::new();
    setup.hub.gate("org/tiny");
    setup.check(&[MODEL]).is_refused("org/tiny is gated").says("set HF_TOKEN");
    for (token, cause) in [
        (UNACCEPTED_TOKEN, "org/tiny is gated, and the token has no access"),
        (NARROW_TOKEN, "cannot read org/tiny: the hub answers 403 (Enable access to public gated repositories)"),
        ("hf_revoked", "cannot read org/tiny: the hub answers 401 (Invalid credentials"),
        ("Bearer hf_pasted", "holds a space"),
    ] {
        assert!(!setup.check_with("HF_TOKEN", token).is_refused(cause).stderr.contains(token));
    }
    fs::create_dir_all(setup.project.path("hub")).unwrap();
    setup.project.write("hub/token", format!("{TOKEN}\r\n"));
    setup.check_with("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").is_refused("org/tiny is gated");
    setup.check_with("HF_TOKEN", "").succeeds();
}

#[test]
fn what_is_missing_is_named() {
    let setup = Setup::new();
    for (setting, cause) in [
        ("model.name=org/other", "org/other is neither a folder nor a model on the hub"),
        ("model.name=./no/such/folder", "neither a folder nor a hub id"),
        ("model.name=org/tiny@mian", "org/tiny has no revision mian"),
        (&format!("{MODEL}@{}", "0".repeat(40)), "org/tiny has no revision 0000"),
        ("data.train=hf://datasets/org/other/a.csv", "org/other is not a data set on the hub"),
        ("data.train=hf://datasets/org/rows@v2/train.jsonl", "org/rows has no revision v2"),
        ("data.train=hf://datasets/org/rows/a.csv", "org/rows on the hub has no file a.csv"),
        ("data.train=hf://org/a.csv", "hf://datasets/OWNER/NAME/FILE"),
    ] {
        setup.check(&[setting]).is_refused(cause);
    }
    setup.check_with("HF_ENDPOINT", "mirror").is_refused("HF_ENDPOINT is not a URL");
    let offline = setup.check_with("HF_HUB_OFFLINE", "1");
    assert_eq!(offline.says("not in the Hugging Face cache, and HF_HUB_OFFLINE is set").code, Some(1));
}

#[test]
fn a_plan_for_another_card_downloads_no_weights_and_keeps_a_whole_cached_model() {
    let setup = Setup::of(&TinyModel::qwen3());
    setup.hub.publish("org/teacher", &setup.project.path("model"));
    assert!(setup.plan_for_a_card(&[MODEL, "teacher.name=org/teacher"]).succeeds().stdout.contains("Memory plan"));
    assert!(setup.hub.take_requests().iter().all(|request| !request.path.contains("safetensors")));

    setup.check(&[MODEL]).succeeds();
    TinyModel { seed: 77, ..TinyModel::qwen3() }.write(&setup.project.path("model"));
    setup.hub.publish("org/tiny", &setup.project.path("model"));
    setup.plan_for_a_card(&[MODEL]).succeeds();
    assert!(setup.check_with("HF_HUB_OFFLINE", "1").succeeds().stdout.contains(&setup.commit));
}

#[test]
fn a_plan_from_a_gguf_asks_for_its_header_alone() {
    const PIECE: usize = 1 << 20;
    // The template makes the header longer than one request.
    let chat_template = Some(format!("{{# {} #}}{{{{ messages[0].content }}}}", "x".repeat(PIECE)));
    let setup =
        Setup::of(&TinyModel { chat_template, ..TinyModel::qwen3().byte_level().with("intermediate_size", 4096) });
    setup.project.grpo(&["export", "model", "--to", "files/m.gguf", "--quant", "q8_k"]).succeeds();
    assert!(setup.project.read("files/m.gguf").len() > 6 * PIECE);
    setup.hub.publish("org/tiny-GGUF", &setup.project.path("files"));
    let settings = ["model.name=org/tiny-GGUF/m.gguf", "lora.rank=2"];
    let plan = |settings: &[&str]| {
        let outcome = setup.plan_for_a_card(settings);
        outcome.succeeds().stdout.split_once("Memory plan").unwrap().1.to_owned()
    };

    setup.hub.spoil("GET", STORED_WEIGHTS, 1, Mishap::Cut(50));
    let from_the_hub = plan(&settings);
    let requests = setup.hub.take_requests().into_iter().filter(|request| request.path.starts_with(STORED_WEIGHTS));
    let ranges: Vec<_> = requests.map(|request| (request.range_start.unwrap(), request.range_end.unwrap())).collect();
    assert_eq!(ranges, [(0, PIECE - 1), (0, PIECE - 1), (PIECE, 2 * PIECE - 1)]);
    assert!(!setup.project.path("hub/hub/models--org--tiny-GGUF").exists());
    // The file's blocks are the base, and they are not those of the model that it was made from.
    assert_eq!(from_the_hub, plan(&["model.name=files/m.gguf", "lora.rank=2"]));
    assert_ne!(from_the_hub, plan(&["model.name=model", "lora.rank=2"]));

    setup.plan_for_a_card(&["model.name=org/tiny-GGUF/other.gguf"]).is_refused("has no file other.gguf");
    setup.hub.spoil("GET", STORED_WEIGHTS, ALWAYS, Mishap::IgnoreRange);
    assert_eq!(setup.plan_for_a_card(&settings).says("it sends only whole files").code, Some(1));
    setup.check(&settings).succeeds();
    assert_eq!(plan(&settings), from_the_hub);
}
