//! A GPU, its primary context, and the kernels. All of it is kept until the process ends.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use oxccl_backend::{PciAddress, Result, chip_of, error};
use oxccl_gpu::KERNELS;

use crate::call::{Context, Handle, check, lock, open, text};
use crate::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use crate::watch::Watch;

/// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`, from CUDA 12.3.
const MPS_ENABLED: c_int = 133;

pub type Function = Handle<sys::CUfunc_st>;

pub struct Chip {
    pub ordinal: usize,
    pub handle: CUdevice,
    pub name: String,
    /// From its UUID.
    pub number: u64,
    pub processors: usize,
    pub watch: Watch,
    /// By ordinal: the GPUs whose plain allocations in this process its kernels can use.
    peers: AtomicU64,
    primary: Lazy<Context>,
    copy_stream: Lazy<Handle<sys::CUstream_st>>,
    kernels: Lazy<[Function; KERNELS.len()]>,
}

/// Keeps a success. A failure, such as for want of memory, is tried again.
struct Lazy<T>(OnceLock<T>, Mutex<()>);

impl<T: Copy> Lazy<T> {
    const fn new() -> Self {
        Self(OnceLock::new(), Mutex::new(()))
    }

    fn get(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let _making = self.0.get().is_none().then(|| lock(&self.1));
        self.0.get().map_or_else(|| make().map(|made| self.0.get_or_init(|| made)), Ok).copied()
    }
}

impl Chip {
    pub fn new(ordinal: usize) -> Result<Self> {
        let mut name = [0; 256];
        // SAFETY: the driver is open, and the name keeps its last zero.
        unsafe {
            let handle = get!(cuDeviceGet(ordinal as c_int))?;
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, handle))?;
            Ok(Self {
                ordinal,
                handle,
                name: text(name.as_ptr()),
                number: chip_of(bytemuck::cast(get!(cuDeviceGetUuid_v2(handle))?.bytes)),
                processors: get!(cuDeviceGetAttribute(
                    Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                    handle
                ))? as usize,
                watch: Watch::default(),
                peers: AtomicU64::new(0),
                primary: Lazy::new(),
                copy_stream: Lazy::new(),
                kernels: Lazy::new(),
            })
        }
    }

    /// The context that CUDA's runtime uses.
    pub fn primary(&self) -> Result<Context> {
        // SAFETY: the device exists.
        self.primary.get(|| unsafe { get!(cuDevicePrimaryCtxRetain(self.handle)) }.map(Handle))
    }

    /// A stream of the primary context in which nothing ever waits.
    pub fn copy_stream(&self) -> Result<sys::CUstream> {
        self.copy_stream
            .get(|| self.primary()?.enter().and_then(|_entered| new_stream()))
            .map(|stream| stream.0)
    }

    pub fn pci_address(&self) -> Result<PciAddress> {
        // SAFETY: the device exists.
        let part = |name| unsafe { get!(cuDeviceGetAttribute(name, self.handle)) }.map(|part| part as u32);
        Ok(PciAddress {
            domain: part(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            bus: part(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            device: part(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            function: 0,
        })
    }

    /// Whether this process's kernels run beside those of other processes.
    pub fn is_under_mps(&self) -> Result<bool> {
        let mut is_enabled = 0;
        // SAFETY: a driver that does not know the attribute leaves the value alone.
        unsafe { (open()?.device_attribute)(&mut is_enabled, MPS_ENABLED, self.handle) };
        Ok(is_enabled != 0)
    }

    /// The kernels, as `context` launches them. The first call may wait for all the work in the primary context.
    pub fn kernels(&self, context: Context) -> Result<[Function; KERNELS.len()]> {
        let (extras, primary) = (open()?, self.primary()?);
        let explain = |cause: oxccl_backend::Error| {
            error!(
                Device,
                "cannot load the kernels, which need compute capability 7.0, on {}: {cause}", self.name
            )
        };
        let load = || {
            let (_entered, mut functions) = (primary.enter()?, any_context()?);
            for function in &mut functions {
                // SAFETY: it is a kernel of a library that is never unloaded. This loads it into the current context.
                let result = unsafe { (extras.kernel_function)(&mut function.0, function.0.cast()) };
                check(result, "cuKernelGetFunction")?;
            }
            Ok(functions)
        };
        let loaded = self.kernels.get(|| load().map_err(explain))?;
        if context.0 == primary.0 { Ok(loaded) } else { any_context() }
    }

    /// Lets this GPU's kernels use the plain allocations of `other`, if the two have a way to each other.
    pub fn reaches(&self, other: &Self) -> bool {
        let bit = 1u64.unbounded_shl(other.ordinal as u32);
        let enable = || -> Result<_> {
            let (theirs, _entered) = (other.primary()?, self.primary()?.enter()?);
            // SAFETY: both contexts are alive.
            Ok(unsafe { sys::cuCtxEnablePeerAccess(theirs.0, 0) })
        };
        let is_enabled = self.peers.load(Ordering::Acquire) & bit != 0
            || matches!(
                enable(),
                Ok(CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
            );
        self.peers.fetch_or(if is_enabled { bit } else { 0 }, Ordering::Release);
        is_enabled
    }
}

/// The kernels as `CUkernel`s, which a launch takes in place of functions.
fn any_context() -> Result<[Function; KERNELS.len()]> {
    static LOADED: Lazy<[Function; KERNELS.len()]> = Lazy::new();
    LOADED.get(|| {
        // The driver may compile the text later, for each kind of GPU.
        let (extras, text) = (open()?, oxccl_gpu::ptx().leak());
        let (mut library, mut kernels) = (ptr::null_mut::<c_void>(), [Handle(ptr::null_mut()); _]);
        let none = ptr::null_mut();
        // SAFETY: the text ends in a zero and is never freed, and the library is never unloaded.
        unsafe {
            check(
                (extras.load_library)(&mut library, text.as_ptr(), none, none, 0, none, none, 0),
                "cuLibraryLoadData",
            )?;
            for (kernel, name) in kernels.iter_mut().zip(KERNELS) {
                check((extras.library_kernel)(&mut kernel.0, library, name.as_ptr()), "cuLibraryGetKernel")?;
            }
        }
        Ok(kernels)
    })
}

/// One in the current context that does not wait for the default stream.
pub fn new_stream() -> Result<Handle<sys::CUstream_st>> {
    // SAFETY: it fails if there is no context.
    unsafe { get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }.map(Handle)
}
