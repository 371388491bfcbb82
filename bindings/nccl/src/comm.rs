//! Querying and destroying communicators, and starting and ending groups.

use std::ffi::c_int;

use oxccl::Result;
use oxccl::backend::error;
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::comm::Comm;
use oxccl_c_shared::group;
use oxccl_c_shared::table::{Handle, Ref};

use crate::hazards;
use crate::rank::RANKS;
use crate::status::Status;

/// As with `free`, null is accepted and does nothing.
fn end(comm: Handle, before_release: fn(&Ref<Comm>)) -> Result<()> {
    if comm == Handle::NULL {
        return Ok(());
    }
    let rank = RANKS.get(comm)?;
    rank.close().and_then(|()| rank.leave(before_release))
}

/// Programs also end a successful run with an abort, while slower ranks may still be in the last call. So a
/// rank with nothing pending only leaves, which fails just the calls that need it.
fn abort(comm: &Ref<Comm>) {
    match comm.is_last() && comm.core.is_idle() {
        true => oxccl::internal::abort_replays(&comm.core),
        false => comm.core.abort(),
    }
}

export! {
    fn ncclCommCount(comm: Handle, count: Out<c_int>) {
        let size = RANKS.get(comm)?.comm()?.core.size();
        count.named("count").map(|out| out.set(size as c_int))
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) {
        let own = RANKS.get(comm)?.comm()?.core.rank();
        rank.named("rank").map(|out| out.set(own as c_int))
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) {
        let ordinal = RANKS.get(comm)?.gpu.ordinal();
        device.named("device").map(|out| out.set(ordinal))
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Status>) {
        let (rank, out) = (RANKS.get(comm)?, state.named("asyncError")?);
        out.set(rank.state().unwrap_or_else(|error| rank.explain(error)));
        Ok(())
    }

    fn ncclCommFinalize(comm: Handle) {
        if comm == Handle::NULL { Ok(Status::Success) } else { RANKS.get(comm)?.finalize() }
    }

    fn ncclCommDestroy(comm: Handle) {
        end(comm, |_| ())
    }

    fn ncclCommAbort(comm: Handle) {
        end(comm, abort)
    }

    fn ncclCommRevoke(comm: Handle, flags: c_int) {
        if flags != 0 {
            return Err(error!(InvalidArgument, "{flags:#x} is not a set of revoke flags"));
        }
        let rank = RANKS.get(comm)?;
        rank.mark_revoked();
        rank.comm().map(|comm| comm.core.abort())
    }

    fn ncclGroupStart() {
        hazards::reset();
        group::open();
        Ok(())
    }

    fn ncclGroupEnd() {
        crate::one_sided::end_group()
    }
}
