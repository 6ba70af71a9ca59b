//! A run's folder, or an adapter's, as the model to start from.

use serde_json::{Value, json};

use crate::common::jobs::{job, resume};
use crate::common::{Hub, Outcome, Project, TinyModel};
use crate::{json, remove};

const LORA: [&str; 2] = ["lora.rank=2", "steps=1"];
const CONFIG: &str = "adapter/adapter_config.json";

fn with_adapter() -> Project {
    let project = Project::new(&TinyModel::qwen2());
    project.train("first", &LORA).succeeds();
    project.grpo(&["export", "first", "--to", "adapter", "--adapter"]).succeeds();
    project
}

fn edit_config(project: &Project, key: &str, value: Value) {
    let mut config = json(project, CONFIG);
    config[key] = value;
    project.write(CONFIG, config.to_string());
}

fn exported(project: &Project, from: &str, to: &str) -> Vec<u8> {
    project.grpo(&["export", from, "--to", to, "--dtype", "f32"]).succeeds();
    project.read(&format!("{to}/model.safetensors"))
}

/// The weights of a run that starts from `name`, with LoRA so that its export needs that model again.
fn trained_from(project: &Project, name: &str) -> Vec<u8> {
    let (run, model) = (format!("on-{}", name.replace('/', "-")), format!("model.name={name}"));
    project.train(&run, &[&model, LORA[0], LORA[1]]).succeeds();
    exported(project, &run, &format!("{run}-merged"))
}

#[test]
fn an_adapter_is_merged_into_its_base() {
    let project = with_adapter();
    let merged = exported(&project, "first", "merged");
    assert!(exported(&project, "adapter", "from-adapter") == merged && exported(&project, "model", "base") != merged);
    assert!(trained_from(&project, "adapter") == trained_from(&project, "merged"));

    // With rank 2, each of these is the adapter's own scale of 2.
    edit_config(&project, "lora_alpha", json!(1));
    edit_config(&project, "alpha_pattern", json!({"q_proj": 4, ".*_proj": 4}));
    assert!(exported(&project, "adapter", "by-pattern") == merged);
    edit_config(&project, "alpha_pattern", json!({}));
    resume(&project, "on-adapter", &["model.name=adapter", LORA[0], "steps=2"]).is_refused("starting weights' hash");
    edit_config(&project, "lora_alpha", json!(2.0 * 2_f32.sqrt()));
    edit_config(&project, "use_rslora", json!(true));
    assert!(exported(&project, "adapter", "rank-stabilized") == merged);
}

#[test]
fn a_run_is_its_finished_model_or_else_its_newest_checkpoint() {
    let project = with_adapter();
    assert!(trained_from(&project, "first") == trained_from(&project, "first/model"));
    project.train("taught", &["teacher.name=first", "steps=1"]).succeeds();

    project.train("full", &["steps=1"]).succeeds();
    for run in ["first", "full"] {
        remove(&project, &format!("{run}/model"));
        exported(&project, run, &format!("{run}-f32"));
        let unfinished = format!("./{run}");
        assert!(trained_from(&project, &unfinished) == trained_from(&project, &format!("{run}-f32")), "{run}");
    }
}

#[test]
fn an_adapter_brings_its_own_tokenizer() {
    let project = with_adapter();
    project.write("adapter/tokenizer.json", project.read("model/tokenizer.json"));
    project.write("adapter/chat_template.jinja", "{{ messages[0].content }} zuz zuz");
    let check = project.grpo(&["check", "--recipe", "recipe.toml", "--set", "model.name=adapter"]);
    assert!(check.succeeds().stdout.contains(" zuz zuz\n"), "{}", check.stdout);
    exported(&project, "adapter", "merged");
    assert!(project.read("merged/chat_template.jinja") == project.read("adapter/chat_template.jinja"));
}

#[test]
fn an_adapter_that_cannot_be_merged_is_refused() {
    let project = with_adapter();
    TinyModel::llama().write(&project.path("other"));
    let config = project.read(CONFIG);
    for (key, value, cause) in [
        ("use_dora", json!(true), "`use_dora` is true: that is not implemented"),
        ("peft_type", json!("IA3"), "only LoRA is read"),
        ("init_lora_weights", json!("pissa"), "changes the base too"),
        ("base_model_name_or_path", json!("other"), "but its base calls for [2, 192]"),
        ("base_model_name_or_path", json!("/gone/model"), "`base_model_name_or_path` in"),
        ("base_model_name_or_path", json!("adapter"), "is its own base"),
    ] {
        edit_config(&project, key, value);
        project.grpo(&["export", "adapter", "--to", "merged"]).is_refused(cause);
        project.write(CONFIG, &config);
    }
}

#[test]
fn a_run_keeps_to_the_commit_of_its_adapter_s_base() {
    let (project, hub) = (with_adapter(), Hub::start());
    let train = |steps| Outcome::of(hub.connect(&mut job(&project, "run", &["model.name=adapter", LORA[0], steps])));
    hub.publish("org/tiny", &project.path("model"));
    edit_config(&project, "base_model_name_or_path", json!("org/tiny"));
    train("steps=1").succeeds();
    TinyModel { seed: 1, ..TinyModel::qwen2() }.write(&project.path("model"));
    hub.publish("org/tiny", &project.path("model"));
    train("steps=2").succeeds();
    exported(&project, "run", "merged");
}

#[test]
fn an_adapter_beside_whole_weights_always_earns_a_warning() {
    let (project, hub) = (Project::new(&TinyModel::qwen2()), Hub::start());
    project.write("model/adapter_config.json", "{}");
    project.grpo(&["export", "model", "--to", "out"]).succeeds().says("model also holds an adapter");
    hub.publish("org/tiny", &project.path("model"));
    let mut check = project.command(&["check", "--recipe", "recipe.toml", "--set", "model.name=org/tiny"]);
    Outcome::of(hub.connect(&mut check)).succeeds().says("org/tiny also holds an adapter");
}
