//! The model, data and rewards that a recipe names, loaded and tried before any work on the device.

use anyhow::Result;

use crate::agent::{Agent, AgentSettings};
use crate::backend::{KvFormat, Setup};
use crate::console;
use crate::data::{self, Dataset, Loader, Needs, Problem, RowRules, Split, Supervision};
use crate::error::bad_input;
use crate::gguf;
use crate::model::{Model, WeightSource};
use crate::open::{Opened, Request};
use crate::quant::Quantization;
use crate::recipe::Recipe;
use crate::reward::{self, Attempt, Attempts, Rewards, Score};
use crate::run::lost_adapter_warning;
use crate::teacher::Teacher;
use crate::train::{ProblemSet, accuracy_reward};

pub const MADE_UP_ANSWER: &str = "The answer is 1.";
/// Qwen2.5's are in the hundreds. docs/memory.md has what they cost.
const LARGEST_INT8_KEY_BIAS: f32 = 30.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Splits {
    /// `data.train`, and `data.eval` if it is set.
    Both,
    EvalOnly,
}

pub struct Inputs<'r> {
    recipe: &'r Recipe,
    pub model: Model,
    /// The hub's commit, for a model from there.
    pub revision: Option<String>,
    pub teacher: Option<Teacher>,
    pub train: Option<Dataset>,
    pub eval: Option<Dataset>,
    pub row_rules: RowRules,
    pub rewards: Rewards,
    pub agent: Option<Agent>,
}

impl<'r> Inputs<'r> {
    pub fn load(recipe: &'r Recipe, splits: Splits) -> Result<Self> {
        Self::load_with(recipe, splits, None)
    }

    /// A `model` that is given stands in for the recipe's.
    pub fn load_with(recipe: &'r Recipe, splits: Splits, model: Option<Model>) -> Result<Self> {
        Self::load_by(Request::default(), recipe, splits, model, RowRules::Current)
    }

    pub fn load_to_train(recipe: &'r Recipe, row_rules: RowRules) -> Result<Self> {
        Self::load_by(Request::default(), recipe, Splits::Both, None, row_rules)
    }

    /// For a plan alone.
    pub fn load_without_weights(recipe: &'r Recipe) -> Result<Self> {
        let request = Request { without_weights: true, ..Request::default() };
        Self::load_by(request, recipe, Splits::Both, None, RowRules::Current)
    }

    fn load_by(
        request: Request<'_>,
        recipe: &'r Recipe,
        splits: Splits,
        model: Option<Model>,
        row_rules: RowRules,
    ) -> Result<Self> {
        if model.is_none() && recipe.model.name.is_empty() {
            return Err(bad_input!("the recipe has no `model.name`: give it a hub id or a folder"));
        } else if (splits == Splits::Both || recipe.data.holdout().is_some()) && !recipe.data.has_train() {
            return Err(bad_input!("the recipe has no `data.train`: give it a file of problems to train on"));
        } else if splits == Splits::EvalOnly && !recipe.data.has_eval() {
            return Err(bad_input!("the recipe has no `data.eval`: give it a file of problems to evaluate on"));
        }
        let mut rewards = Rewards::start(recipe)?;
        let Opened { model, revision } = match model {
            Some(model) => Opened { model, revision: None },
            None => Request { tokenizer: recipe.model.tokenizer.as_deref(), ..request }.open(&recipe.model.name)?,
        };

        let teacher = match &recipe.teacher {
            Some(settings) if splits == Splits::Both => Some(Teacher::open(settings, &model, request)?),
            _ => None,
        };

        let agent = recipe.agent.as_ref().map(|settings| Agent::start(settings, recipe, &model)).transpose()?;
        if agent.as_ref().is_some_and(|agent| agent.abilities.has_reward) {
            rewards.start_with_agents_score()?;
        }
        accuracy_reward(recipe, rewards.names())?;

        let (train, eval) = load_data(recipe, &model, splits, row_rules)?;
        data_warnings(recipe, &train, &eval).iter().for_each(console::warn);
        rewards.find_columns(train.iter().chain(&eval).flat_map(|dataset| &dataset.problems))?;
        let mut inputs = Self { recipe, model, revision, teacher, train, eval, row_rules, rewards, agent };
        inputs.try_rewards(MADE_UP_ANSWER)?;
        Ok(inputs)
    }

    /// A warm start scores only its evaluations.
    pub fn first_scored_problem(&self) -> Option<&Problem> {
        match &self.train {
            Some(train) if self.recipe.sft.is_none() => train.problems.first(),
            _ => self.eval.as_ref()?.problems.first(),
        }
    }

    /// Each reward's score of this answer to the `first_scored_problem`.
    pub fn try_rewards(&mut self, completion: &str) -> Result<Vec<Score>> {
        let Some(problem) = self.first_scored_problem().cloned() else { return Ok(Vec::new()) };
        if self.train.is_none() || self.recipe.sft.is_some() {
            self.rewards.begin_evaluation(0);
        }
        let ids = self.model.tokenizer.encode(completion, false)?;
        let answer = Attempt { completion: completion.into(), ids, ..Attempt::default() };
        // A function may count on whole groups.
        let has_function = self.recipe.reward.iter().any(|reward| reward.function.is_some());
        let answers = vec![answer; if has_function { self.recipe.rollout.answers } else { 1 }];
        let mut group = self.rewards.score(vec![Attempts { problem, answers }])?.swap_remove(0);
        Ok(group.swap_remove(0))
    }

    pub fn train_problems(&self) -> &[Problem] {
        problems(&self.train, None)
    }

    fn longest_prompt(&self) -> usize {
        let all = self.train.iter().chain(&self.eval).flat_map(|dataset| &dataset.problems);
        all.map(|problem| problem.prompt_ids.len()).max().unwrap_or(1)
    }

    pub fn setup(&self) -> Setup {
        self.setup_for(self.recipe)
    }

    /// For a recipe that names the same models and data.
    pub fn setup_for(&self, recipe: &Recipe) -> Setup {
        let mut setup = recipe.setup(&self.model.config, self.longest_prompt());
        if recipe.lora.is_some()
            && let Some(formats) = self.model.stored_formats()
        {
            setup = setup.with_frozen_weights(formats);
        }
        let teacher = self.teacher.as_ref().zip(recipe.teacher.as_ref());
        setup.teacher = teacher.map(|(teacher, settings)| teacher.setup(settings, &self.model));
        if let Some(sft) = &recipe.sft {
            setup.workload = setup
                .workload
                .of_transcripts(sft.batch, self.train_problems().iter().flat_map(|problem| &problem.demonstration));
        }
        setup
    }

    pub fn teacher_model(&self) -> Option<&Model> {
        self.teacher.as_ref().map(|teacher| teacher.model(&self.model))
    }

    /// The recipe's own warnings, and those that depend on the model.
    pub fn warnings(&self) -> Vec<String> {
        let (rollout, config) = (&self.recipe.rollout, &self.model.config);
        let mut warnings = self.recipe.warnings();
        warnings.extend(self.length_warning());
        warnings.extend(lost_adapter_warning(self.recipe));
        if self.model.stored_formats().is_some() && self.recipe.lora.is_some() {
            if self.recipe.engine_format() != Quantization::NATIVE {
                warnings.push(
                    "`lora.base` and `rollout.weights` have no effect: the GGUF's own blocks are the base".into(),
                );
            }
        } else if self.recipe.matched() {
            warnings.extend(gguf::rounding_note(config, rollout.weights));
        }
        let key_bias = self.model.largest_key_bias();
        if rollout.kv == KvFormat::Int8 && key_bias > LARGEST_INT8_KEY_BIAS {
            warnings.push(format!(
                "this model's key biases reach {key_bias:.0}, which leaves the rest of a key few of int8's levels. \
                 If `logprob_gap` is large, set `rollout.kv` to native"
            ));
        }
        warnings
    }

    /// If a sequence may grow longer than the model was made for.
    fn length_warning(&self) -> Option<String> {
        let limit = self.model.config.max_positions?;
        let (longest, what) = match &self.recipe.agent {
            Some(agent) => (agent.max_context, "`agent.max_context` is".to_owned()),
            None => {
                let (in_rollout, in_eval) = (self.recipe.rollout.max_tokens, self.recipe.eval_max_tokens());
                let table = if in_eval > in_rollout { "eval" } else { "rollout" };
                let what = format!("the longest prompt and `{table}.max_tokens` come to");
                (self.longest_prompt() + in_rollout.max(in_eval), what)
            }
        };
        (longest > limit).then(|| format!("{what} {longest} tokens; the model was made for {limit}"))
    }

    pub fn problem_set(&mut self, split: Split) -> ProblemSet<'_> {
        let Self { recipe, model, rewards, agent, train, eval, .. } = self;
        let (problems, sampling, max_tokens) = match split {
            Split::Train => (problems(train, None), recipe.rollout.sampling(), recipe.rollout.max_tokens),
            Split::Eval => (problems(eval, recipe.eval.problems), recipe.eval.sampling(), recipe.eval_max_tokens()),
        };
        ProblemSet { recipe, model, problems, rewards, agent: agent.as_mut(), sampling, max_tokens }
    }
}

fn needs(recipe: &Recipe) -> Needs {
    let of_rewards = reward::needs(&recipe.reward);
    let of_agent =
        |agent: &AgentSettings| Needs { row: true, own_prompt: agent.tools.is_none(), own_tools: true, ..of_rewards };
    recipe.agent.as_ref().map_or(of_rewards, of_agent)
}

/// The training set and the evaluation set.
fn load_data(
    recipe: &Recipe,
    model: &Model,
    splits: Splits,
    row_rules: RowRules,
) -> Result<(Option<Dataset>, Option<Dataset>)> {
    let longest = recipe.data.max_prompt_tokens.saturating_add(recipe.rollout.max_tokens);
    let supervision = recipe.sft.as_ref().map(|sft| Supervision::new(model, sft.completion_field.as_deref(), longest));
    let supervision = supervision.transpose()?;
    let loader = Loader {
        settings: &recipe.data,
        tokenizer: &model.tokenizer,
        needs: needs(recipe),
        supervision: supervision.as_ref(),
        row_rules,
    };
    loader.load(splits == Splits::Both)
}

/// Each once, since both sets often earn the same.
fn data_warnings(recipe: &Recipe, train: &Option<Dataset>, eval: &Option<Dataset>) -> Vec<String> {
    let mut warnings = Vec::new();
    for warning in train.iter().chain(eval).flat_map(|dataset| &dataset.warnings) {
        if !warnings.contains(warning) {
            warnings.push(warning.clone());
        }
    }
    if !needs(recipe).own_prompt {
        warnings.extend(data::overlap_warning(problems(train, None), problems(eval, recipe.eval.problems)));
    }
    warnings
}

fn problems(dataset: &Option<Dataset>, limit: Option<usize>) -> &[Problem] {
    let all = dataset.as_ref().map_or(&[][..], |dataset| &dataset.problems);
    &all[..all.len().min(limit.unwrap_or(usize::MAX))]
}
