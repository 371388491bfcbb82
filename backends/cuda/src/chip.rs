//! A GPU, and the two contexts that the library has on it. All of it is kept until the process ends.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use oxccl_backend::{Result, chip_of, error};

use crate::call::{Context, Handle, check, lock, open, text};
use crate::gate::Gates;
use crate::ptx::PTX;
use crate::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUlimit, CUresult};
use crate::watch::Watch;
use crate::worker::Workers;

pub struct Chip {
    pub ordinal: usize,
    pub handle: CUdevice,
    pub name: String,
    /// From its UUID.
    pub number: u64,
    pub processors: usize,
    /// Kernels can use pinned memory at the host's addresses.
    pub can_pin: bool,
    /// By ordinal: the GPUs whose plain allocations in this process its kernels can use.
    peers: AtomicU64,
    /// The memory of other processes that is mapped here.
    pub imports: Mutex<Vec<Range<u64>>>,
    pub gates: Gates,
    pub workers: Workers,
    pub watch: Watch,
    /// Its compute mode is `EXCLUSIVE_PROCESS`.
    pub allows_one_context: AtomicBool,
    primary: Lazy<Context>,
    sites: Lazy<Sites>,
}

/// Keeps a success. A failure, such as for want of memory, is tried again.
struct Lazy<T>(OnceLock<T>, Mutex<()>);

impl<T> Lazy<T> {
    fn new() -> Self {
        Self(OnceLock::new(), Mutex::new(()))
    }

    fn get(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let _making = self.0.get().is_none().then(|| lock(&self.1));
        self.0.get().map_or_else(|| make().map(|made| self.0.get_or_init(|| made)), Ok)
    }
}

/// A context, with one of the kernels.
#[derive(Clone, Copy)]
pub struct Site {
    pub context: Context,
    pub kernel: Handle<sys::CUfunc_st>,
    pub stream: Handle<sys::CUstream_st>,
}

#[derive(Clone, Copy)]
pub struct Sites {
    /// The application's, with `serve`. Nothing is ever put in its stream.
    pub primary: Site,
    /// With `run`. Nothing in it ever waits, so anything may be done there at any time.
    pub own: Site,
}

impl Sites {
    /// False if the GPU allows one context, which both then have.
    pub fn are_apart(&self) -> bool {
        self.own.context.0 != self.primary.context.0
    }
}

impl Chip {
    pub fn new(ordinal: usize) -> Result<Self> {
        let mut name = [0; 256];
        // SAFETY: the driver is open, and the name keeps its last zero.
        unsafe {
            let handle = get!(cuDeviceGet(ordinal as c_int))?;
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, handle))?;
            let ask = |attribute| get!(cuDeviceGetAttribute(attribute, handle));
            Ok(Self {
                ordinal,
                handle,
                name: text(name.as_ptr()),
                number: chip_of(bytemuck::cast(get!(cuDeviceGetUuid_v2(handle))?.bytes)),
                processors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                can_pin: ask(Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? != 0,
                peers: AtomicU64::new(0),
                imports: Mutex::default(),
                gates: Gates::default(),
                workers: Workers::default(),
                watch: Watch::default(),
                allows_one_context: AtomicBool::new(ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? != 0),
                primary: Lazy::new(),
                sites: Lazy::new(),
            })
        }
    }

    /// The context that CUDA's runtime uses.
    pub fn primary(&self) -> Result<Context> {
        // SAFETY: the device exists.
        self.primary.get(|| unsafe { get!(cuDevicePrimaryCtxRetain(self.handle)) }.map(Handle)).copied()
    }

    /// The first call waits for all the work in the primary context, and so comes before any stream is held.
    pub fn sites(&'static self) -> Result<&'static Sites> {
        self.sites.get(|| {
            let primary = self.load(self.primary()?, c"serve")?;
            let own = if self.allows_one_context.load(Ordering::Relaxed) {
                self.load(primary.context, c"run")?
            } else {
                let own = self.new_context()?;
                // SAFETY: nothing else knows of the context.
                self.load(own, c"run").inspect_err(|_| _ = unsafe { sys::cuCtxDestroy_v2(own.0) })?
            };
            self.meet_peers(Sites { primary, own });
            Ok(Sites { primary, own })
        })
    }

    pub fn has_peer(&self, ordinal: usize) -> bool {
        self.peers.load(Ordering::Acquire).unbounded_shr(ordinal as u32) & 1 != 0
    }

    fn new_context(&self) -> Result<Context> {
        let mut context = ptr::null_mut();
        // SAFETY: the device exists. The new context is current until it is popped.
        unsafe {
            check((open()?.create_context)(&mut context, 0, self.handle), "cuCtxCreate")?;
            // Half of a context's memory is set aside for these, and the kernels use none.
            for limit in [
                CUlimit::CU_LIMIT_STACK_SIZE,
                CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
                CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE,
            ] {
                sys::cuCtxSetLimit(limit, 0);
            }
            get!(cuCtxPopCurrent_v2()).map(Handle)
        }
    }

    fn load(&self, context: Context, kernel: &CStr) -> Result<Site> {
        let _entered = context.enter()?;
        // SAFETY: the text ends in a zero, and the module is never unloaded.
        unsafe {
            let module = get!(cuModuleLoadData(PTX.as_ptr().cast::<c_void>())).map_err(|cause| {
                error!(
                    Device,
                    "cannot load the kernels, which need compute capability 7.0, on {}: {cause}", self.name
                )
            })?;
            let kernel = Handle(get!(cuModuleGetFunction(module, kernel.as_ptr()))?);
            Ok(Site { context, kernel, stream: new_stream()? })
        }
    }

    /// Lets this GPU and those that this process has started before it use each other's memory.
    fn meet_peers(&'static self, own: Sites) {
        static STARTED: Mutex<Vec<(&Chip, Sites)>> = Mutex::new(Vec::new());
        let mut started = lock(&STARTED);
        for &(other, theirs) in started.iter() {
            self.reach(own, other, theirs);
            other.reach(theirs, self, own);
        }
        started.push((self, own));
    }

    fn reach(&self, own: Sites, peer: &Self, theirs: Sites) {
        let enable = |site: Site| {
            // SAFETY: both contexts are alive. It fails if the GPUs have no way to each other.
            let result = site
                .context
                .enter()
                .map(|_entered| unsafe { sys::cuCtxEnablePeerAccess(theirs.primary.context.0, 0) });
            matches!(result, Ok(CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED))
        };
        if enable(own.primary) && enable(own.own) {
            self.peers.fetch_or(1u64.unbounded_shl(peer.ordinal as u32), Ordering::Release);
        }
    }
}

/// One in the current context that does not wait for the default stream.
pub fn new_stream() -> Result<Handle<sys::CUstream_st>> {
    // SAFETY: it fails if there is no context.
    unsafe { get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }.map(Handle)
}

impl Site {
    /// Launches the kernel in `stream`, of this context, which is current.
    ///
    /// # Safety
    /// `arguments` point to the kernel's, and what they name outlives it.
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        (blocks, threads): (usize, usize),
        arguments: &mut [*const c_void],
    ) -> Result<()> {
        let (blocks, threads, arguments) = (blocks as u32, threads as u32, arguments.as_mut_ptr().cast());
        // SAFETY: the contract is the caller's.
        unsafe {
            call!(cuLaunchKernel(
                self.kernel.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                ptr::null_mut()
            ))
        }
    }
}
