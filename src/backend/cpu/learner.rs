//! Forward and backward passes. Autograd runs one layer at a time, so only that layer's gradients are ever held twice.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use rayon::prelude::*;

use super::graph::{Piece, backward_from, gradient_of, with_values};
use super::network::{Rotary, sequence};
use super::parameters::Parameter;
use super::softmax::Distribution;
use super::state::State;
use super::{CpuBackend, networks};
use crate::backend::{AdamStep, Learner, PackedGroup, Pass, Scores, StatePart};
use crate::model::Config;

/// The head takes as many rows at a time as give this many logits.
pub const HEAD_CHUNK_LOGITS: usize = 1 << 25;
const ENGINE_ALONE: &str = "the back end was built for evaluation alone";

/// A micro-batch as rows: each group's prefix once, then for each answer the tokens that predict it.
struct Packed {
    tokens: Vec<u32>,
    rotary: Rotary,
    sequences: Arc<[Piece]>,
    /// For each answer token, the row that predicts it.
    predicting_rows: Vec<u32>,
    targets: Vec<u32>,
}

/// A layer's part of the graph, or that of a chunk of the head.
struct Segment {
    input: Var,
    /// `None` if the plan has it computed again.
    output: Option<Tensor>,
}

pub struct Tape {
    packed: Packed,
    temperature: f32,
    layers: Vec<Segment>,
    head_chunks: Vec<Segment>,
}

impl Packed {
    fn new(config: &Config, batch: &[PackedGroup<'_>]) -> Result<Self> {
        let (mut tokens, mut positions, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
        let (mut predicting_rows, mut targets) = (Vec::new(), Vec::new());
        for group in batch {
            let (last, prefix) = group.prompt.split_last().context("a prompt has no tokens")?;
            let prefix_rows = tokens.len()..tokens.len() + prefix.len();
            tokens.extend(prefix);
            positions.extend(0..prefix.len());
            sequences.extend(sequence(0..0, prefix_rows.clone()));
            for &answer in &group.answers {
                let rows = tokens.len()..tokens.len() + answer.len();
                tokens.extend([last].into_iter().chain(answer).take(answer.len()));
                positions.extend(prefix.len()..prefix.len() + answer.len());
                sequences.extend(sequence(prefix_rows.clone(), rows.clone()));
                predicting_rows.extend(rows.map(|row| row as u32));
                targets.extend(answer);
            }
        }
        let rotary = Rotary::new(config, &positions)?;
        Ok(Self { tokens, rotary, sequences: sequences.into(), predicting_rows, targets })
    }
}

impl Learner for CpuBackend {
    fn forward(&mut self, batch: &[PackedGroup<'_>], pass: Pass, temperature: f32) -> Result<Scores> {
        self.pages.release();
        self.tape = None;
        let network = match pass {
            Pass::Reference => self.reference.as_ref().context("the starting weights were not kept")?,
            Pass::Train | Pass::Score => &self.learner,
        };
        let (packed, vocab) = (Packed::new(&self.setup.config, batch)?, self.setup.config.vocab);
        let (rows, planned) = (packed.tokens.len(), self.plan.micro_batch_tokens);
        ensure!(rows <= planned, "a micro-batch has {rows} rows, and the plan allows {planned}");
        let (mut layers, mut head_chunks, mut scores) = (Vec::new(), Vec::new(), Scores::default());
        let record = |segments: &mut Vec<Segment>, input, output| {
            if pass == Pass::Train {
                segments.push(Segment { input, output: (!self.plan.recompute).then_some(output) });
            }
        };

        let mut stream = network.embed(&packed.tokens)?;
        for layer in &network.layers {
            let input = Var::from_tensor(&stream)?;
            let output = layer.forward(&input, &packed.rotary, &packed.sequences)?;
            stream = output.detach();
            record(&mut layers, input, output);
        }
        let chunk = HEAD_CHUNK_LOGITS / vocab;
        for (rows, targets) in packed.predicting_rows.chunks(chunk).zip(packed.targets.chunks(chunk)) {
            let input = Var::from_tensor(&stream.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?)?;
            let logits = network.head.logits(&input)?;
            let score = |(logits, &target): (&[f32], &u32)| {
                let distribution = Distribution::new(logits, temperature);
                (distribution.logprob(target), distribution.entropy())
            };
            let (logprobs, entropies): (Vec<_>, Vec<_>) =
                with_values(&logits, |logits| logits.par_chunks(vocab).zip(targets).map(score).unzip())?;
            scores.logprobs.extend(logprobs);
            scores.entropies.extend(entropies);
            record(&mut head_chunks, input, logits);
        }
        self.tape = (pass == Pass::Train).then_some(Tape { packed, temperature, layers, head_chunks });
        Ok(scores)
    }

    fn backward(&mut self, derivatives: &[f32]) -> Result<()> {
        let Tape { packed, temperature, layers, head_chunks } =
            self.tape.take().context("no training pass came before")?;
        let (state, network) = (self.state.as_mut().context(ENGINE_ALONE)?, &self.learner);
        let Config { vocab, hidden, .. } = self.setup.config;
        ensure!(derivatives.len() == packed.targets.len(), "each answer token needs one derivative");

        let mut by_stream = Tensor::zeros((packed.tokens.len(), hidden), DType::F32, &Device::Cpu)?;
        for (Segment { input, output }, start) in head_chunks.into_iter().zip((0..).step_by(HEAD_CHUNK_LOGITS / vocab))
        {
            let logits = output.map_or_else(|| network.head.logits(&input), Ok)?;
            let (mut by_logits, chunk) = (vec![0.0; logits.elem_count()], start..start + input.dim(0)?);
            with_values(&logits, |logits| {
                let tokens = packed.targets[chunk.clone()].par_iter().zip(&derivatives[chunk.clone()]);
                (logits.par_chunks(vocab), by_logits.par_chunks_mut(vocab), tokens).into_par_iter().for_each(
                    |(logits, by_logits, (&target, &derivative))| {
                        Distribution::new(logits, temperature).differentiate(target, derivative, by_logits);
                    },
                );
            })?;
            let by_logits = Tensor::from_vec(by_logits, logits.shape(), &Device::Cpu)?;
            let by_rows = differentiate(state, &network.head.parameters(), &input, &logits, &by_logits)?;
            by_stream =
                by_stream.index_add(&Tensor::new(&packed.predicting_rows[chunk], &Device::Cpu)?, &by_rows, 0)?;
        }
        for (layer, Segment { input, output }) in network.layers.iter().zip(layers).rev() {
            let output = output.map_or_else(|| layer.forward(&input, &packed.rotary, &packed.sequences), Ok)?;
            by_stream = differentiate(state, &layer.parameters(), &input, &output, &by_stream)?;
        }
        state.accumulate_rows(&network.embedding, &packed.tokens, &by_stream)
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        Ok(self.state.as_ref().context(ENGINE_ALONE)?.gradient_norm())
    }

    fn apply_gradient(&mut self, step: Option<AdamStep>) -> Result<()> {
        self.state.as_mut().context(ENGINE_ALONE)?.apply_gradient(step);
        Ok(())
    }

    fn update_weights(&mut self) -> Result<()> {
        let state = self.state.as_ref().context(ENGINE_ALONE)?;
        // The old layers go first, so that they are not held beside the new ones.
        self.tape = None;
        self.engine.layers.clear();
        self.learner.layers.clear();
        (self.engine, self.learner) = networks(&self.setup, state)?;
        Ok(())
    }

    fn read_state(&mut self, part: StatePart, into: &mut [f32]) -> Result<()> {
        into.copy_from_slice(self.state.as_mut().context(ENGINE_ALONE)?.part(part));
        Ok(())
    }

    fn write_state(&mut self, part: StatePart, offset: usize, values: &[f32]) -> Result<()> {
        self.state.as_mut().context(ENGINE_ALONE)?.part(part)[offset..][..values.len()].copy_from_slice(values);
        Ok(())
    }
}

/// Adds a segment's gradients by its `parameters` to the state, and returns the one by its input.
fn differentiate(
    state: &mut State,
    parameters: &[&Parameter],
    input: &Var,
    output: &Tensor,
    by_output: &Tensor,
) -> Result<Tensor> {
    let gradients = backward_from(output, by_output)?;
    for parameter in parameters {
        state.accumulate(parameter, &gradient_of(&gradients, &parameter.variable)?)?;
    }
    Ok(gradient_of(&gradients, input)?)
}
