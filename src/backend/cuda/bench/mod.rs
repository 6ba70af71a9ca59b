//! Times kernels as they run in a step: in a graph, on random data, and over more memory than L2 holds.

mod delta_net;

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};
use bytemuck::Pod;

use super::Cuda;
use super::matrix::matrix_shape;
use super::ops::{
    Attended, Attention, Convert, DecodeAttention, DecodeBatch, DecodeRow, EngineMatrix, Epilogue, Fed, FoldedStream,
    Matmul, MatrixShape, Output, PagedLayer, Quantize, Rotation, Rows, Workspace, layer_page_bytes, logits_stride,
};
use super::plan::check_shape;
use super::runtime::{Blas, Buffer, Card, Compiler, Gpu, Half, Operand, Product};
use super::tiles::Tiles;
use crate::backend::{KvFormat, PAGE_TOKENS, Packed, Precision};
use crate::model::{Config, Formats, LayerSpec, Layout, Role};
use crate::quant::Format;
use crate::random;

pub struct ProductTiming {
    /// `layers` for all their products together, or `head`.
    pub what: &'static str,
    pub batch: usize,
    /// Of the weights.
    pub bytes: usize,
    pub seconds: f64,
    /// The same products by cuBLASLt in bf16, with no epilogue. The head's output is f32, as ours is.
    pub library_seconds: f64,
}

pub struct KernelBench {
    card: Card,
    config: Config,
    compiler: Rc<Compiler>,
}

/// Memory for one measurement, freed after it.
struct Workbench {
    gpu: Gpu,
    convert: Convert,
    noise: Buffer<f32>,
    workspace: Workspace,
}

impl Workbench {
    fn put<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.gpu.upload(values, self.gpu.allocate(values.len())?)
    }

    /// A new buffer, over which `copy` repeats the noise.
    fn repeat_noise<T>(&self, len: usize, copy: impl Fn(Buffer<f32>, Buffer<T>) -> Result<()>) -> Result<Buffer<T>> {
        let (buffer, period) = (self.gpu.allocate(len)?, self.noise.len());
        for start in (0..len).step_by(period) {
            copy(self.noise.first(period.min(len - start)), buffer.skip(start))?;
        }
        Ok(buffer)
    }

    fn random_f32(&self, len: usize) -> Result<Buffer<f32>> {
        self.repeat_noise(len, |noise, to| self.gpu.copy(noise, to))
    }

    fn random_half(&self, len: usize) -> Result<Buffer<Half>> {
        self.repeat_noise(len, |noise, to| self.convert.to_half(&self.gpu, noise, 0, to))
    }

    /// The median of several timings, after one that warms up.
    fn seconds(&self, launches: impl Fn() -> Result<()>) -> Result<f64> {
        const TIMINGS: usize = 5;
        const REPLAYS: usize = 4;
        let graph = self.gpu.capture(launches)?;
        let time = || -> Result<f64> {
            let start = Instant::now();
            (0..REPLAYS).try_for_each(|_| self.gpu.replay(&graph))?;
            self.gpu.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / REPLAYS as f64)
        };
        time()?;
        let mut timings = (0..TIMINGS).map(|_| time()).collect::<Result<Vec<_>>>()?;
        timings.sort_by(f64::total_cmp);
        Ok(timings[TIMINGS / 2])
    }
}

/// Every layer's matrices in one format, then the head, with what they read and write.
struct Products {
    bench: Workbench,
    matmul: Matmul,
    matrices: Vec<EngineMatrix>,
    stream: FoldedStream,
    input: Buffer<Half>,
    output: Buffer<f32>,
    next_norm: Buffer<f32>,
}

impl Products {
    fn run(&self, matrices: &[EngineMatrix], batch: usize) -> Result<()> {
        matrices.iter().try_for_each(|&matrix| {
            let output = match matrix.shape.epilogue {
                Epilogue::Store => Output::Store(self.output),
                Epilogue::Residual => Output::Residual { input: self.input, next_norm: self.next_norm },
                Epilogue::SwiGlu => Output::SwiGlu(self.output.cast()),
            };
            self.matmul.run(&self.bench.gpu, matrix, batch, self.stream, output, self.bench.workspace)
        })
    }

    fn run_library(&self, blas: &Blas, matrices: &[EngineMatrix], batch: usize) -> Result<()> {
        let (gpu, is_head) = (&self.bench.gpu, matrices.len() == 1);
        matrices.iter().try_for_each(|matrix| {
            let MatrixShape { rows, columns, .. } = matrix.shape;
            let weights = Operand::new(matrix.bytes.cast(), rows, columns);
            let (input, weights) = (Operand::new(self.input, batch, columns), weights.transposed());
            if is_head {
                blas.run(gpu, Product::of(input, weights), Operand::new(self.output, batch, rows))
            } else {
                blas.run(gpu, Product::of(input, weights), Operand::new(self.output.cast::<Half>(), batch, rows))
            }
        })
    }
}

impl KernelBench {
    pub fn new(cuda: &Cuda, config: &Config) -> Result<Self> {
        check_shape(config)?;
        let compiler = Rc::new(Compiler::new(cuda.card.target, Precision::Bf16)?);
        Ok(Self { card: cuda.card.clone(), config: config.clone(), compiler })
    }

    fn workbench(&self) -> Result<Workbench> {
        let gpu = Gpu::new(&self.card)?;
        let noise: Vec<f32> = random::normal(0, 0.1).take(1 << 22).collect();
        let noise = gpu.upload(&noise, gpu.allocate(noise.len())?)?;
        let workspace = gpu.carve(|carver| Workspace::carve(carver, self.card.target))?;
        Ok(Workbench { gpu, convert: Convert::new(&self.compiler), noise, workspace })
    }

    fn load_products(&self, format: Format, batches: &[usize]) -> Result<Products> {
        let bench = self.workbench()?;
        let (gpu, config) = (&bench.gpu, &self.config);
        let max_batch = batches.iter().copied().max().unwrap_or(1);
        let matmul =
            Matmul::new(&self.compiler, config.norm_eps, config.zero_centered_norms, config.multipliers.residual, 0);
        let layout = Layout::model(config);
        let projections = layout.parameters().filter(|parameter| parameter.role() == Role::Projection);
        let parameters = projections.chain(layout.parameter(config.head()));
        let shape = |parameter| MatrixShape { format: format.into(), ..matrix_shape(parameter, &Formats::NATIVE) };
        let shapes: Vec<_> = parameters.map(shape).collect();
        for &shape in &shapes {
            batches.iter().for_each(|&batch| matmul.prepare(shape, batch));
        }
        let largest = |size: fn(MatrixShape) -> usize| shapes.iter().copied().map(size).max().unwrap_or(0);
        let weights = bench.random_f32(largest(|shape| shape.rows * shape.columns))?;
        let block_bytes = shapes.iter().map(|shape| shape.rows * format.row_bytes(shape.columns));
        let blocks = gpu.allocate(block_bytes.max().unwrap_or(0))?;
        let quantize = Quantize::new(&self.compiler, [(format, format.into())]);
        let mut matrices = Vec::new();
        for &shape in &shapes {
            let matrix = EngineMatrix::new(shape, gpu.allocate(shape.bytes())?);
            if format == Format::Native {
                bench.convert.to_half(gpu, weights.first(shape.rows * shape.columns), 0, matrix.bytes.cast())?;
            } else {
                quantize.run(gpu, weights, &Rows { range: 0..shape.rows, format }, blocks, matrix)?;
            }
            matrices.push(matrix);
        }
        Ok(Products {
            stream: gpu.carve(|carver| FoldedStream::carve(carver, max_batch * config.hidden))?,
            input: bench.random_half(max_batch * largest(|shape| shape.columns))?,
            output: gpu.allocate(max_batch * largest(|shape| logits_stride(shape.rows)))?,
            next_norm: bench.random_f32(config.hidden)?,
            matmul,
            matrices,
            bench,
        })
    }

    pub fn products(&self, format: Format, batches: &[usize]) -> Result<Vec<ProductTiming>> {
        let (ours, native) = (self.load_products(format, batches)?, self.load_products(Format::Native, batches)?);
        let blas = Blas::new(&native.bench.gpu, Precision::Bf16)?;
        let head = ours.matrices.len() - 1;
        let mut timings = Vec::new();
        for (what, part) in [("layers", 0..head), ("head", head..head + 1)] {
            let (matrices, plain) = (&ours.matrices[part.clone()], &native.matrices[part]);
            for &batch in batches {
                timings.push(ProductTiming {
                    what,
                    batch,
                    bytes: matrices.iter().map(|matrix| matrix.shape.bytes()).sum(),
                    seconds: ours.bench.seconds(|| ours.run(matrices, batch))?,
                    library_seconds: native.bench.seconds(|| native.run_library(&blas, plain, batch))?,
                });
            }
        }
        Ok(timings)
    }

    /// For each batch, one layer's seconds and the KV bytes that it must read.
    pub fn decode_attention(&self, kv: KvFormat, batches: &[usize]) -> Result<Vec<(f64, usize)>> {
        let config = &self.config;
        let spec = config.layers.iter().find_map(LayerSpec::attention).context("the model has no attention")?;
        let (heads, layers) = (spec.heads, config.attention_layers());
        let attention = DecodeAttention::new(&self.compiler, heads, config.norm_eps, kv, 0, 0);
        let cos_sin = spec.rotary.cos_sin(heads.rotary_dim, 0..(PREFIX_PAGES + OWN_PAGES) * PAGE_TOKENS);
        let time = |&rows: &usize| {
            let bench = self.workbench()?;
            let (batch, pages) = decode_batch(&bench, rows)?;
            let bytes = pages * layer_page_bytes(heads, kv);
            let rotation =
                Rotation { cos_sin: bench.put(&cos_sin)?, norms_or_bias: bench.random_f32(heads.qkv_width())? };
            let projected = bench.random_f32(rows * heads.qkv_width())?;
            let output = bench.gpu.allocate(rows * heads.q_width())?;
            let layer = |_| Ok(PagedLayer { pages: bench.random_half(bytes / size_of::<Half>())?.cast(), rotation });
            let paged: Vec<PagedLayer> = (0..layers).map(layer).collect::<Result<_>>()?;
            let attend = |&layer| attention.attend(&bench.gpu, projected, batch, layer, output, bench.workspace);
            Ok((bench.seconds(|| paged.iter().try_for_each(attend))? / layers as f64, bytes))
        };
        batches.iter().map(time).collect()
    }

    /// The seconds of the forward and the backward pass.
    pub fn attention(&self, sequences: usize, tokens: usize) -> Result<[f64; 2]> {
        let bench = self.workbench()?;
        let (gpu, heads, rows) = (&bench.gpu, self.config.heads(), sequences * tokens);
        let attention = Attention::new(&self.compiler, heads);
        let tiles = Tiles::new(&Packed::of_prefixes(vec![0; rows].chunks(tokens)).segments);
        let pass = Attended {
            rows,
            query_tiles: bench.put(&tiles.queries)?,
            qkv: bench.random_half(rows * heads.qkv_width())?,
            output: gpu.allocate(rows * heads.q_width())?,
            lse: gpu.allocate(rows * heads.query)?,
        };
        let key_tiles = bench.put(&tiles.keys)?;
        let d_out = bench.random_half(rows * heads.q_width())?;
        let delta = gpu.allocate(rows * heads.query)?;
        let d_qkv = gpu.allocate(rows * heads.qkv_width())?;
        Ok([
            bench.seconds(|| attention.forward(gpu, pass))?,
            bench.seconds(|| attention.backward(gpu, pass, key_tiles, d_out, delta, d_qkv))?,
        ])
    }
}

const GROUP_ROWS: usize = 8;
const PREFIX_PAGES: usize = 6;
const OWN_PAGES: usize = 32;

/// Rows at their last token, in groups that share a prompt, and how many pages they have together. Their own pages
/// are interleaved, as a rollout hands them out.
fn decode_batch(bench: &Workbench, rows: usize) -> Result<(DecodeBatch, usize)> {
    let first_own = rows.div_ceil(GROUP_ROWS) * PREFIX_PAGES;
    let (mut states, mut tables) = (Vec::new(), Vec::new());
    for row in 0..rows {
        states.push(DecodeRow {
            prefix_tokens: (PREFIX_PAGES * PAGE_TOKENS) as u32,
            own_tokens: (OWN_PAGES * PAGE_TOKENS - 1) as u32,
            steps_left: 1,
            table: tables.len() as u32,
        });
        tables.extend((0..PREFIX_PAGES).map(|page| (row / GROUP_ROWS * PREFIX_PAGES + page) as u32));
        tables.extend((0..OWN_PAGES).map(|page| (first_own + page * rows + row) as u32));
    }
    let batch = DecodeBatch { rows: bench.put(&states)?, tables: bench.put(&tables)?, fed: Fed::Alone };
    Ok((batch, first_own + rows * OWN_PAGES))
}
