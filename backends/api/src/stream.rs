//! An application's own queue of work on a device, in which calls take their place.

use std::any::Any;
use std::sync::Arc;

use crate::{Device, Result};

/// Such as a CUDA stream, a SYCL queue, an OpenCL command queue or a Level Zero immediate list.
///
/// # Safety
/// The application's work and the library's use the same buffers, and only a stream keeps them apart. A hold
/// is behind all the work that the stream has, and later work waits for it unless it
/// [says otherwise](Hold::stops_stream). [`wait_for`](Self::wait_for) returns true only if later work waits.
pub unsafe trait Stream {
    /// The device that does the work of the calls in this stream.
    fn device(&self) -> Arc<dyn Device>;

    /// Makes all later work in the stream wait until the result is dropped. It never blocks.
    fn hold(&self) -> Result<Box<dyn Hold>>;

    /// Like [`hold`](Self::hold), in the way that suits who else is on the chip.
    fn hold_among(&self, _neighbours: Neighbours) -> Result<Box<dyn Hold>> {
        self.hold()
    }

    /// Marks the end of the work that the stream has now, if its kind can.
    fn record(&self) -> Result<Option<Marker>> {
        Ok(None)
    }

    /// Makes later work wait for another stream's `marker`. Returns false if that is not of this kind.
    fn wait_for(&self, _marker: &Marker) -> Result<bool> {
        Ok(false)
    }
}

/// A backend's own event.
pub type Marker = Box<dyn Any>;

/// The other ranks of a call that are on the same chip. A stream treats an unknown kind as `Processes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Neighbours {
    /// There are none, so a kernel may wait on the chip without keeping a rank from it.
    None,
    /// As for `Processes`, but this rank may do the work of all.
    Clients,
    /// In other processes, which take turns on the chip.
    Processes,
    /// In this process, so that to stop one stream may be to stop theirs.
    Threads,
}

/// A point at which a [`Stream`] stops. It may outlive the stream, and be dropped on any thread, even
/// before the stream has got there. Dropping it never blocks.
///
/// # Safety
/// [`is_reached`](Self::is_reached) and [`stops_stream`](Self::stops_stream) are true only if what they
/// state is, and a [`worker`](Self::worker) can use every address that the stream's device can.
pub unsafe trait Hold: Send + Sync {
    /// Whether all the work before it has finished, with its writes visible to the [`Device`] and to the
    /// host. It never blocks.
    fn is_reached(&self) -> Result<bool>;

    /// False if it only marks the place, as it may among [`Neighbours::Threads`]. Its taker must then
    /// wait, rather than give the stream more work.
    fn stops_stream(&self) -> bool {
        true
    }

    /// Once it is reached: the stream's device again, but working inside the stream until this is dropped.
    /// It may keep the chip from its first work on, and so among [`Neighbours::Clients`] it is given only
    /// what needs no other rank to run there.
    fn worker(&self) -> Option<&(dyn Device + 'static)> {
        None
    }
}
