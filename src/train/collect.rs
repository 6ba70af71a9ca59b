//! Collect: draws the step's prompts, samples their answers and scores them.

use anyhow::{Context, Result};

use super::batch::Batch;
use super::monitor::{Monitor, Stage};
use super::state::State;
use super::task::{Draw, RewardFailed, Task};
use crate::agent::ensure_one_succeeded;
use crate::backend::Engine;
use crate::random::{self, Stream};
use crate::recipe::Recipe;

/// Each round after the first is DAPO's dynamic sampling: new prompts take the places of groups without signal.
pub fn collect(
    engine: &mut dyn Engine,
    task: &mut dyn Task,
    recipe: &Recipe,
    state: &mut State,
    monitor: &Monitor<'_>,
) -> Result<Batch> {
    let mut batch = Batch::default();
    for _ in 0..=recipe.rollout.refill {
        let missing = recipe.rollout.prompts - batch.groups.iter().filter(|group| group.has_signal()).count();
        if missing == 0 {
            break;
        }
        let draws = draw_prompts(task, recipe, missing, state);
        let rollout = monitor.run(Stage::Rollout, || task.roll_out(engine, &draws, &mut |at| monitor.decoded(at)))?;
        batch.decoding += rollout.decoding;
        batch.add(monitor.run(Stage::Reward, || task.score(&draws, rollout.groups))?);
    }
    ensure_one_succeeded(batch.episodes()).context(RewardFailed)?;
    Ok(batch)
}

/// The next prompts of the run. Each answer's randomness follows from the seed and its prompt's place in the run.
fn draw_prompts(task: &dyn Task, recipe: &Recipe, count: usize, state: &mut State) -> Vec<Draw> {
    let positions = state.prompts_drawn..state.prompts_drawn + count as u64;
    state.prompts_drawn = positions.end;
    let draw = |position| {
        let group_seed = random::draw(Stream::Answers.seed(recipe.seed), position);
        Draw::new(task.problem_at(position), group_seed, recipe.rollout.answers)
    };
    positions.map(draw).collect()
}
