//! One rank's objects on a NIC: the domain, its completion queue and its endpoints.

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;

use oxccl_backend::transport::{MAX_ADDRESS, Stream};
use oxccl_backend::{Result, error};

use crate::library::{Info, InfoList, Library, check, failure};
use crate::object::Object;
use crate::quirks::{Quirks, name_to_insert};
use crate::slots::POOLS;
use crate::sys::{self, fi_addr_t, fi_cq_err_entry, fi_cq_msg_entry};

/// Fields are closed in this order.
pub struct Domain {
    queue: Object<sys::fid_cq>,
    pub handle: Object<sys::fid_domain>,
    fabric: Object<sys::fid_fabric>,
    /// Providers may keep pointers into it.
    _infos: InfoList,
    wakeup: Option<RawFd>,
    /// How many sends or receives each stream may have pending.
    pub depth: usize,
    pub mr_mode: i32,
    pub longest_message: usize,
    /// The address format and the protocol, which all ranks must share.
    pub wire_format: [u8; 2],
}

/// What a read of the completion queue found.
pub enum Events<'a> {
    Finished(&'a [fi_cq_msg_entry]),
    Failed(fi_cq_err_entry),
}

impl Domain {
    /// # Safety
    /// `info` is an entry of `infos`.
    pub unsafe fn open(
        infos: InfoList,
        info: &Info,
        quirks: Quirks,
        always_register: bool,
        max_depth: usize,
    ) -> Result<Self> {
        let (library, raw) = (Library::get()?, info.raw);
        // SAFETY: the entry is alive, and each object is stored so that it closes before its parent.
        unsafe {
            if always_register {
                (*(*raw).domain_attr).mr_mode |= sys::FI_MR_LOCAL;
            }
            let fabric =
                Object::open("open the fabric", |out| (library.fabric)((*raw).fabric_attr, out, null_mut()))?;
            let handle = Object::open("open the NIC", |out| {
                ((*(*fabric.get()).ops).domain)(fabric.get(), raw, out, null_mut())
            })?;

            // Each stream gets an equal share of the queues, so that none can starve another.
            let room = (*(*raw).tx_attr).size.min((*(*raw).rx_attr).size);
            let depth = (room / Stream::COUNT).clamp(1, max_depth);
            let mut attributes = sys::fi_cq_attr {
                size: POOLS * depth,
                format: sys::FI_CQ_FORMAT_MSG,
                wait_obj: if quirks.wakes { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE },
                ..Default::default()
            };
            let queue = Object::open("open a completion queue", |out| {
                ((*(*handle.get()).ops).cq_open)(handle.get(), &mut attributes, out, null_mut())
            })?;
            let mut descriptor: RawFd = -1;
            let wakes = quirks.wakes && queue.control(sys::FI_GETWAIT, (&raw mut descriptor).cast()) == 0;

            Ok(Self {
                queue,
                handle,
                fabric,
                wakeup: wakes.then_some(descriptor),
                depth,
                mr_mode: (*(*raw).domain_attr).mr_mode,
                longest_message: (*(*raw).ep_attr).max_msg_size,
                wire_format: [info.address_format as u8, (*(*raw).ep_attr).protocol as u8],
                _infos: infos,
            })
        }
    }

    /// Whether every buffer must be registered.
    pub fn registers(&self) -> bool {
        self.mr_mode & sys::FI_MR_LOCAL != 0
    }

    /// Makes progress, and takes what has finished.
    pub fn read<'a>(&self, room: &'a mut [fi_cq_msg_entry]) -> Result<Events<'a>> {
        let queue = self.queue.get();
        // SAFETY: the queue is open, and has the format of these entries.
        let count = unsafe { ((*(*queue).ops).read)(queue, room.as_mut_ptr(), room.len()) } as i32;
        let code = match -count {
            ..=0 => return Ok(Events::Finished(&room[..count as usize])),
            sys::FI_EAVAIL => {
                // The structure grew in 1.20. The second element is spare room, for a provider that ignores
                // our API version.
                let mut errors = [fi_cq_err_entry::default(); 2];
                // SAFETY: as above.
                match unsafe { ((*(*queue).ops).readerr)(queue, errors.as_mut_ptr(), 0) } {
                    1.. => return Ok(Events::Failed(errors[0])),
                    status => -status as i32,
                }
            }
            code => code,
        };
        match code {
            0 | sys::FI_EAGAIN => Ok(Events::Finished(&[])),
            _ => Err(failure("read its completions", code)),
        }
    }

    pub fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open as long as the queue is.
        self.wakeup.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Arms the descriptor, which must exist. Returns libfabric's status.
    pub fn try_wait(&self) -> i32 {
        let fabric = self.fabric.get();
        // SAFETY: the queue belongs to the fabric.
        unsafe { ((*(*fabric).ops).trywait)(fabric, &mut self.queue.fid(), 1) }
    }
}

/// An endpoint with its address vector. Fields are closed in this order.
pub struct Port {
    pub endpoint: Object<sys::fid_ep>,
    pub vector: Object<sys::fid_av>,
}

impl Port {
    /// # Safety
    /// `domain` was opened from `info`, and outlives the port.
    pub unsafe fn open(domain: &Domain, info: &Info) -> Result<Self> {
        let parent = domain.handle.get();
        // SAFETY: guaranteed by the caller.
        let port = unsafe {
            let r#type = (*(*info.raw).domain_attr).av_type;
            let mut attributes = sys::fi_av_attr { r#type, ..Default::default() };
            let vector = Object::open("open an address vector", |out| {
                ((*(*parent).ops).av_open)(parent, &mut attributes, out, null_mut())
            })?;
            let endpoint = Object::open("open an endpoint", |out| {
                ((*(*parent).ops).endpoint)(parent, info.raw, out, null_mut())
            })?;
            Self { endpoint, vector }
        };
        port.endpoint.bind("bind an address vector", &port.vector, 0)?;
        port.endpoint.bind("bind a completion queue", &domain.queue, sys::FI_SEND | sys::FI_RECV)?;
        port.endpoint.enable("enable an endpoint")?;
        Ok(port)
    }

    /// The endpoint's address, in the provider's format.
    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut bytes) = ([0; MAX_ADDRESS], MAX_ADDRESS);
        // SAFETY: the endpoint is open, and `bytes` is the room in `name`.
        let status = unsafe {
            ((*(*self.endpoint.get()).cm).getname)(self.endpoint.fid(), name.as_mut_ptr(), &mut bytes)
        };
        check("name an endpoint", status)?;
        Ok(name[..bytes.min(MAX_ADDRESS)].to_vec())
    }

    /// Makes `rank`'s endpoint known to the provider.
    pub fn insert(&self, rank: usize, name: &[u8]) -> Result<fi_addr_t> {
        let name = name_to_insert(name);
        // The provider decides how much to read, so it gets a padded copy: no address from a peer can make it
        // overrun.
        let mut padded = [0u64; MAX_ADDRESS / 4];
        let (vector, mut address) = (self.vector.get(), sys::FI_ADDR_NOTAVAIL);
        // SAFETY: the vector is open, and the copy is shorter than its target.
        let inserted = unsafe {
            let start = padded.as_mut_ptr().cast::<u8>();
            start.copy_from_nonoverlapping(name.as_ptr(), name.len().min(MAX_ADDRESS));
            ((*(*vector).ops).insert)(vector, start, 1, &mut address, 0, null_mut())
        };
        if inserted != 1 || address == sys::FI_ADDR_NOTAVAIL {
            return Err(error!(
                System,
                "libfabric refuses the address of rank {rank}, or has no room for it"
            ));
        }
        Ok(address)
    }
}
