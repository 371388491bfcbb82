//! Device communicators: the flags and counters of the application's own kernels, and their proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Device, MemoryKind, Result, error};
use oxccl_os::process::lock;

use super::foreign::{Retiring, address_of, are_consecutive, require_mapped};
use super::remote::{Local, Place, Remote, spawn_for};
use crate::api::window::{Access, check_peer};
use crate::config::backends::HAS_DEVICES;
use crate::memory::{COMMANDS, Command, Mailbox, Serial, Target, copy_and_wait};
use crate::plan::call::{Purpose, Span};
use crate::runtime::gpu::{GpuRuntime, KeepMemory};
use crate::runtime::{Spin, poll_until};
use crate::{Communicator, Window};

/// The most barriers and signals together, times the number of ranks.
const MAX_FLAGS: usize = 1 << 20;

/// What every rank asks of a [`DeviceComm`].
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceCommNeeds {
    /// How many barriers.
    pub barriers: i32,
    /// How many signals for each pair of ranks.
    pub signals: i32,
}

/// What a rank tells the others first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    needs: DeviceCommNeeds,
    /// The same for ranks whose kernels would wait in one queue, or else 0.
    queue: u64,
    /// An index into [`OBSTACLES`], plus 1, or 0.
    obstacle: u64,
}

const OBSTACLES: [&str; 3] = [
    "has no GPU on CUDA or Level Zero, which are the kinds that have the device API",
    "has a GPU that cannot copy while a kernel waits, as the proxy between hosts needs",
    "is on a host whose ranks are not consecutive, as oneCCL's device API needs",
];

/// What kernels take by value. Up to `epochs` it is what those that were compiled with Intel's header read, but for
/// `signals`, which is padding there.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Value {
    rank: i32,
    size: i32,
    local_rank: i32,
    local_size: i32,
    /// The address of a pointer to the inbox of each rank of this host.
    inboxes: u64,
    needs: DeviceCommNeeds,
    epochs: u64,
    counters: u64,
    mailbox: u64,
    name: u64,
}

/// The words of a rank's device memory, in order. A *slot* is a signal, or a barrier of all ranks.
struct Layout {
    /// The inbox has a flag for each barrier of this host and each rank of it, and then the same for each slot.
    inboxes: usize,
    epochs: usize,
    /// Commands, faults, each rank's index on this host or -1, and for each slot and rank the signals sent and awaited.
    counters: usize,
    words: usize,
}

impl Layout {
    fn new(barriers: usize, slots: usize, local_size: usize, size: usize) -> Self {
        // Peers write the inbox, so it has cache lines of its own.
        let inboxes = ((barriers + slots) * local_size + 1).next_multiple_of(32);
        let epochs = inboxes + 2 * local_size;
        let counters = epochs + barriers;
        Self { inboxes, epochs, counters, words: counters + 2 + size + 2 * slots * size }
    }
}

/// What lets the application's kernels signal and wait. No kernel may be using it when it is dropped, unless the
/// communicator has failed: it then ends their waits, and waits for the device.
pub struct DeviceComm {
    value: Value,
    layout: Layout,
    mailbox: Mailbox,
    proxy: Option<(Arc<AtomicBool>, JoinHandle<()>)>,
    // These are dropped in order.
    _keep_memory: KeepMemory,
    _inboxes: Window,
    memory: Retiring,
    _pinned: Retiring,
    device: Arc<dyn Device>,
    comm: Communicator,
}

impl DeviceComm {
    /// A collective. If the ranks' devices cannot have one, every rank gets the inner error.
    pub fn new(
        comm: &Communicator,
        device: Option<Arc<dyn Device>>,
        needs: DeviceCommNeeds,
        needs_consecutive_ranks: bool,
    ) -> Result<Result<Self>> {
        let device = device.filter(|_| HAS_DEVICES);
        comm.driver()?;
        let _one_at_a_time = lock(&comm.one_sided().setting_up);
        let own = offer(comm, device.as_deref(), needs, needs_consecutive_ranks);
        let offers =
            comm.all_gather_values(Purpose::DeviceComm, own.inspect_err(|error| comm.poison(error))?)?;
        check_needs(&offers)?;
        if let Err(obstacle) = check_devices(&offers) {
            return Ok(Err(obstacle));
        }
        let device = device.expect("every rank has a GPU");
        Self::create(comm, device, needs).inspect_err(|error| comm.poison(error))
    }

    fn create(comm: &Communicator, device: Arc<dyn Device>, needs: DeviceCommNeeds) -> Result<Result<Self>> {
        let (runtime, size) = (&comm.driver()?.gpu, comm.size());
        let (neighbours, slots) = (&runtime.neighbours, (needs.barriers + needs.signals) as usize);
        let layout = Layout::new(needs.barriers as usize, slots, neighbours.len(), size);
        // Memory that peers cannot map still serves a rank that is alone on its host.
        let memory = device.gpu().expect("it is a GPU").allocate_scratch(4 * layout.words);
        let memory =
            Retiring::new(memory.or_else(|_| device.allocate(MemoryKind::Device, 4 * layout.words))?);

        let flags_offset = Mailbox::flags_offset(size);
        let flag_bytes = if comm.is_on_one_host() { 0 } else { 4 * slots * size };
        let pinned = Retiring::new(device.allocate(MemoryKind::Host, flags_offset + flag_bytes)?);
        // SAFETY: it is new host memory of that length, which is freed only after the watchdog and the proxy let go.
        let mailbox = unsafe {
            pinned.address().write_bytes(0, flags_offset + flag_bytes);
            Mailbox::new(pinned.address(), size)
        };
        // Ranks of this host write flags in device memory, and the server for other hosts those that are pinned.
        let flags =
            Target { address: pinned.address().wrapping_add(flags_offset), bytes: flag_bytes, device: None };
        let inbox = Span { address: memory.address(), bytes: 4 * layout.inboxes };
        // Before the collective, after which a rank of this process may drop the inbox that this one has borrowed.
        let keep_memory = KeepMemory::new();
        let inboxes = comm.register_for(Access::None, Some(&*device), inbox, Some(flags))?;

        let mut image = vec![0u32; layout.words];
        image[layout.counters + 2..][..size].fill(u32::MAX);
        for (index, &rank) in neighbours.iter().enumerate() {
            let pointer: [u32; 2] = bytemuck::cast(address_of(&inboxes, rank));
            image[layout.inboxes + 2 * index..][..2].copy_from_slice(&pointer);
            image[layout.counters + 2 + rank] = index as u32;
        }
        // SAFETY: the allocation is as long as the image. No peer writes it before the collective below has ended.
        unsafe { copy_and_wait(&*device, image.as_ptr().cast(), memory.address(), 4 * image.len()) }?;
        if let Err(error) = require_mapped(comm, &inboxes) {
            return runtime.check().map(|()| Err(error));
        }

        let address = |words: usize| (memory.address().expose_provenance() + 4 * words) as u64;
        let value = Value {
            rank: comm.rank() as i32,
            size: size as i32,
            local_rank: runtime.index as i32,
            local_size: neighbours.len() as i32,
            inboxes: address(layout.inboxes),
            needs,
            epochs: address(layout.epochs),
            counters: address(layout.counters),
            mailbox: pinned.address().expose_provenance() as u64,
            name: comm.name(),
        };
        comm.one_sided().device.get_or_init(|| Arc::clone(&device));
        let (remote, flags, comm) = (comm.set_up_remote()?.cloned(), inboxes.serial, comm.clone());
        let mut made = Self {
            value,
            layout,
            mailbox,
            proxy: None,
            _keep_memory: keep_memory,
            _inboxes: inboxes,
            memory,
            _pinned: pinned,
            device,
            comm,
        };
        runtime.watch_mailbox(mailbox)?;
        if let Some(remote) = remote {
            let is_closing = Arc::new(AtomicBool::new(false));
            let proxy = Proxy {
                runtime: Arc::clone(runtime),
                remote,
                mailbox,
                flags,
                is_closing: Arc::clone(&is_closing),
            };
            let spin = made.comm.spin();
            made.proxy =
                Some((is_closing, spawn_for(runtime, "oxccl-proxy", Box::new(move || proxy.run(spin)))?));
        }
        Ok(Ok(made))
    }

    /// What kernels take: an `onecclDevComm_t`.
    pub fn value(&self) -> [u64; 8] {
        bytemuck::cast(self.value)
    }

    /// The barrier of Intel's header polls nothing but its flags. So they are set far ahead of its epochs.
    fn open_barriers(&self) -> Result<()> {
        let (barriers, ranks) = (self.value.needs.barriers as usize, self.value.local_size as usize);
        let (mut epochs, start) = (vec![0u32; barriers], self.memory.address());
        // SAFETY: the layout has that many epochs, and starts with that many flags.
        unsafe {
            copy_and_wait(
                &*self.device,
                start.wrapping_add(4 * self.layout.epochs),
                epochs.as_mut_ptr().cast(),
                4 * barriers,
            )?;
            let flags: Vec<_> =
                (0..barriers * ranks).map(|flag| epochs[flag / ranks].wrapping_add(1 << 30)).collect();
            copy_and_wait(&*self.device, flags.as_ptr().cast(), start, 4 * flags.len())
        }
    }
}

impl Drop for DeviceComm {
    fn drop(&mut self) {
        let Ok(driver) = self.comm.driver() else {
            // A forked child has no such thread.
            return std::mem::forget(self.proxy.take());
        };
        if let Some((is_closing, thread)) = self.proxy.take() {
            is_closing.store(true, Ordering::Release);
            let _ = thread.join();
        }
        if let (Err(_), Some(gpu)) = (driver.gpu.check(), self.device.gpu()) {
            driver.gpu.let_streams_go();
            driver.gpu.release_user_kernels();
            // A device that has failed has also stopped.
            if gpu.prepare().is_ok_and(|limits| !limits.has_one_queue) {
                let _ = self.open_barriers();
            }
            let _ = gpu.synchronize();
        }
        driver.gpu.forget_mailbox(self.mailbox);
    }
}

fn offer(
    comm: &Communicator,
    device: Option<&dyn Device>,
    needs: DeviceCommNeeds,
    needs_consecutive_ranks: bool,
) -> Result<Offer> {
    let Some((device, gpu)) = device.and_then(|device| Some((device, device.gpu()?))) else {
        return Ok(Offer { needs, queue: 0, obstacle: 1 });
    };
    let obstacle = if gpu.prepare()?.has_one_queue && !comm.is_on_one_host() {
        2
    } else if needs_consecutive_ranks && !are_consecutive(&comm.driver()?.gpu.neighbours) {
        3
    } else {
        0
    };
    let is_shared = gpu.open_queue()?.state()?.is_shared;
    let queue = if is_shared { oxccl_backend::mix(comm.service_thread().name(), device.chip()) } else { 0 };
    Ok(Offer { needs, queue, obstacle })
}

fn check_needs(offers: &[Offer]) -> Result<()> {
    let DeviceCommNeeds { barriers, signals } = offers[0].needs;
    if let Some(rank) = offers.iter().position(|offer| offer.needs != offers[0].needs) {
        let DeviceCommNeeds { barriers: their_barriers, signals: their_signals } = offers[rank].needs;
        return Err(error!(
            InvalidArgument,
            "rank 0 asks for {barriers} barriers and {signals} signals, but rank {rank} for {their_barriers} and \
             {their_signals}"
        ));
    }
    let (size, most) = (offers.len(), MAX_FLAGS / offers.len());
    if barriers < 0 || signals < 0 || barriers as usize + signals as usize > most {
        return Err(error!(
            InvalidArgument,
            "{size} ranks can have 0 to {most} barriers and signals together, not {barriers} and {signals}"
        ));
    }
    Ok(())
}

fn check_devices(offers: &[Offer]) -> Result<()> {
    for (rank, offer) in offers.iter().enumerate() {
        if let Some(obstacle) = OBSTACLES.get((offer.obstacle as usize).wrapping_sub(1)) {
            return Err(error!(InvalidUsage, "there can be no device communicator: rank {rank} {obstacle}"));
        }
        if let Some(other) =
            offers[..rank].iter().position(|other| offer.queue != 0 && other.queue == offer.queue)
        {
            return Err(error!(
                InvalidUsage,
                "there can be no device communicator: rank {other} and rank {rank} are threads whose kernels take \
                 turns on one GPU"
            ));
        }
    }
    Ok(())
}

/// Carries out what kernels ask for ranks on other hosts, in order.
struct Proxy {
    runtime: Arc<GpuRuntime>,
    remote: Arc<Remote>,
    mailbox: Mailbox,
    /// The window of the signals' flags.
    flags: Serial,
    is_closing: Arc<AtomicBool>,
}

impl Proxy {
    fn run(&self, spin: Spin) -> Result<()> {
        let (head, mut done) = (self.mailbox.head(), 0u32);
        loop {
            let (slot, mut next) = (&head.commands[done as usize % COMMANDS], None);
            done = done.wrapping_add(1);
            poll_until(spin, &mut |_| {
                // In this order, so that the last kernel's commands are carried out.
                let is_closing = self.is_closing.load(Ordering::Acquire);
                next = slot.read(done);
                self.runtime.check().map(|()| is_closing || next.is_some())
            })?;
            let Some(command) = next else { return Ok(()) };
            self.carry_out(command)?;
            head.done.store(done, Ordering::Release);
        }
    }

    fn carry_out(&self, Command { kind, peer, theirs, ours, bytes }: Command) -> Result<()> {
        check_peer(peer as usize, self.runtime.size)?;
        let place = Place { peer: peer as usize, window: theirs[0], offset: theirs[1] as usize };
        let local = Local::Window(ours[0], ours[1] as usize);
        match kind {
            // SAFETY: a window names no memory of the caller.
            Command::PUT => unsafe { self.remote.put(local, place, bytes as usize) },
            // SAFETY: as above.
            Command::GET => unsafe { self.remote.get(place, local, bytes as usize) },
            Command::SIGNAL => self.remote.signal(Place { window: self.flags, ..place }),
            _ => self.remote.flush(),
        }
    }
}
