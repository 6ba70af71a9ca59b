//! An agent's fault costs its own episode, and no more.

use serde_json::Value;

use crate::common::jobs::checkpoints;
use crate::{function, number, project, spans};

#[test]
#[ignore = "needs Python"]
fn agents_that_hang_raise_retry_or_never_call_cost_only_their_episode_in_python() {
    let project = project();
    let agent = function(
        &project,
        "        kind = seed % 8
        if kind == 0:
            return 5
        if kind == 1:
            time.sleep(1000)
        one = reply(chat(first))
        if kind == 2:
            time.sleep(1000)
        if kind == 3:
            raise KeyError('no such door')
        if kind == 4:
            sys.exit(1)
        if kind == 5:
            one = reply(chat(first))
        chat([*first, one, user('go on')])
        return {'reward': len(one['content']) % 2, 'kind': f'kind {kind}'}",
    );
    let outcome =
        project.train("run", &[agent, "agent.timeout_s=3", "rollout.answers=16", "rollout.max_tokens=6", "steps=1"]);
    outcome.succeeds().says("episodes failed; the first, on row").says("without a reply from the model");
    let (samples, metrics) = (project.json_lines("run/samples.jsonl"), &project.json_lines("run/metrics.jsonl")[0]);
    let errors: Vec<_> = samples.iter().filter_map(|sample| sample["error"].as_str()).collect();
    for cause in ["agent.timeout_s = 3", "KeyError: 'no such door'", "SystemExit"] {
        assert!(errors.iter().any(|error| error.contains(cause)), "{cause}");
    }
    assert_eq!([&metrics["episodes_failed"], &metrics["abstained/agent"]], [errors.len(), errors.len()]);
    for sample in &samples {
        let is_sound = sample["extra"]["kind"].is_string();
        assert_eq!(sample["reward"].is_number(), is_sound, "{sample}");
        assert!(if is_sound { spans(sample) == [2] } else { sample["advantage"] == 0.0 }, "{sample}");
    }
    for kind in ["kind 5", "kind 6", "kind 7"] {
        assert!(samples.iter().any(|sample| sample["extra"]["kind"] == kind), "{kind}");
    }
    assert!(number(&metrics["grad_norm"]) > 0.0);
}

#[test]
#[ignore = "needs Python"]
fn an_episode_that_ends_its_process_is_singled_out_in_python() {
    let project = project();
    let agent = function(
        &project,
        "        chat(first, max_tokens=2)
        try:
            os.symlink(str(seed), 'culprit')
        except FileExistsError:
            pass
        if os.readlink('culprit') == str(seed):
            os._exit(7)
        return seed % 2",
    );
    project.train("run", &[agent]).succeeds().says("1 of 12 episodes failed").says("exit status: 7");
    let metrics = project.json_lines("run/metrics.jsonl");
    assert_eq!([&metrics[0]["episodes_failed"], &metrics[1]["episodes_failed"]], [1, 0]);
}

#[test]
#[ignore = "needs Python"]
fn a_step_whose_episodes_all_fail_ends_the_run_after_a_save_in_python() {
    let project = project();
    let agent = function(
        &project,
        "        STATE[seed] = True
        chat(first)
        assert len(STATE) <= 12, 'the service is down'
        return seed % 2",
    );
    let outcome = project.train("run", &[agent]);
    assert_eq!(
        outcome.says("all 12 episodes failed").says("the service is down").says("agent.py\", line").code,
        Some(1)
    );
    assert_eq!(checkpoints(&project, "run"), ["step-000001"]);
}

#[test]
#[ignore = "needs Python"]
fn a_step_whose_episodes_are_all_left_out_trains_nothing_and_the_run_goes_on_in_python() {
    let project = project();
    let agent = function(&project, "        return 1.0");
    project.train("run", &[agent, "steps=3", "model.precision=fp16"]).succeeds().says("Every answer is left out");
    let is_empty =
        |line: &Value| line["reward"].is_null() && line["tokens_trained"] == 0 && line["updates_skipped"] == 0;
    assert!(project.json_lines("run/metrics.jsonl").iter().all(is_empty));
}

#[test]
#[ignore = "needs Python"]
fn a_tool_that_exits_is_only_a_failed_call_in_python() {
    let project = project();
    project.write("exits.py", "import sys\ndef add(a: int, b: int): sys.exit(3)");
    let settings = ["agent.tools=['exits.py:add']", "reward=[{kind='regex', pattern='[a-m]'}]", "steps=1"];
    project.train("run", &settings).succeeds();
    assert_eq!(project.json_lines("run/metrics.jsonl")[0]["episodes_failed"], 0);
    let is_told = |sample: &Value| sample["messages"].to_string().contains("sys.exit(3) was called");
    assert!(project.json_lines("run/samples.jsonl").iter().any(is_told));
}

#[test]
#[ignore = "needs Python"]
fn a_result_that_cannot_be_written_fails_its_episode_at_once_in_python() {
    let project = project();
    let agent = function(&project, "        first.append(first)\n        return {'reward': 1, 'history': first}");
    project.train("run", &[agent, "agent.timeout_s=30"]).says("all 12 episodes failed").says("Circular reference");
}

#[test]
#[ignore = "needs Python"]
fn code_that_cannot_be_loaded_is_refused_in_python() {
    let project = project();
    project.train("run", &["agent.tools=['tools.py:ad']"]).is_refused("tools.py has no `ad`");
    project.train("run", &["agent.function=tools.py:add"]).is_refused("must take (row, base_url, api_key, seed)");
    project.write("mute.py", "class Mute:\n    def reset(self): pass");
    project.train("run", &["agent.environment=mute.py:Mute"]).is_refused("nothing scores the episodes");
}

#[test]
fn a_command_that_does_not_speak_the_protocol_ends_the_run() {
    let project = project();
    for (script, cause) in [("exit 3", "all 12 episodes failed"), ("echo hello; cat", "the agent wrote \"hello\"")] {
        let command = format!("agent.command=['sh', '-c', '{script}']");
        assert_eq!(project.train(&script[..4], &[&command]).says(cause).code, Some(1));
    }
}
