//! Additions to candle's autograd: a given gradient, a quicker linear layer, and functions that run piece by piece.

use std::ops::Range;
use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CustomOp1, CustomOp2, Device, Layout, Result, Shape, Storage, Tensor, Var, bail};
use rayon::prelude::*;

/// Rows in a piece of element-wise work: few enough to stay in a core's cache.
const PIECE_ROWS: usize = 16;

/// By an operation's input, and by its weights.
type Gradients = (Option<Tensor>, Option<Tensor>);

/// Lends a contiguous tensor's values, without a copy.
pub fn with_values<T>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("the tensor is not on the CPU") };
    Ok(read(values(storage, layout)?))
}

fn values<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [f32]> {
    let Some((start, end)) = layout.contiguous_offsets() else { bail!("the tensor is not contiguous") };
    Ok(&storage.as_slice()?[start..end])
}

pub fn add_into(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

/// The gradients of the variables behind `output`, given the loss's `gradient` by `output`.
pub fn backward_from(output: &Tensor, gradient: &Tensor) -> Result<GradStore> {
    output.apply_op1(GivenGradient(gradient.detach()))?.backward()
}

pub fn gradient_of(gradients: &GradStore, variable: &Tensor) -> Result<Tensor> {
    let Some(gradient) = gradients.get(variable) else { bail!("autograd dropped a gradient") };
    Ok(gradient.detach())
}

/// Stands for the rest of a loss, of which only the gradient is known.
struct GivenGradient(Tensor);

impl CustomOp1 for GivenGradient {
    fn name(&self) -> &'static str {
        "given-gradient"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

/// `input` times the transpose of `weights`.
pub fn linear(input: &Tensor, weights: &Tensor) -> Result<Tensor> {
    // In this order the weights are read as they lie, which for a few rows is nearly twice as quick.
    if input.dim(0)? <= 32 { weights.matmul(&input.t()?)?.t()?.contiguous() } else { input.apply_op2(weights, Linear) }
}

/// Candle would build the gradient of a transposed view transposed, and be slow to turn it back.
struct Linear;

impl CustomOp2 for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
        weights: &CpuStorage,
        weights_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (rows, inputs) = layout.shape().dims2()?;
        let outputs = weights_layout.dims()[0];
        let product = input.matmul(weights, (1, rows, outputs, inputs), layout, &weights_layout.transpose(0, 1)?)?;
        Ok((product, (rows, outputs).into()))
    }

    fn bwd(&self, input: &Tensor, weights: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Gradients> {
        Ok((Some(gradient.matmul(weights)?.detach()), Some(gradient.t()?.matmul(input)?.detach())))
    }
}

/// Some rows of an output. They depend on the input's `context` rows, followed by these same rows.
#[derive(Clone, Debug, Default)]
pub struct Piece {
    pub context: [Range<usize>; 2],
    pub rows: Range<usize>,
}

impl Piece {
    /// Covers `rows` with pieces of at most `size` rows that have no context.
    pub fn cover(rows: Range<usize>, size: usize) -> impl Iterator<Item = Self> {
        rows.clone().step_by(size).map(move |start| Self { rows: start..rows.end.min(start + size), ..Self::default() })
    }

    fn input_ranges(&self, width: usize) -> impl Iterator<Item = Range<usize>> {
        self.context.iter().chain([&self.rows]).map(move |rows| rows.start * width..rows.end * width)
    }

    fn input(&self, whole: &[f32], width: usize) -> Result<Var> {
        let values = self.input_ranges(width).map(|range| &whole[range]).collect::<Vec<_>>().concat();
        let rows = values.len() / width;
        Var::from_vec(values, (rows, width), &Device::Cpu)
    }
}

pub fn row_pieces(input: &Tensor) -> Result<Arc<[Piece]>> {
    Ok(Piece::cover(0..input.dim(0)?, PIECE_ROWS).collect())
}

/// RMSNorm of each row.
pub fn norm(stream: &Tensor, weights: &Tensor, eps: f32) -> Result<Tensor> {
    piecewise(stream, Some(weights), &row_pieces(stream)?, move |_, rows, weights| {
        candle_nn::ops::rms_norm_slow(rows, weights, eps)
    })
}

/// Joins `function(rows, input rows, weights)` over `pieces`, which cover the input's rows in order. Candle
/// keeps every intermediate result. Pieces stay in cache, run on all cores and keep nothing: the backward pass
/// computes each again and differentiates it with autograd.
pub fn piecewise<F>(input: &Tensor, weights: Option<&Tensor>, pieces: &Arc<[Piece]>, function: F) -> Result<Tensor>
where
    F: Fn(Range<usize>, &Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
{
    let weights = match weights {
        Some(weights) => weights.clone(),
        // The operation always has two operands.
        None => Tensor::new(&[0f32], &Device::Cpu)?,
    };
    input.apply_op2(&weights, Piecewise { pieces: pieces.clone(), function })
}

struct Piecewise<F> {
    pieces: Arc<[Piece]>,
    function: F,
}

impl<F: Fn(Range<usize>, &Tensor, &Tensor) -> Result<Tensor> + Sync> CustomOp2 for Piecewise<F> {
    fn name(&self) -> &'static str {
        "piecewise"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
        weights: &CpuStorage,
        weights_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let input = values(input, layout)?;
        let (rows, width) = layout.shape().dims2()?;
        let weights = Tensor::new(values(weights, weights_layout)?, &Device::Cpu)?;
        let run = |piece: &Piece| {
            (self.function)(piece.rows.clone(), piece.input(input, width)?.as_tensor(), &weights)?
                .flatten_all()?
                .to_vec1()
        };
        let output = self.pieces.par_iter().map(run).collect::<Result<Vec<Vec<f32>>>>()?.concat();
        let shape = (rows, output.len() / rows).into();
        Ok((CpuStorage::F32(output), shape))
    }

    fn bwd(&self, input: &Tensor, weights: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Gradients> {
        let width = input.dim(1)?;
        // Autograd keeps only the gradients of variables.
        let weights = &Var::from_tensor(weights)?.into_inner();
        let differentiate = |piece: &Piece| -> Result<(Tensor, Option<Tensor>)> {
            let input = with_values(input, |whole| piece.input(whole, width))??;
            let output = (self.function)(piece.rows.clone(), &input, weights)?;
            let gradients = backward_from(&output, &gradient.narrow(0, piece.rows.start, piece.rows.len())?)?;
            Ok((gradient_of(&gradients, &input)?, gradients.get(weights).map(Tensor::detach)))
        };
        let (mut d_input, mut d_weights) = (vec![0.0; input.elem_count()], vec![0.0; weights.elem_count()]);
        // A few pieces at a time bound the memory. They add up in order, whatever the number of threads.
        for pieces in self.pieces.chunks(4 * rayon::current_num_threads()) {
            let results = pieces.par_iter().map(differentiate).collect::<Result<Vec<_>>>()?;
            for (piece, (of_input, of_weights)) in pieces.iter().zip(results) {
                with_values(&of_input, |mut rest| {
                    for range in piece.input_ranges(width) {
                        add_into(&mut d_input[range.clone()], rest);
                        rest = &rest[range.len()..];
                    }
                })?;
                if let Some(of_weights) = of_weights {
                    with_values(&of_weights, |values| add_into(&mut d_weights, values))?;
                }
            }
        }
        let shaped = |values, like: &Tensor| Tensor::from_vec(values, like.shape(), &Device::Cpu).map(Some);
        Ok((shaped(d_input, input)?, shaped(d_weights, weights)?))
    }
}
