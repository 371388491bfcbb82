//! Commands for the kernels, and the memory in which those say how far they have got.
//!
//! The structures are those of `kernels/worker.cl`.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{MemoryKind, Result};
use oxccl_gpu::{Argument, Command, Engine, Engines, Event, Launch};

use crate::call::number_of;
use crate::chip::Chip;
use crate::memory::allocate_for_good;
use crate::watch::Wait;

/// As many as can be under way.
const RING: usize = Event::MAX_LIVE / 2;
const CREW_BYTES: usize = 512;

pub const GROUP_SIZE: usize = 256;

/// The kernels' `Command`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(128))]
pub struct Order {
    /// Those of a kernel of `fold.cl`, which need no padding.
    arguments: [u8; 164],
    function: u32,
    pub items: u32,
    mirror_count: u32,
    mirrors: [u64; Launch::MAX_MIRRORS],
    unused: [u64; 3],
}

impl Order {
    fn new(launch: &Launch<'_>) -> Self {
        let mut order = Self {
            function: launch.kernel as u32,
            items: (launch.groups * launch.group_size) as u32,
            mirror_count: launch.mirrors.len() as u32,
            ..Self::zeroed()
        };
        let mut rest = &mut order.arguments[..];
        let mut append = |bytes: &[u8]| {
            rest.split_off_mut(..bytes.len())
                .expect("the kernels are those of fold.cl")
                .copy_from_slice(bytes);
        };
        for argument in launch.arguments {
            match *argument {
                Argument::Pointer(address) => append(&number_of(address).to_ne_bytes()),
                Argument::Value(bytes) => append(bytes),
            }
        }
        order.mirrors.iter_mut().zip(launch.mirrors).for_each(|(slot, &mirror)| *slot = number_of(mirror));
        order
    }
}

/// The kernels' `Desk`, in pinned memory. Counters wrap.
#[repr(C)]
pub struct Board {
    posted: AtomicU32,
    spacer: [u32; 31],
    pub finished: AtomicU32,
    pub turns_left: AtomicU32,
    ring: UnsafeCell<[Order; RING]>,
}

// SAFETY: only the one clerk of a desk writes the ring.
unsafe impl Sync for Board {}

impl Board {
    /// Hands a worker command `number`, the first being 1.
    ///
    /// # Safety
    /// The caller is the desk's clerk, and the command that was last in that place has finished.
    pub unsafe fn post(&self, number: u32, order: &Order) {
        let place = number.wrapping_sub(1) as usize % RING;
        // SAFETY: the contract is the caller's.
        unsafe { self.ring.get().cast::<Order>().add(place).write_volatile(*order) };
        publish(&self.posted, number);
    }
}

/// Whether a counter that wraps has got to `number`.
pub fn has_reached(counter: &AtomicU32, number: u32) -> bool {
    counter.load(Ordering::Acquire).wrapping_sub(number) as i32 >= 0
}

/// Stores a word after which a GPU reads what this thread has written, even past the cache.
pub fn publish(word: &AtomicU32, value: u32) {
    std::sync::atomic::fence(Ordering::SeqCst);
    word.store(value, Ordering::Release);
}

#[derive(Clone, Copy)]
pub struct Desk {
    pub board: &'static Board,
    /// The kernels' `Crew`, on the device.
    pub crew: u64,
}

impl Desk {
    pub fn new(chip: &'static Chip) -> Result<Self> {
        let board = allocate_for_good(chip, MemoryKind::Host, size_of::<Board>())?;
        let crew = number_of(allocate_for_good(chip, MemoryKind::Device, CREW_BYTES)?);
        // SAFETY: the memory is zeroed, aligned and never freed.
        Ok(Self { board: unsafe { &*board.cast() }, crew })
    }
}

/// How commands get to the GPU. Each sets [`Board::finished`] to its number when it has.
pub trait Delivery: Send {
    /// # Safety
    /// As for [`Engines::submit`], and fewer than a ring of commands are under way.
    unsafe fn launch(&mut self, desk: Desk, number: u32, order: &Order) -> Result<()>;

    /// Copies memory that no kernel reaches.
    ///
    /// # Safety
    /// Likewise.
    unsafe fn copy(&mut self, desk: Desk, number: u32, ends: [u64; 2], bytes: usize) -> Result<()>;
}

/// Numbers a desk's commands, which all run in order.
pub struct Clerk {
    chip: &'static Chip,
    desk: Desk,
    delivery: Box<dyn Delivery>,
    given: u32,
    /// For the oldest command that has been asked about.
    wait: Wait,
}

impl Clerk {
    /// The desk has no other clerk, and nothing under way.
    pub fn new(chip: &'static Chip, desk: Desk, delivery: impl Delivery + 'static) -> Self {
        let given = desk.board.finished.load(Ordering::Acquire);
        Self { chip, desk, delivery: Box::new(delivery), given, wait: Wait::default() }
    }
}

// SAFETY: commands run in order, and each is counted only when it has finished.
unsafe impl Engines for Clerk {
    fn max_group_size(&self) -> usize {
        GROUP_SIZE
    }

    unsafe fn submit(&mut self, _: Engine, command: Command<'_>, _: &[Event]) -> Result<Event> {
        let number = self.given.wrapping_add(1);
        // SAFETY: the contract is the caller's, who has at most half of `Event::MAX_LIVE` under way.
        unsafe {
            match command {
                Command::Launch(launch) => self.delivery.launch(self.desk, number, &Order::new(&launch))?,
                Command::Copy { source, destination, bytes } => {
                    self.delivery.copy(self.desk, number, [source, destination].map(number_of), bytes)?
                }
            }
        }
        self.given = number;
        Ok(Event(number as usize))
    }

    unsafe fn has_finished(&mut self, event: Event) -> Result<bool> {
        self.wait.note(has_reached(&self.desk.board.finished, event.0 as u32), self.chip)
    }

    unsafe fn release(&mut self, _: Event) {}

    /// A fault stops every kernel of the context.
    fn drain(&mut self) {
        // SAFETY: an event here is only a count.
        while unsafe { self.has_finished(Event(self.given as usize)) } == Ok(false) {
            thread::sleep(Duration::from_micros(100));
        }
    }
}
