//! Finds a send that reads what an earlier receive of its group writes. The two run side by side, so it would
//! carry stale bytes. To order them instead could stop a peer that needs the send first.

use std::cell::RefCell;
use std::ops::Range;

use oxccl::Result;
use oxccl::backend::error;
use oxccl_c_shared::group;

thread_local! {
    /// What the open group's receives write, in order and apart. Calls from `atexit` handlers may find it gone.
    static WRITTEN: RefCell<Vec<Range<usize>>> = const { RefCell::new(Vec::new()) };
}

/// Comes before a group opens.
pub fn forget_last_group() {
    if !group::is_open() {
        let _ = WRITTEN.try_with(|written| written.borrow_mut().clear());
    }
}

pub fn note_receive(address: *const u8, bytes: usize) {
    with_overlap(address, bytes, |written, mut new, overlap| {
        if !overlap.is_empty() {
            new = new.start.min(written[overlap.start].start)..new.end.max(written[overlap.end - 1].end);
            written.drain(overlap.clone());
        }
        written.insert(overlap.start, new);
    });
}

pub fn check_send(address: *const u8, bytes: usize) -> Result<()> {
    if with_overlap(address, bytes, |_, _, overlap| !overlap.is_empty()) == Some(true) {
        return Err(error!(
            InvalidUsage,
            "the send reads the buffer of a receive of its group, and would not wait for it: end the group \
             between them"
        ));
    }
    Ok(())
}

/// In a group, calls `act` with all that is written, a buffer's addresses, and the indices that overlap them.
fn with_overlap<T>(
    address: *const u8,
    bytes: usize,
    act: impl FnOnce(&mut Vec<Range<usize>>, Range<usize>, Range<usize>) -> T,
) -> Option<T> {
    let buffer = address.addr()..address.addr().saturating_add(bytes);
    if buffer.is_empty() || !group::is_open() {
        return None;
    }
    let look = |written: &RefCell<Vec<Range<usize>>>| {
        let mut written = written.borrow_mut();
        let first = written.partition_point(|range| range.end <= buffer.start);
        let overlap = first..written.partition_point(|range| range.start < buffer.end);
        act(&mut written, buffer, overlap)
    };
    WRITTEN.try_with(look).ok()
}
