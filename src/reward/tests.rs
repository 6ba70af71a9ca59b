use std::path::Path;
use std::time::Duration;

use serde_json::value::RawValue;

use super::*;
use crate::error::BadInput;

/// Each of `tables` is the text of one `[[reward]]`.
pub fn start(tables: &[&str], folder: &Path) -> Result<Rewards> {
    let reward = tables.iter().map(|table| toml::from_str(table).unwrap()).collect();
    let mut recipe = Recipe { reward, reward_folder: Some(folder.into()), ..Recipe::default() };
    recipe.rollout.max_tokens = 100;
    Rewards::start(&recipe)
}

fn problem() -> Problem {
    let row = RawValue::from_string(r#"{"n":12345678901234567890123}"#.to_owned()).ok();
    Problem { prompt: "2+2".into(), answer: Some("4".into()), row, ..Problem::default() }
}

pub fn group(problem: &Problem, answers: &[(&str, usize)]) -> Attempts {
    let attempt = |&(completion, tokens): &(&str, usize)| Attempt {
        completion: completion.into(),
        ids: vec![7; tokens],
        truncated: tokens == 100,
        ..Attempt::default()
    };
    Attempts { problem: problem.clone(), answers: answers.iter().map(attempt).collect() }
}

/// For each answer, each reward's value.
pub fn values(rewards: &mut Rewards, groups: Vec<Attempts>) -> Vec<Vec<f64>> {
    let answers = rewards.score(groups).unwrap().into_iter().flatten();
    answers.map(|scores| scores.iter().map(|score| score.value.unwrap()).collect()).collect()
}

/// A reward written in `sh`, in which `$id` is the id of the line that `next` read last.
fn shell(script: &str, keys: &str) -> (Rewards, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let next = r#"next() { read -r line && id=${line%%,*} && id=${id#*:}; }; reply() { echo "{\"id\": $1, \"reward\": $2}"; }"#;
    std::fs::write(folder.path().join("reward.sh"), format!("{next}\n{script}")).unwrap();
    let table = format!("kind = 'command'\ncommand = ['sh', 'reward.sh']\n{keys}");
    (start(&[&table], folder.path()).unwrap(), folder)
}

#[test]
fn each_reward_is_scored_on_its_own() {
    let tables = [
        "",
        "kind = 'regex'\npattern = '4'\nweight = 0.5",
        "kind = 'regex'\npattern = '^So'",
        "kind = 'length'\nsoft_limit = 60",
    ];
    let (mut rewards, problem) = (start(&tables, Path::new(".")).unwrap(), problem());
    assert_eq!(rewards.names(), ["math", "regex", "regex_2", "length"]);
    assert_eq!(rewards.weights(), [1.0, 0.5, 1.0, 1.0]);
    let scores = values(&mut rewards, vec![group(&problem, &[("So 4", 10), ("5", 70), ("It is 4", 100)])]);
    assert_eq!(scores, [[1.0, 1.0, 1.0, 0.0], [0.0, 0.0, 0.0, -0.25], [0.0, 1.0, 0.0, -1.0]]);
}

#[test]
fn any_accepted_answer_earns_the_math_reward() {
    let (either, four) = (Problem { accepted: vec!["1/2".into(), "7".into()], ..problem() }, problem());
    let cases = [(&either, "0.5"), (&either, "7"), (&either, "4"), (&either, "\\boxed{0.5, 7}"), (&four, "4")];
    let groups = cases.map(|(problem, completion)| group(problem, &[(completion, 1)]));
    assert_eq!(values(&mut start(&[""], Path::new(".")).unwrap(), groups.into()).concat(), [1.0, 1.0, 0.0, 0.0, 1.0]);
}

#[test]
fn an_answer_counts_only_after_the_thinking_in_either_spelling() {
    for (open, close) in [("<think>", "</think>"), ("[THINK]", "[/THINK]")] {
        let pays = |prompt: &str, completion: &str| {
            MathGrader::new(prompt, &["4".to_owned()]).unwrap().accepts(completion, false)
        };
        assert!(pays(&format!("2+2\n{open}"), &format!("\\boxed{{5}}{close} 4")));
        assert!(!pays(&format!("2+2\n{open}"), "\\boxed{4}"));
        assert!(!pays("2+2", &format!("{open}\\boxed{{4}}")));
    }
}

#[test]
fn bad_settings_are_refused_by_key() {
    for (table, cause) in [
        ("kind = 'regex'", "needs reward.pattern"),
        ("kind = 'regex'\npattern = '('", "reward.pattern"),
        ("pattern = 'a'", "belongs to kind = \"regex\""),
        ("kind = 'length'\nsoft_limit = 100", "below rollout.max_tokens"),
        ("weight = nan", "reward.weight"),
        ("kind = 'command'\ncommand = []", "must name a program"),
        ("kind = 'command'\ncommand = ['sh']\ntimeout_s = 0", "reward.timeout_s"),
        ("kind = 'command'\ncommand = ['sh']\nworkers = 0", "reward.workers"),
        ("workers = 2", "belongs to kind = \"command\" or \"python\""),
        ("kind = 'python'", "needs reward.function"),
        ("kind = 'python'\nfunction = 'rewards.py'", "FILE.py:NAME or MODULE:NAME"),
        ("kind = 'python'\nfunction = 'my/rewards:f'", "FILE.py:NAME or MODULE:NAME"),
        ("kind = 'command'\ncommand = ['./no-such-reward']", "cannot start \"./no-such-reward\""),
    ] {
        let error = start(&[table], Path::new(".")).err().unwrap();
        assert!(error.is::<BadInput>() && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_command_reads_the_attempt_and_may_answer_in_any_order() {
    let script = r#"while next; do first=$id; printf '%s\n' "$line" > seen; next; reply $id $PYTHONUNBUFFERED; reply $first -0.5; done"#;
    let ((mut rewards, folder), problem) = (shell(script, ""), problem());
    for _ in 0..2 {
        assert_eq!(values(&mut rewards, vec![group(&problem, &[("a\n$(b)", 100), ("", 1)])]), [[-0.5], [1.0]]);
    }
    let expected = r#"{"id":2,"prompt":"2+2","completion":"a\n$(b)","truncated":true,"answer":"4","row":{"n":12345678901234567890123},"step":0,"group":1,"group_size":2}"#;
    assert_eq!(std::fs::read_to_string(folder.path().join("seen")).unwrap().trim_end(), expected);
}

#[test]
fn a_command_may_abstain_and_add_numbers() {
    let script = r#"next; reply $id 'null, "tests": 3, "ran": true, "why": "text", "extra": {"log": "ok"}'"#;
    let (mut rewards, _folder) = shell(script, "");
    let score = &rewards.score(vec![group(&problem(), &[("", 1)])]).unwrap()[0][0][0];
    assert_eq!((score.value, &score.numbers), (None, &[("ran".into(), 1.0), ("tests".into(), 3.0)].into()));
    assert_eq!(score.extra["log"], "ok");
}

#[test]
fn workers_take_whole_groups_in_turn() {
    let (mut rewards, _folder) = shell("while next; do reply $id $$; done", "workers = 3");
    let processes = values(&mut rewards, vec![group(&problem(), &[("", 1); 2]); 4]).concat();
    let first_with_the_same = processes.iter().map(|process| processes.iter().position(|other| other == process));
    assert!(first_with_the_same.flatten().eq([0, 0, 2, 2, 4, 4, 0, 0]), "{processes:?}");
}

#[test]
fn a_command_gets_groups_in_order_whichever_finishes_first() {
    let (mut rewards, _folder) = shell("while next; do reply $id $id; done", "");
    let groups = vec![group(&problem(), &[("", 1); 2]); 4];
    for place in [2, 0, 1] {
        rewards.start_early(place, groups[place].clone()).unwrap();
    }
    assert!(values(&mut rewards, groups).concat().into_iter().eq((0..8).map(f64::from)));
}

#[test]
fn a_large_batch_does_not_deadlock_the_pipes() {
    let ((mut rewards, _folder), problem) = (shell("while next; do reply $id $id; done", ""), problem());
    let scores = values(&mut rewards, vec![group(&problem, &[("", 1); 6]); 1000]);
    assert!(scores.concat().into_iter().eq((0..6000).map(f64::from)));
}

#[test]
fn a_failing_command_gives_its_cause() {
    let problem = problem();
    for (script, keys, cause) in [
        ("next; reply $id 1; exit 3", "", "ended (exit status: 3), after 1 of 2 rewards"),
        ("sleep 600 & exit 4", "", "ended (exit status: 4)"),
        ("cat > /dev/null", "timeout_s = 0.1", "ran past reward.timeout_s = 0.1"),
        ("echo loading", "", "wrote \"loading\""),
        ("reply 0 NaN", "", "a finite number"),
        ("reply 0 1e999", "", "a finite number"),
        ("echo '{\"id\": 0}'", "", "a finite number"),
        ("reply 0 1; reply 0 1", "", "answered id 0 twice"),
        ("reply 7 1", "", "never sent"),
    ] {
        let (mut rewards, _folder) = shell(script, keys);
        let message = rewards.score(vec![group(&problem, &[("", 1); 2])]).unwrap_err().to_string();
        assert!(message.contains("`sh reward.sh`") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_command_and_its_workers_end_with_the_run() {
    let (mut rewards, folder) = shell("mkfifo alive; sleep 600 > alive & next; reply $id 1; wait", "");
    rewards.score(vec![group(&problem(), &[("", 1)])]).unwrap();
    let mut alive = std::fs::File::open(folder.path().join("alive")).unwrap();
    drop(rewards);
    // The pipe ends only when the worker has.
    let (ended, wait) = std::sync::mpsc::channel();
    std::thread::spawn(move || ended.send(std::io::copy(&mut alive, &mut std::io::sink()).unwrap()));
    assert_eq!(wait.recv_timeout(Duration::from_secs(60)), Ok(0));
}
