//! The engine's matrix product, against the host's product with the very weights that the kernel multiplies by.
//! weights.rs checks those against the CPU's quantizer.

use std::collections::{HashMap, HashSet};

use candle_core::Device as Host;

use super::super::ops::{
    EngineMatrix, Epilogue, FoldedStream, LoraShrink, LowRankTerm, Matmul, MatrixShape, Output, Quantize, Rows, Tiling,
    UnitFormat, Workspace, logits_stride,
};
use super::super::runtime::Target;
use super::tilings::{BASELINE_CARDS, Case, H100, distinct_cases};
use super::*;

/// Large enough that leaving it out would show.
const NORM_EPS: f32 = 0.25;
const RESIDUAL_MULTIPLIER: f32 = 0.75;
const SQUARES_WIDTH: usize = FoldedStream::SQUARES_WIDTH;
/// Outputs have room for this many more tokens, which must stay untouched.
const GUARD_TOKENS: usize = 2;

/// A matrix and an input on the card, with their product.
struct Problem {
    matrix: EngineMatrix,
    /// `[tokens, columns]`
    input: Buffer<Half>,
    /// `[tokens, rows]`, and for each the most that summing in f32 may cost.
    products: Vec<f32>,
    errors: Vec<f32>,
}

struct Bench<'a> {
    rig: &'a Rig,
    checks: &'a Checks,
    matmul: Matmul,
    workspace: Workspace,
    /// Of the adapters that each matrix has, or 0.
    rank: usize,
    /// Every matrix and input is cut from these, as drawing each its own would take most of the time.
    weights: Vec<f32>,
    inputs: Vec<f32>,
}

impl<'a> Bench<'a> {
    fn new(rig: &'a Rig, checks: &'a Checks, rank: usize) -> Self {
        Self {
            rig,
            checks,
            matmul: Matmul::new(&rig.compiler, NORM_EPS, false, RESIDUAL_MULTIPLIER, rank),
            rank,
            workspace: rig.gpu.carve(|carver| Workspace::carve(carver, rig.compiler.target)).unwrap(),
            weights: noise(1, 10 << 20, 0.05),
            inputs: noise(2, 7 << 20, 1.0 / 16.0),
        }
    }

    fn problem(&self, shape: MatrixShape, tokens: usize) -> Problem {
        let MatrixShape { rows, columns, .. } = shape;
        let (mut matrix, weights) = load_matrix(self.rig, shape, &self.weights[..rows * columns]);
        let input = self.rig.put_half(&self.inputs[..tokens * columns]);
        let mut inputs = Tensor::from_vec(self.rig.get_half(input), (tokens, columns), &Host::Cpu).unwrap();
        let mut weights = Tensor::from_vec(weights, (rows, columns), &Host::Cpu).unwrap().t().unwrap();
        if self.rank > 0 {
            let (term, shrunk, b) = self.adapters(shape, input, &inputs);
            matrix.low_rank = term;
            inputs = Tensor::cat(&[inputs, shrunk], 1).unwrap();
            weights = Tensor::cat(&[weights, b.t().unwrap()], 0).unwrap();
        }
        let magnitudes = inputs.abs().unwrap().matmul(&weights.abs().unwrap()).unwrap();
        // The tensor cores add 16 products at a time, and truncate, which costs two roundings.
        let sum_error = 2.0 * F32_ROUNDING * inputs.dim(1).unwrap().div_ceil(16) as f32;
        Problem {
            matrix,
            input,
            products: flat(&inputs.matmul(&weights).unwrap()),
            errors: flat(&magnitudes).iter().map(|magnitude| sum_error * magnitude).collect(),
        }
    }

    /// Checks the shrunk input. Also returns the adapters as more columns of the input and of the matrix.
    fn adapters(&self, shape: MatrixShape, input: Buffer<Half>, inputs: &Tensor) -> (LowRankTerm, Tensor, Tensor) {
        let (rig, rank, MatrixShape { rows, columns, .. }) = (self.rig, self.rank, shape);
        let ends = match shape.epilogue {
            Epilogue::Store => vec![32, 48, rows],
            Epilogue::SwiGlu => vec![rows / 2, rows],
            Epilogue::Residual => vec![rows],
        };
        let (lora, tokens) = (Lora { rank, alpha: 1.5 * rank as f32, merged: false }, input.len() / columns);
        let factors = noise(3, rank * (ends.len() * columns + rows), 0.1);
        let (width, room) = (LoraShrink::width(rank), rig.poisoned((tokens + 1) * LoraShrink::width(rank)));
        let term =
            LoraShrink::new(&rig.compiler, lora).run(&rig.gpu, rig.put_half(&factors), &ends, input, columns, room);
        self.checks.require("shrinking wrote past its tokens", rig.is_poisoned(room.skip(tokens * width)));
        let all = Tensor::from_vec(rig.get_half(room.first(tokens * width)), (tokens, width), &Host::Cpu).unwrap();

        let (mut factors, mut shrunk, mut wide_b) = (&factors[..], Vec::new(), Vec::new());
        for (adapter, (&first, &end)) in [0].iter().chain(&ends).zip(&ends).enumerate() {
            let [a, b] = [(rank, columns), (end - first, rank)].map(|(rows, columns)| {
                Tensor::from_slice(factors.split_off(..rows * columns).unwrap(), (rows, columns), &Host::Cpu).unwrap()
            });
            let actual = all.narrow(1, adapter * rank.next_multiple_of(16), rank).unwrap();
            let expected = flat(&(inputs.matmul(&a.t().unwrap()).unwrap() * 1.5).unwrap());
            let sum_error = F32_ARITHMETIC * largest_magnitude(&expected);
            let tolerance = |at| half_rounding(rig.precision, expected[at]) + sum_error;
            self.checks.within(format!("shrunk, {shape:?}, {rig}"), &flat(&actual), &expected, tolerance);
            shrunk.push(actual);
            wide_b.push(b.pad_with_zeros(0, first, rows - end).unwrap());
        }
        (term.unwrap(), Tensor::cat(&shrunk, 1).unwrap(), Tensor::cat(&wide_b, 1).unwrap())
    }

    fn check(&self, problem: &Problem, tokens: usize, tiling: Tiling) {
        let what = format!("{:?}, {tiling:?}, {tokens} tokens, {}", problem.matrix.shape, self.rig);
        let run = |stream, output| {
            self.matmul
                .run_tiled(&self.rig.gpu, (problem.matrix, tiling), tokens, stream, output, self.workspace)
                .unwrap_or_else(|error| panic!("{what}: {error:#}"))
        };
        match problem.matrix.shape.epilogue {
            Epilogue::Store => self.check_store(&what, problem, tokens, run),
            Epilogue::SwiGlu => self.check_swiglu(&what, problem, tokens, run),
            Epilogue::Residual => self.check_residual(&what, problem, tokens, run),
        }
    }

    /// A stream that feeds the input to a product, with the products and their errors once its norm is completed.
    fn normalised(&self, problem: &Problem, tokens: usize) -> (FoldedStream, Vec<f32>, Vec<f32>) {
        let MatrixShape { rows, columns, .. } = problem.matrix.shape;
        // Each token has a root mean square of its own, so that another's factor shows.
        let parts = columns / SQUARES_WIDTH;
        let squares: Vec<f32> = (0..tokens * parts).map(|at| (32 + 5 * (at / parts) + at % parts % 7) as f32).collect();
        let factor = |squares: &[f32]| (squares.iter().sum::<f32>() / columns as f32 + NORM_EPS).sqrt().recip();
        let factors: Vec<f32> = squares.chunks(parts).map(|squares| factor(squares) / FoldedStream::SCALE).collect();
        let scaled = |values: &[f32]| (0..tokens * rows).map(|at| values[at] * factors[at / rows]).collect();
        // These epilogues never touch the residual, so any memory of its size serves.
        let residual = self.rig.gpu.allocate(tokens * columns).unwrap();
        let stream = FoldedStream { residual, weighted: problem.input, squares: self.rig.put(&squares) };
        (stream, scaled(&problem.products), scaled(&problem.errors))
    }

    fn check_store(&self, what: &str, problem: &Problem, tokens: usize, run: impl Fn(FoldedStream, Output)) {
        let (rig, rows) = (self.rig, problem.matrix.shape.rows);
        let (stream, expected, errors) = self.normalised(problem, tokens);
        let stride = logits_stride(rows);
        let output = rig.poisoned((tokens + GUARD_TOKENS) * stride);
        run(stream, Output::Store(output));
        let padded = rig.get(output.first(tokens * stride));
        let actual: Vec<f32> = padded.chunks(stride).flat_map(|row| &row[..rows]).copied().collect();
        self.checks.within(what, &actual, &expected, |at| errors[at] + F32_ARITHMETIC * expected[at].abs());
        self.checks.require(format!("{what}: wrote past its tokens"), rig.is_poisoned(output.skip(tokens * stride)));
    }

    fn check_swiglu(&self, what: &str, problem: &Problem, tokens: usize, run: impl Fn(FoldedStream, Output)) {
        const STEEPEST_SILU: f32 = 1.1;
        let (rig, width) = (self.rig, problem.matrix.shape.rows / 2);
        let (stream, products, errors) = self.normalised(problem, tokens);
        let output = rig.poisoned((tokens + GUARD_TOKENS) * width);
        run(stream, Output::SwiGlu(output));
        let gate_and_up = |at: usize| (at + at / width * width, at + at / width * width + width);
        let silu = |gate: usize| products[gate] / (1.0 + (-products[gate]).exp());
        let expected: Vec<f32> =
            (0..tokens * width).map(gate_and_up).map(|(gate, up)| silu(gate) * products[up]).collect();
        self.checks.within(what, &rig.get_half(output.first(tokens * width)), &expected, |at| {
            let (gate, up) = gate_and_up(at);
            let carried = STEEPEST_SILU * errors[gate] * products[up].abs() + silu(gate).abs() * errors[up];
            carried + F32_ARITHMETIC * expected[at].abs() + half_rounding(rig.precision, expected[at])
        });
        self.checks.require(format!("{what}: wrote past its tokens"), rig.is_poisoned(output.skip(tokens * width)));
    }

    fn check_residual(&self, what: &str, problem: &Problem, tokens: usize, run: impl Fn(FoldedStream, Output)) {
        let (rig, rows) = (self.rig, problem.matrix.shape.rows);
        let (before, next_norm) = (&self.inputs[1..=tokens * rows], noise(4, rows, 1.0));
        let stream = poisoned_stream(rig, (tokens + GUARD_TOKENS) * rows);
        rig.gpu.upload(before, stream.residual).unwrap();
        run(stream, Output::Residual { input: problem.input, next_norm: rig.put(&next_norm) });
        let add = |(before, product)| before + product * RESIDUAL_MULTIPLIER;
        let expected: Vec<f32> = before.iter().zip(&problem.products).map(add).collect();
        let residual = rig.get(stream.residual.first(tokens * rows));
        self.checks.within(what, &residual, &expected, |at| problem.errors[at] + F32_ARITHMETIC * expected[at].abs());
        check_folded_norm(rig, self.checks, what, stream, tokens, &next_norm);
    }
}

/// The matrix on the card, and the values that it then holds.
pub fn load_matrix(rig: &Rig, shape: MatrixShape, values: &[f32]) -> (EngineMatrix, Vec<f32>) {
    if shape.format == UnitFormat::NATIVE {
        let halves = rig.put_half(values);
        return (EngineMatrix::new(shape, halves.cast()), rig.get_half(halves));
    }
    let format = Format::QUANTIZED.into_iter().find(|&format| shape.format == format.into()).unwrap();
    let (matrix, rows) = (EngineMatrix::new(shape, rig.poisoned(shape.bytes())), Rows { range: 0..shape.rows, format });
    let (quantize, dequantized) = (Quantize::new(&rig.compiler, [(format, shape.format)]), rig.poisoned(values.len()));
    quantize.run(&rig.gpu, rig.put(values), &rows, rig.poisoned(rows.block_bytes(shape.columns)), matrix).unwrap();
    quantize.dequantize(&rig.gpu, matrix, dequantized).unwrap();
    (matrix, rig.get_half(dequantized))
}

pub fn poisoned_stream(rig: &Rig, len: usize) -> FoldedStream {
    FoldedStream {
        residual: rig.poisoned(len),
        weighted: rig.poisoned(len),
        squares: rig.poisoned(len / SQUARES_WIDTH),
    }
}

/// The rest of a `poisoned_stream` follows from the residual of its first tokens, and nothing after those is written.
pub fn check_folded_norm(rig: &Rig, checks: &Checks, what: &str, stream: FoldedStream, tokens: usize, norm: &[f32]) {
    let len = tokens * norm.len();
    let residual = rig.get(stream.residual.first(len));
    let weighted: Vec<f32> = (0..len).map(|at| residual[at] * norm[at % norm.len()] * FoldedStream::SCALE).collect();
    checks.within(format!("{what}, weighted"), &rig.get_half(stream.weighted.first(len)), &weighted, |at| {
        half_rounding(rig.precision, weighted[at]) + F32_ARITHMETIC * weighted[at].abs()
    });
    let squares: Vec<f32> = residual.chunks(SQUARES_WIDTH).map(|run| l2_norm(run).powi(2)).collect();
    let actual = rig.get(stream.squares.first(len / SQUARES_WIDTH));
    checks.within(format!("{what}, squares"), &actual, &squares, |at| F32_ARITHMETIC * squares[at]);
    let untouched = rig.is_poisoned(stream.residual.skip(len))
        && rig.is_poisoned(stream.weighted.skip(len))
        && rig.is_poisoned(stream.squares.skip(len / SQUARES_WIDTH));
    checks.require(format!("{what}: wrote past its tokens"), untouched);
}

/// A kernel depends on its matrix's columns but not on its rows, so a few blocks of rows stand for all.
fn with_few_rows(Case { shape, tiling }: Case) -> MatrixShape {
    let rows = match shape.epilogue {
        // A vocabulary may end anywhere.
        Epilogue::Store => tiling.rows + 27,
        Epilogue::Residual | Epilogue::SwiGlu => 2 * tiling.rows,
    };
    MatrixShape { rows, ..shape }
}

/// One whole tile of tokens, and a part of the next.
fn tokens_for(tiling: Tiling) -> usize {
    tiling.tokens + 5
}

fn check_cases(rig: &Rig, checks: &Checks, cases: &[Case], rank: usize) {
    let bench = Bench::new(rig, checks, rank);
    let (mut shapes, mut tilings) = (Vec::new(), HashMap::<_, Vec<Tiling>>::new());
    for case in cases {
        let shape = with_few_rows(*case);
        if !tilings.contains_key(&shape) {
            shapes.push(shape);
        }
        tilings.entry(shape).or_default().push(case.tiling);
    }
    // All compile in the background, in the order of their use.
    Quantize::new(&rig.compiler, Format::QUANTIZED.map(|format| (format, format.into())));
    for &shape in &shapes {
        tilings[&shape].iter().for_each(|&tiling| bench.matmul.prepare_tiled(shape, tiling));
    }
    for shape in shapes {
        let problem = bench.problem(shape, tilings[&shape].iter().copied().map(tokens_for).max().unwrap());
        tilings[&shape].iter().for_each(|&tiling| bench.check(&problem, tokens_for(tiling), tiling));
    }
}

/// The Hopper path runs an H100's tilings, and the baseline those of every other card that fit the one at hand.
fn cases_for(card: &Card) -> Vec<Case> {
    let mut cases = distinct_cases(if card.target.hopper { &[H100] } else { &BASELINE_CARDS });
    let Target { hopper, shared_bytes, .. } = card.target;
    cases.retain(|case| case.tiling.shared_layout(case.shape.format, hopper).bytes <= shared_bytes);
    cases
}

#[test]
#[ignore = "needs a GPU"]
fn every_tiling_of_a_real_shape_matches_the_host() {
    let checks = Checks::default();
    std::thread::scope(|scope| {
        for card in cards() {
            let checks = &checks;
            scope.spawn(move || {
                check_cases(&Rig::new(&card, card.target, Precision::Bf16), checks, &cases_for(&card), 0)
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_and_epilogue_matches_the_host_in_fp16() {
    let checks = Checks::default();
    for card in cards() {
        let (mut cases, mut seen) = (cases_for(&card), HashSet::new());
        cases.retain(|case| seen.insert((case.shape.format, case.shape.epilogue)));
        check_cases(&Rig::new(&card, card.target, Precision::Fp16), &checks, &cases, 0);
    }
}

/// The term does not depend on the weights' format, or on the pipeline's depth.
#[test]
#[ignore = "needs a GPU"]
fn adapters_add_their_term_in_every_tiling() {
    let checks = Checks::default();
    for card in cards() {
        let (mut cases, mut seen) = (cases_for(&card), HashSet::new());
        cases.retain(|Case { shape, tiling }| {
            seen.insert((shape.epilogue, tiling.rows, tiling.tokens, tiling.split_k, tiling.consumers))
        });
        check_cases(&Rig::new(&card, card.target, Precision::Bf16), &checks, &cases, 21);
    }
}

/// Qwen3-0.6B's layer, as the rule cuts it for the card at hand: many blocks, and whole tiles of tokens too.
#[test]
#[ignore = "needs a GPU"]
fn whole_matrices_match_the_host() {
    const BATCHES: [usize; 4] = [1, 40, 256, 700];
    let shapes = [
        (Format::Q4K, Epilogue::Store, 4096, 1024),
        (Format::Native, Epilogue::SwiGlu, 6144, 1024),
        (Format::Q8K, Epilogue::Residual, 1024, 3072),
    ]
    .map(|(format, epilogue, rows, columns)| MatrixShape { format: format.into(), epilogue, rows, columns });
    let checks = Checks::default();
    for rig in Rig::each() {
        let bench = Bench::new(&rig, &checks, 0);
        for shape in shapes {
            let tilings = BATCHES.map(|tokens| Tiling::choose(shape, tokens, rig.compiler.target));
            tilings.into_iter().for_each(|tiling| bench.matmul.prepare_tiled(shape, tiling));
            let problem = bench.problem(shape, BATCHES[BATCHES.len() - 1]);
            BATCHES.into_iter().zip(tilings).for_each(|(tokens, tiling)| bench.check(&problem, tokens, tiling));
        }
    }
}
