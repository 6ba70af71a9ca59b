//! Plans a recipe's memory. Where it does not fit, finds changes that do, by planning each.

use std::iter::successors;

use anyhow::Result;

use crate::backend::{Device, DoesNotFit, MemoryPlan, Planned, Setup};
use crate::console;
use crate::error::bad_input;
use crate::recipe::Recipe;

/// Shorter answers than this are no use to most tasks.
const FEWEST_ADVISED_TOKENS: usize = 128;
const LOWEST_ADVISED_RANK: usize = 8;
const MOST_ALTERNATIVES: usize = 3;

/// Plans, and tells the user the device and the plan. `setup_of` gives the work for `recipe`, or for a changed one.
pub fn plan_aloud(device: &dyn Device, recipe: &Recipe, setup_of: impl Fn(&Recipe) -> Setup) -> Result<MemoryPlan> {
    console::note(format!("Device: {}", device.name()));
    let planned = plan(|setup| device.plan(setup), recipe, setup_of)?;
    console::note(format!("Memory plan: {planned}"));
    Ok(planned.plan)
}

pub fn plan(
    planner: impl Fn(&Setup) -> Result<Planned>,
    recipe: &Recipe,
    setup_of: impl Fn(&Recipe) -> Setup,
) -> Result<Planned> {
    let setup = setup_of(recipe);
    let refusal = match planner(&setup) {
        Ok(planned) => return Ok(planned),
        Err(error) => error.downcast::<DoesNotFit>()?,
    };
    let fits = |changes: &[String]| recipe.with(changes).is_ok_and(|changed| planner(&setup_of(&changed)).is_ok());
    let mut cures = search(&knobs(recipe, &setup), fits);
    if let Some(bytes) = refusal.sufficient_limit {
        let gib = (bytes as f64 / f64::from(1 << 30) * 10.0).ceil() / 10.0;
        let higher_limit = vec![format!("memory.gib={gib}")];
        if fits(&higher_limit) {
            cures.push(higher_limit);
        }
    }
    if cures.is_empty() {
        return Err(bad_input!(
            "{refusal}. No smaller setting was found to fit: choose a smaller model, or lower `data.max_prompt_tokens`"
        ));
    }
    let adds_adapter = recipe.lora.is_none() && cures.iter().flatten().any(|change| change.starts_with("lora."));
    let note = if adds_adapter {
        ". A `lora` key trains an adapter, which needs about ten times the `optimizer.lr`"
    } else {
        ""
    };
    let cures: Vec<String> = cures.iter().map(|changes| format!("`--set {}`", changes.join(" --set "))).collect();
    Err(bad_input!("{refusal}. It fits with {}{note}", cures.join(", or with ")))
}

/// One key's `--set`s that may save memory, from the mildest on. Empty where the key has nothing to give.
type Knob = Vec<String>;

fn knob<T: ToString>(applies: bool, key: &str, values: impl IntoIterator<Item = T>) -> Knob {
    if !applies {
        return Knob::new();
    }
    values.into_iter().map(|value| format!("{key}={}", value.to_string())).collect()
}

/// From those that change no result to those that change the task. One that saves nothing is never advised.
fn knobs(recipe: &Recipe, setup: &Setup) -> Vec<Knob> {
    let halves = |from: usize| successors(Some(from / 2), |&half| (half > 0).then_some(half / 2));
    let longest = setup.workload.longest_prompt + setup.workload.max_tokens;
    let token_counts = |asked: Option<usize>| halves(asked.unwrap_or(0)).take_while(|&tokens| tokens >= longest + 32);
    let memory = recipe.memory;
    let trains = setup.training.is_some();
    // A resumed run may change only its `[memory]` and `[eval]`.
    let is_new = setup.earlier_plan.is_none();
    let answer_lengths = |from| halves(from).take_while(|&tokens| tokens >= FEWEST_ADVISED_TOKENS);
    let max_context = recipe.agent.as_ref().map(|agent| agent.max_context);
    let lower_ranks = halves(recipe.lora().map_or(0, |lora| lora.rank)).take_while(|&rank| rank >= LOWEST_ADVISED_RANK);
    let mut knobs = vec![
        knob(true, "memory.optimizer", ["auto"]),
        knob(true, "memory.micro_batch_tokens", token_counts(memory.micro_batch_tokens)),
        knob(true, "memory.kv_tokens", token_counts(memory.kv_tokens)),
        knob(is_new && trains, "rollout.weights", ["native"]),
        knob(is_new && !trains, "rollout.weights", ["q8_k", "q6_k", "q4_k"]),
        knob(is_new, "rollout.kv", ["int8"]),
        knob(is_new && setup.teacher.is_some(), "teacher.weights", ["q8_k", "q6_k", "q4_k"]),
        knob(is_new && trains, "loss.kl", [0]),
        knob(is_new && trains && recipe.lora.is_none(), "lora.rank", [16]),
        knob(is_new && trains, "lora.base", ["q8_k", "q6_k", "q5_k", "q4_k", "q3_k"]),
        knob(is_new && trains, "lora.rank", lower_ranks),
        knob(true, "eval.max_tokens", answer_lengths(recipe.eval.max_tokens.unwrap_or(0))),
        knob(is_new, "rollout.max_tokens", answer_lengths(recipe.rollout.max_tokens)),
        knob(is_new, "agent.max_context", answer_lengths(max_context.unwrap_or(0))),
    ];
    knobs.iter_mut().for_each(|knob| knob.retain(|change| recipe.with(std::slice::from_ref(change)).is_ok()));
    knobs
}

/// Lists of changes that fit: single ones if there are any, and otherwise one list with no change to spare.
fn search(knobs: &[Knob], fits: impl Fn(&[String]) -> bool) -> Vec<Vec<String>> {
    let alone = |knob: &Knob| knob.iter().map(|change| vec![change.clone()]).find(|changes| fits(changes));
    let singles: Vec<_> = knobs.iter().filter_map(alone).take(MOST_ALTERNATIVES).collect();
    if !singles.is_empty() {
        return singles;
    }
    let listed = |chosen: &[Option<&String>]| chosen.iter().flatten().map(|&change| change.clone()).collect::<Vec<_>>();
    // Knobs are turned all the way until it fits, and then back as far as they go, the most drastic first.
    let mut chosen = vec![None; knobs.len()];
    let mut turned = 0;
    loop {
        let Some(knob) = knobs.get(turned) else { return Vec::new() };
        chosen[turned] = knob.last();
        turned += 1;
        if fits(&listed(&chosen)) {
            break;
        }
    }
    for index in (0..turned).rev() {
        for setting in [None].into_iter().chain(knobs[index].iter().map(Some)) {
            chosen[index] = setting;
            if fits(&listed(&chosen)) {
                break;
            }
        }
    }
    vec![listed(&chosen)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda;
    use crate::error::BadInput;
    use crate::model::Config;

    /// The advised lists of changes, each of which is seen to fit.
    fn advice(gib: f64, settings: &[&str]) -> Vec<String> {
        let mut config = Config::read("bench/qwen3-8b.json".as_ref()).unwrap();
        config.layers.truncate(2);
        let plan_with = |recipe: &Recipe, changes: &[&str]| {
            let recipe = recipe.with(&changes.iter().map(|&change| change.into()).collect::<Vec<_>>()).unwrap();
            (plan(|setup| cuda::plan_for_size(setup, gib), &recipe, |recipe| recipe.setup(&config, 200)), recipe)
        };
        let (refused, recipe) = plan_with(&Recipe::default(), settings);
        let message = refused.unwrap_err().downcast::<BadInput>().unwrap().0;
        assert!(message.starts_with("this recipe needs at least"), "{message}");
        let cures = message.split('`').filter_map(|quoted| quoted.strip_prefix("--set "));
        let cures: Vec<String> = cures.map(|cure| cure.replace(" --set", "")).collect();
        for cure in &cures {
            plan_with(&recipe, &cure.split(' ').collect::<Vec<_>>()).0.unwrap();
        }
        cures
    }

    #[test]
    fn a_refusal_names_changes_that_fit() {
        assert_eq!(
            advice(16.0, &["memory.optimizer=gpu"]),
            ["memory.optimizer=auto", "lora.rank=16", "lora.base=q8_k"]
        );
        assert!(advice(80.0, &["memory.gib=3"]).last().unwrap().starts_with("memory.gib="));
        assert_eq!(advice(16.0, &["memory.kv_tokens=4000000"])[0], "memory.kv_tokens=1000000");
        assert_eq!(advice(1.0, &[]), [""; 0]);
    }

    #[test]
    fn a_long_evaluation_takes_kv_pages_and_no_rows_of_a_micro_batch() {
        let config = Config::read("bench/qwen3-0.6b.json".as_ref()).unwrap();
        let recipe = Recipe::default().with(&["eval.max_tokens=32768".into()]).unwrap();
        let plan = cuda::plan_for_size(&recipe.setup(&config, 200), 24.0).unwrap().plan;
        assert!(plan.kv_tokens >= 200 + 32768 && plan.micro_batch_tokens < 32768, "{plan:?}");
        assert!(advice(10.0, &["eval.max_tokens=1048576", "lora.rank=8"]).iter().any(|cure| cure.starts_with("eval.")));
    }

    #[test]
    fn several_changes_are_advised_where_no_single_one_fits() {
        let cures = advice(16.0, &["memory.micro_batch_tokens=65536", "memory.kv_tokens=4000000"]);
        let keys: Vec<_> = cures[0].split([' ', '=']).step_by(2).collect();
        assert_eq!((cures.len(), keys), (1, vec!["memory.micro_batch_tokens", "memory.kv_tokens"]));
    }

    #[test]
    fn an_adapter_is_not_advised_to_a_recipe_that_has_one() {
        let cures = advice(4.0, &["lora.rank=8"]);
        assert!(!cures.is_empty() && cures.iter().all(|cure| !cure.contains("lora.rank")), "{cures:?}");
    }

    #[test]
    fn an_adapter_is_halved_only_as_far_as_needed() {
        let cures = advice(4.5, &["lora.rank=1024", "lora.base=q3_k"]);
        assert!(cures.contains(&"lora.rank=512".to_owned()), "{cures:?}");
    }
}
