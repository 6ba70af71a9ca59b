//! These need `python3`. `cargo test -- --ignored in_python` runs them.

use serde_json::value::RawValue;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tests::{group, start, values};
use super::*;
use crate::error::BadInput;
use crate::model::Message;

/// Each of `functions` is a name in `source`, and then any other keys of its table.
fn python(source: &str, functions: &[&str]) -> (Rewards, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rewards.py"), source).unwrap();
    let table = |function: &&str| {
        let (name, keys) = function.split_once('\n').unwrap_or((function, ""));
        format!("kind = 'python'\nfunction = 'rewards.py:{name}'\ntimeout_s = 60\n{keys}")
    };
    let tables: Vec<_> = functions.iter().map(table).collect();
    (start(&Vec::from_iter(tables.iter().map(String::as_str)), folder.path()).unwrap(), folder)
}

fn problem(row: Value) -> Problem {
    let row = RawValue::from_string(row.to_string()).ok();
    Problem { number: 17, row, messages: vec![Message::new("user", "2+2")], ..Problem::default() }
}

fn groups(count: usize, size: usize) -> Vec<Attempts> {
    vec![group(&problem(json!({})), &vec![("4", 1); size]); count]
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_function_gets_trls_keywords() {
    let source = r#"
def echo(trainer_state, log_metric, log_extra, **given):
    return [{"reward": trainer_state.global_step, "given": given}] * len(given["prompts"])"#;
    let (mut rewards, _folder) = python(source, &["echo", "echo\nmessages = true"]);
    assert_eq!(rewards.names(), ["echo", "echo_2"]);
    let text = problem(json!({"prompt": "2+2", "solution": 4}));
    let chat = Problem { is_conversation: true, ..problem(json!({"tests": ["é"]})) };
    rewards.find_columns([&text, &chat].into_iter()).unwrap();
    rewards.begin_step(5);
    let scores = rewards.score(vec![group(&text, &[("a", 1)]), group(&chat, &[("b", 2)])]).unwrap();

    let said = |role, content| json!([{"role": role, "content": content}]);
    let wanted = json!({
        "solution": [4, null],
        "tests": [null, ["é"]],
        "prompts": ["2+2", said("user", "2+2")],
        "completions": ["a", said("assistant", "b")],
        "completion_ids": [[7], [7, 7]],
    });
    assert_eq!((scores[0][0][0].value, &scores[0][0][0].extra["given"]), (Some(4.0), &wanted));
    assert_eq!(scores[0][0][1].extra["given"]["completions"][0], said("assistant", "a"));
    rewards.begin_evaluation(5);
    assert_eq!(values(&mut rewards, groups(1, 1)), [[5.0, 5.0]]);
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_function_takes_only_what_it_names() {
    let source = "def named(prompt, final_answer, scale=2): return [len(prompt[0]) + scale * final_answer[0]]";
    let ((mut rewards, _folder), problem) =
        (python(source, &["named"]), problem(json!({"prompt": "2+2", "Final Answer": 4})));
    rewards.find_columns([&problem].into_iter()).unwrap();
    assert_eq!(values(&mut rewards, vec![group(&problem, &[("", 1)])]), [[11.0]]);
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_decorator_may_make_a_generator_of_a_function_for_one_answer() {
    let source = r#"
import functools
def batched(one):
    @functools.wraps(one)
    def every(completions, **_):
        yield from map(one, completions)
    return every
@batched
def value(text): return int(text)"#;
    assert_eq!(values(&mut python(source, &["value"]).0, groups(1, 2)), [[4.0]; 2]);
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_function_may_abstain_add_numbers_and_print() {
    let source = r#"
import os, sys
print("loading")
def noisy(log_metric, log_extra, **_):
    os.system("echo from a child; cat")
    sys.stdin.read()
    log_metric("hard", 1), log_metric("hard", 2)
    log_extra("why", ["a", "\ud83d", {3}, float("inf")])
    return (True, None, float("nan"), {"reward": 0.5, "id": 7, "note": "text", "lost": None})"#;
    let scores = python(source, &["noisy"]).0.score(groups(1, 4)).unwrap().concat().concat();
    let shown: Vec<_> = scores.iter().map(|score| format!("{score} {}", Value::from(score.extra.clone()))).collect();
    let wanted = [
        r#"1, hard = 1.5 {"why":"a"}"#,
        r#"abstains, hard = 1.5 {"why":"?"}"#,
        r#"abstains, hard = 1.5 {"why":"{3}"}"#,
        r#"0.5, hard = 1.5, id = 7 {"why":null,"note":"text"}"#,
    ];
    assert_eq!(shown, wanted);
}

#[test]
#[ignore = "needs python3"]
fn in_python_async_calls_run_at_once_and_plain_ones_on_the_main_thread() {
    let source = r#"
import asyncio, signal
waiting = []
async def meet(completions, **_):
    waiting.append(1)
    while len(waiting) < 3:
        await asyncio.sleep(0.01)
    return [len(waiting)] * len(completions)
def alarm(completions, **_):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return asyncio.run(asyncio.sleep(0, [1] * len(completions)))"#;
    assert_eq!(values(&mut python(source, &["meet", "alarm"]).0, groups(3, 8)), [[3.0, 1.0]; 24]);
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_files_functions_share_workers_that_take_calls_in_turn() {
    let source = "import os\nfirst = second = lambda completions: [os.getpid()] * len(completions)";
    let scores = values(&mut python(source, &["first", "second\nworkers = 2"]).0, groups(3, 8));
    let (one, other) = (scores[0][0], scores[8][1]);
    assert_ne!(one, other);
    assert_eq!(scores, [[[one, one]; 8], [[one, other]; 8], [[one, one]; 8]].concat());
}

#[test]
#[ignore = "needs python3"]
fn in_python_calls_start_early_and_hold_the_same_groups_in_any_order() {
    let source = r#"
def first(completions):
    open("called", "w").close()
    return [100 * len(completions) + int(completions[0])] * len(completions)"#;
    let groups: Vec<_> = (0..5).map(|place| group(&problem(json!({})), &[(&*place.to_string(), 1); 4])).collect();
    let (mut rewards, folder) = python(source, &["first"]);
    for place in [4, 3, 0, 2] {
        rewards.start_early(place, groups[place].clone()).unwrap();
    }
    let is_called = |_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        folder.path().join("called").exists()
    };
    assert!((0..6000).any(is_called));
    let wanted = [800.0, 800.0, 802.0, 802.0, 404.0].map(|value| [value; 4]).concat();
    assert_eq!(values(&mut rewards, groups.clone()).concat(), wanted);
    assert_eq!(values(&mut rewards, groups).concat(), wanted);
}

#[test]
#[ignore = "needs python3"]
fn in_python_files_and_modules_load_as_a_script_would_import_them() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    std::fs::create_dir(folder.path().join("my code")).unwrap();
    write("my code/helper.py", "VALUE = 3");
    let source = "\u{feff}import dataclasses, helper\r\n@dataclasses.dataclass\r\nclass Judge:\r\n  value: 'int'\r\n  \
                  def score(self, **_): return [self.value]\r\njudge = Judge(helper.VALUE)\r\n";
    write("my code/json.py", source);
    write("asyncio.py", "raise SystemExit('this is not the standard library')");
    write("mine.py", "def two(**_): return [2]");
    let tables =
        ["kind = 'python'\nfunction = 'my code/json.py:judge.score'", "kind = 'python'\nfunction = 'mine:two'"];
    let mut rewards = start(&tables, folder.path()).unwrap();
    assert_eq!(rewards.names(), ["score", "two"]);
    assert_eq!(values(&mut rewards, groups(1, 1)), [[3.0, 2.0]]);
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_failure_gives_its_cause() {
    for (source, is_bad_input, cause) in [
        ("def g(): pass", true, "rewards.py has no `f`; it has g"),
        ("def f(:", true, "SyntaxError"),
        ("import no_such_package", true, "set the recipe's `python`"),
        ("f = 3", true, "must be a function"),
        ("def f(**_):\n  1 / 0", false, "rewards.py:f failed on row 17 of the training data:\nTraceback"),
        ("async def f(**_):\n  1 / 0", false, "line 2, in f\n    1 / 0"),
        ("def f(**_): raise SystemExit(3)", false, "SystemExit: 3"),
        ("import os\ndef f(**_): os._exit(3)", false, "rewards.py:f ended (exit status: 3)"),
        ("def f(solution): pass", false, "nothing fills its parameter `solution`"),
        ("def f(completions): completions[0][0]['content']", false, "reward.messages = true"),
        ("def f(**_): return 1.0", false, "one entry for each of the 2 completions, not 1.0"),
        ("def f(**_): return [1.0]", false, "one entry for each of the 2 completions, not with 1"),
        ("def f(**_): return [1, '1']", false, "it returned '1' as a reward"),
        ("def f(**_): return [1, float('inf')]", false, "it returned inf as a reward"),
        ("def f(**_): return [1, {'score': 1}]", false, "without the key `reward`"),
    ] {
        let error = python(source, &["f"]).0.score(groups(1, 2)).unwrap_err();
        let message = error.to_string();
        assert!(message.contains(cause) && !message.contains("<grpo_"), "{message}");
        assert_eq!(error.is::<BadInput>(), is_bad_input, "{message}");
    }
}
