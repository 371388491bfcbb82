//! Ids, and making communicators from them.

use std::ffi::c_int;

use oxccl::backend::error;
use oxccl::{Communicator, Result, UniqueId};
use oxccl_c_shared::abi::{self, Out};
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

use crate::config::Config;
use crate::environment;
use crate::gpu::Gpu;
use crate::rank::{RANKS, Rank};
use crate::status::Status;

pub const ID_BYTES: usize = 128;

/// `ncclUniqueId`.
type Id = abi::Id<ID_BYTES>;

/// Each start-up runs on its own thread, so one thread of the program can start several ranks in a group, and
/// any can abort it.
fn init(
    made: Out<Handle>,
    size: c_int,
    id: Result<UniqueId>,
    rank: c_int,
    config: Option<Config>,
) -> Result<Status> {
    // As in NCCL, the form with no config waits even for a communicator that will not block.
    let (must_wait, config) = (config.is_none() && !group::is_open(), config.unwrap_or(Config::NONE));
    let out = made.cleared("comm", Handle::NULL)?;
    let (is_blocking, gpu) = (config.is_blocking()?.unwrap_or(true), Gpu::current()?);
    let joining = Communicator::start_join(&id?, rank as usize, size as usize, &environment::settings()?)?;
    let rank = RANKS.get(RANKS.insert(Rank::joining(joining, gpu, is_blocking))?)?;
    out.set(rank.handle());
    if !is_blocking && !must_wait {
        return Ok(if group::is_open() { Status::Success } else { Status::InProgress });
    }
    let wait = move || {
        rank.comm().map(drop).inspect_err(|_| {
            out.set(Handle::NULL);
            let _ = rank.close();
        })
    };
    group::set_up(None, wait).map(Status::from)
}

export! {
    fn ncclGetUniqueId(id: Out<Id>) {
        let out = id.named("uniqueId")?;
        UniqueId::new_with(&environment::settings()?).map(|id| out.set(Id::new(&id)))
    }

    fn ncclCommInitRank(comm: Out<Handle>, size: c_int, id: Id, rank: c_int) {
        init(comm, size, id.parse(), rank, None)
    }

    fn ncclCommInitRankConfig(comm: Out<Handle>, size: c_int, id: Id, rank: c_int, config: Config) {
        init(comm, size, id.parse(), rank, Some(config))
    }

    // Start-up from one id already fans out over a tree, and every rank has the same first id.
    fn ncclCommInitRankScalable(
        comm: Out<Handle>,
        size: c_int,
        rank: c_int,
        count: c_int,
        ids: Option<&Id>,
        config: Config,
    ) {
        let first = ids.filter(|_| count > 0).ok_or_else(|| error!(InvalidArgument, "there is no id"));
        init(comm, size, first.and_then(Id::parse), rank, Some(config))
    }

    fn ncclCommInitAll(comms: Out<Handle>, size: c_int, devices: *const c_int) {
        let (comms, mut ranks) = (comms.named("comm")?, Vec::new());
        let is_blocking = Config::NONE.is_blocking()?.unwrap_or(true);
        for core in Communicator::local_with(size as usize, &environment::settings()?)? {
            let rank = core.rank();
            // SAFETY: a list has a device for each rank.
            let ordinal = if devices.is_null() { rank as c_int } else { unsafe { *devices.add(rank) } };
            if ordinal < 0 {
                return Err(error!(InvalidArgument, "{ordinal} is not the number of a device"));
            }
            ranks.push(Rank::of(core, Gpu::numbered(ordinal)?, is_blocking)?);
        }
        for (rank, handle) in RANKS.insert_all(ranks.into_iter())?.into_iter().enumerate() {
            // SAFETY: the array has an element for each rank.
            unsafe { comms.at(rank) }.set(handle);
        }
        Ok(())
    }
}
