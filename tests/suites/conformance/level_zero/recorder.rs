//! A stream that can record a graph, as a SYCL queue can: it keeps each launch, with its arguments frozen.

use std::sync::{Arc, Mutex};

use oxccl::Result;
use oxccl::backend::gpu::{Kernel, KernelQueue, Launch, QueueState};
use oxccl::backend::{Device, Stream};
use oxccl_tests::conformance::user_stream::Replay;

struct Node {
    kernel: Kernel,
    blocks: usize,
    addresses: Vec<usize>,
    structure: Vec<u64>,
}

#[derive(Clone)]
pub struct Recorder {
    queue: Arc<dyn KernelQueue>,
    /// While it records.
    graph: Arc<Mutex<Option<Vec<Node>>>>,
}

impl Recorder {
    pub fn new(stream: &dyn Stream) -> Self {
        Self { queue: stream.kernels().unwrap().retain(), graph: Arc::default() }
    }

    pub fn graph_of(&self, calls: &mut dyn FnMut()) -> Replay<'_> {
        *self.graph.lock().unwrap() = Some(Vec::new());
        calls();
        let graph = self.graph.lock().unwrap().take().unwrap();
        Box::new(move || {
            for &Node { kernel, blocks, ref addresses, ref structure } in &graph {
                let pointers = &addresses.iter().map(|&address| address as _).collect::<Vec<_>>();
                // SAFETY: whoever launched it has vouched for each run.
                unsafe { self.queue.launch(&Launch { kernel, blocks, pointers, structure }) }.unwrap();
            }
        })
    }
}

// SAFETY: it is the queue inside.
unsafe impl Stream for Recorder {
    fn device(&self) -> Arc<dyn Device> {
        Arc::clone(self.queue.device())
    }

    fn kernels(&self) -> Option<&dyn KernelQueue> {
        Some(self)
    }
}

// SAFETY: launches reach the queue inside in order, at once or in each replay.
unsafe impl KernelQueue for Recorder {
    fn device(&self) -> &Arc<dyn Device> {
        self.queue.device()
    }

    fn retain(&self) -> Arc<dyn KernelQueue> {
        Arc::new(self.clone())
    }

    fn state(&self) -> Result<QueueState> {
        Ok(QueueState { is_recording: self.graph.lock().unwrap().is_some(), ..self.queue.state()? })
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let Some(graph) = &mut *self.graph.lock().unwrap() else {
            // SAFETY: the condition is the same.
            return unsafe { self.queue.launch(launch) };
        };
        let addresses = launch.pointers.iter().map(|&pointer| pointer as usize).collect();
        graph.push(Node {
            kernel: launch.kernel,
            blocks: launch.blocks,
            addresses,
            structure: launch.structure.into(),
        });
        Ok(())
    }

    unsafe fn wait_for_zero(&self, _: *const u32) -> Result<()> {
        unreachable!("Level Zero's devices are not time-sliced")
    }

    fn finish(&self) -> Result<()> {
        assert!(self.graph.lock().unwrap().is_none(), "a queue that records cannot be waited for");
        self.queue.finish()
    }
}
