//! Read-after-write hazards in a group: a call that reads what an earlier, concurrent call of the group
//! writes, and so would send stale data. Such a call is rejected, since ordering the two could block a peer
//! that needs the later one first.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use oxccl::Operation::{self, *};
use oxccl::Result;
use oxccl::backend::error;
use oxccl_c_shared::comm::Comm;
use oxccl_c_shared::group;
use oxccl_c_shared::table::{Handle, Ref};

/// What orders a call before later ones: its communicator if it is a collective, and nothing for a send or a
/// receive.
type Order = Option<Handle>;

/// The ranges that the open group's calls write: each start, with its end and its [`Order`]. No two overlap.
#[derive(Default)]
struct Written(BTreeMap<usize, (usize, Order)>);

thread_local! {
    /// Calls from `atexit` handlers may find it gone.
    static WRITTEN: RefCell<Written> = const { RefCell::new(Written(BTreeMap::new())) };
}

/// Forgets the previous group's writes. It is called just before a group opens.
pub fn reset() {
    if !group::is_open() {
        let _ = WRITTEN.try_with(RefCell::take);
    }
}

/// Refuses a call of the open group that would read stale bytes, and else notes what it writes.
pub fn check_and_record(
    comm: &Ref<Comm>,
    operation: Operation<'_>,
    buffers: [usize; 2],
    block: usize,
) -> Result<()> {
    let order = (!matches!(operation, Send { .. } | Recv { .. })).then_some(comm.handle());
    let (read, writes) = accesses(operation, (comm.core.rank(), comm.core.size()), buffers, block);
    let check_and_record = |written: &RefCell<Written>| {
        let mut written = written.borrow_mut();
        let Some((_, writer)) = written.overlapping(read).find(|(_, it)| it.is_none() || *it != order) else {
            writes.into_iter().for_each(|range| written.add(range, order));
            return Ok(());
        };
        let reader = if order.is_some() { "collective" } else { "send" };
        let writer = if writer.is_some() { "collective" } else { "receive" };
        Err(error!(
            InvalidUsage,
            "the {reader} reads the buffer of a {writer} of its group, and would not wait for it: end the \
             group between them"
        ))
    };
    WRITTEN.try_with(check_and_record).unwrap_or(Ok(()))
}

/// The addresses that a call reads, and those that it changes: a block that is only copied onto itself is not.
fn accesses(
    operation: Operation<'_>,
    (rank, size): (usize, usize),
    [input, output]: [usize; 2],
    block: usize,
) -> (Range<usize>, [Range<usize>; 2]) {
    let only_at = |root, blocks| if root == rank { blocks } else { 0 };
    // In blocks: the two lengths, and where the rank copies its own from and to.
    let (read, written, own) = match operation {
        Send { .. } => (1, 0, None),
        Recv { .. } => (0, 1, None),
        Reduce { root, .. } => (1, only_at(root, 1), None),
        ReduceScatter { .. } => (size, 1, None),
        AllGather => (1, size, Some((0, rank))),
        Broadcast { root } => (only_at(root, 1), 1, (root == rank).then_some((0, 0))),
        Gather { root } => (1, only_at(root, size), (root == rank).then_some((0, rank))),
        Scatter { root } => (only_at(root, size), 1, (root == rank).then_some((rank, 0))),
        AllToAll => (size, size, Some((rank, rank))),
        _ => (1, 1, None),
    };
    let at = |start: usize, blocks: usize| start.saturating_add(block.saturating_mul(blocks));
    let (kept, after) = match own {
        Some((from, to)) if at(input, from) == at(output, to) => (to, to + 1),
        _ => (written, written),
    };
    (input..at(input, read), [output..at(output, kept), at(output, after)..at(output, written)])
}

impl Written {
    fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Order)> {
        let before = self.0.range(..range.end).rev().map(|(&start, &(end, order))| (start..end, order));
        before.take_while(move |(found, _)| !range.is_empty() && found.end > range.start)
    }

    fn add(&mut self, mut range: Range<usize>, mut order: Order) {
        while let Some((found, theirs)) = { self.overlapping(range.clone()).next() } {
            self.0.remove(&found.start);
            range = range.start.min(found.start)..range.end.max(found.end);
            order = order.filter(|_| theirs == order);
        }
        if !range.is_empty() {
            self.0.insert(range.start, (range.end, order));
        }
    }
}
