//! What to change about a run, judged by its last steps.

use serde::Serialize;

use super::history::{History, Line, column};
use super::numbers::{number, percent};
use super::tables::{total, total_time};
use crate::run::{Collapse, LARGE_GAP, MANY_TRUNCATED, Sampled, evaluation_cure, gap_cure, pool_cure};
use crate::trend::{Trend, mean};

const MANY_TOOL_ERRORS: f64 = 0.2;
const FEW_WITH_SIGNAL: f64 = 0.3;
/// Of decode steps, of episodes, or of a run's steps.
const NOTABLE_SHARE: f64 = 0.1;
/// Of the time.
const COSTLY_SHARE: f64 = 0.25;

#[derive(Serialize)]
pub struct Advice {
    pub finding: String,
    /// Keys and commands stand in backticks.
    pub cure: String,
}

pub fn for_run(run: &History) -> Vec<Advice> {
    let checks = [
        collapse,
        truncation,
        truncated_evaluation,
        little_signal,
        large_gap,
        falling_reward,
        rising_loss,
        leaving_the_teacher,
        tool_errors,
        failed_episodes,
        past_its_best,
        skipped_updates,
        eager_decode,
        small_pool,
        slow_reward,
        slow_agent,
        slow_evaluation,
        slow_checkpoints,
    ];
    checks.iter().filter_map(|check| check(run)).collect()
}

fn advise(finding: String, cure: impl Into<String>) -> Option<Advice> {
    Some(Advice { finding, cure: cure.into() })
}

fn lately(run: &History, key: &str) -> Option<f64> {
    mean(&column(run.late(), key))
}

/// The means at the start and at the end, if the metric moved that way.
fn moved(run: &History, key: &str, direction: Trend) -> Option<String> {
    let [early, late] = [run.early(), run.late()].map(|lines| column(lines, key));
    if Trend::between(&early, &late) != Some(direction) {
        return None;
    }
    Some(format!("from {} to {}", number(mean(&early)?), number(mean(&late)?)))
}

fn collapse(run: &History) -> Option<Advice> {
    let steps: Vec<_> = run.steps.iter().filter_map(|line| Sampled::of(line.step.into(), &line.fields)).collect();
    advise(Collapse::find(&steps, run.recipe.as_ref())?.to_string(), Collapse::CURE)
}

fn truncated_evaluation(run: &History) -> Option<Advice> {
    let share = run.evals.last()?.get("truncated").filter(|&share| share > MANY_TRUNCATED)?;
    advise(
        format!(
            "{} of the last evaluation's answers are truncated, so accuracy partly measures length.",
            percent(share)
        ),
        run.recipe.as_ref().map_or("Raise `eval.max_tokens`".into(), evaluation_cure) + ".",
    )
}

fn truncation(run: &History) -> Option<Advice> {
    let share = lately(run, "truncated").filter(|&share| share > MANY_TRUNCATED)?;
    let limit = run.recipe.as_ref().map_or(String::new(), |recipe| format!(" from {}", recipe.rollout.max_tokens));
    let is_masked = run.recipe.as_ref().is_some_and(|recipe| recipe.loss.mask_truncated);
    let masking = if is_masked { "" } else { " `loss.mask_truncated = true` keeps such answers out of the loss." };
    let may_think = run.recipe.as_ref().is_none_or(|recipe| recipe.data.chat && recipe.data.thinking != Some(false));
    let thinking = if may_think { ", or set `data.thinking = false` for a model that thinks" } else { "" };
    let episodes = if run.measures("turns") { ", `agent.max_turns` or `agent.max_context`" } else { "" };
    advise(
        format!("{} of answers are truncated.", percent(share)),
        format!("Raise `rollout.max_tokens`{limit}{episodes}{thinking}.{masking}"),
    )
}

fn little_signal(run: &History) -> Option<Advice> {
    // A teacher gives every answer a gradient.
    let share =
        lately(run, "groups_with_signal").filter(|&share| share < FEW_WITH_SIGNAL && !run.measures("teacher_kl"))?;
    let [right, wrong] = ["groups_all_right", "groups_all_wrong"].map(|key| lately(run, key).unwrap_or(0.0));
    let (cause, cure) = if right + wrong < 0.5 {
        ("a prompt's answers mostly score the same".into(), "Check the reward, or raise `rollout.temperature`.")
    } else if right > wrong {
        (format!("in {} every answer is right", percent(right)), "Use harder problems.")
    } else {
        let cure = "See in `samples.jsonl` whether the reward finds the answers. If it does, use easier problems or \
                    more `rollout.answers`.";
        (format!("in {} every answer is wrong", percent(wrong)), cure)
    };
    let can_refill = share > 0.0 && run.recipe.as_ref().is_none_or(|recipe| recipe.rollout.refill == 0);
    let refill = if can_refill { " `rollout.refill = 2` replaces groups without signal." } else { "" };
    advise(format!("Only {} of groups have signal: {cause}.", percent(share)), format!("{cure}{refill}"))
}

fn large_gap(run: &History) -> Option<Advice> {
    let gap = lately(run, "logprob_gap").filter(|&gap| gap > LARGE_GAP)?;
    advise(
        format!("The log-prob gap is {}: the engine samples from another model than the one trained.", number(gap)),
        format!("Set {}.", run.recipe.as_ref().map_or("`rollout.matched = true` for quantized weights", gap_cure)),
    )
}

fn falling_reward(run: &History) -> Option<Advice> {
    advise(
        format!("The reward fell {}.", moved(run, "reward", Trend::Falling)?),
        "Lower `optimizer.lr`, or hold the model near its start with `loss.kl`.",
    )
}

fn rising_loss(run: &History) -> Option<Advice> {
    if !run.is_warm_start() {
        return None;
    }
    advise(
        format!("The loss rose {}.", moved(run, "loss", Trend::Rising)?),
        "Lower `optimizer.lr`, or set `optimizer.warmup_steps`.",
    )
}

fn leaving_the_teacher(run: &History) -> Option<Advice> {
    advise(
        format!("The KL to the teacher rose {}.", moved(run, "teacher_kl", Trend::Rising)?),
        "If rewards should not pull the model away, raise `teacher.weight`. Without rewards, lower `optimizer.lr`.",
    )
}

fn tool_errors(run: &History) -> Option<Advice> {
    let share = lately(run, "tool_errors").filter(|&share| share > MANY_TOOL_ERRORS)?;
    advise(
        format!("{} of tool calls fail.", percent(share)),
        "The errors are among the `messages` of `samples.jsonl`. Mend the tool or its description, or teach the \
         format first with `[sft]`.",
    )
}

fn failed_episodes(run: &History) -> Option<Advice> {
    let rollout = &run.recipe.as_ref()?.rollout;
    // `rollout.refill` plays more than one batch. No metric counts them all, but their tokens are logged as both a sum
    // and a mean.
    let played = |line: &Line| match (line.get("tokens_generated"), line.get("response_tokens")) {
        (Some(sum), Some(mean)) if mean > 0.0 => (sum / mean).round(),
        _ => (rollout.prompts * rollout.answers) as f64,
    };
    let played_a_step = mean(&run.late().iter().map(played).collect::<Vec<_>>())?;
    let share = lately(run, "episodes_failed")? / played_a_step;
    if share <= NOTABLE_SHARE {
        return None;
    }
    advise(
        format!("{} of episodes fail, and teach nothing.", percent(share)),
        "Mend what the agent raises, or raise `agent.timeout_s`.",
    )
}

fn past_its_best(run: &History) -> Option<Advice> {
    let (best_line, best) = run.best_eval()?;
    let step = best_line.step;
    let last = run.evals.last()?;
    let accuracy = last.get("accuracy")?;
    // Older runs logged no standard error, and had one answer a problem.
    let binomial = || Some((best * (1.0 - best) / last.get("problems")?).max(0.0).sqrt());
    let error = |line: &Line| line.get("standard_error").or_else(binomial);
    let noise = 2.0 * error(best_line)?.hypot(error(last)?);
    if step == 0 || best - accuracy <= noise {
        return None;
    }
    advise(
        format!("Accuracy fell from {} at step {step} to {}.", percent(best), percent(accuracy)),
        "`grpo export --step best` takes the best checkpoint.",
    )
}

fn skipped_updates(run: &History) -> Option<Advice> {
    let skipped = total(run.late(), "updates_skipped");
    if skipped <= 1.0 {
        return None;
    }
    advise(
        format!("{skipped} updates of the last {} steps had no finite gradient, and were skipped.", run.window()),
        "Lower `optimizer.lr`.",
    )
}

fn eager_decode(run: &History) -> Option<Advice> {
    let (eager, replayed) = (total(run.late(), "eager_steps"), total(run.late(), "graph_replays"));
    // The CPU has no graphs.
    if run.on_gpu == Some(false) || eager == 0.0 {
        return None;
    }
    let share = eager / (eager + replayed);
    if share <= NOTABLE_SHARE {
        return None;
    }
    let cure = match run.recipe.as_ref().map(|recipe| &recipe.rollout) {
        Some(rollout) if !rollout.graphs => "Set `rollout.graphs = true`.".into(),
        Some(rollout) => format!("Raise `rollout.max_graph_batch` to {}.", rollout.prompts * rollout.answers),
        None => "Raise `rollout.max_graph_batch` to the number of answers in a step.".into(),
    };
    advise(format!("{} of decode steps ran eagerly, which is slower than from a graph.", percent(share)), cure)
}

fn small_pool(run: &History) -> Option<Advice> {
    let share = lately(run, "queued").filter(|&share| share > NOTABLE_SHARE)?;
    let cure = run.recipe.as_ref().map_or("Lower `rollout.max_tokens`".into(), pool_cure);
    advise(format!("The KV pool is small: in {} of steps, answers waited for room.", percent(share)), cure + ".")
}

/// A run of under a minute has no time worth saving.
fn costly_share(run: &History, key: &str) -> Option<String> {
    let (part, whole) = (total(&run.steps, key), total_time(run));
    (whole > 60.0 && part > COSTLY_SHARE * whole).then(|| percent(part / whole))
}

fn slow_reward(run: &History) -> Option<Advice> {
    advise(
        format!("Rewards take {} of the time.", costly_share(run, "reward_time_s")?),
        "Raise `reward.workers`, so that a `python` or `command` reward scores answers in parallel.",
    )
}

fn slow_agent(run: &History) -> Option<Advice> {
    advise(
        format!("The model waits for the agent for {} of the time.", costly_share(run, "agent_wait_s")?),
        "Raise `agent.workers`, or set `agent.repeatable = false` so that no episode waits for another.",
    )
}

fn slow_evaluation(run: &History) -> Option<Advice> {
    advise(
        format!("Evaluation takes {} of the time.", costly_share(run, "eval_time_s")?),
        "Raise `eval.every`, or lower `eval.problems` or `eval.answers`.",
    )
}

fn slow_checkpoints(run: &History) -> Option<Advice> {
    advise(
        format!("Checkpoints take {} of the time.", costly_share(run, "checkpoint_time_s")?),
        "Raise `checkpoint.every`, or put the run on a faster disk.",
    )
}
