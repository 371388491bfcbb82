//! Asking and ending communicators, and groups.

use std::ffi::c_int;

use oxccl::Result;
use oxccl::backend::error;
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::comm::Comm;
use oxccl_c_shared::group;
use oxccl_c_shared::table::{Handle, Ref};

use crate::forwarding;
use crate::rank::RANKS;
use crate::status::Status;

/// As with `free`, null is nothing to end.
fn end(comm: Handle, last_act: fn(&Ref<Comm>)) -> Result<()> {
    if comm == Handle::NULL {
        return Ok(());
    }
    let rank = RANKS.get(comm)?;
    rank.close().and_then(|()| rank.leave(last_act))
}

/// Programs also end a good run with an abort, while slower ranks may still be in its last call. So a rank
/// with nothing under way only leaves, which fails just those calls that need it.
fn abort(comm: &Ref<Comm>) {
    match comm.is_last() && comm.core.is_idle() {
        true => oxccl::internal::abort_replays(&comm.core),
        false => comm.core.abort(),
    }
}

export! {
    fn ncclCommCount(comm: Handle, count: Out<c_int>) {
        let size = RANKS.get(comm)?.comm()?.core.size();
        count.named("count").map(|place| place.set(size as c_int))
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) {
        let own = RANKS.get(comm)?.comm()?.core.rank();
        rank.named("rank").map(|place| place.set(own as c_int))
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) {
        let ordinal = RANKS.get(comm)?.gpu.ordinal();
        device.named("device").map(|place| place.set(ordinal))
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Status>) {
        let (rank, place) = (RANKS.get(comm)?, state.named("asyncError")?);
        place.set(rank.state().unwrap_or_else(|error| rank.explain(error)));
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
        forwarding::forget_last_group();
        group::open();
        Ok(())
    }

    fn ncclGroupEnd() {
        group::end()
    }
}
