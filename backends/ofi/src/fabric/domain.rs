//! A NIC's domain, its queues, and the registration of memory.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::null_mut;

use oxccl_backend::{DmaBuf, Exporter, Result};

use super::library::{Info, Library, failure};
use super::object::Object;
use super::pool::{MAX_SLABS, SLAB_BUFFERS};
use super::quirks::Quirks;
use super::sys::{self, fi_cq_data_entry, fi_cq_err_entry};

/// Fields are closed in this order.
pub struct Domain {
    /// With connected endpoints: the receive queue that they share, and the queue of their events.
    pub connected: Option<(Object<sys::fid_ep>, Object<sys::fid_eq>)>,
    pub completions: Object<sys::fid_cq>,
    pub handle: Object<sys::fid_domain>,
    pub fabric: Object<sys::fid_fabric>,
    /// Providers may keep pointers into it.
    pub info: Info,
    pub quirks: Quirks,
    mr_mode: i32,
    last_key: u32,
}

/// What a read of the completion queue found.
pub enum Completions<'a> {
    Finished(&'a [fi_cq_data_entry]),
    Failed(fi_cq_err_entry),
}

/// What the event queue said of the endpoint or listener `fid`.
pub enum ConnectionEvent {
    /// The entry must be freed.
    Request {
        info: *mut sys::fi_info,
        data: [u64; 2],
    },
    Connected,
    Ended(i32),
}

/// Registered memory.
pub struct Region {
    object: Object<sys::fid_mr>,
    /// The address that peers call 0.
    origin: usize,
}

impl Region {
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.object.get()).mem_desc }
    }

    /// The address and the key with which a peer writes at `address`.
    pub fn remote(&self, address: *mut u8) -> (u64, u64) {
        // SAFETY: the region is open.
        ((address.addr() - self.origin) as u64, unsafe { (*self.object.get()).key })
    }
}

impl Domain {
    pub fn open(info: Info, always_register: bool) -> Result<Self> {
        let (library, raw, quirks) = (Library::get()?, info.raw, Quirks::of(&info));
        let receives = quirks.receive_slabs() * SLAB_BUFFERS;
        // SAFETY: `info` keeps the entry alive, and each object is stored so that it closes before its parent.
        unsafe {
            if always_register {
                (*(*raw).domain_attr).mr_mode |= sys::FI_MR_LOCAL;
            }
            let fabric =
                Object::open("open the fabric", |out| (library.fabric)((*raw).fabric_attr, out, null_mut()))?;
            let handle = Object::open("open the NIC", |out| {
                ((*(*fabric.get()).ops).domain)(fabric.get(), raw, out, null_mut())
            })?;
            // Only connected providers are known to signal all that needs a poll.
            let wait_obj = if info.is_connected { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE };
            // It has room for every buffer of both ports.
            let size = 2 * MAX_SLABS * SLAB_BUFFERS + 2 * receives;
            let mut attributes =
                sys::fi_cq_attr { size, format: sys::FI_CQ_FORMAT_DATA, wait_obj, ..Default::default() };
            let completions = Object::open("open a completion queue", |out| {
                ((*(*handle.get()).ops).cq_open)(handle.get(), &mut attributes, out, null_mut())
            })?;
            let mut connected = None;
            if info.is_connected {
                (*(*raw).rx_attr).size = receives;
                let queue = Object::open("open a receive queue", |out| {
                    ((*(*handle.get()).ops).srx_ctx)(handle.get(), (*raw).rx_attr, out, null_mut())
                })?;
                let mut attributes = sys::fi_eq_attr { wait_obj, ..Default::default() };
                let events = Object::open("open an event queue", |out| {
                    ((*(*fabric.get()).ops).eq_open)(fabric.get(), &mut attributes, out, null_mut())
                })?;
                connected = Some((queue, events));
            }
            let mr_mode = (*(*raw).domain_attr).mr_mode;
            Ok(Self { connected, completions, handle, fabric, info, quirks, mr_mode, last_key: 0 })
        }
    }

    /// Whether the memory of sends and receives must be registered, and not only that which peers write.
    pub fn registers(&self) -> bool {
        self.mr_mode & sys::FI_MR_LOCAL != 0
    }

    /// Whether a write can tell its target that it has arrived.
    pub fn can_signal_writes(&self) -> bool {
        // SAFETY: the entry is alive.
        !self.quirks.refuses_signals
            && unsafe { (*(*self.info.raw).domain_attr).cq_data_size } >= size_of::<u32>()
    }

    /// With `device`, the range is that device memory.
    ///
    /// # Safety
    /// The memory and `endpoint` outlive the region's use, and the domain outlives the region.
    pub unsafe fn register(
        &mut self,
        range: Range<*mut u8>,
        device: Option<&DmaBuf>,
        access: u64,
        endpoint: Option<&Object<sys::fid_ep>>,
    ) -> Result<Region> {
        let (parent, bytes) = (self.handle.get(), range.end.addr() - range.start.addr());
        let register = |out| {
            loop {
                // Without FI_MR_PROV_KEY, live keys must differ, and some providers take only 32 bits.
                self.last_key = self.last_key.wrapping_add(1);
                let (start, key) = (range.start.cast(), self.last_key.into());
                // SAFETY: guaranteed by the caller.
                let status = unsafe {
                    match device {
                        Some(memory) => register_dma_buf(parent, memory, access, key, out),
                        None => ((*(*parent).mr).reg)(
                            parent.cast(),
                            start,
                            bytes,
                            access,
                            0,
                            key,
                            0,
                            out,
                            null_mut(),
                        ),
                    }
                };
                if status != -sys::FI_ENOKEY || self.mr_mode & sys::FI_MR_PROV_KEY != 0 {
                    return status;
                }
            }
        };
        // SAFETY: guaranteed by the caller.
        let object = unsafe { Object::open("register memory", register)? };
        if let Some(endpoint) = endpoint.filter(|_| self.mr_mode & sys::FI_MR_ENDPOINT != 0) {
            object.bind("bind memory to an endpoint", endpoint, 0)?;
            object.enable("enable registered memory")?;
        }
        let origin = if self.mr_mode & sys::FI_MR_VIRT_ADDR == 0 { range.start.addr() } else { 0 };
        Ok(Region { object, origin })
    }

    /// Makes progress, and takes what has finished.
    pub fn read<'a>(&self, room: &'a mut [fi_cq_data_entry]) -> Result<Completions<'a>> {
        let queue = self.completions.get();
        // SAFETY: the queue is open, and has the format of these entries.
        let count = unsafe { ((*(*queue).ops).read)(queue, room.as_mut_ptr(), room.len()) } as i32;
        let code = match -count {
            ..=0 => return Ok(Completions::Finished(&room[..count as usize])),
            sys::FI_EAVAIL => {
                // The structure grew in 1.20. The second element is spare room, for a provider that ignores
                // our API version.
                let mut errors = [fi_cq_err_entry::default(); 2];
                // SAFETY: as above.
                match unsafe { ((*(*queue).ops).readerr)(queue, errors.as_mut_ptr(), 0) } {
                    1.. => return Ok(Completions::Failed(errors[0])),
                    status => -status as i32,
                }
            }
            code => code,
        };
        match code {
            0 | sys::FI_EAGAIN => Ok(Completions::Finished(&[])),
            _ => Err(failure("read its completions", code)),
        }
    }

    /// Makes progress with connections, and takes the next event. Its `fid` may have been closed since.
    pub fn next_event(&self) -> Option<(*mut sys::fid, ConnectionEvent)> {
        /// Providers copy no more of a request's data than there is room for.
        #[derive(Default)]
        #[repr(C)]
        struct Entry(sys::fi_eq_cm_entry, [u64; 2]);

        let queue = self.connected.as_ref()?.1.get();
        loop {
            let (mut kind, mut entry) = (0, Entry::default());
            // SAFETY: the queue is open, and the entry has that much room.
            let status = unsafe {
                ((*(*queue).ops).read)(queue, &mut kind, (&raw mut entry).cast(), size_of::<Entry>(), 0)
            };
            let event = match kind {
                _ if -status == sys::FI_EAVAIL as isize => {
                    let mut error = sys::fi_eq_err_entry::default();
                    // SAFETY: as above.
                    let status = unsafe { ((*(*queue).ops).readerr)(queue, &mut error, 0) };
                    return (status > 0).then_some((error.fid, ConnectionEvent::Ended(error.err.abs())));
                }
                _ if status <= 0 => return None,
                sys::FI_CONNREQ => ConnectionEvent::Request { info: entry.0.info, data: entry.1 },
                sys::FI_CONNECTED => ConnectionEvent::Connected,
                sys::FI_SHUTDOWN => ConnectionEvent::Ended(libc::ECONNRESET),
                _ => continue,
            };
            return Some((entry.0.fid, event));
        }
    }

    /// The descriptors of both queues, if the provider signals through them. They live as long as the domain.
    pub fn descriptors(&self) -> Option<[RawFd; 2]> {
        let (events, mut descriptors) = (&self.connected.as_ref()?.1, [-1; 2]);
        let [first, second] = descriptors.each_mut().map(|descriptor| (descriptor as *mut RawFd).cast());
        // SAFETY: with `FI_WAIT_FD`, the command stores one descriptor.
        let statuses = unsafe {
            [self.completions.control(sys::FI_GETWAIT, first), events.control(sys::FI_GETWAIT, second)]
        };
        (statuses == [0, 0]).then_some(descriptors)
    }

    /// Arms the descriptors. It returns false if there is something to read first.
    pub fn try_wait(&self) -> bool {
        let (fabric, Some((_, events))) = (self.fabric.get(), &self.connected) else { return false };
        // SAFETY: the queues belong to the fabric.
        unsafe {
            ((*(*fabric).ops).trywait)(fabric, [self.completions.fid(), events.fid()].as_mut_ptr(), 2) == 0
        }
    }
}

/// # Safety
/// The domain is open, and has `FI_HMEM`.
unsafe fn register_dma_buf(
    domain: *mut sys::fid_domain,
    memory: &DmaBuf,
    access: u64,
    requested_key: u64,
    out: *mut *mut sys::fid_mr,
) -> i32 {
    let (iface, device) = match memory.exporter {
        Exporter::Cuda(ordinal) => (sys::FI_HMEM_CUDA, ordinal as u64),
        // A provider needs the device's number only to copy with its driver.
        Exporter::LevelZero => (sys::FI_HMEM_ZE, 0),
    };
    let file = sys::fi_mr_dmabuf {
        fd: memory.file.as_raw_fd(),
        offset: memory.offset as u64,
        len: memory.bytes,
        base_addr: memory.address.wrapping_sub(memory.offset),
    };
    let attributes = sys::fi_mr_attr {
        mr_iov: &file,
        iov_count: 1,
        access,
        requested_key,
        iface,
        device,
        ..Default::default()
    };
    // SAFETY: guaranteed by the caller, and the attributes outlive the call.
    unsafe {
        ((*(*domain).mr).regattr)(domain.cast(), &sys::Padded(attributes, [0; _]), sys::FI_MR_DMABUF, out)
    }
}
