use std::fs;
use std::os::unix::fs::symlink;

use crate::common::jobs::{checkpoints, finish, job, logged_steps, names_in, resume, signal};
use crate::common::{Outcome, TinyModel};
use crate::{json, paused_run, pausing_reward, project, remove, rename, replace_in};

#[test]
fn training_further_replaces_only_the_runs_own_files() {
    let project = project();
    project.write("model/added_tokens.json", "{}");
    project.train("run", &["checkpoint.keep=1"]).succeeds();
    fs::create_dir(project.path("run/model/.git")).unwrap();
    let theirs = ["model/README.md", "model/.git/HEAD", "model/mine.gguf", "model/generation_config.json"];
    theirs.iter().for_each(|file| project.write(&format!("run/{file}"), "mine"));
    project.write("run/checkpoints/step-000002/notes.txt", "mine");
    let weights = project.read("run/model/model.safetensors");
    fs::remove_file(project.path("model/added_tokens.json")).unwrap();

    resume(&project, "run", &["checkpoint.keep=1", "steps=3"]).succeeds();
    assert!(theirs.iter().all(|file| project.read(&format!("run/{file}")) == b"mine"));
    assert!(project.read("run/model/model.safetensors") != weights);
    assert!(!project.path("run/model/added_tokens.json").exists());
    assert_eq!(checkpoints(&project, "run"), ["pruned-step-000002", "step-000003"]);
    assert_eq!(names_in(&project, "run/checkpoints/pruned-step-000002"), ["notes.txt"]);
}

#[test]
fn a_run_whose_folder_moves_stops_and_leaves_its_successor_alone() {
    let project = project();
    let first = paused_run(&project, &[]);
    rename(&project, "run", "moved");
    project.train("run", &["seed=2", "steps=1"]).succeeds();
    let contents =
        || ["run/run.json", "run/metrics.jsonl", "run/model/model.safetensors"].map(|file| project.read(file));
    let before = contents();
    project.write("go", "");
    assert_eq!(finish(first).says("lock is gone").code, Some(1));
    assert!(contents() == before);
    assert_eq!(checkpoints(&project, "run"), ["step-000001"]);
}

#[test]
fn a_run_that_lost_its_checkpoints_never_starts_again() {
    let project = project();
    let reward = pausing_reward(&project);
    let is_refused_whole = |steps: &str, cause: &str| {
        let logged = logged_steps(&project, "run");
        resume(&project, "run", &[reward, steps]).is_refused(cause);
        assert_eq!(logged_steps(&project, "run"), logged);
    };
    let stop = |run| {
        signal(&run, "TERM");
        finish(run).says("is saved");
    };

    // Before it ever finished.
    stop(paused_run(&project, &[]));
    rename(&project, "run/checkpoints", "scratch");
    is_refused_whole("steps=2", "its checkpoints are gone");
    symlink(project.path("unmounted"), project.path("run/checkpoints")).unwrap();
    is_refused_whole("steps=2", "leads nowhere");

    // After it finished, and was extended.
    rename(&project, "scratch", "unmounted");
    resume(&project, "run", &[reward]).succeeds();
    let model = project.read("run/model/model.safetensors");
    stop(paused_run(&project, &["steps=9"]));
    fs::remove_file(project.path("run/checkpoints")).unwrap();
    is_refused_whole("steps=9", "its checkpoints are gone");
    assert!(project.read("run/model/model.safetensors") == model);
}

#[test]
fn a_command_that_trains_nothing_deletes_nothing() {
    for evaluation in [&[][..], &["data.eval=test.jsonl"]] {
        let project = project();
        let resume = |settings: &[&str]| resume(&project, "run", &[evaluation, settings].concat());
        resume(&["steps=4", "checkpoint.every=1", "checkpoint.keep=100"]).succeeds();
        resume(&["steps=4"]).succeeds().says("already finished");
        resume(&["steps=5", "memory.gib=0.0001"]).is_refused("memory.gib");
        assert_eq!(checkpoints(&project, "run").len(), 4);

        // `model/` is now the only copy of step 4.
        let model = project.read("run/model/model.safetensors");
        for lost in ["step-000004", "step-000003"] {
            remove(&project, &format!("run/checkpoints/{lost}"));
            resume(&["steps=3"]).succeeds().says("already finished, at step 4");
            assert!(project.read("run/model/model.safetensors") == model);
            assert_eq!(logged_steps(&project, "run"), [1, 2, 3, 4]);
        }
        assert!(project.grpo(&["export", "run", "--to", "newest"]).succeeds().stdout.contains("step 4 "));
        assert!(project.read("newest/model.safetensors") == model);

        resume(&["steps=4"]).succeeds().says("`checkpoint.keep` was 100, now 2");
        assert_eq!(checkpoints(&project, "run"), ["step-000002", "step-000004"]);
    }
}

#[test]
fn the_final_model_is_right_though_the_starting_folder_is_replaced() {
    for lora in [&[][..], &["lora.rank=2"]] {
        let project = project();
        let run = paused_run(&project, lora);
        rename(&project, "model", "original");
        TinyModel { seed: 1, ..TinyModel::qwen2() }.with("rope_theta", 5.0).write(&project.path("model"));
        fs::remove_file(project.path("model/tokenizer.json")).unwrap();
        project.write("go", "");
        finish(run).succeeds();

        project.grpo(&["export", "run", "--to", "exported", "--base", "original"]).succeeds();
        for file in ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"] {
            assert!(project.read(&format!("run/model/{file}")) == project.read(&format!("exported/{file}")), "{file}");
        }
        assert_eq!(json(&project, "exported/config.json")["rope_theta"], 10_000.0);
    }
}

#[test]
fn an_adapter_is_not_merged_into_weights_that_were_overwritten_during_the_run() {
    for cut_short in [false, true] {
        let project = project();
        let run = paused_run(&project, &["lora.rank=2"]);
        TinyModel { seed: 1, ..TinyModel::qwen2() }.write(&project.path("model"));
        if cut_short {
            project.write("model/model.safetensors", "");
        }
        project.write("go", "");
        finish(run).is_refused("not the ones that this adapter was trained on");
        assert!(!project.path("run/model").exists());

        TinyModel::qwen2().write(&project.path("model"));
        project.grpo(&["train", "--out", "run", "--resume"]).succeeds().says("Completing");
    }
}

#[test]
fn a_model_file_that_is_gone_by_permission_leaves_the_final_model() {
    let project = project();
    project.write("model/chat_template.jinja", "<s> {{ messages[0].content }} dod");
    project.train("run", &["steps=1"]).succeeds();
    fs::remove_file(project.path("model/chat_template.jinja")).unwrap();
    Outcome::of(job(&project, "run", &[]).arg("--allow-changes")).succeeds().says("chat_template.jinja is gone");
    for folder in ["run/model", "run/starting-model"] {
        assert!(!project.path(folder).join("chat_template.jinja").exists());
    }
}

#[test]
fn a_report_reads_the_whole_lines_among_the_nuls_of_a_power_cut() {
    let project = project();
    project.train("run", &["steps=3"]).succeeds();
    let report = || project.grpo(&["report", "run", "--html", "page.html"]).succeeds().stdout.clone();
    let wanted = report();
    replace_in(&project, "run/metrics.jsonl", "\n{\"step\":3", "\n\0\0\0{\"step\":3");
    for tail in ["{\"step\":4,\"rew\0\0\0", "\0\0\0\n", "\0\0\0"] {
        for log in ["run/metrics.jsonl", "run/samples.jsonl"] {
            project.write(log, [&project.read(log), tail.as_bytes()].concat());
        }
        assert_eq!(report(), wanted);
    }
}
