//! cuBLASLt's descriptors, and its choice of algorithm for one problem.

use std::ffi::c_void;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cudaDataType};
use cudarc::driver::sys::{CUdeviceptr, CUstream};

use crate::error::{Error, Result};

/// What every matrix, scale table and bias is aligned to, in bytes.
pub(crate) const ALIGNMENT: u64 = 16;

/// Column-major `D = Aᵀ·B`, the one form that FP8 has: A is `k` by `m`, B `k` by `n`, D `m` by `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Of A, B and D.
    pub leading: [usize; 3],
    /// Of A, B and D.
    pub types: [cudaDataType; 3],
    pub compute: cublasComputeType_t,
    /// Of A and B, for FP8.
    pub scales: Option<[ScaleMode; 2]>,
    /// Whether `m` values of D's type are added to each column.
    pub bias: bool,
    pub fast_accumulation: bool,
}

/// `cublasLtMatmulMatrixScale_t`, which cudarc has in full only from CUDA 12.9 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScaleMode {
    Scalar = 0,
    OuterVector = 3,
    Vector128 = 4,
    Block128x128 = 5,
}

/// `cublasLtMatmulDescAttributes_t`, whose scale modes cudarc has only from CUDA 12.8 on.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Attribute {
    TransposeA = 3,
    Epilogue = 7,
    BiasPointer = 8,
    AScalePointer = 17,
    BScalePointer = 18,
    FastAccumulation = 25,
    AScaleMode = 31,
    BScaleMode = 32,
}

unsafe extern "C" {
    fn cublasLtMatmulDescSetAttribute(
        descriptor: sys::cublasLtMatmulDesc_t,
        attribute: Attribute,
        value: *const c_void,
        bytes: usize,
    ) -> sys::cublasStatus_t;
}

/// Where one call's data is. What the problem does not have is ignored.
pub(super) struct Addresses {
    pub a: CUdeviceptr,
    pub b: CUdeviceptr,
    pub d: CUdeviceptr,
    pub scales: [CUdeviceptr; 2],
    pub bias: CUdeviceptr,
    pub workspace: CUdeviceptr,
}

/// A live object of the library's, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

// SAFETY: cuBLASLt's objects are tied to no thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: we own the object, and queued work does not refer to it.
        let _ = unsafe { self.1(self.0) };
    }
}

pub(super) struct Handle(Owned<sys::cublasLtContext>);

impl Handle {
    pub(super) fn new() -> Result<Self> {
        let handle = result::create_handle().map_err(failed("cublasLtCreate"))?;
        Ok(Self(Owned(handle, result::destroy_handle)))
    }
}

pub(super) struct Plan {
    descriptors: Descriptors,
    choice: sys::cublasLtMatmulHeuristicResult_t,
}

impl Plan {
    /// Asks for the fastest algorithm that needs no more than `workspace_bytes`.
    ///
    /// The query wants addresses for scales and bias, but only looks at their alignment.
    /// `stand_in` serves for all, and must be aligned no better than they will be.
    pub(super) fn new(
        handle: &Handle,
        problem: &Problem,
        workspace_bytes: usize,
        stand_in: CUdeviceptr,
    ) -> Result<Self> {
        let mut descriptors = Descriptors::new(problem)?;
        descriptors.point_to([stand_in; 2], stand_in)?;
        let preference = preference(workspace_bytes)?;
        let Descriptors {
            operation, a, b, d, ..
        } = &descriptors;
        // SAFETY: the handle and every descriptor are live.
        let choice = unsafe {
            result::get_matmul_algo_heuristic(
                handle.0.0,
                operation.0,
                a.0,
                b.0,
                d.0,
                d.0,
                preference.0,
            )
        }
        .map_err(failed("cublasLtMatmulAlgoGetHeuristic"))?;
        Ok(Self {
            descriptors,
            choice,
        })
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        self.choice.workspaceSize
    }

    /// Queues the product.
    ///
    /// # Safety
    /// The context of `stream` is current. Each address holds what the problem describes until the
    /// work has run, and no other stream uses the workspace.
    pub(super) unsafe fn launch(
        &mut self,
        handle: &Handle,
        at: &Addresses,
        stream: CUstream,
    ) -> Result<()> {
        self.descriptors.point_to(at.scales, at.bias)?;
        let Descriptors {
            operation, a, b, d, ..
        } = &self.descriptors;
        let (alpha, beta) = (1f32, 0f32);
        // SAFETY: the descriptors are live, the scalars are read before the call returns, and the
        // caller answers for the addresses. C is D, which a beta of zero leaves unread.
        unsafe {
            result::matmul(
                handle.0.0,
                operation.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                at.a as _,
                a.0,
                at.b as _,
                b.0,
                at.d as _,
                d.0,
                at.d as _,
                d.0,
                &self.choice.algo,
                at.workspace as _,
                self.choice.workspaceSize,
                stream.cast(),
            )
        }
        .map_err(failed("cublasLtMatmul"))
    }
}

struct Descriptors {
    problem: Problem,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    a: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    b: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    d: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
}

impl Descriptors {
    fn new(problem: &Problem) -> Result<Self> {
        let layout = |index: usize, rows: usize, cols: usize| {
            let (dtype, leading) = (problem.types[index], problem.leading[index]);
            result::create_matrix_layout(dtype, rows as u64, cols as u64, leading as i64)
                .map(|layout| Owned(layout, result::destroy_matrix_layout))
                .map_err(failed("cublasLtMatrixLayoutCreate"))
        };
        let mut this = Self {
            problem: *problem,
            operation: result::create_matmul_desc(problem.compute, cudaDataType::CUDA_R_32F)
                .map(|operation| Owned(operation, result::destroy_matmul_desc))
                .map_err(failed("cublasLtMatmulDescCreate"))?,
            a: layout(0, problem.k, problem.m)?,
            b: layout(1, problem.k, problem.n)?,
            d: layout(2, problem.m, problem.n)?,
        };
        this.set(
            Attribute::TransposeA,
            cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_T,
        )?;
        if problem.bias {
            this.set(
                Attribute::Epilogue,
                sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            )?;
        }
        if problem.fast_accumulation {
            this.set(Attribute::FastAccumulation, 1i8)?;
        }
        // Scalars are the default, and libraries before 12.8 do not know these attributes.
        if let Some([a, b]) = problem
            .scales
            .filter(|&modes| modes != [ScaleMode::Scalar; 2])
        {
            this.set(Attribute::AScaleMode, a as i32)?;
            this.set(Attribute::BScaleMode, b as i32)?;
        }
        Ok(this)
    }

    fn point_to(&mut self, scales: [CUdeviceptr; 2], bias: CUdeviceptr) -> Result<()> {
        if self.problem.scales.is_some() {
            self.set(Attribute::AScalePointer, scales[0])?;
            self.set(Attribute::BScalePointer, scales[1])?;
        }
        if self.problem.bias {
            self.set(Attribute::BiasPointer, bias)?;
        }
        Ok(())
    }

    fn set<T: Copy>(&mut self, attribute: Attribute, value: T) -> Result<()> {
        let value = (&raw const value).cast();
        // SAFETY: the descriptor is live, and the library copies the bytes after checking their number.
        unsafe {
            cublasLtMatmulDescSetAttribute(self.operation.0, attribute, value, size_of::<T>())
        }
        .result()
        .map_err(failed("cublasLtMatmulDescSetAttribute"))
    }
}

fn preference(workspace_bytes: usize) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    use sys::cublasLtMatmulPreferenceAttributes_t::*;
    let preference = result::create_matmul_pref()
        .map(|preference| Owned(preference, result::destroy_matmul_pref))
        .map_err(failed("cublasLtMatmulPreferenceCreate"))?;
    let workspace = (workspace_bytes as u64).to_ne_bytes();
    let alignment = (ALIGNMENT as u32).to_ne_bytes();
    for (attribute, value) in [
        (CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace[..]),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &alignment),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &alignment),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &alignment),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &alignment),
    ] {
        // SAFETY: the preference is live, and the library copies the bytes after checking their number.
        unsafe {
            result::set_matmul_pref_attribute(
                preference.0,
                attribute,
                value.as_ptr().cast(),
                value.len(),
            )
        }
        .map_err(failed("cublasLtMatmulPreferenceSetAttribute"))?;
    }
    Ok(preference)
}

const LIBRARY: &str = "cuBLASLt";

fn failed(call: &'static str) -> impl Fn(CublasError) -> Error {
    move |CublasError(status)| Error::Library {
        library: LIBRARY,
        call,
        code: status as i32,
        message: format!("{status:?}"),
    }
}

/// Whether the library declined the problem, as opposed to failing. Its versions differ in the
/// status that they give for the same problem.
pub(super) fn is_refusal(error: &Error) -> bool {
    use sys::cublasStatus_t::*;
    let refusals = [
        CUBLAS_STATUS_NOT_SUPPORTED,
        CUBLAS_STATUS_INVALID_VALUE,
        CUBLAS_STATUS_ARCH_MISMATCH,
    ];
    matches!(error, Error::Library { library: LIBRARY, code, .. }
        if refusals.iter().any(|&status| status as i32 == *code))
}
