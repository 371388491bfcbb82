//! A SYCL queue on Level Zero, which runs the library's kernels.

use std::any::Any;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};

use oxccl::backend::gpu::{Kernel, KernelQueue, Launch, QueueState, ReplayOrder};
use oxccl::backend::{Device, Marker, Stream, error};
use oxccl::{Result, level_zero};

use super::{AnyStream, Backend, Native, Owned, Queue, bridge};

/// # Safety
/// The context and the device stay alive for ever.
pub unsafe fn adopt(native: Native) -> Result<Box<dyn Backend>> {
    // SAFETY: guaranteed by the caller.
    let native = unsafe { level_zero::Device::adopt(native.context, native.device) }?;
    Ok(Box::new(Gpu { device: native.shared(), native, kernels: OnceLock::new() }))
}

struct Gpu {
    native: level_zero::Device,
    device: Arc<dyn Device>,
    kernels: OnceLock<Result<Kernels>>,
}

struct Kernels {
    /// The addresses of a `sycl::kernel` for each [`Kernel`].
    all: [usize; 3],
    group_size: usize,
}

impl Gpu {
    fn load(&self, queue: &Queue) -> Result<Kernels> {
        let group_size = self.device.gpu().expect("Level Zero runs kernels").prepare()?.threads;
        let mut all = [0; _];
        for kernel in [Kernel::Short, Kernel::General, Kernel::Serve] {
            let ((module, native), mut made) = (self.native.export_kernel(kernel)?, ptr::null_mut());
            // SAFETY: both are of the queue's context, and this device is never dropped.
            unsafe { (queue.bridge.adopt_kernel)(queue.copy.raw, module, native, &mut made) }.checked()?;
            all[kernel as usize] = made.expose_provenance();
        }
        Ok(Kernels { all, group_size })
    }
}

impl Backend for Gpu {
    fn device(&self) -> Arc<dyn Device> {
        Arc::clone(&self.device)
    }

    fn stream(&'static self, queue: Queue) -> Result<AnyStream> {
        let kernels = self.kernels.get_or_init(|| self.load(&queue)).as_ref().map_err(Clone::clone)?;
        let device = &self.device;
        Ok(Box::new(GpuStream(Arc::new_cyclic(|this| GpuQueue {
            queue,
            device,
            kernels,
            this: this.clone(),
        }))))
    }
}

struct GpuStream(Arc<GpuQueue>);

struct GpuQueue {
    queue: Queue,
    device: &'static Arc<dyn Device>,
    kernels: &'static Kernels,
    this: Weak<Self>,
}

/// The end of the work in a queue: a `sycl::event`.
struct Recorded {
    event: Owned,
    is_in_graph: bool,
}

/// The end of a channel's last recorded call. SYCL has nothing that a graph could wait for outside itself.
struct LastRecorded(Option<Owned>);

impl ReplayOrder for LastRecorded {}

// SAFETY: `wait_for` submits a command that depends on the marker's event, and later ones follow it.
unsafe impl Stream for GpuStream {
    fn device(&self) -> Arc<dyn Device> {
        Arc::clone(self.0.device)
    }

    fn kernels(&self) -> Option<&dyn KernelQueue> {
        Some(&*self.0)
    }

    fn record(&self) -> Result<Option<Marker>> {
        let (Queue { bridge, copy, .. }, is_in_graph) = (&self.0.queue, self.0.state()?.is_recording);
        // SAFETY: the queue is open.
        let event = unsafe { Owned::new(bridge.free_event, |raw| (bridge.record)(copy.raw, raw))? };
        Ok(Some(Box::new(Recorded { event, is_in_graph })))
    }

    fn wait_for(&self, marker: &Marker) -> Result<bool> {
        let Queue { bridge, copy, .. } = &self.0.queue;
        match marker.downcast_ref() {
            // Waiting for an event of a graph would make this queue record into that graph.
            Some(Recorded { event, is_in_graph }) if *is_in_graph == self.0.state()?.is_recording => {
                // SAFETY: the queue is open, and the event is the bridge's.
                unsafe { (bridge.wait_for)(copy.raw, event.raw) }.checked().map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

// SAFETY: the bridge puts a kernel between barriers, unless the queue is in order.
unsafe impl KernelQueue for GpuQueue {
    fn device(&self) -> &Arc<dyn Device> {
        self.device
    }

    fn retain(&self) -> Arc<dyn KernelQueue> {
        self.this.upgrade().expect("the caller has a reference")
    }

    fn state(&self) -> Result<QueueState> {
        let mut state = QueueState { id: self.queue.id, is_recording: false, is_shared: true };
        // SAFETY: the queue is open.
        unsafe { (self.queue.bridge.ask_recording)(self.queue.copy.raw, &mut state.is_recording) }
            .checked()?;
        Ok(state)
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let launch = bridge::Launch {
            kernel: ptr::with_exposed_provenance(self.kernels.all[launch.kernel as usize]),
            groups: launch.blocks,
            group_size: self.kernels.group_size,
            pointers: launch.pointers.as_ptr(),
            pointer_count: launch.pointers.len(),
            structure: launch.structure.as_ptr(),
            structure_bytes: size_of_val(launch.structure),
        };
        // SAFETY: SYCL copies the arguments, and the caller vouches for the memory that they name.
        unsafe { (self.queue.bridge.launch)(self.queue.copy.raw, &launch) }.checked()
    }

    unsafe fn wait_for_zero(&self, _: *const u32) -> Result<()> {
        Err(error!(Internal, "a SYCL queue waits only in kernels"))
    }

    fn new_replay_order(&self) -> Result<Option<Box<dyn ReplayOrder>>> {
        Ok(Some(Box::new(LastRecorded(None))))
    }

    fn follow(&self, order: &mut dyn ReplayOrder) -> Result<bool> {
        if let Some(LastRecorded(Some(point))) = (order as &dyn Any).downcast_ref() {
            // SAFETY: the queue is open, and the point is the bridge's.
            unsafe { (self.queue.bridge.follow_in_graph)(self.queue.copy.raw, point.raw) }.checked()?;
        }
        Ok(false)
    }

    fn append_to(&self, order: &mut dyn ReplayOrder) -> Result<()> {
        let Queue { bridge, copy, .. } = &self.queue;
        if let Some(LastRecorded(point)) = (order as &mut dyn Any).downcast_mut() {
            // SAFETY: the queue is open.
            *point =
                Some(unsafe { Owned::new(bridge.free_point, |raw| (bridge.mark_graph)(copy.raw, raw))? });
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        // SAFETY: the queue is open.
        unsafe { (self.queue.bridge.finish)(self.queue.copy.raw) }.checked()
    }
}
