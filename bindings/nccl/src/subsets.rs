//! Splitting and shrinking communicators.

use std::ffi::c_int;
use std::slice;

use oxccl::backend::error;
use oxccl::internal::finite_timeout;
use oxccl::{Communicator, Error, Result, UniqueId};
use oxccl_c_shared::abi::{NonNullOut, Out};
use oxccl_c_shared::comm::color_of;
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

use crate::config::Config;
use crate::gpu::Gpu;
use crate::init::ID_BYTES;
use crate::rank::{RANKS, Rank};

const SHRINK_ABORT: c_int = 1;

/// All that a new rank needs but its communicator.
struct Child {
    out: NonNullOut<Handle>,
    gpu: Gpu,
    is_blocking: bool,
}

impl Child {
    fn of(parent: &Rank, out: Result<NonNullOut<Handle>>, config: &Config) -> Result<Self> {
        let is_blocking = config.is_blocking()?.unwrap_or(parent.is_blocking);
        Ok(Self { out: out?, gpu: parent.gpu.clone(), is_blocking })
    }

    fn publish(self, core: Communicator) -> Result<()> {
        RANKS.insert(Rank::of(core, self.gpu, self.is_blocking)?).map(|handle| self.out.set(handle))
    }
}

/// # Safety
/// `list` is null, or has `count` ranks.
unsafe fn excluded(parent: &Communicator, list: *const c_int, count: c_int) -> Result<Vec<usize>> {
    let list = match count {
        0 => &[],
        // SAFETY: guaranteed by the caller.
        1.. if !list.is_null() => unsafe { slice::from_raw_parts(list, count as usize) },
        _ => return Err(error!(InvalidArgument, "{list:p} is not a list of {count} ranks to exclude")),
    };
    let check = |&rank: &c_int| match rank as usize {
        own if own == parent.rank() => {
            Err(error!(InvalidArgument, "rank {own} is excluded, and must not shrink"))
        }
        other if other < parent.size() => Ok(other),
        _ => Err(error!(InvalidArgument, "rank {rank} is not among the {} ranks", parent.size())),
    };
    list.iter().map(check).collect()
}

/// Shrinks a working communicator, which stays usable: the first member sends the others a new id over it.
fn shrink_live(parent: &Communicator, members: &[usize]) -> Result<Communicator> {
    let advise =
        |cause: Error| Error::new(cause.kind(), format!("{cause}; now only NCCL_SHRINK_ABORT works"));
    let (mut bytes, settings) = ([b' '; ID_BYTES], parent.settings_for_subset());
    let timeout = parent.timeout()?;
    parent.set_timeout(finite_timeout(timeout))?;
    let mut pass_id = || {
        if parent.rank() == members[0] {
            let text = UniqueId::new_with(&settings)?.to_string();
            bytes[..text.len()].copy_from_slice(text.as_bytes());
            members[1..].iter().try_for_each(|&member| parent.send(bytes, member)).map_err(advise)
        } else {
            parent.recv(&mut bytes, members[0]).map_err(advise)
        }
    };
    let passed = pass_id();
    parent.set_timeout(timeout).and(passed)?;
    let rank = members.partition_point(|&member| member < parent.rank());
    let child = parent.join_subset(String::from_utf8_lossy(&bytes).parse()?, rank, members.len())?;
    child.set_timeout(timeout).map(|()| child)
}

/// Shrinks a communicator that may have failed. The parent is aborted.
fn shrink_after_abort(parent: &Communicator, excluded: &[usize], members: &[usize]) -> Result<Communicator> {
    let shrunk = parent.shrink_without(excluded, finite_timeout(parent.timeout()?))?;
    match members.iter().find(|member| !shrunk.former_ranks.contains(member)) {
        Some(lost) => Err(error!(RankLost, "rank {lost} is not excluded, but has not come to shrink")),
        None => Ok(shrunk.comm),
    }
}

export! {
    fn ncclCommSplit(comm: Handle, color: c_int, key: c_int, made: Out<Handle>, config: Config) {
        let (out, parent) = (made.cleared("newcomm", Handle::NULL), RANKS.get(comm)?);
        let child = Child::of(&parent, out, &config);
        group::set_up_collective(parent.comm()?.handle(), child, move |comm, child| {
            comm.core.split(color_of(color), key)?.map_or(Ok(()), |core| child.publish(core))
        })
    }

    fn ncclCommShrink(
        comm: Handle,
        list: *const c_int,
        count: c_int,
        made: Out<Handle>,
        config: Config,
        flags: c_int,
    ) {
        let (out, parent) = (made.cleared("newcomm", Handle::NULL), RANKS.get(comm)?);
        let (child, comm) = (Child::of(&parent, out, &config)?, parent.comm()?);
        // SAFETY: the header asks this of the caller.
        let excluded = unsafe { excluded(&comm.core, list, count) }?;
        if flags & !SHRINK_ABORT != 0 {
            return Err(error!(InvalidArgument, "{flags:#x} is not a set of shrink flags"));
        }
        group::set_up(Some(comm.handle()), move || {
            let members: Vec<_> = (0..comm.core.size()).filter(|rank| !excluded.contains(rank)).collect();
            child.publish(if flags == SHRINK_ABORT || parent.is_revoked() {
                parent.mark_revoked();
                shrink_after_abort(&comm.core, &excluded, &members)?
            } else {
                shrink_live(&comm.core, &members)?
            })
        })
    }
}
