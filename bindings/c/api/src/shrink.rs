//! Shrinking a communicator after the loss of a rank.

use std::ffi::c_int;
use std::time::Duration;

use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::COMMS;
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

use crate::comm::publish;
use crate::status::Status;

#[unsafe(no_mangle)]
extern "C" fn oxcclCommShrink(
    comm: Handle,
    patience_ms: u64,
    made: Out<Handle>,
    former_ranks: Out<c_int>,
) -> Status {
    boundary("oxcclCommShrink", || {
        let out = made.cleared("newcomm", Handle::NULL)?;
        let (former, former_ranks) = (COMMS.get(comm)?, former_ranks.named("former_ranks").ok());
        group::set_up(Some(comm), move || {
            let shrunk = former.core.shrink(Duration::from_millis(patience_ms))?;
            for (rank, &was) in shrunk.former_ranks.iter().enumerate() {
                // SAFETY: the array has an element for each former rank.
                former_ranks.iter().for_each(|array| unsafe { array.at(rank) }.set(was as c_int));
            }
            publish(shrunk.comm, former.device, &out)
        })
    })
}
