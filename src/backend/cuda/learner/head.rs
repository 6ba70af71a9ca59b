//! From the last residual stream to log-probs, and back. Only scored rows come here, and the head takes them in chunks,
//! so that f32 logits never exist for a whole micro-batch.

use std::ops::Range;

use anyhow::Result;

use super::pass::Pass;
use crate::backend::MemoryPlan;
use crate::backend::cuda::ops::{LogSoftmax, logits_stride};
use crate::backend::cuda::runtime::{Buffer, Carver, Half, Operand, Product};
use crate::model::{Config, Key};

pub struct HeadBuffers {
    /// `[scored rows, hidden]`
    normed: Buffer<Half>,
    /// The most rows in a chunk.
    chunk_rows: usize,
    /// `[chunk_rows, logits_stride]`
    logits: Buffer<f32>,
    /// `[scored rows, logits_stride]` or, with `recompute`, of one chunk: each log-prob's gradient by its logits.
    d_logits: Buffer<Half>,
    /// `[scored rows]`: what turns a row of `d_logits` into the loss's gradient.
    row_scales: Buffer<f32>,
}

impl HeadBuffers {
    pub fn carve(carver: &mut Carver, config: &Config, plan: MemoryPlan) -> Self {
        let (rows, stride) = (plan.micro_batch_tokens, logits_stride(config.vocab));
        let chunk_rows = (rows / 4).clamp(1, 4096).next_multiple_of(128);
        Self {
            normed: carver.take(rows * config.hidden),
            chunk_rows,
            logits: carver.take(chunk_rows * stride),
            d_logits: carver.take(if plan.recompute { chunk_rows } else { rows } * stride),
            row_scales: carver.take(rows),
        }
    }
}

impl Pass<'_> {
    pub fn head_forward(&self, for_backward: bool) -> Result<()> {
        let normed = self.buffers.head.normed;
        for (rows, scored) in self.scored_runs() {
            self.norm(Key::FINAL_NORM, self.last_stream(), rows, self.stream_rows(normed, &scored))?;
        }
        self.chunks().try_for_each(|chunk| self.score_chunk(&chunk, for_backward && !self.buffers.recompute))
    }

    /// The loss's gradient is one number a row. It scales the `hidden`-wide side of each product, never `d_logits`.
    pub fn head_backward(&self, d_logprobs: &[f32]) -> Result<()> {
        let Self { gpu, blas, config, kernels, buffers, .. } = *self;
        let (head, normed) = (self.weights.matrix(config.head()), buffers.head.normed);
        let divisor = self.temperature * LogSoftmax::D_LOGITS_SCALE;
        let row_scales: Vec<f32> = d_logprobs.iter().map(|d_logprob| d_logprob / divisor).collect();
        let row_scales = gpu.upload(&row_scales, buffers.head.row_scales)?;
        for chunk in self.chunks() {
            if buffers.recompute {
                self.score_chunk(&chunk, true)?;
            }
            let d_logits = self.vocab_wide(self.d_logits(&chunk), &chunk);
            let d_normed = self.hidden_wide(buffers.d_normed, &chunk);
            self.for_vocabulary_slices(head, |ids, weights| {
                let weights = Operand::new(weights, ids.len(), config.hidden);
                let product = Product::of(d_logits.columns(ids.start, ids.len()), weights);
                blas.run(gpu, product.plus((ids.start > 0).then_some(d_normed)), d_normed)
            })?;
            if let Some(d_head) = self.d_matrix(head) {
                let scales = row_scales.slice(chunk.start, chunk.len());
                kernels.softmax.scale_rows(gpu, self.stream_rows(normed, &chunk), scales)?;
                let product = Product::of(d_logits.transposed(), self.hidden_wide(normed, &chunk));
                self.accumulate(product, Operand::new(d_head, config.vocab, config.hidden))?;
            }
        }
        kernels.softmax.scale_rows(gpu, buffers.d_normed, row_scales)?;

        gpu.clear(self.stream_rows(buffers.d_stream.f32, &(0..self.rows())))?;
        gpu.clear(self.stream_rows(buffers.d_stream.half, &(0..self.rows())))?;
        self.scored_runs().try_for_each(|(rows, scored)| {
            self.norm_backward(Key::FINAL_NORM, self.last_stream(), rows, self.stream_rows(buffers.d_normed, &scored))
        })
    }

    fn score_chunk(&self, chunk: &Range<usize>, with_d_logits: bool) -> Result<()> {
        let HeadBuffers { normed, logits, .. } = self.buffers.head;
        self.for_vocabulary_slices(self.weights.matrix(self.config.head()), |ids, weights| {
            let weights = Operand::new(weights, ids.len(), self.config.hidden);
            let product = Product::of(self.hidden_wide(normed, chunk), weights.transposed());
            self.blas.run(self.gpu, product, self.vocab_wide(logits, chunk).columns(ids.start, ids.len()))
        })?;
        let (scores, d_logits) = (self.batch.scores.slice(chunk.start, chunk.len()), self.d_logits(chunk));
        self.kernels.softmax.score(self.gpu, logits, self.temperature, scores, with_d_logits.then_some(d_logits))
    }

    /// Each run of scored rows: where it stands among all rows, and among the scored ones.
    fn scored_runs(&self) -> impl Iterator<Item = (&Range<usize>, Range<usize>)> {
        self.scored.iter().scan(0, |end, rows| {
            *end += rows.len();
            Some((rows, *end - rows.len()..*end))
        })
    }

    /// Ranges of the scored rows, of about equal size, so that none is too short to fill the card.
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let total = self.batch.scores.targets.len();
        let rows = total.div_ceil(total.div_ceil(self.buffers.head.chunk_rows)).next_multiple_of(128);
        (0..total).step_by(rows).map(move |start| start..total.min(start + rows))
    }

    fn last_stream(&self) -> Buffer<f32> {
        self.buffers.residuals[self.config.layers.len()]
    }

    fn d_logits(&self, chunk: &Range<usize>) -> Buffer<Half> {
        let first_row = if self.buffers.recompute { 0 } else { chunk.start };
        self.buffers.head.d_logits.skip(first_row * logits_stride(self.config.vocab))
    }

    fn hidden_wide(&self, all_scored_rows: Buffer<Half>, chunk: &Range<usize>) -> Operand<Half> {
        Operand::new(self.stream_rows(all_scored_rows, chunk), chunk.len(), self.config.hidden)
    }

    fn vocab_wide<T>(&self, chunk_rows: Buffer<T>, chunk: &Range<usize>) -> Operand<T> {
        Operand::new(chunk_rows, chunk.len(), logits_stride(self.config.vocab)).columns(0, self.config.vocab)
    }
}
