//! An application's own immediate command list.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each is a call of the driver, as its specification has it"
)]

use std::ptr::null_mut;
use std::sync::LazyLock;
use std::time::Duration;

use oxccl::backend;
use oxccl::level_zero::{Device, Stream};
use oxccl_level_zero_sys::*;
use oxccl_tests::conformance::user_stream::{Copy, Replay, UserStream};

use super::recorder::Recorder;

static API: LazyLock<Api> = LazyLock::new(|| Api::load().unwrap());

/// It is in order, and on the first engine of its device.
pub struct List {
    stream: Recorder,
    // After the stream, which must not outlive it.
    handle: Handle,
}

struct Handle(ze_command_list_handle_t);

impl List {
    pub fn new(device: &Device) -> Self {
        let description = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            flags: ZE_COMMAND_QUEUE_FLAG_IN_ORDER,
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..Default::default()
        };
        let (create, mut list) = (API.zeCommandListCreateImmediate.unwrap(), null_mut());
        let status = unsafe { create(device.context().cast(), device.id().cast(), &description, &mut list) };
        assert_eq!(status, ZE_RESULT_SUCCESS);
        let stream = unsafe { Stream::adopt_list(device, list.cast()) }.unwrap();
        Self { stream: Recorder::new(&stream), handle: Handle(list) }
    }
}

impl UserStream for List {
    fn stream(&self) -> &dyn backend::Stream {
        &self.stream
    }

    /// The test driver is slow to start any command.
    unsafe fn copy(&self, copies: &[Copy]) {
        let (list, copy) = (self.handle.0, API.zeCommandListAppendMemoryCopy.unwrap());
        let status = unsafe { API.zeCommandListAppendBarrier.unwrap()(list, null_mut(), 0, null_mut()) };
        assert_eq!(status, ZE_RESULT_SUCCESS);
        for &(from, to, bytes) in copies {
            let status = unsafe { copy(list, to.cast(), from.cast(), bytes, null_mut(), 0, null_mut()) };
            assert_eq!(status, ZE_RESULT_SUCCESS);
        }
    }

    fn finishes_within(&self, time: Duration) -> bool {
        let status =
            unsafe { API.zeCommandListHostSynchronize.unwrap()(self.handle.0, time.as_nanos() as u64) };
        assert!(status == ZE_RESULT_SUCCESS || status == ZE_RESULT_NOT_READY, "{status:#x}");
        status == ZE_RESULT_SUCCESS
    }

    fn record(&self, calls: &mut dyn FnMut()) -> Replay<'_> {
        self.stream.graph_of(calls)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        assert_eq!(unsafe { API.zeCommandListDestroy.unwrap()(self.0) }, ZE_RESULT_SUCCESS);
    }
}
