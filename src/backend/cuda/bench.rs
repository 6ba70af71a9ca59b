//! Times kernels as they run in a step: in a graph, on random data, and over more memory than L2 holds.

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::Cuda;
use super::matrix::matrix_shape;
use super::ops::{
    Attended, Attention, Convert, DecodeAttention, DecodeBatch, DecodeRow, EngineMatrix, Epilogue, FoldedStream,
    Matmul, MatrixShape, Output, PagedLayer, Quantize, Rotation, Spill, layer_page_bytes, logits_stride,
};
use super::plan::check_shape;
use super::runtime::{Blas, Buffer, Card, Compiler, Gpu, Half, Operand, Product};
use super::tiles::Tiles;
use crate::backend::{KvFormat, PAGE_TOKENS, Packed, Precision};
use crate::model::{Config, LayerSpec, Layout, Role};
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
    spill: Spill,
}

impl Workbench {
    fn wide(&self, len: usize) -> Result<Buffer<f32>> {
        let (buffer, period) = (self.gpu.allocate(len)?, self.noise.len());
        (0..len)
            .step_by(period)
            .try_for_each(|at| self.gpu.copy(self.noise.first(period.min(len - at)), buffer.skip(at)))?;
        Ok(buffer)
    }

    fn narrow(&self, len: usize) -> Result<Buffer<Half>> {
        let (buffer, period) = (self.gpu.allocate(len)?, self.noise.len());
        for at in (0..len).step_by(period) {
            self.convert.narrow(&self.gpu, self.noise.first(period.min(len - at)), 0, buffer.skip(at))?;
        }
        Ok(buffer)
    }

    /// The median of five timings, each of four replays.
    fn seconds(&self, launches: impl FnOnce() -> Result<()>) -> Result<f64> {
        let graph = self.gpu.capture(launches)?;
        let mut timings = Vec::new();
        for _ in 0..6 {
            let start = Instant::now();
            (0..4).try_for_each(|_| self.gpu.replay(&graph))?;
            self.gpu.synchronize()?;
            timings.push(start.elapsed().as_secs_f64() / 4.0);
        }
        timings[1..].sort_by(f64::total_cmp);
        Ok(timings[3])
    }
}

/// Every layer's matrices in one format, then the head, with what they read and write.
struct Products {
    bench: Workbench,
    matmul: Matmul,
    matrices: Vec<EngineMatrix>,
    stream: FoldedStream,
    input: Buffer<Half>,
    sums: Buffer<f32>,
    next_norm: Buffer<f32>,
}

impl Products {
    fn run(&self, matrices: &[EngineMatrix], batch: usize) -> Result<()> {
        matrices.iter().try_for_each(|&matrix| {
            let output = match matrix.shape.epilogue {
                Epilogue::Accumulate => Output::Accumulate(self.sums),
                Epilogue::Residual => Output::Residual { input: self.input, next_norm: self.next_norm },
                Epilogue::SwiGlu => Output::SwiGlu(self.sums.cast()),
            };
            self.matmul.run(&self.bench.gpu, matrix, batch, self.stream, output, self.bench.spill)
        })
    }

    fn run_library(&self, blas: &Blas, matrices: &[EngineMatrix], batch: usize) -> Result<()> {
        matrices.iter().try_for_each(|matrix| {
            let MatrixShape { rows, columns, .. } = matrix.shape;
            let weights = Operand::new(matrix.bytes.cast(), rows, columns);
            let (gpu, input, weights) =
                (&self.bench.gpu, Operand::new(self.input, batch, columns), weights.transposed());
            if matrices.len() == 1 {
                blas.run(gpu, Product::of(input, weights), Operand::new(self.sums, batch, rows))
            } else {
                blas.run(gpu, Product::of(input, weights), Operand::new(self.sums.cast::<Half>(), batch, rows))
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
        let noise: Vec<f32> = (0..1 << 22).map(|index| 0.1 * random::bell(random::draw(0, index))).collect();
        let noise = gpu.upload(&noise, gpu.allocate(noise.len())?)?;
        let spill = gpu.carve(|carver| Spill::carve(carver, self.card.target))?;
        Ok(Workbench { gpu, convert: Convert::new(&self.compiler), noise, spill })
    }

    fn load_products(&self, format: Format, batches: &[usize]) -> Result<Products> {
        let (bench, config, most) = (self.workbench()?, &self.config, batches.iter().copied().max().unwrap_or(1));
        let (gpu, matmul) = (&bench.gpu, Matmul::new(&self.compiler, config.norm_eps, config.multipliers.residual));
        let layout = Layout::model(config);
        let projections = layout.parameters().filter(|parameter| parameter.role() == Role::Projection);
        let shapes: Vec<_> =
            projections.chain(layout.parameter(config.head())).map(|matrix| matrix_shape(matrix, format)).collect();
        for (&shape, &batch) in shapes.iter().flat_map(|shape| batches.iter().map(move |batch| (shape, batch))) {
            matmul.prepare(shape, batch);
        }
        let largest = |size: fn(MatrixShape) -> usize| shapes.iter().copied().map(size).max().unwrap_or(0);
        let wide = bench.wide(largest(|shape| shape.rows * shape.columns))?;
        let blocks = gpu.allocate(largest(Quantize::block_bytes))?;
        let quantizer = (format != Format::Native).then(|| Quantize::new(&self.compiler, format));
        let mut matrices = Vec::new();
        for &shape in &shapes {
            let matrix = EngineMatrix { shape, bytes: gpu.allocate(shape.bytes())? };
            match &quantizer {
                Some(quantizer) => quantizer.run(gpu, wide, blocks, matrix)?,
                None => bench.convert.narrow(gpu, wide.first(shape.rows * shape.columns), 0, matrix.bytes.cast())?,
            }
            matrices.push(matrix);
        }
        Ok(Products {
            stream: gpu.carve(|carver| FoldedStream::carve(carver, most * config.hidden))?,
            input: bench.narrow(most * largest(|shape| shape.columns))?,
            sums: gpu.allocate(most * largest(|shape| logits_stride(shape.rows)))?,
            next_norm: bench.wide(config.hidden)?,
            matmul,
            matrices,
            bench,
        })
    }

    pub fn products(&self, format: Format, batches: &[usize]) -> Result<Vec<ProductTiming>> {
        let (ours, native) = (self.load_products(format, batches)?, self.load_products(Format::Native, batches)?);
        let (blas, layers) = (Blas::new(&native.bench.gpu, Precision::Bf16)?, ours.matrices.len() - 1);
        let mut timings = Vec::new();
        for (what, part) in [("layers", 0..layers), ("head", layers..layers + 1)] {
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

    /// For each batch, one layer's seconds and the KV bytes that it must read. Eight rows share a prompt.
    pub fn decode_attention(&self, kv: KvFormat, batches: &[usize]) -> Result<Vec<(f64, usize)>> {
        const PREFIX_PAGES: usize = 6;
        const OWN_PAGES: usize = 32;
        let (config, layers) = (&self.config, self.config.attention_layers());
        let spec = config.layers.iter().find_map(LayerSpec::attention).context("the model has no attention")?;
        let (heads, attention) = (spec.heads, DecodeAttention::new(&self.compiler, spec.heads, config.norm_eps, kv, 0));
        let time = |&batch: &usize| {
            let bench = self.workbench()?;
            let (gpu, first_own) = (&bench.gpu, batch.div_ceil(8) * PREFIX_PAGES);
            let bytes = (first_own + batch * OWN_PAGES) * layer_page_bytes(heads, kv);
            let (prefix_tokens, limit) = ((PREFIX_PAGES * PAGE_TOKENS) as u32, (OWN_PAGES * PAGE_TOKENS) as u32);
            let row = |row| DecodeRow {
                prefix_tokens,
                own_tokens: limit - 1,
                steps_left: 1,
                table: (row * (PREFIX_PAGES + OWN_PAGES)) as u32,
            };
            let table = |row: usize| {
                let own = (0..OWN_PAGES).map(move |page| first_own + page * batch + row);
                (row / 8 * PREFIX_PAGES..).take(PREFIX_PAGES).chain(own).map(|page| page as u32)
            };
            let (rows, tables): (Vec<_>, Vec<_>) =
                ((0..batch).map(row).collect(), (0..batch).flat_map(table).collect());
            let cos_sin = spec.rotary.cos_sin(heads.dim, 0..(prefix_tokens + limit) as usize);
            let rotation = Rotation {
                cos_sin: gpu.upload(&cos_sin, gpu.allocate(cos_sin.len())?)?,
                vectors: bench.wide(heads.qkv_width())?,
            };
            let rows = gpu.upload(&rows, gpu.allocate(batch)?)?;
            let decoding = DecodeBatch { rows, tables: gpu.upload(&tables, gpu.allocate(tables.len())?)?, teams: None };
            let (projected, output) = (bench.wide(batch * heads.qkv_width())?, gpu.allocate(batch * heads.q_width())?);
            let pools: Vec<_> = (0..layers).map(|_| bench.narrow(bytes / 2)).collect::<Result<_>>()?;
            let attend = |pages: &Buffer<Half>| {
                attention.attend(
                    gpu,
                    projected,
                    decoding,
                    PagedLayer { pages: pages.cast(), rotation },
                    output,
                    bench.spill,
                )
            };
            Ok((bench.seconds(|| pools.iter().try_for_each(attend))? / layers as f64, bytes))
        };
        batches.iter().map(time).collect()
    }

    /// The seconds of the forward and the backward pass.
    pub fn attention(&self, sequences: usize, tokens: usize) -> Result<[f64; 2]> {
        let (bench, heads, rows) = (self.workbench()?, self.config.heads(), sequences * tokens);
        let (gpu, attention) = (&bench.gpu, Attention::new(&self.compiler, heads));
        let tiles = Tiles::new(&Packed::of_prefixes(vec![0; rows].chunks(tokens)).segments);
        let pass = Attended {
            rows,
            query_tiles: gpu.upload(&tiles.queries, gpu.allocate(rows)?)?,
            qkv: bench.narrow(rows * heads.qkv_width())?,
            output: gpu.allocate(rows * heads.q_width())?,
            log_sums: gpu.allocate(rows * heads.query)?,
        };
        let (key_tiles, slopes) =
            (gpu.upload(&tiles.keys, gpu.allocate(rows)?)?, bench.narrow(rows * heads.q_width())?);
        let (baselines, gradient) = (gpu.allocate(rows * heads.query)?, gpu.allocate(rows * heads.qkv_width())?);
        Ok([
            bench.seconds(|| attention.forward(gpu, pass))?,
            bench.seconds(|| attention.backward(gpu, pass, key_tiles, slopes, baselines, gradient))?,
        ])
    }
}
