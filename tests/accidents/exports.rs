use std::fs;

use safetensors::SafeTensors;

use crate::common::jobs::{job, names_in};
use crate::common::{Outcome, Project, TinyModel};
use crate::{edit_json, json, project, remove, rename};

const UP: &str = "model.layers.1.mlp.up_proj";

/// An f32 tensor.
fn tensor(project: &Project, file: &str, name: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&project.read(file)).unwrap().tensor(name).unwrap().data())
}

fn evaluate(project: &Project, arguments: &[&str]) -> Outcome {
    project.grpo(&[&["eval", "--recipe", "recipe.toml", "--set", "data.eval=test.jsonl"], arguments].concat())
}

#[test]
fn an_export_overwrites_no_part_of_a_model() {
    let project = project();
    project.train("run", &["steps=1", "lora.rank=2"]).succeeds();
    for (file, flags) in [
        ("model.safetensors", &[][..]),
        ("model-00001-of-00002.safetensors", &[]),
        ("pytorch_model.bin", &[]),
        ("tokenizer.json", &[]),
        ("adapter_model.safetensors", &["--adapter"]),
    ] {
        fs::create_dir(project.path("out")).unwrap();
        project.write(&format!("out/{file}"), "mine");
        project.grpo(&[&["export", "run", "--to", "out"], flags].concat()).is_refused(file);
        assert!(names_in(&project, "out") == [file] && project.read(&format!("out/{file}")) == b"mine");
        remove(&project, "out");
    }
    fs::create_dir(project.path("out")).unwrap();
    project.write("out/README.md", "mine");
    project.grpo(&["export", "run", "--to", "out"]).succeeds();
}

#[test]
fn either_a_checkpoint_or_the_final_model_is_enough_to_export_and_evaluate() {
    let project = project();
    project.train("run", &[]).succeeds();
    let (weights, accuracy) =
        (project.read("run/model/model.safetensors"), evaluate(&project, &["--model", "run/model"]));
    remove(&project, "model");
    for lost in ["model", "checkpoints"] {
        rename(&project, &format!("run/{lost}"), "aside");
        project.grpo(&["export", "run", "--to", "out"]).succeeds();
        assert!(project.read("out/model.safetensors") == weights);
        assert_eq!(evaluate(&project, &["--model", "run"]).succeeds().stdout, accuracy.succeeds().stdout);
        remove(&project, "out");
        rename(&project, "aside", &format!("run/{lost}"));
    }
}

#[test]
fn a_model_folder_exports_as_its_run_does() {
    let project = project();
    TinyModel::qwen2().byte_level().write(&project.path("model"));
    project.train("run", &["steps=1"]).succeeds();
    project.grpo(&["export", "run", "--to", "exact", "--dtype", "f32"]).succeeds();
    project.grpo(&["export", "run", "--to", "a/model.gguf", "--quant", "q4_k"]).succeeds();
    project.grpo(&["export", "exact", "--to", "b/model.gguf", "--quant", "q4_k"]).succeeds();
    assert!(project.read("a/model.gguf") == project.read("b/model.gguf"));
    project.grpo(&["export", "exact", "--to", "c", "--step", "1"]).is_refused("need a run");
}

#[test]
fn a_lora_run_whose_base_moved_names_the_flag_that_gives_it() {
    let project = project();
    project.train("run", &["lora.rank=2"]).succeeds();
    rename(&project, "model", "moved");
    project.grpo(&["export", "run", "--to", "out"]).is_refused("--base");
    evaluate(&project, &["--model", "run"]).is_refused("--base");
    project.grpo(&["export", "run", "--to", "adapter", "--adapter"]).succeeds();

    project.grpo(&["export", "run", "--to", "out", "--base", "moved"]).succeeds();
    assert!(project.read("out/model.safetensors") == project.read("run/model/model.safetensors"));
    evaluate(&project, &["--model", "run", "--base", "moved"]).succeeds();
    evaluate(&project, &["--model", "run", "--set", "model.name=moved"]).succeeds();
    project.grpo(&["export", "run", "--to", "twice", "--base", "out"]).is_refused("not the ones");
}

#[test]
fn a_step_exports_as_it_was_trained_whatever_changed_after_it() {
    let project = project();
    TinyModel { seed: 1, ..TinyModel::qwen2() }.with("rope_theta", 5.0).write(&project.path("other"));
    let train = |settings: &[&str]| {
        let settings = [&["lora.rank=2", "checkpoint.every=1", "checkpoint.keep=9"], settings].concat();
        Outcome::of(job(&project, "run", &settings).arg("--allow-changes")).succeeds();
    };
    let model_in = |folder| ["model.safetensors", "config.json"].map(|file| project.read(&format!("{folder}/{file}")));
    let export = |step: &str, flags: &[&str]| {
        project.grpo(&[&["export", "run", "--to", "out", "--step", step], flags].concat()).succeeds();
        let model = model_in("out");
        remove(&project, "out");
        model
    };
    let mut models = Vec::new();
    for settings in [&["steps=1"][..], &["steps=3", "lora.alpha=64"], &["steps=4", "model.name=other"]] {
        train(settings);
        models.push(model_in("run/model"));
    }
    assert!(["1", "3", "4"].map(|step| export(step, &[])) == models[..]);
    project.grpo(&["export", "run", "--to", "adapter", "--step", "3", "--adapter"]).succeeds();
    assert_eq!(json(&project, "adapter/adapter_config.json")["lora_alpha"], 64);
    project.grpo(&["export", "run", "--to", "out", "--step", "1", "--base", "other"]).is_refused("not the ones");
    rename(&project, "model", "moved");
    assert!(export("1", &["--base", "moved"]) == models[0]);

    // Step 3 is trained again, this time on the other model.
    let second = export("2", &["--base", "moved"]);
    for lost in ["run/checkpoints/step-000003", "run/checkpoints/step-000004", "run/model"] {
        remove(&project, lost);
    }
    train(&["steps=3", "model.name=other"]);
    assert!(export("3", &[]) == model_in("run/model") && export("2", &["--base", "moved"]) == second);
}

#[test]
fn an_adapter_is_merged_into_the_base_as_its_device_held_it() {
    let project = project();
    // Trained weights lie between the values of bf16.
    project.train("first", &["steps=1"]).succeeds();
    let export = |from, to, dtype| {
        project.grpo(&["export", from, "--to", to, "--dtype", dtype]).succeeds();
    };
    let up = |folder: &str| tensor(&project, &format!("{folder}/model.safetensors"), &format!("{UP}.weight"));
    export("first", "exact", "f32");
    export("exact", "narrow", "bf16");
    export("narrow", "rounded", "f32");
    project.train("run", &["model.name=exact", "lora.rank=2"]).succeeds();
    export("run", "on-cpu", "f32");
    edit_json(&project, "run/run.json", "on_gpu", true);
    export("run", "on-gpu", "f32");

    let change = |merged, base| Vec::from_iter(up(merged).iter().zip(up(base)).map(|(after, before)| after - before));
    let gap = |one: Vec<f32>, other: Vec<f32>| one.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(gap(up("exact"), up("rounded")) > 1e-5);
    assert!(gap(change("on-cpu", "exact"), change("on-gpu", "rounded")) < 1e-7);
}

#[test]
fn an_adapters_alpha_is_a_whole_number_with_the_same_product() {
    let project = project();
    for (run, alpha, written) in [("whole", 8.0, 8), ("fraction", 1.5, 2)] {
        project.train(run, &["steps=1", "lora.rank=2", &format!("lora.alpha={alpha:?}")]).succeeds();
        project.grpo(&["export", run, "--to", "adapter", "--adapter"]).succeeds();
        assert_eq!(json(&project, "adapter/adapter_config.json")["lora_alpha"].as_u64(), Some(written));
        let name = format!("{UP}.lora_B.weight");
        let trained = tensor(&project, &format!("{run}/checkpoints/step-000001/weights.safetensors"), &name);
        let exported = tensor(&project, "adapter/adapter_model.safetensors", &format!("base_model.model.{name}"));
        assert!(trained.iter().any(|&value| value != 0.0));
        assert!(trained.iter().zip(exported).all(|(b, scaled)| b * alpha == scaled * written as f32));
        remove(&project, "adapter");
    }
}
