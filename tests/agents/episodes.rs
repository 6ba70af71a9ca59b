//! Each kind of agent, and what is trained and logged of its episodes.

use serde_json::{Value, json};

use crate::common::agents::WITH_TOOLS;
use crate::{function, list, number, project, spans};

/// The learner sees the tokens that the engine did, so their log-probs agree.
#[track_caller]
fn assert_trained(metrics: &Value) {
    assert!(number(&metrics["grad_norm"]) > 0.0 && number(&metrics["logprob_gap"]) < 1e-4, "{metrics}");
}

#[test]
#[ignore = "needs Python"]
fn tools_are_called_and_only_sampled_tokens_are_trained_in_python() {
    let project = project();
    project.train("run", &[&WITH_TOOLS[..], &["steps=1", "rollout.answers=8", "loss.kl=0.1"]].concat()).succeeds();
    let (samples, metrics) = (project.json_lines("run/samples.jsonl"), &project.json_lines("run/metrics.jsonl")[0]);
    assert_trained(metrics);
    let (mut tokens, mut turns, mut results) = (0, 0, Vec::new());
    for sample in &samples {
        let messages = list(&sample["messages"]);
        let replies = messages.iter().filter(|message| message["role"] == "assistant").count();
        assert_eq!(spans(sample), [replies]);
        (tokens, turns) = (tokens + list(&sample["sequences"][0]["logprobs"]).len(), turns + replies);
        for pair in messages.windows(2).filter(|pair| pair[0]["tool_calls"][0]["function"]["name"] == "add") {
            let first = pair[0]["tool_calls"][0]["function"]["arguments"]["a"].as_u64().unwrap();
            assert_eq!(pair[1]["content"], (first + 1).to_string());
        }
        let last_calls = messages.last().unwrap()["tool_calls"].is_array();
        assert!(replies <= 3 && (!last_calls || sample["truncated"] == true), "{sample}");
        results.extend(
            messages.iter().filter(|message| message["role"] == "tool").map(|tool| tool["content"].to_string()),
        );
    }
    for error in ["out of order", "cannot be parsed"] {
        assert!(results.iter().any(|result| result.contains(error)), "{error}");
    }
    assert_eq!([&metrics["tokens_generated"], &metrics["tokens_trained"]], [tokens, tokens]);
    assert_eq!((number(&metrics["turns"]), &metrics["episodes_failed"]), (turns as f64 / 24.0, &json!(0)));
    assert!(number(&metrics["tool_calls"]) > 1.0 && (0.1..0.5).contains(&number(&metrics["tool_errors"])));
    assert!(number(&metrics["agent_wait_s"]) > 0.0 && metrics.get("reward/agent").is_none());
}

#[test]
#[ignore = "needs Python"]
fn an_environment_gives_the_first_reward_and_others_see_all_messages_in_python() {
    let project = project();
    project.write("count.py", "def said(completions, **_):\n    return [len(messages) for messages in completions]");
    let reward = "reward=[{kind='python', function='count.py:said', weight=0.5}]";
    project
        .train("run", &["agent.environment=tools.py:Game", reward, "data.eval=test.jsonl", "agent.workers=2"])
        .succeeds();
    for sample in project.json_lines("run/samples.jsonl") {
        let (messages, rewards) = (list(&sample["messages"]), &sample["rewards"]);
        let observation = format!(" Reach {}.", sample["answer"].as_str().unwrap());
        assert!(messages[0]["content"].as_str().unwrap().ends_with(&observation));
        assert_eq!(number(&rewards["said"]) as usize, messages.len() - 1);
        assert_eq!(number(&sample["reward"]), number(&rewards["agent"]) + 0.5 * number(&rewards["said"]));
    }
    let first = &project.json_lines("run/samples.jsonl")[0];
    assert!(first["prompt"].as_str().unwrap().starts_with("add <s>user:"), "the prompt shows the tools");
    let last = project.json_lines("run/eval.jsonl").pop().unwrap();
    assert!(last["accuracy"] == last["reward/agent"] && number(&last["turns"]) >= 1.0, "{last}");
}

#[test]
#[ignore = "needs Python"]
fn episodes_train_with_every_loss_and_mode_in_python() {
    let project = project();
    let agent = function(
        &project,
        "        one = reply(chat(first))
        two = reply(chat([*first, one, user('go on')]))
        chat([*first, {'role': 'assistant', 'content': 'in short'}, user('and?')])
        return {'reward': len(two['content']) % 2, 'length': len(one['content'])}",
    );
    let modes: [&[&str]; 5] = [
        &["loss.kind=grpo", "lora.rank=4"],
        &["loss.kind=gspo", "loss.updates=3"],
        &["loss.kind=cispo", "teacher.name=self"],
        &["loss.kind=dr_grpo", "rollout.weights=q4_k"],
        &["memory.kv_tokens=16", "agent.max_context=128", "agent.repeatable=false"],
    ];
    for (index, mode) in modes.into_iter().enumerate() {
        project.train(&format!("run{index}"), &[&[agent, "steps=1"], mode].concat()).succeeds();
        let metrics = &project.json_lines(&format!("run{index}/metrics.jsonl"))[0];
        assert_trained(metrics);
        assert!(metrics["turns"] == 3.0 && number(&metrics["reward/agent/length"]) > 0.0, "{metrics}");
        assert_eq!(metrics["queued"], index == 4);
        assert!(project.json_lines(&format!("run{index}/samples.jsonl")).iter().all(|sample| spans(sample) == [2, 1]));
    }
}

#[test]
#[ignore = "needs Python"]
fn limits_and_bad_requests_are_refused_and_the_run_goes_on_in_python() {
    let project = project();
    let agent = function(
        &project,
        "        code = lambda response: (response[0], response[1]['error']['code'])
        assert code(client(base_url, 'wrong')(first)) == (401, 'invalid_api_key')
        STATE[api_key] = True
        if len(STATE) > 12:
            assert client(base_url, list(STATE)[0])(first)[0] == 401, 'a key of step 1'
        assert code(chat([])) == (400, 'invalid_request')
        if seed % 2:
            assert code(chat([user('x' * 600)])) == (400, 'context_length_exceeded')
        assert chat(first, max_tokens=1, temperature=-1)[1]['usage']['completion_tokens'] == 1
        if seed % 3 == 0:
            assert [chat([user(text)], max_tokens=1)[0] for text in 'abc'] == [200, 200, 400]
        return float(seed % 2 == 1 or seed % 3 == 0)",
    );
    project.train("run", &[agent]).succeeds();
    let samples = project.json_lines("run/samples.jsonl");
    for sample in &samples {
        assert_eq!(sample["reward"], f64::from(sample["truncated"] == true), "{sample}");
    }
    assert!(samples.iter().any(|sample| sample["truncated"] == false));
}

#[test]
#[ignore = "needs Python"]
fn a_command_may_play_one_episode_at_a_time_in_python() {
    let project = project();
    let program = "import json, sys\nfrom client import *\nfor job in map(json.loads, sys.stdin):
    said = reply(client(job['base_url'], job['api_key'])([user(job['row']['question'])]))
    print(json.dumps({'id': job['id'], 'reward': len(said['content']) % 2, 'seed': job['seed']}))";
    project.write("agent.py", program);
    project.train("run", &["agent.command=['python3', 'agent.py']", "agent.repeatable=false", "steps=1"]).succeeds();
    let metrics = &project.json_lines("run/metrics.jsonl")[0];
    assert_trained(metrics);
    assert!(number(&metrics["reward/agent/seed"]) > 1e6);
}

#[test]
#[ignore = "needs Python"]
fn a_thousand_episodes_are_open_at_once_in_python() {
    let project = project();
    let agent = function(
        &project,
        "        one = reply(chat([user('a')]))
        STATE.setdefault('all', threading.Barrier(1024)).wait()
        chat([user('a'), one, user('b')])
        return seed % 2",
    );
    let size = [
        "rollout.prompts=32",
        "rollout.answers=32",
        "rollout.max_tokens=1",
        "steps=1",
        "log.samples=0",
        "agent.timeout_s=200",
    ];
    project.train("run", &[&[agent], &size[..]].concat()).succeeds();
    let metrics = &project.json_lines("run/metrics.jsonl")[0];
    assert_eq!([&metrics["tokens_generated"], &metrics["episodes_failed"]], [2048, 0]);
}

#[test]
fn rows_without_a_prompt_can_be_held_out() {
    let project = project();
    project.write("train.jsonl", (0..9).map(|secret| format!("{}\n", json!({"secret": secret}))).collect::<String>());
    let outcome = project.grpo(&[
        "check",
        "--recipe",
        "recipe.toml",
        "--set",
        "agent.command=['cat']",
        "--set",
        "data.holdout=3",
    ]);
    assert!(
        outcome.succeeds().stdout.contains("data.train: 6 problems") && !outcome.stderr.contains("warning"),
        "{outcome:?}"
    );
}

#[test]
fn a_table_that_names_no_one_agent_is_refused() {
    let project = project();
    project.train("run", &[]).is_refused("[agent] needs one of");
    project.train("run", &["agent.function=a.py:f", "agent.command=['a']"]).is_refused("both `function` and `command`");
    project.train("run", &["agent.tools=['add']"]).is_refused("FILE.py:NAME");
    project.train("run", &["agent.command=['./absent']"]).is_refused("agent.command: cannot start");
    project.train("run", &["agent.command=['a']", "agent.max_turns=0"]).is_refused("`agent.max_turns` is 0");
}
