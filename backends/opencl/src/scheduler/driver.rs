//! What the scheduler needs of OpenCL. The tests simulate it.

use oxccl_backend::{DeviceMemory, Result};

/// One device in one context.
///
/// # Safety
/// The host and the kernels can reach what [`location_of`](Self::location_of) says that they can.
pub unsafe trait Driver: DeviceMemory {
    /// What its kernels compute exactly. The host does the rest.
    fn arithmetic(&self) -> Arithmetic;

    /// Where the byte at `address` lies.
    fn location_of(&self, address: *const u8) -> Location;

    /// Makes queues of the library's own, and loads the kernels of [`Module::all`](super::Module::all) for
    /// `arithmetic`, with correctly rounded division if [`arithmetic`](Self::arithmetic) claims it.
    fn start(&self, arithmetic: Arithmetic) -> Result<Box<dyn Engines>>;
}

/// A device's queues and kernels. When it is dropped, it is idle and every event has been released.
///
/// # Safety
/// A command touches only the memory that it names, and only from when [`submit`](Self::submit) lets it
/// start until [`has_finished`](Self::has_finished) is true or [`drain`](Self::drain) has returned.
pub unsafe trait Engines: Send {
    /// The most work-items that a group of any of the kernels may have.
    fn max_group_size(&self) -> usize;

    /// Starts `command`, with no further call, once `after` and all that was given to the same engine
    /// have finished. `after` holds at most one event of each other engine.
    ///
    /// # Safety
    /// The memory that `command` names stays valid until it has finished, and `after` is as for
    /// [`has_finished`](Self::has_finished).
    unsafe fn submit(&mut self, engine: Engine, command: Command<'_>, after: &[Event]) -> Result<Event>;

    /// Whether the command has finished, with its writes visible to the host, to other queues and to
    /// other devices. Never blocks.
    ///
    /// # Safety
    /// The event came from these engines, and has not been released.
    unsafe fn has_finished(&mut self, event: Event) -> Result<bool>;

    /// Releases an event.
    ///
    /// # Safety
    /// As for [`has_finished`](Self::has_finished). Its command has finished, and so have those that
    /// waited for it.
    unsafe fn release(&mut self, event: Event);

    /// Blocks until no command can touch memory any more, even if one has failed.
    fn drain(&mut self);
}

/// A queue that runs its commands in order. A driver may serve several with one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Copies from the host.
    Upload,
    /// Copies to the host.
    Download,
    /// Kernels, and copies inside the device.
    Compute,
}

impl Engine {
    /// Every engine, in the order of its discriminant.
    pub const ALL: [Self; 3] = [Self::Upload, Self::Download, Self::Compute];
}

/// The completion event of a command: a handle or an index, as the driver likes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub usize);

impl Event {
    /// The most that are ever submitted and not yet released.
    pub const MAX_LIVE: usize = 128;
}

/// What an engine does.
#[derive(Clone, Copy, Debug)]
pub enum Command<'a> {
    /// Copies between ranges in any [`Location`] and of any alignment, which are not empty and do not overlap.
    #[allow(missing_docs, reason = "as in `Queue::copy`")]
    Copy { source: *const u8, destination: *mut u8, bytes: usize },
    /// Runs a kernel.
    Launch(Launch<'a>),
}

/// A kernel over one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Its index among the [`kernels`](super::Module::kernels) of all the modules, in their order.
    pub kernel: usize,
    /// All of its arguments, in order.
    pub arguments: &'a [Argument<'a>],
    /// How many groups, at least one.
    pub groups: usize,
    /// The work-items in each. It is the same in every launch.
    pub group_size: usize,
}

/// An argument of a kernel.
#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    /// An address in [`Location::Device`] or [`Location::Pinned`], at any alignment. Never null.
    Pointer(*const u8),
    /// The bytes of a scalar or a vector.
    Value(&'a [u8]),
}

/// Where memory is, which decides what can access it. Copies can access all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// Device or shared memory, which kernels can access.
    Device,
    /// Pinned host memory, which kernels and the host can access.
    Pinned,
    /// Other host memory, which kernels cannot access.
    Host,
    /// Another device's memory, or the driver cannot tell. Only copies can access it.
    Unknown,
}

impl Location {
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Host)
    }

    pub(crate) fn kernels_reach(self) -> bool {
        matches!(self, Self::Device | Self::Pinned)
    }
}

/// The parts of IEEE 754 that a device may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// `f32` has subnormals, infinities and NaNs, and rounds to nearest.
    pub f32: bool,
    /// `f32` division is correctly rounded.
    pub f32_division: bool,
    /// `f64` exists, with all of the above.
    pub f64: bool,
}

impl Arithmetic {
    /// A device that does all arithmetic exactly.
    pub const EXACT: Self = Self { f32: true, f32_division: true, f64: true };
    /// A device that leaves all arithmetic on floats to the host.
    pub const NONE: Self = Self { f32: false, f32_division: false, f64: false };
}
