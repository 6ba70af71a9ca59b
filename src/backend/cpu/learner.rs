//! Forward and backward passes. Autograd runs one layer at a time, so only that layer's gradients are ever held twice.

use anyhow::{Context as _, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use rayon::prelude::*;

use super::context::Context;
use super::graph::{backward_from, gradient_of, with_values};
use super::network::Network;
use super::parameters::Parameter;
use super::softmax::Distribution;
use super::state::{Gradient, State};
use crate::backend::{AdamStep, Backward, Learner, MemoryPlan, NO_REFERENCE, Packed, Scorer, Scores};

/// The head takes as many rows at a time as give this many logits.
pub const HEAD_CHUNK_LOGITS: usize = 1 << 25;

pub struct CpuLearner<'a> {
    pub policy: &'a Network,
    pub reference: Option<&'a Network>,
    pub plan: MemoryPlan,
    pub gradient: Gradient,
    pub state: &'a mut State,
}

/// A layer's part of the graph, or that of a chunk of the head.
struct Stage {
    input: Var,
    /// `None` if the plan has it computed again.
    output: Option<Tensor>,
}

/// One micro-batch on its way through one network.
struct Pass<'a> {
    network: &'a Network,
    batch: &'a Packed,
    temperature: f32,
    context: Context,
    scored_rows: Vec<u32>,
    /// Scored rows that the head takes together.
    chunk_rows: usize,
    /// The layers' stages, then the head's.
    tape: Vec<Stage>,
}

#[derive(Clone, Copy)]
enum Keep {
    Nothing,
    Inputs,
    Graphs,
}

pub fn score(network: &Network, plan: MemoryPlan, batch: &Packed, temperature: f32) -> Result<Scores> {
    Pass::new(network, plan, batch, temperature)?.forward(Keep::Nothing)
}

impl Learner for CpuLearner<'_> {
    fn score(&mut self, scorer: Scorer, batch: &Packed, temperature: f32) -> Result<Scores> {
        let network = match scorer {
            Scorer::Policy => self.policy,
            Scorer::Reference => self.reference.context(NO_REFERENCE)?,
        };
        score(network, self.plan, batch, temperature)
    }

    fn forward<'a>(&'a mut self, batch: &'a Packed, temperature: f32) -> Result<(Scores, Backward<'a>)> {
        let mut pass = Pass::new(self.policy, self.plan, batch, temperature)?;
        let scores = pass.forward(if self.plan.recompute { Keep::Inputs } else { Keep::Graphs })?;
        Ok((scores, Box::new(|d_logprobs| pass.backward(d_logprobs, self.state, &mut self.gradient))))
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        Ok(self.gradient.norm())
    }

    fn apply_gradient(self: Box<Self>, step: AdamStep) -> Result<()> {
        self.state.apply(&self.gradient, step);
        Ok(())
    }
}

impl<'a> Pass<'a> {
    fn new(network: &'a Network, plan: MemoryPlan, batch: &'a Packed, temperature: f32) -> Result<Self> {
        let (rows, planned) = (batch.rows(), plan.micro_batch_tokens);
        ensure!(rows <= planned, "a micro-batch has {rows} rows, and the plan allows {planned}");
        Ok(Self {
            network,
            batch,
            temperature,
            context: Context::new(batch),
            scored_rows: batch.scored.iter().cloned().flatten().map(|row| row as u32).collect(),
            chunk_rows: HEAD_CHUNK_LOGITS / network.embedding.variable.dim(0)?,
            tape: Vec::new(),
        })
    }

    fn forward(&mut self, keep: Keep) -> Result<Scores> {
        let mut record = |input, output| match keep {
            Keep::Nothing => {}
            Keep::Inputs => self.tape.push(Stage { input, output: None }),
            Keep::Graphs => self.tape.push(Stage { input, output: Some(output) }),
        };
        let mut stream = self.network.embed(&self.batch.tokens)?;
        for layer in &self.network.layers {
            let input = Var::from_tensor(&stream)?;
            let output = layer.forward(&input, &self.context)?;
            stream = output.detach();
            record(input, output);
        }
        let mut scores = Scores::default();
        for (rows, targets) in self.scored_rows.chunks(self.chunk_rows).zip(self.batch.targets.chunks(self.chunk_rows))
        {
            let input = Var::from_tensor(&stream.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?)?;
            let logits = self.network.head.logits(&input)?;
            let score = |(logits, &target): (&[f32], &u32)| {
                let distribution = Distribution::new(logits, self.temperature);
                (distribution.logprob(target), distribution.entropy())
            };
            let vocab = logits.dim(1)?;
            let (logprobs, entropies): (Vec<_>, Vec<_>) =
                with_values(&logits, |logits| logits.par_chunks(vocab).zip(targets).map(score).unzip())?;
            scores.logprobs.extend(logprobs);
            scores.entropies.extend(entropies);
            record(input, logits);
        }
        Ok(scores)
    }

    fn backward(mut self, d_logprobs: &[f32], state: &State, gradient: &mut Gradient) -> Result<()> {
        ensure!(d_logprobs.len() == self.batch.targets.len(), "a backward pass needs one gradient for each log-prob");
        let network = self.network;
        // Adds a stage's gradients by its parameters to the total, and returns the one by its input.
        let mut differentiate = |parameters: Vec<&Parameter>, input: &Var, output: &Tensor, d_output: &Tensor| {
            let gradients = backward_from(output, d_output)?;
            for parameter in parameters {
                gradient.add(state, parameter, &gradient_of(&gradients, &parameter.variable)?)?;
            }
            anyhow::Ok(gradient_of(&gradients, input)?)
        };

        let hidden = network.embedding.variable.dim(1)?;
        let mut d_stream = Tensor::zeros((self.batch.rows(), hidden), DType::F32, &Device::Cpu)?;
        let head_stages = self.tape.split_off(network.layers.len());
        for (Stage { input, output }, start) in head_stages.into_iter().zip((0..).step_by(self.chunk_rows)) {
            let chunk = start..start + input.dim(0)?;
            let logits = match output {
                Some(kept) => kept,
                None => network.head.logits(&input)?,
            };
            let d_logits = self.d_logits(&logits, &self.batch.targets[chunk.clone()], &d_logprobs[chunk.clone()])?;
            let d_rows = differentiate(network.head.parameters(), &input, &logits, &d_logits)?;
            d_stream = d_stream.index_add(&Tensor::new(&self.scored_rows[chunk], &Device::Cpu)?, &d_rows, 0)?;
        }
        for (layer, Stage { input, output }) in network.layers.iter().zip(self.tape).rev() {
            let output = match output {
                Some(kept) => kept,
                None => layer.forward(&input, &self.context)?,
            };
            d_stream = differentiate(layer.parameters(), &input, &output, &d_stream)?;
        }
        gradient.add_rows(state, &network.embedding, &self.batch.tokens, &(d_stream * network.embedding_multiplier)?)
    }

    fn d_logits(&self, logits: &Tensor, targets: &[u32], d_logprobs: &[f32]) -> Result<Tensor> {
        let (vocab, temperature) = (logits.dim(1)?, self.temperature);
        let mut d_logits = vec![0.0; logits.elem_count()];
        with_values(logits, |logits| {
            (logits.par_chunks(vocab), d_logits.par_chunks_mut(vocab), targets, d_logprobs).into_par_iter().for_each(
                |(logits, d_logits, &target, &d_logprob)| {
                    Distribution::new(logits, temperature).backward(target, d_logprob, d_logits);
                },
            );
        })?;
        Ok(Tensor::from_vec(d_logits, logits.shape(), &Device::Cpu)?)
    }
}
