//! A run outlives the release that began it.

use std::path::Path;

use serde_json::json;

use crate::common::jobs::{copy_folder, logged_steps, resume};
use crate::common::{Outcome, Project};
use crate::{edit_json, json, project, replace_in};

/// Runs a built-in recipe on the tiny model.
fn builtin_job(project: &Project, recipe: &str, steps: &str) -> Outcome {
    let files = ["model.name=model", "data.train=train.jsonl", "data.eval=test.jsonl"];
    let small = ["device=cpu", "rollout.prompts=2", "rollout.max_tokens=2", "rollout.weights=native", steps];
    let mut command = project.command(&["train", "--recipe", recipe, "--out", "run", "--resume"]);
    Outcome::of(command.args(files.iter().chain(&small).flat_map(|setting| ["--set", setting])))
}

fn stored_recipe(project: &Project, run: &str) -> toml::Table {
    toml::from_slice(&project.read(&format!("{run}/recipe.toml"))).unwrap()
}

#[test]
fn a_run_keeps_the_built_in_recipe_and_the_defaults_that_it_began_with() {
    let project = project();
    builtin_job(&project, "sums-cpu", "steps=1").succeeds();
    // As if a release with these values had begun the run.
    for file in ["run/run.json", "run/recipe.toml"] {
        replace_in(&project, file, "answers = 4", "answers = 3");
        replace_in(&project, file, "weight_decay = 0.1", "weight_decay = 0.5");
    }
    replace_in(&project, "run/run.json", r#""optimizer.weight_decay": "0.1""#, r#""optimizer.weight_decay": "0.5""#);

    // A resume with the stored recipe takes neither, but must pass them on.
    project.grpo(&["train", "--out", "run", "--resume", "--set", "steps=2"]).succeeds();
    builtin_job(&project, "sums-cpu", "steps=3").succeeds().says("sums-cpu, as it was when this run began");
    let recipe = stored_recipe(&project, "run");
    assert_eq!((&recipe["rollout"]["answers"], &recipe["optimizer"]["weight_decay"]), (&3.into(), &0.5.into()));
    assert_eq!(logged_steps(&project, "run"), [1, 2, 3]);

    project.write("today.toml", &project.grpo(&["recipes", "sums-cpu"]).succeeds().stdout);
    builtin_job(&project, "today.toml", "steps=4").is_refused("rollout.answers: was 3, now 4");
}

#[test]
fn a_key_that_is_newer_than_the_run_is_no_change() {
    let project = project();
    project.train("run", &["steps=1"]).succeeds();
    let mut baseline = json(&project, "run/run.json")["baseline"].take();
    baseline["defaults"].as_object_mut().unwrap().remove("rollout.refill").unwrap();
    edit_json(&project, "run/run.json", "baseline", baseline);
    replace_in(&project, "run/run.json", r"refill = 0\n", "");
    resume(&project, "run", &[]).succeeds().says("Resuming after step 1");
    assert_eq!(json(&project, "run/run.json")["baseline"]["defaults"]["rollout.refill"], json!("0"));
}

#[test]
fn a_version_1_run_keeps_the_built_in_recipes_of_version_1() {
    for name in ["gsm8k", "gsm8k-smol", "sums", "sums-cpu"] {
        let project = project();
        project.write("old.toml", std::fs::read(format!("recipes/version-1/{name}.toml")).unwrap());
        builtin_job(&project, "old.toml", "steps=1").succeeds();
        edit_json(&project, "run/run.json", "format_version", 1);
        ["recipe", "baseline"].iter().for_each(|key| edit_json(&project, "run/run.json", key, ()));
        let mut before = stored_recipe(&project, "run");
        // Version 1 could store only the keys that it had.
        let old_text = ["recipes/version-1/".to_owned() + name + ".toml", VERSION_1_RECIPE.into()];
        let old_text = old_text.map(|path| std::fs::read_to_string(path).unwrap()).concat();
        for table in before.iter_mut().filter_map(|(_, value)| value.as_table_mut()) {
            table.retain(|key, _| old_text.contains(&format!("\n{key} = ")));
        }
        project.write("run/recipe.toml", before.to_string());

        builtin_job(&project, name, "steps=2").succeeds().says("Resuming after step 1");
        // These may change without permission, so success does not show that they stayed.
        assert_eq!(stored_recipe(&project, "run")["eval"]["every"], before["eval"]["every"]);
        let evaluations = project.json_lines("run/eval.jsonl");
        assert!(evaluations.iter().all(|line| line["conditions"] == evaluations[0]["conditions"]), "{name}");
    }
}

const VERSION_1_RECIPE: &str = "tests/fixtures/version-1/run/recipe.toml";

#[test]
fn a_version_1_run_keeps_the_defaults_of_version_1() {
    let project = project();
    copy_folder(Path::new("tests/fixtures/version-1"), &project.path("old"));
    project.write(
        "recipe.toml",
        "steps = 4\ndevice = 'cpu'\nmodel.name = 'old/model'\ndata.train = 'old/train.jsonl'\n\
         rollout = { prompts = 2, answers = 4, max_tokens = 4 }\nreward = [{ kind = 'regex', pattern = '^[bdf]' }]\n\
         optimizer.lr = 0.01\nlog.samples = 1",
    );
    resume(&project, "old/run", &[]).succeeds().says("Resuming after step 2");
    resume(&project, "old/run", &["steps=5"]).succeeds().says("Resuming after step 4");
}
