//! An application's own stream.

use std::sync::Mutex;
use std::time::Duration;

use oxccl::backend;
use oxccl::cuda::Stream;
use oxccl_tests::conformance::user_stream::{Copy, Replay, UserStream, within};

use super::application::{self, Capture, Graph, Kernels};
use super::gpu;

/// Streams are used again. The more a process makes, the likelier two ranks' are to share a hardware queue.
static IDLE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub struct OwnStream(pub Stream);

impl OwnStream {
    pub fn new() -> Self {
        let handle = IDLE.lock().unwrap().pop().unwrap_or_else(application::new_stream);
        // SAFETY: it is never destroyed.
        Self(unsafe { Stream::adopt(&gpu(), handle as _) }.unwrap())
    }
}

impl UserStream for OwnStream {
    fn stream(&self) -> &dyn backend::Stream {
        &self.0
    }

    unsafe fn copy(&self, copies: &[Copy]) {
        Kernels::loaded().pause(&self.0, Duration::from_micros(300));
        // Streams share the queues of the copy engines, so one thread's copy could wait behind another's call.
        let are_threads = std::env::var_os("CUDA_MODULE_LOADING").is_some_and(|mode| mode == "EAGER");
        match are_threads {
            true => copies.iter().for_each(|&copy| Kernels::loaded().copy(&self.0, copy)),
            false => copies.iter().for_each(|&copy| application::copy(&self.0, copy)),
        }
    }

    fn finishes_within(&self, time: Duration) -> bool {
        within(time, || application::is_idle(&self.0))
    }

    fn record(&self, calls: &mut dyn FnMut()) -> Replay<'_> {
        // Other ranks may be threads, which copy meanwhile.
        let graph = Graph::capture(&self.0, Capture::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, calls);
        Box::new(move || graph.replay(&self.0))
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        IDLE.lock().unwrap().push(self.0.raw() as usize);
    }
}
