use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};

kernels! {
    "lookup.cu";
    lookup(LookupParams { embedding: Buffer<Half>, tokens: Buffer<u32>, residual: Buffer<f32>, first_id: usize, ids: usize });
    lookup_backward(LookupBackwardParams {
        d_residual: Buffer<f32>,
        tokens: Buffer<u32>,
        order: Buffer<u32>,
        run_ends: Buffer<u32>,
        d_embedding: Buffer<f32>,
    });
}

const PER_THREAD: usize = 4;

/// The learner's embedding.
pub struct Lookup {
    forward: Kernel<LookupParams>,
    backward: Kernel<LookupBackwardParams>,
    hidden: usize,
}

impl Lookup {
    pub fn new(compiler: &Compiler, hidden: usize, multiplier: f32) -> Self {
        let variant = Variant::new((hidden / PER_THREAD).min(1024))
            .define("PER_THREAD", PER_THREAD)
            .define("HIDDEN", hidden)
            .define_f32("MULTIPLIER", multiplier);
        Self { forward: compiler.kernel(&variant), backward: compiler.kernel(&variant), hidden }
    }

    /// Fills the rows whose token is in `embedding`, which may be a slice of the vocabulary.
    pub fn forward(
        &self,
        gpu: &Gpu,
        embedding: Buffer<Half>,
        first_id: usize,
        tokens: Buffer<u32>,
        residual: Buffer<f32>,
    ) -> Result<()> {
        let (residual, ids) = (residual.first(tokens.len() * self.hidden), embedding.len() / self.hidden);
        let params = LookupParams { embedding, tokens, residual, first_id, ids };
        self.forward.launch(gpu, Grid::line(tokens.len()), params)
    }

    /// What `backward` needs to know of the tokens: the rows in order of token, then where each one's run ends.
    pub fn index(tokens: &[u32]) -> Vec<u32> {
        let mut order: Vec<u32> = (0..tokens.len() as u32).collect();
        order.sort_by_key(|&row| tokens[row as usize]);
        let mut ends = Vec::with_capacity(order.len());
        for run in order.chunk_by(|&a, &b| tokens[a as usize] == tokens[b as usize]) {
            let end = ends.len() + run.len();
            ends.resize(end, end as u32);
        }
        [order, ends].concat()
    }

    /// Adds to `d_embedding`.
    pub fn backward(
        &self,
        gpu: &Gpu,
        d_residual: Buffer<f32>,
        tokens: Buffer<u32>,
        index: Buffer<u32>,
        d_embedding: Buffer<f32>,
    ) -> Result<()> {
        let rows = tokens.len();
        let params = LookupBackwardParams {
            d_residual: d_residual.first(rows * self.hidden),
            tokens,
            order: index.first(rows),
            run_ends: index.slice(rows, rows),
            d_embedding,
        };
        self.backward.launch(gpu, Grid::line(rows), params)
    }
}
