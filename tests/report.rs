//! `grpo report`, and the TensorBoard files.

pub mod common;

use std::fs;

use common::{Project, TinyModel};
use serde_json::{Value, json};

const RECIPE: &str = "steps = 100\nmodel.name = 'Qwen/Qwen3-0.6B'\ndata.train = 'builtin:sums/train'\n";

/// A healthy run of 100 steps, whose rollout takes as many hundredths of a second as its step's number.
fn write_run(project: &Project, name: &str, recipe_keys: &str, changes: &Value) {
    let line = |step: u32| {
        let rollout = f64::from(step) / 100.0;
        let mut line = json!({
            "step": step, "reward": 0.2 + f64::from(step) / 250.0, "response_tokens": 100 + step % 2, "truncated": 0.01,
            "groups_with_signal": 0.8, "entropy": 0.5, "kl": null, "logprob_gap": 0.02, "graph_replays": 100,
            "eager_steps": 0, "queued": false, "rollout_time_s": rollout, "gradient_time_s": 0.505,
            "step_time_s": rollout + 0.505,
        });
        line.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        format!("{line}\n")
    };
    fs::create_dir(project.path(name)).unwrap();
    project.write(&format!("{name}/metrics.jsonl"), (1..=100).map(line).collect::<String>());
    project.write(&format!("{name}/recipe.toml"), format!("{RECIPE}{recipe_keys}"));
}

/// The report with single spaces between its words and cells.
fn report(project: &Project, arguments: &[&str]) -> String {
    let outcome = project.grpo(&[&["report"], arguments].concat());
    outcome.succeeds().stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is missing from:\n{text}"));
}

#[test]
fn runs_stand_side_by_side_with_their_times_and_trends() {
    let project = Project::new(&TinyModel::qwen2());
    write_run(&project, "a", "", &json!({}));
    write_run(
        &project,
        "b",
        "rollout.kv = 'int8'",
        &json!({"rollout_time_s": 3.0, "step_time_s": 4.0, "reward": 0.35}),
    );
    let text = report(&project, &["a", "b"]);
    assert_holds(&text, &["rollout 505 ms 950 ms 50.0% 3.00 s 3.00 s 75.0%"]);
    assert_holds(&text, &["reward 0.222 0.582 rising 0.350 0.350 flat", "Advice for a Nothing stands out."]);
    assert_holds(&text, &[r#"rollout.kv "native" "int8""#]);
    assert!(!text.contains("KL") && !text.contains("seed"), "{text}");
}

#[test]
fn each_fault_gets_its_own_advice() {
    let project = Project::new(&TinyModel::qwen2());
    let cases = [
        ("", json!({"truncated": 0.6}), "`rollout.max_tokens` from 1024"),
        ("", json!({"groups_with_signal": 0.1, "groups_all_right": 0.9}), "harder problems"),
        ("", json!({"groups_with_signal": 0.1, "groups_all_wrong": 0.9}), "easier problems"),
        ("rollout = { weights = 'q4_k', matched = false }", json!({"logprob_gap": 0.3}), "`rollout.matched = true`"),
        ("rollout.prompts = 64", json!({"eager_steps": 300}), "`rollout.max_graph_batch` to 512"),
        ("rollout.graphs = false", json!({"eager_steps": 300}), "`rollout.graphs = true`"),
        ("memory.kv_tokens = 4096", json!({"queued": true}), "`memory.kv_tokens`"),
        ("", json!({"turns": 8, "truncated": 0.6}), "`agent.max_turns`"),
        ("", json!({"tool_errors": 0.5}), "50.0% of tool calls fail"),
        ("", json!({"episodes_failed": 64}), "25.0% of episodes fail"),
        (
            "rollout.refill = 2",
            json!({"episodes_failed": 384, "tokens_generated": 76_800, "response_tokens": 100}),
            "50.0% of episodes fail",
        ),
        ("", json!({"agent_wait_s": 0.5}), "`agent.workers`"),
        ("", json!({"updates_skipped": 1}), "no finite gradient"),
        ("", json!({"reward_time_s": 0.5}), "in parallel"),
        ("reward = [{kind = 'python', function = 'r.py:f'}]", json!({"reward_time_s": 0.5}), "`reward.workers`"),
        ("", json!({"eval_time_s": 2.0}), "`eval.every`"),
        ("", json!({"checkpoint_time_s": 2.0}), "`checkpoint.every`"),
    ];
    for (index, (recipe_keys, changes, cure)) in cases.iter().enumerate() {
        write_run(&project, &index.to_string(), recipe_keys, changes);
        let text = report(&project, &[&index.to_string()]);
        let advice = text.split_once("Advice").unwrap().1;
        assert!(advice.contains(cure) && advice.matches(" - ").count() == 1, "{changes}: {advice}");
    }
    write_run(&project, "peaked", "", &json!({}));
    let eval = |(step, accuracy)| format!("{}\n", json!({"step": step, "accuracy": accuracy, "problems": 500}));
    project.write("peaked/eval.jsonl", [(0, 0.3), (50, 0.7), (100, 0.5)].map(eval).concat());
    assert_holds(&report(&project, &["peaked"]), &["accuracy 30.0% 50.0% +20.0", "--step best"]);
}

fn write_lines(project: &Project, file: &str, lines: impl IntoIterator<Item = Value>) {
    fs::create_dir_all(project.path(file).parent().unwrap()).unwrap();
    project.write(file, lines.into_iter().map(|line| format!("{line}\n")).collect::<String>());
}

/// The terminal's report, and the page.
fn report_and_page(project: &Project, run: &str) -> (String, String) {
    (report(project, &[run, "--html", "page.html"]), String::from_utf8(project.read("page.html")).unwrap())
}

#[test]
fn evaluations_show_their_errors_sources_and_wrong_answers() {
    let project = Project::new(&TinyModel::qwen2());
    write_run(&project, "run", "", &json!({}));
    let evaluation = |(step, accuracy, error): (u32, f64, f64)| {
        json!({
            "step": step, "accuracy": accuracy, "standard_error": error, "pass_at_k": accuracy + 0.2, "problems": 500,
            "source/<b>easy": accuracy + 0.1, "source/hard": 0.25, "truncated": 0.3, "settings": {"answers": 4},
        })
    };
    // One answer a problem would have an error of 0.02, and the last fall would be noise.
    write_lines(&project, "run/eval.jsonl", [(0, 0.3, 0.02), (50, 0.55, 0.01), (100, 0.5, 0.01)].map(evaluation));
    let answer = |(row, reward): (u32, Option<f64>)| {
        json!({
            "row": row, "source": "hard", "prompt": format!("<b>Problem\n{row}"), "answer": "<b>42",
            "completion": format!("<b>Guess {row}\x1b[2J"), "reward": reward, "truncated": row == 2,
        })
    };
    let answers = [(1, Some(1.0)), (2, Some(0.0)), (3, None), (4, Some(0.5))];
    write_lines(&project, "run/eval-answers/step-000100.jsonl", answers.map(answer));

    let (text, page) = report_and_page(&project, "run");
    assert_holds(&text, &["accuracy 30.0% 50.0% +20.0 standard error ±2.0% ±1.0% pass@4 50.0% 70.0% +20.0"]);
    assert_holds(
        &text,
        &["<b>easy 40.0% 60.0% +20.0 hard 25.0% 25.0% +0.0", "--step best", "`eval.max_tokens` from 1024"],
    );
    assert_holds(&text, &["row 2, hard prompt <b>Problem 2 reference <b>42 truncated <b>Guess 2"]);
    assert_holds(&page, &["&lt;b&gt;easy", "&lt;b&gt;Guess 4", "50.0% ± 1.0%", r#"class="errors" d="M0"#]);
    for shown in [&text, &page] {
        assert_holds(shown, &["2 of 4 at step 100, 1 of them truncated"]);
        assert!(!shown.contains("Guess 1") && !shown.contains("Guess 3"), "{shown}");
    }
    assert!(
        !text.contains('\x1b') && !page.contains("<b>Guess") && !page.contains("<b>Problem") && !page.contains("<b>42")
    );
}

#[test]
fn an_episode_is_shown_as_its_conversation() {
    let project = Project::new(&TinyModel::qwen2());
    write_run(&project, "run", "", &json!({"turns": 2.5, "tool_calls": 1.5, "tool_errors": 0.1, "episodes_failed": 0}));
    let call = |arguments: Value| json!({"type": "function", "function": {"name": "<u>add", "arguments": arguments}});
    let messages = json!([
        {"role": "user", "content": "<u>Sum"},
        {"role": "assistant", "reasoning_content": "<u>Hm", "tool_calls": [call(json!({"a": 1})), call(json!("[2]"))]},
        {"role": "tool", "name": "<u>add", "content": "<u>3"},
    ]);
    let sample = json!({"step": 1, "group": 0, "prompt": "", "completion": "", "reward": null, "messages": messages});
    write_lines(&project, "run/samples.jsonl", [sample]);
    write_lines(&project, "run/eval.jsonl", [json!({"step": 100, "accuracy": 0.0})]);
    let wrong = json!({"row": 1, "prompt": "", "completion": "4", "reward": 0, "messages": messages});
    write_lines(&project, "run/eval-answers/step-000100.jsonl", [wrong]);
    let (text, page) = report_and_page(&project, "run");
    assert_holds(&text, &["turns 2.50 2.50 flat tool calls 1.50 1.50 flat tool errors 10.0%", "Nothing stands out"]);
    assert!(text.contains("row 1 prompt <u>Sum answer 4") && !page.contains("<u>"), "{text}");
    let parts = ["Sum", "Hm", "add({&quot;a&quot;:1})", "add([2])", "tool: add", "reward none", "Tool errors"];
    assert_holds(&page.replace("&lt;u&gt;", ""), &parts);
}

#[test]
fn a_warm_start_and_a_distillation_are_judged_by_their_own_metrics() {
    let project = Project::new(&TinyModel::qwen2());
    project.train("sft", &["sft.batch=2", "sft.completion_field=answer"]).succeeds();
    let (text, page) = report_and_page(&project, "sft");
    assert_holds(&text, &["warm start 2 rows a step loss sft", "training speed", "trend loss", "Nothing stands out"]);
    assert_holds(&page, &["<b>Loss</b>", "Training rows"]);
    assert!(["rollout", "reward", "signal"].iter().all(|absent| !text.contains(absent)), "{text}");

    project.train("taught", &["teacher.name=self", "reward.weight=0", "rollout.max_tokens=2"]).succeeds();
    let (text, page) = report_and_page(&project, "taught");
    assert_holds(&text, &["teacher self", "reward/regex", "KL to the teacher"]);
    assert!(
        !text.contains("have signal") && page.contains("<b>KL to the teacher</b>") && !page.contains("<b>Loss</b>")
    );

    for (run, key, advice) in [("sft", "loss", "The loss rose"), ("taught", "teacher_kl", "The KL to the teacher rose")]
    {
        write_lines(&project, &format!("{run}/metrics.jsonl"), (1..=20).map(|step| json!({"step": step, key: step})));
        assert_holds(&report(&project, &[run]), &[&format!("{advice} from 5.50 to 15.5")]);
    }
}

#[test]
fn a_collapse_is_told_by_the_report_and_by_a_resumed_run() {
    let project = Project::new(&TinyModel::qwen2());
    let settings = ["steps=25", "rollout.prompts=1", "rollout.answers=2", "rollout.max_tokens=1", "reward.pattern=^$a"];
    project.train("run", &settings).succeeds();
    let line = |step: u32| {
        let (tokens, reward) = if step <= 15 { (40, 0.7) } else { (20, 0.3) };
        json!({"step": step, "response_tokens": tokens, "truncated": 0.0, "reward": reward})
    };
    write_lines(&project, "run/metrics.jsonl", (1..=25).map(line));
    assert_holds(&report(&project, &["run"]), &["collapsed from 40 to 20 tokens", "fell from 0.70 to 0.30"]);
    let resumed = project.grpo(&["train", "--out", "run", "--resume", "--set", "steps=27"]);
    assert_eq!(resumed.succeeds().says("step 26: Answers collapsed from 40").stderr.matches("collapsed").count(), 1);
}

#[test]
fn a_run_under_way_is_read_and_a_damaged_one_is_named() {
    let project = Project::new(&TinyModel::qwen2());
    write_run(&project, "run", "", &json!({}));
    let (whole, clean) = (String::from_utf8(project.read("run/metrics.jsonl")).unwrap(), report(&project, &["run"]));
    for same in [format!("{whole}{{\"step\":101,\"rew"), format!("\u{feff}{}", whole.replace('\n', "\r\n\r\n"))] {
        project.write("run/metrics.jsonl", same);
        assert_eq!(report(&project, &["run"]), clean);
    }
    project.write("run/metrics.jsonl", "");
    assert_holds(&report(&project, &["run", "--html", "page.html"]), &["steps 0 of 100"]);
    project.write("run/metrics.jsonl", whole.replace("{\"step\":3,", "{"));
    project.grpo(&["report", "run"]).is_refused("metrics.jsonl, line 3");
    project.grpo(&["report", "model"]).is_refused("model is not a run folder");
}

#[test]
fn the_page_is_whole_in_itself_and_text_stays_text() {
    let project = Project::new(&TinyModel::qwen2());
    write_run(&project, "<i>\x1b[2J", "", &json!({"truncated": 0.6}));
    let markup = "</pre><script>alert(1)</script>{{ 7 * 191 }}";
    let sample = |step: u32| {
        let line = json!({
            "step": step, "group": 0, "prompt": markup, "completion": format!("{markup} of step {step}."),
            "answer": markup, "reward": 1.0, "truncated": false,
        });
        format!("{line}\n")
    };
    project.write("<i>\x1b[2J/samples.jsonl", (1..=100).map(sample).collect::<String>());
    assert!(!report(&project, &["<i>\x1b[2J", "--html", "page.html"]).contains('\x1b'));
    let page = String::from_utf8(project.read("page.html")).unwrap();
    assert_holds(&page, &["&lt;script&gt;", "{{ 7 * 191 }}", "of step 1.", "of step 100.", "Entropy", "Log-prob gap"]);
    for absent in ["<script", "<i>\x1b", "of step 50.", "://", "NaN"] {
        assert!(!page.contains(absent), "{absent}");
    }
    project.grpo(&["report", "<i>\x1b[2J", "--html", "train.jsonl"]).is_refused("does not end in .html");
}

/// The step and value of each scalar named `tag` in the run's event files.
fn scalars(project: &Project, tag: &str) -> Vec<(u8, f32)> {
    let files = fs::read_dir(project.path("run/tensorboard")).unwrap();
    let bytes: Vec<u8> = files.flat_map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    let before_value = [&[0x0a, tag.len() as u8], tag.as_bytes(), &[0x15]].concat();
    let (mut rest, mut found) = (&bytes[..], Vec::new());
    while let Some((length, framed)) = rest.split_first_chunk() {
        let (event, after) = framed[4..].split_at(u64::from_le_bytes(*length) as usize);
        if let Some(at) = event.windows(before_value.len()).position(|window| window == before_value) {
            // The step follows the time, and is one byte long here.
            found.push((event[10], f32::from_le_bytes(*event[at + before_value.len()..].first_chunk().unwrap())));
        }
        rest = &after[4..];
    }
    found
}

#[test]
fn a_resumed_run_has_each_step_once_in_tensorboard_and_in_its_report() {
    let project = Project::new(&TinyModel::qwen2());
    project.train("run", &["steps=3", "checkpoint.every=2", "data.eval=test.jsonl", "eval.every=2"]).succeeds();
    fs::remove_dir_all(project.path("run/checkpoints/step-000003")).unwrap();
    project.grpo(&["train", "--out", "run", "--resume", "--set", "steps=4"]).succeeds();
    for (log, key, tag, steps) in [
        ("run/metrics.jsonl", "reward", "train/reward", &[1, 2, 3, 4][..]),
        ("run/metrics.jsonl", "rollout_time_s", "time_s/rollout", &[1, 2, 3, 4]),
        ("run/eval.jsonl", "accuracy", "eval/accuracy", &[0, 2, 4]),
    ] {
        let values = project.json_lines(log).into_iter().map(|line| line[key].as_f64().unwrap() as f32);
        assert_eq!(scalars(&project, tag), steps.iter().copied().zip(values).collect::<Vec<_>>());
    }
    let text = report(&project, &["run", "--html", "page.html"]);
    assert_holds(&text, &["steps 4 of 4", "weight update", "evaluation", "checkpoint", "accuracy"]);
    assert!(!text.contains("eagerly"), "{text}");
    assert_holds(&String::from_utf8(project.read("page.html")).unwrap(), &["Step 1<", "Step 4<"]);
}
