use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Source, arguments};

/// The learner's embedding.
pub struct Lookup {
    forward: Kernel,
    backward: Kernel,
    hidden: usize,
}

impl Lookup {
    pub fn new(compiler: &Compiler, hidden: usize, multiplier: f32) -> Self {
        let source = Source::new("lookup.cu", (hidden / 4).min(1024))
            .define("HIDDEN", hidden)
            .define_f32("MULTIPLIER", multiplier);
        Self {
            forward: compiler.kernel(&source, "lookup"),
            backward: compiler.kernel(&source, "lookup_backward"),
            hidden,
        }
    }

    pub fn forward(
        &self,
        gpu: &Gpu,
        embedding: Buffer<Half>,
        tokens: Buffer<u32>,
        residual: Buffer<f32>,
    ) -> Result<()> {
        let residual = residual.first(tokens.len() * self.hidden);
        self.forward.launch(gpu, Grid::line(tokens.len()), arguments![embedding, tokens, residual])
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

    pub fn backward(
        &self,
        gpu: &Gpu,
        gradient: Buffer<f32>,
        tokens: Buffer<u32>,
        index: Buffer<u32>,
        embedding_gradient: Buffer<f32>,
    ) -> Result<()> {
        let rows = tokens.len();
        let arguments = arguments![
            gradient.first(rows * self.hidden),
            tokens,
            index.first(rows),
            index.slice(rows, rows),
            embedding_gradient
        ];
        self.backward.launch(gpu, Grid::line(rows), arguments)
    }
}
