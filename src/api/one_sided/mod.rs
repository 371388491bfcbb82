//! One-sided calls: puts, gets and signals, by the host and by the application's own kernels.
//!
//! On one host they are loads and stores through a window's mappings. Between hosts they are messages.

mod device_comm;
mod foreign;
mod remote;
mod safe_window;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use oxccl_backend::{Device, Result, error};

use super::window::{Access, check_peer};
use crate::config::backends::shm::Allocation;
use crate::config::if_built::IfNetwork;
use crate::memory::{Target, copy_shared};
use crate::plan::call::Span;
use crate::runtime::SignalWait;
use crate::{Communicator, Window};
use remote::{Local, Place, Remote};

pub use device_comm::{DeviceComm, DeviceCommNeeds};
pub use foreign::{ForeignWindow, HostCalls};
pub use safe_window::OneSidedWindow;

/// How many separate signals the host can give each rank.
pub const SIGNALS: usize = 32;

/// What a communicator sets up for its first window or device communicator that needs it.
#[derive(Default)]
pub(crate) struct OneSided {
    remote: OnceLock<IfNetwork<Arc<Remote>>>,
    flags: OnceLock<Flags>,
    /// That of the first device communicator.
    device: OnceLock<Arc<dyn Device>>,
    /// Held during a set-up, so that the collectives of two do not interleave.
    setting_up: Mutex<()>,
}

/// Counters of the host's signals, by sender and then by index.
struct Flags {
    window: Window,
    /// Those that waits have claimed.
    awaited: Box<[AtomicU32]>,
}

impl Communicator {
    /// Adds 1 to this rank's signal `index` at `peer`, after all the puts that it has made to `peer`. It needs no
    /// call of the peer, but after a put to another host it waits until the library's thread there has confirmed that.
    /// There are [`SIGNALS`] indices, once there has been a [window](Self::allocate_window).
    pub fn signal(&self, peer: usize, index: usize) -> Result<()> {
        let flags = self.flags(peer, index)?;
        let offset = (self.rank() * SIGNALS + index) * size_of::<u32>();
        match flags.window.locate(peer, offset, size_of::<u32>())? {
            // SAFETY: the window keeps the flag mapped, and every access to it is atomic.
            Some(flag) => _ = unsafe { AtomicU32::from_ptr(flag.cast()) }.fetch_add(1, Ordering::Release),
            None => self.remote_for(&flags.window, peer)?.signal(Place {
                peer,
                window: flags.window.serial,
                offset,
            })?,
        }
        Ok(())
    }

    /// Waits for `count` more of `peer`'s [signals](Self::signal) with this `index`. What the peer put here before
    /// them can then be read. A timeout, or the loss of the peer, ends the communicator.
    pub fn wait_signal(&self, peer: usize, index: usize, count: usize) -> Result<()> {
        self.wait_signal_with(peer, index, count, &|| ())
    }

    /// Like [`wait_signal`](Self::wait_signal), and calls `meanwhile` after each look in vain.
    #[doc(hidden)]
    pub fn wait_signal_with(
        &self,
        peer: usize,
        index: usize,
        count: usize,
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        let (flags, driver) = (self.flags(peer, index)?, self.driver()?);
        let slot = peer * SIGNALS + index;
        if count > i32::MAX as usize {
            return Err(error!(InvalidArgument, "a wait cannot be for {} signals", count as isize));
        }
        let awaited =
            flags.awaited[slot].fetch_add(count as u32, Ordering::Relaxed).wrapping_add(count as u32);
        // SAFETY: the window has a flag for each slot, and every access to it is atomic.
        let flag = unsafe { AtomicU32::from_ptr(flags.window.address.cast::<u32>().add(slot)) };
        let has_come = || {
            let has_come = flag.load(Ordering::Acquire).wrapping_sub(awaited) as i32 >= 0;
            if !has_come {
                meanwhile();
            }
            has_come
        };
        SignalWait::new(peer, "a wait for a signal").run(&driver.gpu, self.spin(), &has_come).or_else(
            |error| {
                self.poison(&error);
                driver.report()
            },
        )
    }

    /// Waits until all of this rank's puts have been written at their targets. A signal needs no flush before it, but
    /// a barrier does.
    pub fn flush_puts(&self) -> Result<()> {
        self.driver()?.report()?;
        self.one_sided().remote.get().map_or(Ok(()), |remote| remote.flush())
    }

    /// Checks the arguments of a signal or a wait, and does nothing else.
    #[doc(hidden)]
    pub fn check_signal(&self, peer: usize, index: usize) -> Result<()> {
        self.flags(peer, index).map(drop)
    }

    fn flags(&self, peer: usize, index: usize) -> Result<&Flags> {
        self.driver()?.report()?;
        check_peer(peer, self.size())?;
        if index >= SIGNALS {
            return Err(error!(
                InvalidArgument,
                "there is no signal {}: the host has {SIGNALS}", index as isize
            ));
        }
        self.one_sided().flags.get().ok_or_else(|| {
            error!(
                InvalidUsage,
                "a communicator has signals only once it has had a window for one-sided calls"
            )
        })
    }

    /// Registers a buffer that ranks on other hosts can reach too.
    fn expose(&self, access: Access, device: Option<Arc<dyn Device>>, buffer: Span) -> Result<Window> {
        let target = Target { address: buffer.address, bytes: buffer.bytes, device: device.clone() };
        self.register_for(access, device.as_deref(), buffer, Some(target))
    }

    /// Registers new, zeroed memory. No reference to it is ever made, and it lasts for as long as any rank maps it.
    fn expose_new(&self, bytes: usize) -> Result<Window> {
        let memory = Allocation::exclusive(bytes).inspect_err(|error| self.poison(error))?;
        self.expose(Access::Safe, None, Span { address: memory.address(), bytes })
    }

    /// A collective, the first time. `None` on one host.
    fn set_up_remote(&self) -> Result<Option<&Arc<Remote>>> {
        let remote = &self.one_sided().remote;
        if !self.is_on_one_host() && remote.get().is_none() {
            let opened = Remote::open(self).inspect_err(|error| self.poison(error))?;
            remote.get_or_init(|| IfNetwork::new(|| Arc::new(opened)));
        }
        Ok(remote.get().map(|remote| &**remote))
    }

    /// A collective, the first time. The caller holds `setting_up`.
    fn set_up_signals(&self) -> Result<()> {
        let state = self.one_sided();
        if state.flags.get().is_none() {
            self.set_up_remote()?;
            let window = self.expose_new(self.size() * SIGNALS * size_of::<u32>())?;
            let awaited = (0..self.size() * SIGNALS).map(|_| AtomicU32::new(0)).collect();
            state.flags.get_or_init(|| Flags { window, awaited });
        }
        Ok(())
    }

    /// The way to a peer whose part of `window` has no address here.
    fn remote_for(&self, window: &Window, peer: usize) -> Result<&Remote> {
        let remote =
            self.one_sided().remote.get().filter(|_| window.neighbours().binary_search(&peer).is_err());
        remote.map(|remote| &***remote).ok_or_else(|| unmapped(self.rank(), peer))
    }

    /// A put or a get.
    ///
    /// # Safety
    /// `buffer` can be read or written as that needs: by `device`, or else by the host. The peer's part of the window
    /// is valid, and no reference to it is in use.
    unsafe fn transfer(
        &self,
        is_put: bool,
        (window, device): (&Window, Option<&dyn Device>),
        (peer, offset): (usize, usize),
        buffer: Span,
    ) -> Result<()> {
        if !window.belongs_to(self.driver()?) {
            return Err(error!(InvalidArgument, "the window belongs to another communicator"));
        }
        self.driver()?.report()?;
        let Span { address, bytes } = buffer;
        let (place, local) = (Place { peer, window: window.serial, offset }, Local::Memory(address, device));
        // SAFETY: by this function's own condition.
        unsafe {
            match window.locate(peer, offset, bytes)? {
                _ if bytes == 0 => Ok(()),
                Some(theirs) if is_put => copy_shared(device, address, theirs, bytes),
                Some(theirs) => copy_shared(device, theirs, address, bytes),
                None if is_put => self.remote_for(window, peer)?.put(local, place, bytes),
                None => self.remote_for(window, peer)?.get(place, local, bytes),
            }
        }
    }
}

fn unmapped(rank: usize, peer: usize) -> oxccl_backend::Error {
    error!(
        InvalidArgument,
        "rank {rank} cannot map the memory of rank {peer}, which is on its host: it is ordinary memory, or its GPU \
         gives no peer access to it"
    )
}
