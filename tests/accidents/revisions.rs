use crate::common::{Hub, Outcome, TinyModel};
use crate::{json, project, remove};

#[test]
fn a_run_keeps_to_its_commits_when_the_hubs_main_moves() {
    let (project, hub) = (project(), Hub::start());
    let grpo = |arguments: &[&str]| Outcome::of(hub.connect(&mut project.command(arguments)));
    let train = |more: &[&str]| {
        let mut arguments = vec!["train", "--recipe", "recipe.toml", "--out", "run", "--resume"];
        let from_the_hub = [
            "model.name=org/tiny@main",
            "data.train=hf://datasets/org/rows/train.jsonl",
            "data.eval=hf://datasets/org/rows@main/test.jsonl",
            "lora.rank=2",
        ];
        arguments.extend(from_the_hub.iter().chain(more).flat_map(|setting| ["--set", setting]));
        grpo(&arguments)
    };
    let commit = hub.publish("org/tiny", &project.path("model"));
    hub.publish("datasets/org/rows", &project.path(""));
    train(&["steps=1"]).succeeds();
    let template = project.read("model/tokenizer_config.json");

    let chat_template = Some("{{ messages[0].content }} dod".into());
    TinyModel { seed: 1, chat_template, ..TinyModel::qwen2() }.write(&project.path("model"));
    let (train_rows, test_rows) = (project.read("train.jsonl"), project.read("test.jsonl"));
    project.write("train.jsonl", test_rows);
    project.write("test.jsonl", train_rows);
    hub.publish("org/tiny", &project.path("model"));
    hub.publish("datasets/org/rows", &project.path(""));

    // A second resume shows that the first recorded the old commits again.
    train(&["steps=2"]).succeeds();
    remove(&project, "hub");
    train(&["steps=3"]).succeeds();
    grpo(&["export", "run", "--to", "merged"]).succeeds();
    assert!(project.read("merged/tokenizer_config.json") == template);
    assert!(project.read("merged/model.safetensors") == project.read("run/model/model.safetensors"));

    grpo(&["export", "run", "--to", "adapter", "--adapter"]).succeeds();
    let config = json(&project, "adapter/adapter_config.json");
    assert!(config["base_model_name_or_path"] == "org/tiny" && config["revision"] == commit, "{config}");

    train(&["steps=4", "model.name=org/tiny"]).is_refused("the starting weights' hash");
}
