//! The functions of cuBLASLt that `Blas` calls.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t, cublasLtMatmulDesc_t as Description,
    cublasLtMatmulDescAttributes_t, cublasLtMatmulHeuristicResult_t, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t, cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status, cudaDataType,
    cudaStream_t,
};

use super::Target;
use super::libraries::{Library, Loaded, Missing, functions, search};

type Input = *const c_void;

functions! {
    CublasLt {
        cublasLtGetVersion() -> usize;
        cublasLtCreate(*mut Handle) -> Status;
        cublasLtDestroy(Handle) -> Status;
        cublasLtMatmulDescCreate(*mut Description, cublasComputeType_t, cudaDataType) -> Status;
        cublasLtMatmulDescSetAttribute(Description, cublasLtMatmulDescAttributes_t, Input, usize) -> Status;
        cublasLtMatmulDescDestroy(Description) -> Status;
        cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64) -> Status;
        cublasLtMatrixLayoutDestroy(Layout) -> Status;
        cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
        cublasLtMatmulPreferenceSetAttribute(Preference, cublasLtMatmulPreferenceAttributes_t, Input, usize) -> Status;
        cublasLtMatmulPreferenceDestroy(Preference) -> Status;
        cublasLtMatmulAlgoGetHeuristic(
            Handle, Description, Layout, Layout, Layout, Layout, Preference,
            c_int, *mut cublasLtMatmulHeuristicResult_t, *mut c_int,
        ) -> Status;
        cublasLtMatmul(
            Handle, Description, Input, Input, Layout, Input, Layout, Input, Input, Layout, *mut c_void, Layout,
            *const cublasLtMatmulAlgo_t, *mut c_void, usize, cudaStream_t,
        ) -> Status;
    }
}

static LOADED: OnceLock<Loaded<CublasLt>> = OnceLock::new();

impl Library for CublasLt {
    const STEM: &str = "libcublasLt";
    const WHEEL: &str = "nvidia-cublas";

    fn address(&self) -> *const c_void {
        self.cublasLtGetVersion as *const c_void
    }

    fn try_on(&self, target: Target, _: &Path) -> Result<String> {
        // SAFETY: it has no preconditions.
        let version = unsafe { (self.cublasLtGetVersion)() };
        let (major, minor, patch) = (version / 10_000, version / 100 % 100, version % 100);
        let has_kernels = target.architecture < 100 || (major, minor) >= (12, 8);
        ensure!(has_kernels, "cuBLASLt {major}.{minor} has no kernels for Blackwell, which needs 12.8");
        Ok(format!("{major}.{minor}.{patch}"))
    }
}

impl CublasLt {
    /// The first call that succeeds decides for the whole process.
    pub fn load(newest: u32, target: Target) -> Result<&'static Loaded<Self>, Missing> {
        LOADED.get().map_or_else(|| search(newest, target).map(|found| LOADED.get_or_init(|| found)), Ok)
    }

    pub fn loaded() -> Result<&'static Loaded<Self>> {
        LOADED.get().context("cuBLASLt has not been loaded")
    }
}
