//! What an application does for itself, with Level Zero's own calls.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use oxccl_backend::{MemoryKind, Region, Reuse};
use oxccl_level_zero::{Device, Stream};
use oxccl_level_zero_sys::*;

pub static API: LazyLock<Api> = LazyLock::new(|| Api::load().unwrap());

/// A call that must succeed.
macro_rules! ze {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: the tests pass live handles and memory, and the drivers that they run on check that.
        let status = unsafe { API.$name.unwrap()($($argument),*) };
        assert_eq!(status, ZE_RESULT_SUCCESS, stringify!($name));
    }};
}

/// What a call writes through its last argument.
macro_rules! made {
    ($name:ident($($argument:expr),*)) => {{
        let mut made = ptr::null_mut();
        ze!($name($($argument,)* &mut made));
        made
    }};
}

/// A context of its own.
pub struct Application {
    pub context: ze_context_handle_t,
    pub devices: Vec<ze_device_handle_t>,
}

impl Application {
    pub fn new() -> Self {
        ze!(zeInit(0));
        let driver = made!(zeDriverGet(&mut 1));
        let mut count = 0;
        ze!(zeDeviceGet(driver, &mut count, ptr::null_mut()));
        let mut devices = vec![ptr::null_mut(); count as usize];
        ze!(zeDeviceGet(driver, &mut count, devices.as_mut_ptr()));
        let description = ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, ..Default::default() };
        Self { context: made!(zeContextCreate(driver, &description)), devices }
    }

    /// The result must be dropped before this is.
    pub fn adopt(&self, index: usize) -> Device {
        // SAFETY: each test makes its application first, and so drops it last.
        unsafe { Device::adopt(self.context.cast(), self.devices[index].cast()) }.unwrap()
    }

    pub fn adopt_first_tile(&self) -> Device {
        let tile = made!(zeDeviceGetSubDevices(self.devices[0], &mut 1));
        // SAFETY: as for `adopt`.
        unsafe { Device::adopt(self.context.cast(), tile.cast()) }.unwrap()
    }

    /// Allocates memory of the first device. The result frees it as `sycl::free` does under SYCL's v2 adapter.
    pub fn prepare_blocking_free(&self) -> impl FnOnce() + Send + 'static {
        let stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC;
        let description = ze_device_mem_alloc_desc_t { stype, ..Default::default() };
        let memory = made!(zeMemAllocDevice(self.context, &description, 1, 0, self.devices[0]));
        let (context, memory) = (self.context.expose_provenance(), memory.expose_provenance());
        move || {
            let (stype, policy) = (ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC, BLOCKING_FREE);
            let description = ze_memory_free_ext_desc_t { stype, pNext: ptr::null(), freePolicy: policy };
            let (context, memory) =
                (ptr::with_exposed_provenance_mut(context), ptr::with_exposed_provenance_mut(memory));
            ze!(zeMemFreeExt(context, &description, memory));
        }
    }

    pub fn with_copy_queue<T>(&self, body: impl FnOnce(ze_command_queue_handle_t) -> T) -> T {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC;
        let description = ze_command_queue_desc_t { stype, ordinal: 1, ..Default::default() };
        let queue = made!(zeCommandQueueCreate(self.context, self.devices[0], &description));
        let result = body(queue);
        ze!(zeCommandQueueDestroy(queue));
        result
    }

    /// On a compute engine of the first device.
    pub fn queue(&self, kind: Kind, mode: ze_command_queue_mode_t, index: u32) -> Queue<'_> {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC;
        let description = ze_command_queue_desc_t { stype, mode, index, ..Default::default() };
        let (context, device) = (self.context, self.devices[0]);
        let mut queue = Queue { application: self, queue: None, lists: Vec::new() };
        match kind {
            Kind::Immediate => {
                queue.lists.push(made!(zeCommandListCreateImmediate(context, device, &description)))
            }
            Kind::Queue => queue.queue = Some(made!(zeCommandQueueCreate(context, device, &description))),
        }
        queue
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        ze!(zeContextDestroy(self.context));
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Immediate,
    Queue,
}

const BLOCKING_FREE: ze_driver_memory_free_policy_ext_flags_t = 1;
pub const KINDS: [Kind; 2] = [Kind::Immediate, Kind::Queue];
pub const ASYNCHRONOUS: ze_command_queue_mode_t = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;

/// An immediate list, or a command queue with a list for each command. It keeps no order.
pub struct Queue<'a> {
    application: &'a Application,
    queue: Option<ze_command_queue_handle_t>,
    lists: Vec<ze_command_list_handle_t>,
}

impl Queue<'_> {
    /// The result must be dropped before this is.
    pub fn stream(&self, device: &Device) -> oxccl_backend::Result<Stream> {
        // SAFETY: it is of the device's context, and only this thread has it.
        unsafe {
            match self.queue {
                Some(queue) => Stream::adopt_queue(device, queue.cast(), 0),
                None => Stream::adopt_list(device, self.lists[0].cast()),
            }
        }
    }

    fn run(&mut self, append: impl FnOnce(ze_command_list_handle_t)) {
        let Some(queue) = self.queue else { return append(self.lists[0]) };
        let stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC;
        let description = ze_command_list_desc_t { stype, ..Default::default() };
        let mut list =
            made!(zeCommandListCreate(self.application.context, self.application.devices[0], &description));
        append(list);
        ze!(zeCommandListClose(list));
        ze!(zeCommandQueueExecuteCommandLists(queue, 1, &mut list, ptr::null_mut()));
        self.lists.push(list);
    }

    pub fn copy(&mut self, from: &Region, to: &Region, bytes: usize) {
        let (from, to) = (from.address().cast(), to.address().cast());
        self.run(|list| {
            ze!(zeCommandListAppendMemoryCopy(list, to, from, bytes, ptr::null_mut(), 0, ptr::null_mut()))
        });
    }

    pub fn finish(&mut self) {
        let Application { context, ref devices } = *self.application;
        let (stype, flags) = (ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, ZE_EVENT_POOL_FLAG_HOST_VISIBLE);
        let description = ze_event_pool_desc_t { stype, flags, count: 1, ..Default::default() };
        let pool = made!(zeEventPoolCreate(context, &description, 1, &mut devices[0].clone()));
        let (stype, signal) = (ZE_STRUCTURE_TYPE_EVENT_DESC, ZE_EVENT_SCOPE_FLAG_HOST);
        let event = made!(zeEventCreate(pool, &ze_event_desc_t { stype, signal, ..Default::default() }));
        self.run(|list| ze!(zeCommandListAppendBarrier(list, event, 0, ptr::null_mut())));
        ze!(zeEventHostSynchronize(event, PATIENCE.as_nanos() as u64));
        ze!(zeEventDestroy(event));
        ze!(zeEventPoolDestroy(pool));
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        self.finish();
        for &list in &self.lists {
            ze!(zeCommandListDestroy(list));
        }
        if let Some(queue) = self.queue {
            ze!(zeCommandQueueDestroy(queue));
        }
    }
}

const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came to pass");
        thread::sleep(Duration::from_micros(100));
    }
}

/// A copy by the library, which has finished when this returns.
pub fn copy(device: &Device, from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the tests give ranges that last until then.
    unsafe { device.shared().copy(from, to, bytes, Reuse::Soon) }.unwrap();
}

pub fn filled(device: &Device, kind: MemoryKind, bytes: usize, value: u8) -> Region {
    let region = device.shared().allocate(kind, bytes).unwrap();
    copy(device, vec![value; bytes].as_ptr(), region.address(), bytes);
    region
}

pub fn read(device: &Device, address: *const u8, bytes: usize) -> Vec<u8> {
    let mut contents = vec![0; bytes];
    copy(device, address, contents.as_mut_ptr(), bytes);
    contents
}

/// What the host sees now in memory of [`MemoryKind::Host`].
pub fn peek(region: &Region, bytes: usize) -> Vec<u8> {
    // SAFETY: the tests look while nothing should be writing.
    unsafe { slice::from_raw_parts(region.address(), bytes) }.to_vec()
}
