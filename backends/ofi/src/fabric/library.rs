//! Loading libfabric, and asking what it offers.

use std::ffi::{CStr, CString, c_char, c_int};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::{iter, mem, ptr};

use oxccl_backend::transport::MAX_TRANSFER;
use oxccl_backend::{Error, ErrorKind, Result, error};
use oxccl_os::process::Generation;

use super::quirks::Quirks;
use super::sys::{self, fi_info};

/// The newest interface version that is asked for, but for device memory.
const NEWEST_INTERFACE: u32 = 1 << 16 | 18;

/// The first with `FI_MR_DMABUF`.
const DMA_BUF_INTERFACE: u32 = 1 << 16 | 20;

/// A NIC copies and flushes device memory by reading it.
const DEVICE_CAPABILITIES: u64 = sys::FI_HMEM | sys::FI_READ | sys::FI_REMOTE_READ;

/// The flag with which libfabric's layered providers (1.6 to 2.6) ask for the providers beneath them.
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

/// libfabric's entry points. Everything else is reached through its objects.
pub struct Library {
    version: u32,
    /// That of the process that loaded it.
    pub generation: Generation,
    strerror: sys::fi_strerror,
    getinfo: sys::fi_getinfo,
    dupinfo: sys::fi_dupinfo,
    freeinfo: sys::fi_freeinfo,
    pub fabric: sys::fi_fabric,
}

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

impl Library {
    /// Loads the library on first use. It is never unloaded, since providers leave threads and hooks behind.
    pub fn get() -> Result<&'static Self> {
        LIBRARY.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: each symbol is asked for at the version whose type and layouts `sys` declares.
        unsafe {
            let handle = oxccl_os::Library::open(c"libfabric.so.1", libc::RTLD_NOW | libc::RTLD_LOCAL)
                .map_err(|cause| error!(System, "cannot load libfabric: {cause}"))?;
            Ok(Self {
                version: function::<sys::fi_version>(handle, c"fi_version", c"FABRIC_1.0")?(),
                generation: Generation::current(),
                strerror: function(handle, c"fi_strerror", c"FABRIC_1.0")?,
                getinfo: function(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: function(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: function(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: function(handle, c"fi_fabric", c"FABRIC_1.1")?,
            })
        }
    }

    /// Such as "libfabric 2.6".
    pub fn name(&self) -> String {
        format!("libfabric {}.{}", self.version >> 16, self.version & 0xffff)
    }

    /// The endpoints that can carry the transport, bound to `source` if it is given.
    pub fn infos(&'static self, source: Option<IpAddr>) -> Result<Vec<Info>> {
        let mut infos = self.query(false, source, 0, false)?;
        // `FI_PROVIDER="verbs;ofi_rxm"` would hide the connected endpoints on which ofi_rxm itself runs.
        infos.extend(self.query(true, source, CORE_PROVIDERS_ONLY, false)?);
        Ok(infos)
    }

    /// The entry that is like `info` but also takes device memory, if there is one.
    pub fn with_device_memory(&'static self, info: &Info, source: Option<IpAddr>) -> Option<Info> {
        let quirks = Quirks::of(info);
        // Those would copy it with the GPU's driver, which may wait for a kernel that waits for the transfer.
        if self.version < DMA_BUF_INTERFACE || quirks.is_tcp || quirks.peers_read_memory {
            return None;
        }
        // Device memory is reached only by RDMA writes.
        if quirks.refuses_signals {
            return None;
        }
        let flags = if info.is_connected { CORE_PROVIDERS_ONLY } else { 0 };
        self.query(info.is_connected, source, flags, true).ok()?.into_iter().find(|other| {
            (&other.provider, &other.fabric, &other.nic, other.wire_format())
                == (&info.provider, &info.fabric, &info.nic, info.wire_format())
        })
    }

    fn query(
        &'static self,
        is_connected: bool,
        source: Option<IpAddr>,
        flags: u64,
        has_device_memory: bool,
    ) -> Result<Vec<Info>> {
        // SAFETY: null asks for a zeroed entry.
        let hints = InfoList { library: self, first: unsafe { (self.dupinfo)(ptr::null()) } };
        // SAFETY: nothing else refers to the entry, which comes with all its attributes.
        unsafe {
            let hints = hints.first.as_mut().ok_or_else(|| failure("start", libc::ENOMEM))?;
            fill_hints(hints, is_connected);
            hints.caps |= if has_device_memory { DEVICE_CAPABILITIES } else { 0 };
        }

        let node = source.and_then(|address| CString::new(address.to_string()).ok());
        let (node, flags) = match &node {
            Some(node) => (node.as_ptr(), flags | sys::FI_SOURCE | sys::FI_NUMERICHOST),
            None => (ptr::null(), flags),
        };
        let newest = if has_device_memory { DMA_BUF_INTERFACE } else { NEWEST_INTERFACE };
        let (interface, mut first) = (self.version.min(newest), ptr::null_mut());
        // SAFETY: the node and the hints outlive the call.
        let status = unsafe { (self.getinfo)(interface, node, ptr::null(), flags, hints.first, &mut first) };
        if status != -sys::FI_ENODATA {
            check("list its providers", status)?;
        }
        let (list, mut next) = (Arc::new(InfoList { library: self, first }), first);
        // SAFETY: the list is alive, and every entry has all its attributes.
        let entries = iter::from_fn(|| unsafe {
            let entry = next.as_ref()?;
            Some(Info {
                provider: text((*entry.fabric_attr).prov_name),
                fabric: text((*entry.fabric_attr).name),
                nic: text((*entry.domain_attr).name),
                address_format: entry.addr_format,
                is_connected,
                has_device_memory,
                raw: mem::replace(&mut next, entry.next),
                _list: Some(Arc::clone(&list)),
            })
        });
        Ok(entries.collect())
    }

    /// # Safety
    /// `info` came with a connection request, and is not used again.
    pub unsafe fn free(&self, info: *mut fi_info) {
        // SAFETY: guaranteed by the caller.
        unsafe { (self.freeinfo)(info) }
    }
}

/// Fills in what the transport needs of a provider, and which of a provider's demands it can meet.
///
/// # Safety
/// The attributes of `hints` are allocated.
unsafe fn fill_hints(hints: &mut fi_info, is_connected: bool) {
    hints.caps =
        sys::FI_MSG | sys::FI_SEND | sys::FI_RECV | sys::FI_RMA | sys::FI_WRITE | sys::FI_REMOTE_WRITE;
    hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
    // SAFETY: guaranteed by the caller.
    let (endpoint, sends, domain) =
        unsafe { (&mut *hints.ep_attr, &mut *hints.tx_attr, &mut *hints.domain_attr) };
    endpoint.max_msg_size = MAX_TRANSFER;
    if is_connected {
        hints.mode |= sys::FI_RX_CQ_DATA;
        (endpoint.r#type, endpoint.rx_ctx_cnt) = (sys::FI_EP_MSG, sys::FI_SHARED_CONTEXT);
    } else {
        endpoint.r#type = sys::FI_EP_RDM;
        // Otherwise a finished send may still lie in a buffer that is lost when its sender exits.
        sends.op_flags = sys::FI_TRANSMIT_COMPLETE;
    }
    domain.threading = sys::FI_THREAD_DOMAIN;
    domain.data_progress = sys::FI_PROGRESS_MANUAL;
    domain.resource_mgmt = sys::FI_RM_ENABLED;
    domain.mr_mode = sys::FI_MR_LOCAL
        | sys::FI_MR_ENDPOINT
        | sys::FI_MR_VIRT_ADDR
        | sys::FI_MR_ALLOCATED
        | sys::FI_MR_PROV_KEY
        | sys::FI_MR_HMEM;
}

/// A list of `fi_info` that libfabric allocated.
struct InfoList {
    library: &'static Library,
    first: *mut fi_info,
}

// SAFETY: the list is plain memory, which any thread may read and free.
unsafe impl Send for InfoList {}
// SAFETY: it has no methods.
unsafe impl Sync for InfoList {}

/// One `fi_info`: a provider on a NIC.
#[derive(Clone, Default)]
pub struct Info {
    /// Such as "verbs", or "udp;ofi_rxd" for one that is layered on another.
    pub provider: String,
    /// The network. NICs on different ones may not reach each other.
    pub fabric: String,
    pub nic: String,
    pub address_format: u32,
    /// Whether its endpoints are connections (`FI_EP_MSG`), or else reach any peer (`FI_EP_RDM`).
    pub is_connected: bool,
    /// Whether it has `FI_HMEM`.
    pub has_device_memory: bool,
    pub raw: *mut fi_info,
    /// Keeps `raw` alive.
    _list: Option<Arc<InfoList>>,
}

impl Info {
    /// The address format and the protocol, which all ranks must share.
    pub fn wire_format(&self) -> [u8; 2] {
        // SAFETY: the entry is alive.
        [self.address_format as u8, unsafe { (*(*self.raw).ep_attr).protocol } as u8]
    }

    /// From "provider fabric NIC", and " connected" if it is.
    #[cfg(test)]
    pub fn parse(line: &str) -> Self {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        let [provider, fabric, nic] = words.first_chunk().unwrap().clone();
        Self { provider, fabric, nic, is_connected: words.len() > 3, ..Self::default() }
    }
}

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: the list is ours. An empty one is allowed.
        unsafe { (self.library.freeinfo)(self.first) }
    }
}

/// Turns libfabric's negative status into an error.
pub fn check(action: &str, status: c_int) -> Result<()> {
    if status < 0 { Err(failure(action, -status)) } else { Ok(()) }
}

/// The error for libfabric's `code`, from an attempt to `action`.
#[cold]
pub fn failure(action: &str, code: c_int) -> Error {
    let kind = if code == libc::ENOMEM { ErrorKind::OutOfMemory } else { ErrorKind::System };
    Error::new(kind, format!("libfabric cannot {action}: {}", explain(code)))
}

/// The text of an error code. A NIC's memory is locked, so that limit is what it usually runs out of.
pub fn explain(code: c_int) -> String {
    // SAFETY: every code has a string.
    let cause =
        Library::get().map_or_else(|_| code.to_string(), |library| unsafe { text((library.strerror)(code)) });
    match (code, locked_memory_limit()) {
        (libc::ENOMEM | libc::EPERM, Some(bytes)) => format!("{cause} (`ulimit -l` is {} KiB)", bytes >> 10),
        _ => cause,
    }
}

pub fn locked_memory_limit() -> Option<libc::rlim_t> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call only fills the structure.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// # Safety
/// `F` is the type of the function at that version.
unsafe fn function<F>(handle: oxccl_os::Library, name: &CStr, version: &CStr) -> Result<F> {
    // SAFETY: guaranteed by the caller.
    unsafe { handle.versioned_symbol(name, version) }
        .map_err(|cause| error!(System, "libfabric 1.9 or later is needed: {cause}"))
}

/// # Safety
/// `string` is null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: guaranteed by the caller.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into() }
}
