//! One-sided calls: puts, gets and signals, by the host and by the application's own kernels.
//!
//! On one host they are loads and stores through a window's mappings. Between hosts they are messages.

mod device_comm;
mod foreign;
mod remote;
mod safe_window;
mod steps;

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, OnceLock};

use oxccl_backend::{Device, Result, error};

use super::window::{Access, check_peer};
use crate::config::backends::shm::Allocation;
use crate::config::if_built::IfNetwork;
use crate::memory::Target;
use crate::plan::call::Span;
use crate::{Communicator, Window};
use remote::{Place, Remote};
use steps::{Action, Route};

pub use device_comm::{DeviceComm, DeviceCommNeeds};
pub use foreign::ForeignWindow;
pub use safe_window::OneSidedWindow;
pub use steps::Step;

/// How many separate signals the host can give each rank.
pub const SIGNALS: usize = 32;

/// What a communicator sets up for its first window or device communicator that needs it.
#[derive(Default)]
pub(crate) struct OneSided {
    remote: OnceLock<IfNetwork<Arc<Remote>>>,
    flags: OnceLock<Arc<Flags>>,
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
        // SAFETY: a signal has no buffer.
        unsafe { self.run_step(&self.signal_step(peer, index)?, None, &|| ()) }
    }

    /// Checks the arguments of a [signal](Self::signal).
    #[doc(hidden)]
    pub fn signal_step(&self, peer: usize, index: usize) -> Result<Step> {
        let flags = self.flags(peer, index)?;
        let offset = (self.rank() * SIGNALS + index) * size_of::<u32>();
        self.route(&flags.window, (peer, offset), size_of::<u32>()).map(Action::Signal).map(Step)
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
        // SAFETY: a wait has no buffer.
        unsafe { self.run_step(&self.wait_step(peer, index, count)?, None, meanwhile) }
    }

    /// Checks the arguments of a [wait](Self::wait_signal).
    #[doc(hidden)]
    pub fn wait_step(&self, peer: usize, index: usize, count: usize) -> Result<Step> {
        let flags = Arc::clone(self.flags(peer, index)?);
        match i32::try_from(count) {
            Ok(count) => Ok(Step(Action::Wait { flags, peer, index, count: count as u32 })),
            Err(_) => Err(error!(InvalidArgument, "a wait cannot be for {} signals", count as isize)),
        }
    }

    /// Waits until all of this rank's puts have been written at their targets. A signal needs no flush before it, but
    /// a barrier does.
    pub fn flush_puts(&self) -> Result<()> {
        self.driver()?.report()?;
        self.one_sided().remote.get().map_or(Ok(()), |remote| remote.flush())
    }

    fn flags(&self, peer: usize, index: usize) -> Result<&Arc<Flags>> {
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
            state.flags.get_or_init(|| Arc::new(Flags { window, awaited }));
        }
        Ok(())
    }

    /// The way to `bytes` at an offset in a peer's part of `window`.
    fn route(&self, window: &Window, (peer, offset): (usize, usize), bytes: usize) -> Result<Route> {
        let remote =
            || self.one_sided().remote.get().filter(|_| window.neighbours().binary_search(&peer).is_err());
        match window.locate(peer, offset, bytes)? {
            Some(address) => Ok(Route::Mapped { address, _views: Arc::clone(&window.views) }),
            None => remote()
                .map(|remote| Route::Remote(remote.clone(), Place { peer, window: window.serial, offset }))
                .ok_or_else(|| unmapped(self.rank(), peer)),
        }
    }

    /// Checks the arguments of a put from `buffer`, or of a get into it.
    fn transfer_step(
        &self,
        is_put: bool,
        window: &Window,
        place: (usize, usize),
        buffer: Span,
    ) -> Result<Step> {
        if !window.belongs_to(self.driver()?) {
            return Err(error!(InvalidArgument, "the window belongs to another communicator"));
        }
        self.driver()?.report()?;
        Ok(Step(match buffer.bytes {
            0 => window.locate(place.0, place.1, 0).map(|_| Action::Nothing)?,
            bytes if is_put => Action::Put(buffer, self.route(window, place, bytes)?),
            bytes => Action::Get(self.route(window, place, bytes)?, buffer),
        }))
    }
}

fn unmapped(rank: usize, peer: usize) -> oxccl_backend::Error {
    error!(
        InvalidArgument,
        "rank {rank} cannot map the memory of rank {peer}, which is on its host: it is ordinary memory, or its GPU \
         gives no peer access to it"
    )
}
