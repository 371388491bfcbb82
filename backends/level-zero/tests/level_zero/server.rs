//! The library's serving kernel, which waits in a queue and copies what the host tells it to.

use std::alloc::{Layout, alloc_zeroed};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use oxccl_backend::abi::Mailbox;
use oxccl_backend::gpu::{Kernel, KernelQueue, Launch};
use oxccl_backend::{Device, Region, Result, Stream};

use crate::application::wait_until;

const PAGE: usize = 4096;

/// Dropping it ends the kernel, and waits for its queue.
pub struct Server {
    mailbox: &'static Mailbox,
    queue: Option<Arc<dyn KernelQueue>>,
    pub pinned: Region,
}

impl Server {
    pub fn new(device: Arc<dyn Device>) -> Result<Self> {
        // SAFETY: the page is never freed, and zeros are a mailbox.
        unsafe {
            let page = alloc_zeroed(Layout::from_size_align(PAGE, PAGE).unwrap());
            Ok(Self { mailbox: &*page.cast(), queue: None, pinned: device.gpu().unwrap().pin(page, PAGE)? })
        }
    }

    pub fn launch(stream: &dyn Stream) -> Self {
        Self::launch_in(stream.kernels().unwrap())
    }

    pub fn launch_in(queue: &dyn KernelQueue) -> Self {
        let mut server = Self::new(Arc::clone(queue.device())).unwrap();
        let pointers = &[server.pinned.address()];
        // SAFETY: that is what the kernel takes, and the mailbox outlives it.
        unsafe { queue.launch(&Launch { kernel: Kernel::Serve, blocks: 1, pointers, structure: &[0] }) }
            .unwrap();
        server.queue = Some(queue.retain());
        server
    }

    pub fn has_started(&self) -> bool {
        self.mailbox.runs.load(Acquire) > 0
    }

    pub fn wait_for_start(&self) {
        wait_until(|| self.has_started());
    }

    fn post(&self, command: [usize; 3]) -> u64 {
        let line = &self.mailbox.lines[0];
        line.command.iter().zip(command).for_each(|(word, value)| word.store(value as u64, Relaxed));
        line.posted.fetch_add(1, Release) + 1
    }

    pub fn copy(&self, from: &Region, to: &Region, bytes: usize) {
        let posted = self.post([from.address().addr(), to.address().addr(), bytes]);
        wait_until(|| self.mailbox.lines[0].finished.load(Acquire) == posted);
    }

    pub fn end(&self) {
        self.post([0; 3]);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.end();
        if let Some(queue) = &self.queue {
            queue.finish().unwrap();
        }
    }
}
