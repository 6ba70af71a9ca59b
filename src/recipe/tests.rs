use std::path::Path;

use anyhow::Result;

use super::*;
use crate::error::BadInput;
use crate::quant::Format;

fn with(assignments: &[&str]) -> Result<Recipe> {
    Source::Builtin(Builtin::SUMS).load(&assignments.iter().map(|&text| text.into()).collect::<Vec<_>>())
}

fn from_file(folder: &Path, text: &str) -> Result<Recipe> {
    std::fs::write(folder.join("recipe.toml"), text)?;
    Source::find(&folder.join("recipe.toml"))?.load(&[])
}

#[track_caller]
fn assert_refused(outcome: Result<Recipe>, wanted: &str) {
    let error = outcome.expect_err(wanted);
    assert!(error.is::<BadInput>() && format!("{error:#}").contains(wanted), "{error:#}\nlacks {wanted}");
}

#[test]
fn built_in_recipes_are_valid_and_raise_no_warning() {
    for builtin in Builtin::ALL {
        let recipe = Source::find(Path::new(&format!("{}.toml", builtin.name))).unwrap().load(&[]).unwrap();
        assert!(recipe.data.system.as_ref().unwrap().ends_with("within \\boxed{}."));
        assert_eq!(recipe.warnings(), [""; 0]);
    }
}

#[test]
fn an_unknown_key_names_the_nearest() {
    for (assignment, nearest) in [
        ("rollout.max_token=5", "rollout.max_tokens"),
        ("lr=1e-5", "optimizer.lr"),
        ("optimizer.learning_rate=1e-5", "optimizer.lr"),
        ("optimiser.eps=1e-5", "optimizer.eps"),
        ("Steps=3", "steps"),
        ("reward.wieght=2", "reward.weight"),
        ("checkpoints.every=2", "checkpoint.every"),
    ] {
        assert_refused(with(&[assignment]), &format!("nearest known key is `{nearest}`"));
    }
}

#[test]
fn a_bad_value_names_its_key() {
    for assignment in [
        "steps=0",
        "steps=-1",
        "steps=many",
        "device=tpu",
        "rollout.answers=1",
        "rollout.prompts=9223372036854775807",
        "rollout.temperature=0",
        "rollout.weights=q7_k",
        "rollout.stop=['']",
        "loss.updates=0",
        "loss.updates=5",
        "loss.kl=nan",
        "optimizer.lr=-1",
        "optimizer.lr=inf",
        "optimizer.betas=[0.9, 1.0]",
        "optimizer.betas=[0.9, 0.9, 0.9]",
        "optimizer.eps=0",
        "lora.rank=0",
        "memory.gib=0",
        "eval.answers=0",
        "eval.temperature=-1",
        "eval.temperature=nan",
        "eval.top_p=0",
        "eval.top_p=95",
        "eval.top_k=-1",
        "eval.max_tokens=0",
        "checkpoint.keep=0",
        "log.samples=-2",
    ] {
        assert_refused(with(&[assignment]), &format!("`{}`", assignment.split_once('=').unwrap().0));
    }
}

#[test]
fn a_number_or_a_boolean_for_a_named_choice_is_told_the_names() {
    for (assignment, name) in
        [("loss.scale=false", "`none`"), ("rollout.kv=8", "`int8`"), ("log.tracker=true", "`wandb`")]
    {
        assert_refused(with(&[assignment]), name);
    }
    assert!(with(&["data.train=['a.csv', 'b.csv']", "data.weights=[3, 1]"]).is_ok());
}

#[test]
fn set_takes_toml_or_plain_text() {
    let recipe = with(&["data.system=Say x=1, or 2", "rollout.weights=Q4_K", "rollout.stop=['\\n', \"\\n\"]"]).unwrap();
    assert_eq!(recipe.data.system.unwrap(), "Say x=1, or 2");
    assert_eq!((recipe.rollout.weights, recipe.rollout.stop), (Format::Q4K.into(), vec!["\\n".into(), "\n".into()]));

    let rewards = with(&["reward.weight=2", "reward.1.kind=regex", "reward.1.pattern=a+"]).unwrap().reward;
    assert_eq!((rewards.len(), rewards[0].weight, rewards[1].pattern.as_deref()), (2, 2.0, Some("a+")));
}

#[test]
fn defaults_follow_other_keys() {
    let matched = |format: &str| with(&[&format!("rollout.weights={format}")]).unwrap().matched();
    assert_eq!(["native", "q8_k", "q6_k", "q5_k", "q2_k"].map(matched), [false, false, false, true, true]);
    let loss = |kind: &str| with(&[&format!("loss.kind={kind}")]).unwrap().loss;
    assert_eq!((loss("gspo").clip_low(), loss("gspo").clip_high(), loss("cispo").clip_high()), (3e-4, 4e-4, 4.0));
    assert_eq!((loss("dr_grpo").scale(), loss("grpo").scale()), (Scale::None, Scale::Group));
}

#[test]
fn a_setting_with_no_effect_earns_a_warning() {
    for assignment in ["loss.kind=gspo", "loss.kind=cispo", "loss.clip_high=0.1"] {
        assert!(with(&[assignment]).unwrap().warnings()[0].contains("no effect"));
        assert!(with(&[assignment, "loss.updates=2"]).unwrap().warnings().is_empty());
    }
    for (assignments, warning) in [
        (&["sft.batch=2", "loss.mask_truncated=true"][..], "no effect with [sft]"),
        (&["data.eval=[]", "eval.problems=5"], "[eval] has no effect"),
        (&["teacher.name=self", "teacher.weight=0"], "the teacher has no effect"),
        (&["reward.weight=0"], "nothing is learned"),
        (&["lora.start=warm", "loss.kl=0.1"], "away from `lora.start`"),
    ] {
        let warnings = with(assignments).unwrap().warnings();
        assert!(warnings.len() == 1 && warnings[0].contains(warning), "{warnings:?}");
    }
}

#[test]
fn a_value_in_place_of_a_table_is_refused_in_the_recipes_terms() {
    assert_refused(with(&["model=mine"]), "such as `model.name`");
    assert_refused(with(&["reward={kind='math'}"]), "[[reward]]");
}

#[test]
fn paths_follow_the_file_or_the_working_directory() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("local")).unwrap();
    let recipe = from_file(folder.path(), "model.name = 'local'\ndata.train = './a.csv'").unwrap();
    assert_eq!(Path::new(&recipe.model.name), folder.path().join("local"));
    assert_eq!(Path::new(&recipe.data.train[0]), folder.path().join("a.csv"));

    let recipe = with(&["data.eval=b.csv"]).unwrap();
    assert_eq!(Path::new(&recipe.data.eval.unwrap()[0]), std::env::current_dir().unwrap().join("b.csv"));
    assert_eq!(
        (&*recipe.model.name, &*recipe.data.train[0]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "builtin:sums/train")
    );
}

#[test]
fn a_recipe_saved_on_windows_is_the_same_recipe() {
    let (folder, text) = (tempfile::tempdir().unwrap(), "steps = 3\n[data]\nsystem = '''\nOne.\nTwo.'''\n");
    let read = |text: &str| toml::to_string(&from_file(folder.path(), text).unwrap()).unwrap();
    assert_eq!(read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), read(text));
}

#[test]
fn a_backslash_in_double_quotes_is_never_misread() {
    let folder = tempfile::tempdir().unwrap();
    for line in [r#"data.system = "Use \boxed{}""#, r#"data.train = "sets\train.csv""#, r#"data.train = "C:\data""#] {
        assert_refused(from_file(folder.path(), line), "single quotes");
    }
}

#[test]
fn a_stored_recipe_reads_back_unchanged_with_derived_defaults_unset() {
    let recipe = with(&["lora.rank=4", "loss.kind=gspo", "device=cuda:1", "optimizer.clip_norm=inf"]).unwrap();
    let text = toml::to_string(&recipe).unwrap();
    assert!(["matched", "clip_high", "scale", "alpha"].iter().all(|key| !text.contains(key)), "{text}");
    assert_eq!(toml::to_string(&from_file(tempfile::tempdir().unwrap().path(), &text).unwrap()).unwrap(), text);
}

#[test]
fn only_changes_to_what_is_learned_count() {
    let changes = |before: &[&str], now: &[&str]| with(now).unwrap().changes_from(&with(before).unwrap()).unwrap();
    let free = ["steps=9", "device=cpu", "memory.gib=3", "log.samples=0", "eval.every=1", "checkpoint.keep=7"];
    assert_eq!(changes(&[], &free), [""; 0]);
    assert_eq!(changes(&[], &["rollout.matched=false", "loss.clip_low=0.2"]), [""; 0]);
    assert_eq!(
        changes(&[], &["seed=1", "reward.weight=2"]),
        ["reward.0.weight: was 1.0, now 2.0", "seed: was 1234, now 1"]
    );
    let cosine = "optimizer.schedule=cosine";
    assert_eq!(changes(&[cosine, "steps=60"], &[cosine, "steps=9"]), ["steps: was 60, now 9"]);
}

#[test]
fn text_pasted_from_a_page_names_its_fault() {
    assert_refused(from_file(tempfile::tempdir().unwrap().path(), "steps =\u{a0}3"), "no-break spaces");
}

#[test]
fn the_manual_has_every_key() {
    let (manual, known) = (include_str!("../../docs/recipe.md"), keys::known());
    let is_table = |key: &str| known.iter().any(|other| other.starts_with(&format!("{key}.")));
    for key in known.iter().filter(|key| !is_table(key)) {
        assert!(manual.contains(&format!("| `{key}` |")), "docs/recipe.md lacks {key}");
    }
}
