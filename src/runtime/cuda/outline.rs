//! What a captured graph does, in a form that another capture of the same work also has.
//!
//! Two captures differ in the addresses of their temporaries, and in the order of whatever a hash
//! map drives. So an address becomes its offset in its allocation, and the nodes are summed.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUdeviceptr, CUgraphNode, CUgraphNodeType, CUresult};

use crate::error::{During, Result};
use crate::platform::{DRIVER_LIBRARY, load_library};

type GetParamInfo =
    unsafe extern "C" fn(sys::CUfunction, usize, *mut usize, *mut usize) -> CUresult;

/// It came with CUDA 12.4, and we build with older toolkits too.
static GET_PARAM_INFO: LazyLock<Option<GetParamInfo>> = LazyLock::new(|| {
    // SAFETY: the signature is that of cuda.h.
    let function = unsafe {
        load_library(DRIVER_LIBRARY)
            .ok()?
            .get(b"cuFuncGetParamInfo")
    };
    function.ok().map(|function| *function)
});

/// Whether the driver shows enough of a graph to tell two captures apart.
pub(crate) fn can_compare_captures() -> bool {
    GET_PARAM_INFO.is_some()
}

/// A digest of some facts, whatever their order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Outline(u64);

impl Outline {
    pub(super) fn add(&mut self, fact: impl Hash) {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(fact);
        self.0 = self.0.wrapping_add(hash);
    }

    /// Adds each node of `graph`, and gives the number of allocations that it does not free.
    ///
    /// # Safety
    /// The graph is live, and its capture has ended.
    pub(super) unsafe fn add_graph(&mut self, graph: sys::CUgraph) -> Result<usize> {
        let mut temporaries = Temporaries::default();
        // SAFETY: the graph is live, and each node is asked only for the parameters of its type.
        // Those are plain data, which the driver fills.
        unsafe {
            for node in nodes(graph)? {
                let kind = ask(node, sys::cuGraphNodeGetType, "cuGraphNodeGetType")?;
                match kind.assume_init() {
                    CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                        let call = "cuGraphMemAllocNodeGetParams";
                        let params = ask(node, sys::cuGraphMemAllocNodeGetParams, call)?;
                        let params = params.as_ptr();
                        temporaries.0.insert((*params).dptr, (*params).bytesize);
                        self.add((*params).bytesize);
                    }
                    CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE => {
                        let call = "cuGraphMemFreeNodeGetParams";
                        let address = ask(node, sys::cuGraphMemFreeNodeGetParams, call)?;
                        temporaries.0.remove(&address.assume_init());
                    }
                    CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => {
                        let call = "cuGraphMemcpyNodeGetParams";
                        let copy = ask(node, sys::cuGraphMemcpyNodeGetParams, call)?;
                        let copy = copy.as_ptr();
                        let ends = [(*copy).srcDevice, (*copy).dstDevice];
                        self.add((
                            ends.map(|end| temporaries.relative(end)),
                            (*copy).WidthInBytes,
                        ));
                    }
                    CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => {
                        let call = "cuGraphKernelNodeGetParams";
                        let launch = ask(node, sys::cuGraphKernelNodeGetParams_v2, call)?;
                        let launch = launch.assume_init();
                        let numbers = scalar_arguments(&launch).map(|x| temporaries.relative(x));
                        let grid = [launch.gridDimX, launch.gridDimY, launch.gridDimZ];
                        self.add((launch.func, grid, Vec::from_iter(numbers)));
                    }
                    other => self.add(other as u32),
                }
            }
        }
        Ok(temporaries.0.len())
    }
}

/// The sizes of the graph's allocations that are live at one of its nodes, by address.
#[derive(Default)]
struct Temporaries(BTreeMap<CUdeviceptr, usize>);

impl Temporaries {
    /// Whether `number` is an address in one of them, and its offset there or else itself.
    fn relative(&self, number: u64) -> (bool, u64) {
        match self.0.range(..=number).next_back() {
            Some((&start, &size)) if number - start <= size as u64 => (true, number - start),
            _ => (false, number),
        }
    }
}

/// In the order in which the stream queued them.
unsafe fn nodes(graph: sys::CUgraph) -> Result<Vec<CUgraphNode>> {
    let mut count = 0;
    // SAFETY: the caller answers for the graph. Without a list, the driver only counts.
    unsafe { sys::cuGraphGetNodes(graph, ptr::null_mut(), &mut count) }
        .during("cuGraphGetNodes")?;
    let mut nodes = vec![ptr::null_mut(); count];
    if count > 0 {
        // SAFETY: the list has room for `count` nodes.
        unsafe { sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }
            .during("cuGraphGetNodes")?;
    }
    Ok(nodes)
}

/// The answer stays a `MaybeUninit`, since the driver may leave zero in an enum that has no such value.
unsafe fn ask<T>(
    node: CUgraphNode,
    get: unsafe fn(CUgraphNode, *mut T) -> CUresult,
    call: &'static str,
) -> Result<MaybeUninit<T>> {
    let mut answer = MaybeUninit::zeroed();
    // SAFETY: the caller answers for the node, and the result is a live local.
    unsafe { get(node, answer.as_mut_ptr()) }.during(call)?;
    Ok(answer)
}

/// The arguments that have the size of a number or an address. The others are structs, whose padding
/// is arbitrary.
unsafe fn scalar_arguments(launch: &sys::CUDA_KERNEL_NODE_PARAMS) -> impl Iterator<Item = u64> {
    let is_readable = !launch.func.is_null() && !launch.kernelParams.is_null();
    let get_info = GET_PARAM_INFO.filter(|_| is_readable);
    let sizes = (0..).map_while(move |index| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the function is the node's, and the results are live locals. An index past the
        // last is an error, which is the only way to learn their number.
        let status = unsafe { get_info?(launch.func, index, &mut offset, &mut size) };
        (status == CUresult::CUDA_SUCCESS).then_some((index, size))
    });
    sizes
        .filter(|(_, size)| matches!(size, 1 | 2 | 4 | 8))
        .map(|(index, size)| {
            // SAFETY: the node owns a value of this size for each of the function's parameters.
            let value =
                unsafe { slice::from_raw_parts((*launch.kernelParams.add(index)).cast(), size) };
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(value);
            u64::from_le_bytes(bytes)
        })
}
