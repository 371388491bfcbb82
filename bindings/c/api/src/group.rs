//! Starting and ending groups.

use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::group;
use oxccl_c_shared::table::Handle;

use crate::request;
use crate::status::Status;

#[unsafe(no_mangle)]
extern "C" fn onecclGroupStart() -> Status {
    group::open();
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn onecclGroupEnd() -> Status {
    boundary("onecclGroupEnd", group::end)
}

#[unsafe(no_mangle)]
extern "C" fn oxcclGroupEndAsync(request: Out<Handle>) -> Status {
    boundary("oxcclGroupEndAsync", || {
        let out = request.cleared("request", Handle::NULL)?;
        request::publish(group::end_async()?).map(|handle| out.set(handle))
    })
}
