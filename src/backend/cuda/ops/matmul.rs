//! The engine's matrix product, for every weight format and epilogue.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::folded_stream::with_folded_norm;
use super::lora_shrink::{MAX_ADAPTERS, with_rank};
use super::matrix::{BAND_ROWS, with_units};
use super::{
    EngineMatrix, Epilogue, FoldedStream, LOGITS_ALIGNMENT, MatrixShape, SLAB_ROW_BYTES, SLAB_WIDTH, Tiling,
    UnitFormat, WARPGROUP_THREADS, Workspace, logits_stride,
};
use crate::backend::cuda::runtime::{Axis, Buffer, Compiler, Gpu, Grid, Half, Kernel, TensorMap, Variant, kernels};

kernels! {
    "matmul.cu";
    matmul(MatmulParams {
        weight_map: TensorMap,
        input_map: TensorMap,
        weights: Buffer<u8>,
        input: Buffer<Half>,
        out_f32: Buffer<f32>,
        out_half: Buffer<Half>,
        squares: Buffer<f32>,
        next_norm: Buffer<f32>,
        rows: usize,
        tokens: usize,
        eps: f32,
        workspace: Buffer<f32>,
        arrivals: Buffer<u32>,
        factors: Buffer<Half>,
        shrunk: Buffer<Half>,
        adapter_ends: [u32; MAX_ADAPTERS],
        pages: Buffer<u8>,
        page_numbers: Buffer<u32>,
        pool_pages: usize,
        page_lines: usize,
        prefetch_pages: usize,
    });
}

#[derive(Clone, Copy)]
pub enum Output {
    /// The product with the normalised stream, as `[tokens, logits_stride(rows)]`.
    Store(Buffer<f32>),
    /// Adds the product with `input` to the stream.
    Residual { input: Buffer<Half>, next_norm: Buffer<f32> },
    /// SwiGLU of the product with the normalised stream, as `[tokens, rows / 2]`.
    SwiGlu(Buffer<Half>),
}

impl Output {
    /// What the matrix multiplies.
    pub fn input(self, stream: FoldedStream) -> Buffer<Half> {
        if let Self::Residual { input, .. } = self { input } else { stream.weighted }
    }
}

/// L2's.
const LINE_BYTES: usize = 128;

/// KV pages that a product asks L2 for, on Hopper.
#[derive(Clone, Copy, Default)]
pub struct Prefetch {
    /// One layer's pool.
    pub pages: Buffer<u8>,
    pub page_bytes: usize,
    pub numbers: Buffer<u32>,
}

type SharedKernel = Rc<Kernel<MatmulParams>>;

pub struct Matmul {
    compiler: Rc<Compiler>,
    norm_eps: f32,
    zero_centered_norms: bool,
    /// Multiplies a product that is added to the stream.
    residual_multiplier: f32,
    /// Of every `LowRankTerm`, or 0 if there is none.
    rank: usize,
    kernels: RefCell<HashMap<(MatrixShape, Tiling), SharedKernel>>,
}

impl Matmul {
    pub fn new(
        compiler: &Rc<Compiler>,
        norm_eps: f32,
        zero_centered_norms: bool,
        residual_multiplier: f32,
        rank: usize,
    ) -> Self {
        let (compiler, kernels) = (compiler.clone(), RefCell::default());
        Self { compiler, norm_eps, zero_centered_norms, residual_multiplier, rank, kernels }
    }

    /// Starts compiling the kernel for this many tokens.
    pub fn prepare(&self, shape: MatrixShape, tokens: usize) {
        self.prepare_tiled(shape, Tiling::choose(shape, tokens, self.compiler.target));
    }

    pub fn prepare_tiled(&self, shape: MatrixShape, tiling: Tiling) {
        self.kernel(shape, tiling);
    }

    fn kernel(&self, shape: MatrixShape, tiling: Tiling) -> SharedKernel {
        let compile = || {
            let variant = with_rank(variant(shape, tiling, self.compiler.target.hopper), self.rank);
            let variant = with_folded_norm(variant, self.zero_centered_norms);
            Rc::new(self.compiler.kernel(&variant.define_f32("RESIDUAL_MULTIPLIER", self.residual_multiplier)))
        };
        self.kernels.borrow_mut().entry((shape, tiling)).or_insert_with(compile).clone()
    }

    pub fn run(
        &self,
        gpu: &Gpu,
        matrix: EngineMatrix,
        tokens: usize,
        stream: FoldedStream,
        output: Output,
        workspace: Workspace,
    ) -> Result<()> {
        let tiling = Tiling::choose(matrix.shape, tokens, self.compiler.target);
        self.run_tiled(gpu, (matrix, tiling), tokens, stream, output, workspace)
    }

    /// With a tiling that need not be the rule's for this matrix.
    pub fn run_tiled(
        &self,
        gpu: &Gpu,
        (matrix, tiling): (EngineMatrix, Tiling),
        tokens: usize,
        stream: FoldedStream,
        output: Output,
        workspace: Workspace,
    ) -> Result<()> {
        let MatrixShape { rows, columns, epilogue, .. } = matrix.shape;
        let hopper = self.compiler.target.hopper;
        let [token_tiles, row_tiles] = [tokens.div_ceil(tiling.tokens), rows.div_ceil(tiling.rows)];
        // Hopper's split blocks meet in their cluster instead.
        let workspace_tiles = if tiling.split_k > 1 && !hopper { token_tiles * row_tiles } else { 0 };
        let input = output.input(stream);
        let stream = stream.first(tokens * if epilogue == Epilogue::Residual { rows } else { columns });
        let mut params = MatmulParams {
            weight_map: TensorMap::default(),
            input_map: TensorMap::default(),
            weights: matrix.bytes.first(matrix.shape.bytes()),
            input: input.first(tokens * columns),
            out_f32: Buffer::default(),
            out_half: Buffer::default(),
            squares: stream.squares,
            next_norm: Buffer::default(),
            rows,
            tokens,
            eps: self.norm_eps,
            workspace: workspace.partials.first(workspace_tiles * tiling.split_k * tiling.partial_tile()),
            arrivals: workspace.arrivals.first(workspace_tiles),
            factors: matrix.low_rank.factors,
            shrunk: matrix.low_rank.shrunk,
            adapter_ends: matrix.low_rank.adapter_ends,
            pages: matrix.prefetch.pages,
            page_numbers: matrix.prefetch.numbers,
            pool_pages: matrix.prefetch.pages.len().checked_div(matrix.prefetch.page_bytes).unwrap_or(0),
            page_lines: matrix.prefetch.page_bytes / LINE_BYTES,
            prefetch_pages: matrix.prefetch.numbers.len(),
        };
        match (epilogue, output) {
            (Epilogue::Store, Output::Store(out)) => params.out_f32 = out.first(tokens * logits_stride(rows)),
            (Epilogue::SwiGlu, Output::SwiGlu(out)) => params.out_half = out.first(tokens * rows / 2),
            (Epilogue::Residual, Output::Residual { next_norm, .. }) => {
                params.out_f32 = stream.residual;
                params.out_half = stream.weighted;
                params.next_norm = next_norm.first(rows);
            }
            _ => unreachable!("a matrix is laid out for one epilogue"),
        }
        if hopper {
            params.weight_map = weight_map(matrix, tiling)?;
            // TMA is slow to fill a tile with zeros, so it reads on past the last token where the buffer does.
            params.input_map = slab_map(input, columns, tiling.tokens, tiling)?;
        }
        let grid = Grid::new([tiling.split_k, token_tiles, row_tiles]).dependent().clustered();
        self.kernel(matrix.shape, tiling).launch(gpu, grid, params)
    }
}

fn variant(shape: MatrixShape, tiling: Tiling, hopper: bool) -> Variant {
    // On Hopper one warp produces and, where the input is the folded stream, another completes its norm.
    // Only a whole warpgroup can lend its registers.
    let lends_registers = tiling.tokens == Tiling::WIDEST_TOKENS;
    let extra_warps = match (hopper, shape.epilogue) {
        (false, _) => 0,
        (true, _) if lends_registers => WARPGROUP_THREADS / 32,
        (true, Epilogue::Residual) => 1,
        (true, Epilogue::Store | Epilogue::SwiGlu) => 2,
    };
    let epilogue = match shape.epilogue {
        Epilogue::Store => "STORE",
        Epilogue::Residual => "RESIDUAL",
        Epilogue::SwiGlu => "SWIGLU",
    };
    let shared = tiling.shared_layout(shape.format, hopper);
    let warpgroups = tiling.consumers * tiling.rows / Tiling::WARPGROUP_ROWS;
    with_units(Variant::new(warpgroups * WARPGROUP_THREADS + 32 * extra_warps), shape.format)
        .define("EPILOGUE", epilogue)
        .define("COLUMNS", shape.columns)
        .define("LOGITS_ALIGNMENT", LOGITS_ALIGNMENT)
        .define("LINE_BYTES", LINE_BYTES)
        .define("SLAB_WIDTH", SLAB_WIDTH)
        .define("TILE_ROWS", tiling.rows)
        .define("TILE_TOKENS", tiling.tokens)
        .define("SPLIT_K", tiling.split_k)
        .define("CONSUMERS", tiling.consumers)
        .define("SLABS", tiling.slabs)
        .define("STAGES", tiling.stages)
        .flag("LENDS_REGISTERS", lends_registers)
        .define("ACC_STRIDE", tiling.acc_stride())
        .define("STAGE_BYTES", shared.stage_bytes)
        .define("DSMEM_AT", shared.dsmem_at)
        .define("INV_RMS_AT", shared.inv_rms_at)
        .define("BARRIERS_AT", shared.barriers_at)
        .shared_bytes(shared.bytes)
}

fn slab_axis(columns: usize, tiling: Tiling) -> Axis {
    Axis { size: columns / SLAB_WIDTH, stride: SLAB_ROW_BYTES, box_size: tiling.slabs }
}

/// Row-major halves, copied as slabs of `box_rows` rows.
fn slab_map(matrix: Buffer<Half>, columns: usize, box_rows: usize, tiling: Tiling) -> Result<TensorMap> {
    let rows = Axis { size: matrix.len() / columns, stride: columns * size_of::<Half>(), box_size: box_rows };
    TensorMap::new(matrix.cast(), SLAB_ROW_BYTES, &[rows, slab_axis(columns, tiling)])
}

/// Its boxes land in shared memory as matmul_pipeline.cuh expects them.
fn weight_map(EngineMatrix { shape, bytes, .. }: EngineMatrix, tiling: Tiling) -> Result<TensorMap> {
    let bands = |stride| Axis { size: shape.bands(), stride, box_size: tiling.rows / BAND_ROWS };
    let slabs = slab_axis(shape.columns, tiling);
    match (shape.format, shape.epilogue) {
        // Each band is gathered from the gate's rows and as many of the up projection's.
        (UnitFormat::NATIVE, Epilogue::SwiGlu) => {
            let (gate_rows, row_bytes) = (BAND_ROWS / 2, shape.columns * size_of::<Half>());
            let rows = Axis { size: gate_rows, stride: row_bytes, box_size: gate_rows };
            let gate_and_up = Axis { size: 2, stride: shape.rows / 2 * row_bytes, box_size: 2 };
            TensorMap::new(bytes, SLAB_ROW_BYTES, &[rows, gate_and_up, bands(gate_rows * row_bytes), slabs])
        }
        (UnitFormat::NATIVE, _) => slab_map(bytes.first(shape.bytes()).cast(), shape.columns, tiling.rows, tiling),
        (format, _) => {
            let unit = format.unit_bytes();
            TensorMap::new(bytes, unit, &[Axis { stride: unit, ..slabs }, bands(slabs.size * unit)])
        }
    }
}
