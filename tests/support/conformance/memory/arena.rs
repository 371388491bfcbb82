//! Buffers that notice any access outside themselves.

use fastrand::Rng;
use oxccl::{Communicator, Window};

use super::{Allocator, Memory, pages};

const CANARY: [u8; 256] = [0xa5; 256];

/// A window starts this far into its allocation, so that it is aligned to nothing.
const WINDOW_START: usize = 13;

/// Rooms of one size, each between two guard pages. They are used again and again, since making
/// memory takes longer than a call.
pub struct Arena {
    _window: Window,
    pub memory: Box<dyn Memory>,
    room: usize,
}

impl Arena {
    /// This is a collective.
    pub fn new(comm: &Communicator, allocate: Allocator, rooms: usize, longest: usize) -> Self {
        let (page, room) = (pages::size(), (longest + CANARY.len()).next_multiple_of(pages::size()));
        // The page before the first guard is not in the window, which so has an offset of its own.
        let (stride, lead) = (page + room, page);
        let bytes = lead + rooms * stride + page;
        let memory = allocate(bytes);
        (0..=rooms).for_each(|index| memory.guard(lead + index * stride));
        let (start, registered) = (lead + WINDOW_START, bytes - lead - WINDOW_START);
        let registered = if memory.is_window() { registered } else { 0 };
        let device = memory.device().filter(|_| memory.is_window());
        let window =
            comm.register_on(device.as_deref(), memory.address().wrapping_add(start), registered).unwrap();
        Self { _window: window, memory, room }
    }

    /// Puts `contents` at one end of a room: right against the guard page, or at any alignment near it.
    pub fn place(&self, room: usize, contents: &[u8], is_aligned: bool, rng: &mut Rng) -> Buffer<'_> {
        let (gap, len) = (if is_aligned || rng.bool() { 0 } else { rng.usize(1..=64) }, contents.len());
        let before = if is_aligned || rng.bool() { gap } else { self.room - len - gap };
        let start = 2 * pages::size() + room * (pages::size() + self.room) + before;
        let canaries = [before, self.room - before - len].map(|space| &CANARY[..space.min(CANARY.len())]);
        // Each access to a device's memory is slow, so there are few.
        self.memory.write(start - canaries[0].len(), &[canaries[0], contents, canaries[1]].concat());
        Buffer { memory: &*self.memory, start, len, canaries }
    }

    /// An address that nothing may touch.
    pub fn forbidden(&self) -> *mut u8 {
        self.memory.address().wrapping_add(pages::size())
    }
}

pub struct Buffer<'a> {
    memory: &'a dyn Memory,
    start: usize,
    pub len: usize,
    canaries: [&'static [u8]; 2],
}

impl Buffer<'_> {
    pub fn address(&self) -> *mut u8 {
        self.memory.address().wrapping_add(self.start)
    }

    /// Puts `contents` in, and returns what was there.
    pub fn swap(&self, contents: &[u8]) -> Vec<u8> {
        let before = self.memory.read(self.start, self.len);
        self.memory.write(self.start, contents);
        before
    }

    /// The contents, or `None` if a canary is dead. It overwrites them at once, as an owner may, so
    /// that a peer or a device that is still reading them goes wrong.
    pub fn reclaim(self) -> Option<Vec<u8>> {
        let [before, after] = self.canaries;
        let mut contents = self.memory.read(self.start - before.len(), before.len() + self.len + after.len());
        self.memory.write(self.start, &vec![0xee; self.len]);
        let is_intact = contents.starts_with(before) && contents.ends_with(after);
        contents.truncate(before.len() + self.len);
        contents.drain(..before.len());
        is_intact.then_some(contents)
    }
}
