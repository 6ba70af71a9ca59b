//! Row-major matrix products through cuBLASLt, with 16-bit operands and f32 sums.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;

use anyhow::{Context, Result, ensure};
use cudarc::cublaslt::sys;

use super::cublas_lt::CublasLt;
use super::{Buffer, Gpu, Half};
use crate::backend::Precision;

/// Micro-batches differ in length, so shapes keep coming. Past this many, the plans are made afresh.
const KEPT_PLANS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    rows: usize,
    columns: usize,
    stride: usize,
    transposed: bool,
}

impl Shape {
    /// Rows and columns as the product sees them.
    fn seen(self) -> (usize, usize) {
        if self.transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }
}

pub struct Operand<T> {
    buffer: Buffer<T>,
    shape: Shape,
}

impl<T> Clone for Operand<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Operand<T> {}

impl<T> Operand<T> {
    #[track_caller]
    pub fn new(buffer: Buffer<T>, rows: usize, columns: usize) -> Self {
        Self {
            buffer: buffer.first(rows * columns),
            shape: Shape { rows, columns, stride: columns, transposed: false },
        }
    }

    /// Some of the columns, as stored.
    pub fn columns(self, start: usize, columns: usize) -> Self {
        assert!(start + columns <= self.shape.columns && !self.shape.transposed);
        Self { buffer: self.buffer.skip(start), shape: Shape { columns, ..self.shape } }
    }

    pub fn transposed(self) -> Self {
        Self { shape: Shape { transposed: !self.shape.transposed, ..self.shape }, ..self }
    }
}

/// `scale * left * right + addend`, where `T` is `Half` or `f32`.
pub struct Product<T> {
    left: Operand<Half>,
    right: Operand<Half>,
    scale: f32,
    addend: Option<Operand<T>>,
}

impl<T> Product<T> {
    pub fn of(left: Operand<Half>, right: Operand<Half>) -> Self {
        Self { left, right, scale: 1.0, addend: None }
    }

    pub fn times(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The addend has the output's shape, and may be the output.
    pub fn plus(self, addend: impl Into<Option<Operand<T>>>) -> Self {
        Self { addend: addend.into(), ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    /// Right, left, output: cuBLASLt is column-major, so it computes the transposed product.
    shapes: [Shape; 3],
    f32_output: bool,
    /// In bytes, up to the 256 that cuBLASLt assumes unless told.
    alignment: u32,
}

struct Plan {
    library: &'static CublasLt,
    description: sys::cublasLtMatmulDesc_t,
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: each handle is released once, and cuBLASLt keeps none past a call.
        unsafe {
            (self.library.cublasLtMatmulDescDestroy)(self.description);
            for &layout in &self.layouts {
                (self.library.cublasLtMatrixLayoutDestroy)(layout);
            }
        }
    }
}

pub struct Blas {
    library: &'static CublasLt,
    handle: sys::cublasLtHandle_t,
    half: sys::cudaDataType,
    workspace: Buffer<u8>,
    plans: RefCell<HashMap<Problem, Plan>>,
}

impl Blas {
    const WORKSPACE_BYTES: usize = 32 << 20;

    /// cuBLASLt must have been loaded.
    pub fn new(gpu: &Gpu, precision: Precision) -> Result<Self> {
        let half = match precision {
            Precision::Bf16 => sys::cudaDataType::CUDA_R_16BF,
            Precision::Fp16 => sys::cudaDataType::CUDA_R_16F,
        };
        let workspace = gpu.allocate(Self::WORKSPACE_BYTES)?;
        let (library, mut handle) = (CublasLt::loaded()?, ptr::null_mut());
        // SAFETY: the pointer is to a live variable.
        unsafe { (library.cublasLtCreate)(&mut handle) }.result().context("starting cuBLASLt")?;
        Ok(Self { library, handle, half, workspace, plans: RefCell::default() })
    }

    pub fn run<T>(&self, gpu: &Gpu, product: Product<T>, output: Operand<T>) -> Result<()> {
        let Product { left, right, scale, addend } = product;
        let ((rows, inner), (right_inner, columns)) = (left.shape.seen(), right.shape.seen());
        assert!(inner == right_inner && (rows, columns) == (output.shape.rows, output.shape.columns));
        assert!(!output.shape.transposed && addend.is_none_or(|addend| addend.shape == output.shape));
        let [a, b, c, d] = [
            right.buffer.address(),
            left.buffer.address(),
            addend.unwrap_or(output).buffer.address(),
            output.buffer.address(),
        ];
        let problem = Problem {
            shapes: [right.shape, left.shape, output.shape],
            f32_output: size_of::<T>() == 4,
            alignment: 1 << (a | b | c | d | 256).trailing_zeros(),
        };
        let failure = || format!("cuBLASLt, on a product of {rows} x {inner} by {inner} x {columns}");
        let mut plans = self.plans.borrow_mut();
        if plans.len() > KEPT_PLANS {
            plans.clear();
        }
        let plan = match plans.entry(problem) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.plan(problem).with_context(failure)?),
        };
        let beta: f32 = if addend.is_some() { 1.0 } else { 0.0 };
        let [a_layout, b_layout, d_layout] = [0, 1, 2].map(|operand| plan.layouts[operand]);
        // SAFETY: each operand's buffer covers its layout's shape, and the scalars are read before the call returns.
        unsafe {
            (self.library.cublasLtMatmul)(
                self.handle,
                plan.description,
                pointer(&scale),
                a as _,
                a_layout,
                b as _,
                b_layout,
                pointer(&beta),
                c as _,
                d_layout,
                d as _,
                d_layout,
                &plan.algorithm,
                self.workspace.address() as _,
                self.workspace.bytes(),
                gpu.stream().cast(),
            )
        }
        .result()
        .with_context(failure)
    }

    fn plan(&self, problem: Problem) -> Result<Plan> {
        use sys::cublasLtMatmulDescAttributes_t::*;
        let (library, f32_type) = (self.library, sys::cudaDataType::CUDA_R_32F);
        let types = [self.half, self.half, if problem.f32_output { f32_type } else { self.half }];
        // SAFETY: the handles are live, and each attribute is passed with its documented type and size.
        unsafe {
            let (mut description, sums) = (ptr::null_mut(), sys::cublasComputeType_t::CUBLAS_COMPUTE_32F);
            (library.cublasLtMatmulDescCreate)(&mut description, sums, f32_type).result()?;
            let algorithm = sys::cublasLtMatmulAlgo_t { data: [0; 8] };
            let mut plan = Plan { library, description, layouts: Vec::new(), algorithm };
            for (shape, element) in problem.shapes.into_iter().zip(types) {
                let (mut layout, Shape { rows, columns, stride, .. }) = (ptr::null_mut(), shape);
                (library.cublasLtMatrixLayoutCreate)(&mut layout, element, columns as u64, rows as u64, stride as i64)
                    .result()?;
                plan.layouts.push(layout);
            }
            for (attribute, shape) in
                [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB].into_iter().zip(problem.shapes)
            {
                let transposed = i32::from(shape.transposed);
                (library.cublasLtMatmulDescSetAttribute)(description, attribute, pointer(&transposed), 4).result()?;
            }
            plan.algorithm = self.first_suggestion(&plan, problem.alignment)?;
            Ok(plan)
        }
    }

    /// An algorithm chosen by timing would change a run's bits from start to start.
    fn first_suggestion(&self, plan: &Plan, alignment: u32) -> Result<sys::cublasLtMatmulAlgo_t> {
        use sys::cublasLtMatmulPreferenceAttributes_t::*;
        // Partial sums of a split product stay in f32.
        const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
        let (library, workspace) = (self.library, self.workspace.bytes() as u64);
        let (set, suggest) = (library.cublasLtMatmulPreferenceSetAttribute, library.cublasLtMatmulAlgoGetHeuristic);
        let [a, b, d] = [0, 1, 2].map(|operand| plan.layouts[operand]);
        // SAFETY: the handles are live, each attribute is passed with its documented type and size, and zeros are a
        // valid suggestion.
        unsafe {
            let mut preference = ptr::null_mut();
            (library.cublasLtMatmulPreferenceCreate)(&mut preference).result()?;
            set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, pointer(&workspace), 8).result()?;
            for (attribute, value) in [
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, REDUCE_IN_COMPUTE_TYPE),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment),
            ] {
                set(preference, attribute, pointer(&value), 4).result()?;
            }
            let (mut suggestion, mut count): (sys::cublasLtMatmulHeuristicResult_t, _) = (std::mem::zeroed(), 0);
            let status = suggest(self.handle, plan.description, a, b, d, d, preference, 1, &mut suggestion, &mut count);
            (library.cublasLtMatmulPreferenceDestroy)(preference).result()?;
            status.result()?;
            ensure!(count == 1, "it has no algorithm for this product");
            suggestion.state.result()?;
            Ok(suggestion.algo)
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _alone = super::gpu::between_captures();
        // SAFETY: the handle is released once.
        unsafe { (self.library.cublasLtDestroy)(self.handle) };
    }
}

fn pointer<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}
