//! `grpo serve`.

use std::path::Path;
use std::sync::mpsc;

use anyhow::Result;
use clap::Args;

use super::Overrides;
use super::weights::RunWeights;
use crate::agent::AgentSettings;
use crate::backend;
use crate::console;
use crate::conversation::Dialect;
use crate::endpoint::{self, Access, Defaults, Endpoint, Rules};
use crate::open::Request;
use crate::recipe::Source;
use crate::run::{RunFolder, load_engine};

const EXAMPLES: &str = "\
Examples:
  grpo serve runs/sums
  grpo serve HuggingFaceTB/SmolLM2-360M-Instruct --port 8080 --set rollout.weights=q8_k";

/// Answer OpenAI chat requests on 127.0.0.1, to try a model
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Serve {
    /// A model folder, a GGUF, a hub id, or a run (its newest checkpoint, with its recipe)
    #[arg(value_name = "MODEL|RUN")]
    model: String,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    weights: RunWeights,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let folder = RunFolder::at(Path::new(&self.model));
        let source = if folder.holds_run() { Source::File(folder.recipe()) } else { Source::Defaults };
        console::note(format!("Using {source}"));
        let mut recipe = source.load_to_serve(&self.overrides.set)?;
        let trained = self.weights.open(&folder.path, &recipe, &self.overrides)?;
        if let Some(trained) = &trained {
            console::note(format!("Serving step {}", trained.step));
        }

        // A port that is taken shows before the wait for the model. Early requests wait with it.
        let (sender, calls) = mpsc::channel();
        let endpoint = Endpoint::start(self.port, &self.model, Access::Local, move |call| drop(sender.send(call)))?;
        let request = Request { tokenizer: recipe.model.tokenizer.as_deref(), ..Request::default() };
        let (device, model) = backend::open_beside(recipe.device, None, || match &trained {
            Some(trained) => trained.open_model(),
            None => request.open(&self.model).map(|opened| opened.model),
        });
        let (model, device) = (model?, device?);
        let usual_context = AgentSettings::default().max_context.min(model.config.max_positions.unwrap_or(usize::MAX));
        let max_context =
            recipe.agent.get_or_insert(AgentSettings { max_context: usual_context, ..Default::default() }).max_context;
        let rules = Rules {
            dialect: Dialect::new(&model, recipe.data.thinking)?,
            max_context,
            max_tokens: max_context,
            stop_strings: &recipe.rollout.stop,
        };

        let mut backend =
            load_engine(&*device, &recipe, &model, trained.as_ref(), |recipe| recipe.setup(&model.config, 1))?;
        console::note("Ready, with any API key, at this base_url:");
        console::result(&endpoint.base_url)?;
        let defaults = Defaults {
            system: recipe.data.system.as_deref(),
            temperature: recipe.rollout.temperature as f32,
            max_tokens: recipe.rollout.max_tokens,
        };
        endpoint::serve(&mut *backend.engine(), &calls, &rules, defaults)
    }
}
