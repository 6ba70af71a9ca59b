use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::{Tiling, logits_stride};
use crate::backend::cuda::runtime::{
    Axis, Buffer, Carver, Compiler, Gpu, Grid, Half, Kernel, Source, Target, TensorMap, arguments,
};
use crate::quant::Format;

/// In the order of matmul.cu's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    Accumulate,
    Residual,
    SwiGlu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    pub format: Format,
    /// With `SwiGlu`, the gate's rows are followed by as many of the up projection.
    pub epilogue: Epilogue,
    pub rows: usize,
    pub columns: usize,
}

impl MatrixShape {
    /// The bytes of 16 rows by 64 columns; see weight_tiles.cuh.
    pub fn unit_bytes(self) -> usize {
        let scale_bytes = match self.format {
            Format::Native => 0,
            Format::Q8K => 32,
            Format::Q2K => 256,
            _ => 128,
        };
        128 * self.format.bits() + scale_bytes
    }

    pub fn units(self) -> usize {
        self.rows.div_ceil(16) * (self.columns / 64)
    }

    pub fn bytes(self) -> usize {
        match self.format {
            Format::Native => self.rows * self.columns * size_of::<Half>(),
            _ => self.units() * self.unit_bytes(),
        }
    }
}

/// Row-major halves if native, else units.
#[derive(Clone, Copy)]
pub struct EngineMatrix {
    pub shape: MatrixShape,
    pub bytes: Buffer<u8>,
}

/// The residual stream with the next norm folded in; see folded_norm.cuh.
#[derive(Clone, Copy)]
pub struct FoldedStream {
    pub residual: Buffer<f32>,
    pub weighted: Buffer<Half>,
    pub squares: Buffer<f32>,
}

impl FoldedStream {
    /// `weighted` is stored times this, which keeps a stream that is not yet normalised within fp16's range.
    pub const SCALE: f32 = 1.0 / 16.0;

    pub fn carve(carver: &mut Carver, elements: usize) -> Self {
        Self { residual: carver.take(elements), weighted: carver.take(elements), squares: carver.take(elements / 64) }
    }

    pub(super) fn first(self, elements: usize) -> Self {
        Self {
            residual: self.residual.first(elements),
            weighted: self.weighted.first(elements),
            squares: self.squares.first(elements / 64),
        }
    }
}

/// Where the blocks that share one result meet.
#[derive(Clone, Copy)]
pub struct Spill {
    pub sums: Buffer<f32>,
    /// Zero between kernels.
    pub arrivals: Buffer<u32>,
}

impl Spill {
    /// Work is only split until it fills the card, so the card's size bounds these.
    pub fn carve(carver: &mut Carver, target: Target) -> Self {
        Self {
            sums: carver.take(target.multiprocessors * 2 * 128 * 132),
            arrivals: carver.take(target.multiprocessors * 8),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Output {
    /// The product with the normalised stream, in rows of `logits_stride(rows)`.
    Accumulate(Buffer<f32>),
    /// Adds the product with `input` to the stream.
    Residual { input: Buffer<Half>, next_norm: Buffer<f32> },
    /// SwiGLU of the product with the normalised stream.
    SwiGlu(Buffer<Half>),
}

/// The engine's matrix product, for every weight format and epilogue.
pub struct Matmul {
    compiler: Rc<Compiler>,
    norm_eps: f32,
    /// Multiplies a product that is added to the stream.
    residual_multiplier: f32,
    chosen: RefCell<HashMap<(MatrixShape, Tiling), Rc<Kernel>>>,
}

impl Matmul {
    pub fn new(compiler: &Rc<Compiler>, norm_eps: f32, residual_multiplier: f32) -> Self {
        Self { compiler: compiler.clone(), norm_eps, residual_multiplier, chosen: RefCell::default() }
    }

    /// Starts compiling the kernel for this many tokens.
    pub fn prepare(&self, shape: MatrixShape, tokens: usize) -> (Tiling, Rc<Kernel>) {
        let tiling = Tiling::choose(shape, tokens, self.compiler.target);
        (tiling, self.kernel(shape, tiling))
    }

    pub fn kernel(&self, shape: MatrixShape, tiling: Tiling) -> Rc<Kernel> {
        let compile = || {
            // On Hopper, one warp drives the copy engine and another completes the input's norm.
            let helper_warps =
                usize::from(self.compiler.target.hopper) * (1 + usize::from(shape.epilogue != Epilogue::Residual));
            let source = Source::new("matmul.cu", 2 * Tiling::ROWS * tiling.teams + 32 * helper_warps)
                .shared_bytes(tiling.shared_bytes(shape))
                .define("BITS", shape.format.bits())
                .define("EPILOGUE", shape.epilogue as u8)
                .define_f32("RESIDUAL_MULTIPLIER", self.residual_multiplier)
                .define("ROWS_PER_BLOCK", Tiling::ROWS)
                .define("COLUMNS", shape.columns)
                .define("TEAMS", tiling.teams)
                .define("SHARES", tiling.shares)
                .define("TOKENS", tiling.tokens)
                .define("SLABS", tiling.slabs)
                .define("STAGES", tiling.stages);
            Rc::new(self.compiler.kernel(&source, "matmul"))
        };
        self.chosen.borrow_mut().entry((shape, tiling)).or_insert_with(compile).clone()
    }

    pub fn run(
        &self,
        gpu: &Gpu,
        matrix: EngineMatrix,
        tokens: usize,
        stream: FoldedStream,
        output: Output,
        spill: Spill,
    ) -> Result<()> {
        let tiling = Tiling::choose(matrix.shape, tokens, self.compiler.target);
        self.run_tiled(gpu, (matrix, tiling), tokens, stream, output, spill)
    }

    pub fn run_tiled(
        &self,
        gpu: &Gpu,
        (matrix, tiling): (EngineMatrix, Tiling),
        tokens: usize,
        stream: FoldedStream,
        output: Output,
        spill: Spill,
    ) -> Result<()> {
        let MatrixShape { rows, columns, epilogue, .. } = matrix.shape;
        // The copy engine is slow to fill a tile with zeros, so it reads on past the last token where the buffer does.
        let whole_input = if let Output::Residual { input, .. } = output { input } else { stream.weighted };
        let stream = stream.first(tokens * if epilogue == Epilogue::Residual { rows } else { columns });
        let (input, wide, narrow, next_norm) = match (epilogue, output) {
            (Epilogue::Accumulate, Output::Accumulate(sums)) => {
                (stream.weighted, sums.first(tokens * logits_stride(rows)), Buffer::default(), Buffer::default())
            }
            (Epilogue::Residual, Output::Residual { input, next_norm }) => {
                (input.first(tokens * columns), stream.residual, stream.weighted, next_norm.first(rows))
            }
            (Epilogue::SwiGlu, Output::SwiGlu(activated)) => {
                (stream.weighted, Buffer::default(), activated.first(tokens * rows / 2), Buffer::default())
            }
            _ => unreachable!("a matrix is laid out for one epilogue"),
        };
        let kernel = self.kernel(matrix.shape, tiling);
        let blocks = [tiling.shares, tokens.div_ceil(tiling.tokens), rows.div_ceil(Tiling::ROWS)];
        let spilled = if tiling.shares > 1 && !self.compiler.target.hopper { blocks[1] * blocks[2] } else { 0 };
        let arguments = arguments![
            matrix.bytes.first(matrix.shape.bytes()),
            input,
            wide,
            narrow,
            stream.squares,
            next_norm,
            rows,
            tokens,
            self.norm_eps,
            spill.sums.first(spilled * tiling.shares * tiling.sums()),
            spill.arrivals.first(spilled),
        ];
        let hopper = self.compiler.target.hopper;
        let mut maps = if hopper {
            vec![weight_map(matrix, tiling)?, slab_map(whole_input, columns, tiling.tokens, tiling)?]
        } else {
            Vec::new()
        };
        kernel.launch_with_maps(gpu, Grid::new(blocks).early().clustered(), &mut maps, arguments)
    }
}

const SLAB_ROW_BYTES: usize = 128;

fn slabs(columns: usize, tiling: Tiling) -> Axis {
    Axis { size: columns / 64, stride: SLAB_ROW_BYTES, taken: tiling.slabs }
}

/// Row-major halves, copied as slabs of `rows` rows.
fn slab_map(matrix: Buffer<Half>, columns: usize, rows: usize, tiling: Tiling) -> Result<TensorMap> {
    let rows = Axis { size: matrix.len() / columns, stride: 2 * columns, taken: rows };
    TensorMap::new(matrix.cast(), SLAB_ROW_BYTES, &[rows, slabs(columns, tiling)])
}

/// Its boxes land in shared memory as matmul_feed.cuh expects them.
fn weight_map(EngineMatrix { shape, bytes }: EngineMatrix, tiling: Tiling) -> Result<TensorMap> {
    let bands = |stride| Axis { size: shape.rows.div_ceil(16), stride, taken: Tiling::ROWS / 16 };
    let (slabs, row_bytes, unit) = (slabs(shape.columns, tiling), 2 * shape.columns, shape.unit_bytes());
    match (shape.format, shape.epilogue) {
        (Format::Native, Epilogue::SwiGlu) => {
            let eight_rows = Axis { size: 8, stride: row_bytes, taken: 8 };
            let gate_and_up = Axis { size: 2, stride: shape.rows / 2 * row_bytes, taken: 2 };
            TensorMap::new(bytes, SLAB_ROW_BYTES, &[eight_rows, gate_and_up, bands(8 * row_bytes), slabs])
        }
        (Format::Native, _) => slab_map(bytes.first(shape.bytes()).cast(), shape.columns, Tiling::ROWS, tiling),
        _ => TensorMap::new(bytes, unit, &[Axis { stride: unit, ..slabs }, bands(slabs.size * unit)]),
    }
}
