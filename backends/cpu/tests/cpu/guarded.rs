//! Buffers that notice any access outside themselves.

use std::{ptr, slice};

const CANARY: u8 = 0xa5;

/// Where a buffer lies between its two guard pages. A gap of zero puts it right against one.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    AfterGuard(usize),
    BeforeGuard(usize),
}

/// Bytes between two pages that fault, with canaries in the gaps.
pub struct Guarded {
    mapping: *mut u8,
    page: usize,
    room: usize,
    start: usize,
    len: usize,
}

impl Guarded {
    pub fn new(contents: &[u8], placement: Placement) -> Self {
        let (Placement::AfterGuard(gap) | Placement::BeforeGuard(gap)) = placement;
        let len = contents.len();
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let room = (len + gap).max(1).next_multiple_of(page);
        let start = if matches!(placement, Placement::AfterGuard(_)) { gap } else { room - gap - len };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, and only the room between its first and last page is written.
        unsafe {
            let mapping = libc::mmap(ptr::null_mut(), room + 2 * page, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let inside = mapping.byte_add(page);
            assert_eq!(libc::mprotect(inside, room, libc::PROT_READ | libc::PROT_WRITE), 0);
            inside.write_bytes(CANARY, room);
            inside.cast::<u8>().add(start).copy_from(contents.as_ptr(), len);
            Self { mapping: mapping.cast(), page, room, start, len }
        }
    }

    pub fn address(&self) -> *mut u8 {
        self.mapping.wrapping_add(self.page + self.start)
    }

    /// The bytes now, once the canaries have been checked.
    pub fn contents(&self) -> Vec<u8> {
        // SAFETY: the room is mapped and initialised.
        let room = unsafe { slice::from_raw_parts(self.mapping.add(self.page), self.room) };
        let (before, rest) = room.split_at(self.start);
        let (contents, after) = rest.split_at(self.len);
        let intact = |gap: &[u8]| gap == vec![CANARY; gap.len()];
        assert!(intact(before) && intact(after), "a write outside the buffer");
        contents.to_vec()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.mapping.cast(), self.room + 2 * self.page) };
    }
}
