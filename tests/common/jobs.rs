//! Starts, pauses and signals training runs, and looks into their folders.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{Outcome, Project};

/// The one command line of a job that gets requeued.
pub fn job(project: &Project, out: &str, settings: &[&str]) -> Command {
    let mut command = project.command(&["train", "--recipe", "recipe.toml", "--resume", "--out", out]);
    command.args(settings.iter().flat_map(|setting| ["--set", setting]));
    command
}

pub fn resume(project: &Project, out: &str, settings: &[&str]) -> Outcome {
    Outcome::of(&mut job(project, out, settings))
}

/// Starts the command, and returns once it has printed a line with `text`, or has ended.
pub fn run_until(mut command: Command, text: &str) -> Child {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    read_until(&mut child, text);
    child
}

pub fn read_until(child: &mut Child, text: &str) {
    // A larger buffer would swallow the lines after it.
    for line in BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines().map(Result::unwrap) {
        assert!(!line.contains("damaged") && !line.starts_with("error"), "{line}");
        if line.contains(text) {
            break;
        }
    }
}

/// Waits for the child, and for whatever else holds its standard error.
pub fn finish(child: Child) -> Outcome {
    let output = child.wait_with_output().unwrap();
    Outcome { code: output.status.code(), stdout: String::new(), stderr: String::from_utf8(output.stderr).unwrap() }
}

pub fn signal(child: &Child, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success());
}

pub fn checkpoints(project: &Project, run: &str) -> Vec<String> {
    names_in(project, &format!("{run}/checkpoints"))
}

pub fn names_in(project: &Project, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(project.path(folder)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub fn logged_steps(project: &Project, run: &str) -> Vec<u64> {
    project.json_lines(&format!("{run}/metrics.jsonl")).iter().map(|line| line["step"].as_u64().unwrap()).collect()
}

/// Rewards that alternate until `answers` have been scored, which includes the one tried at launch; then `ending`.
pub fn reward_that_ends(project: &Project, answers: usize, ending: &str) -> &'static str {
    let script = format!(
        r#"n=0
        while read -r line; do
            n=$((n + 1)); [ $n -gt {answers} ] && {{ {ending}; }}
            id=${{line#*:}}; echo "{{\"id\": ${{id%%,*}}, \"reward\": $((n % 2))}}"
        done"#
    );
    project.write("reward.sh", script);
    "reward=[{kind='command', command=['sh', 'reward.sh']}]"
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_folder(&from, &to) } else { fs::copy(from, to).map(drop).unwrap() }
    }
}

/// Leaves in the run's record no more than version 1 said of how it read rows: nothing.
pub fn mark_as_version_1(project: &Project, run: &str) {
    let file = format!("{run}/run.json");
    let mut record: serde_json::Map<String, serde_json::Value> = serde_json::from_slice(&project.read(&file)).unwrap();
    record.retain(|key, _| !["format_version", "row_rules"].contains(&key.as_str()));
    project.write(&file, serde_json::to_string(&record).unwrap());
}
