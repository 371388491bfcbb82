//! Work inside an application's stream: a kernel that stands there for one turn, and takes commands from
//! the host. It runs beside the application's other streams, and needs nothing more of the driver.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use oxccl_backend::{Result, error};
use oxccl_gpu::Gpu;

use crate::call::{check, lock, number_of, open};
use crate::chip::Chip;
use crate::desk::{Delivery, Desk, Order, has_reached};
use crate::driver::Cuda;
use crate::gate::{Gate, Starter, Until};
use crate::guard::guarded;
use crate::sys::CUstream;

/// As `kernels/build.sh` has it. A block then fills a processor.
const THREADS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It waits on the GPU, and so takes only a quarter of the processors.
    Alone,
    /// It works for all the ranks of its GPU, which need that until then. So it starts at its first command,
    /// and takes every processor.
    Agent,
}

/// Hands commands to whichever worker is at a desk.
#[derive(Clone)]
pub struct Courier {
    pub desk: Desk,
    starter: Arc<Mutex<Option<Starter>>>,
}

/// The way to the workers of one stream. They run in order, and so can share it.
#[derive(Clone)]
pub struct Worker {
    courier: Courier,
    gpu: Arc<Gpu>,
}

impl Worker {
    fn new(chip: &'static Chip, desk: Desk) -> Result<Self> {
        let courier = Courier { desk, starter: Arc::default() };
        let gpu = Gpu::new(Arc::new(Cuda { chip, courier: Some(courier.clone()) }));
        gpu.prepare().map(|()| Self { courier, gpu: Arc::new(gpu) })
    }

    /// The device for the worker at `gate`, where the stream has arrived.
    pub fn at(&self, gate: &Gate) -> &Gpu {
        *lock(&self.courier.starter) = Some(gate.starter());
        &self.gpu
    }
}

/// One for each stream that has turns to come.
struct Post {
    stream: u64,
    worker: Worker,
    turns: u32,
}

impl Post {
    fn is_vacant(&self) -> bool {
        has_reached(&self.worker.courier.desk.board.turns_left, self.turns)
    }
}

#[derive(Default)]
pub struct Workers(Mutex<Vec<Post>>);

impl Workers {
    /// Puts a worker at the end of `stream`, until `gate` opens.
    ///
    /// # Safety
    /// The stream is alive, and of the primary context, which is current.
    pub unsafe fn launch(&self, stream: CUstream, gate: &Gate, role: Role) -> Result<Worker> {
        let (chip, site, mut id) = (gate.chip, gate.chip.sites()?.primary, 0);
        // SAFETY: the contract is the caller's.
        check(unsafe { (open()?.stream_id)(stream, &mut id) }, "cuStreamGetId")?;
        let (index, worker) = self.assign(chip, id)?;

        let Desk { board, crew } = worker.courier.desk;
        let (addresses, announces) =
            ([number_of(board), crew, gate.address()], u32::from(role == Role::Alone));
        let [board, crew, flags] = addresses.each_ref().map(|word| ptr::from_ref(word).cast::<c_void>());
        let [generation, announces] = [&gate.generation, &announces].map(|word| ptr::from_ref(word).cast());
        let blocks = if role == Role::Alone { chip.processors.div_ceil(4) } else { chip.processors };
        // The lock is not held, since these block while the stream has too much work.
        // SAFETY: these are the arguments of `serve`, and none is ever freed.
        let launch = || unsafe {
            site.launch(stream, (blocks, THREADS), &mut [board, crew, flags, generation, announces])
        };
        let launched = match role {
            Role::Alone => launch(),
            Role::Agent => {
                // SAFETY: the contract is the caller's.
                guarded(gate, || unsafe { gate.put_in(stream, Until::Started) }.and_then(|()| launch()))
            }
        };
        launched.map(|()| worker).inspect_err(|_| {
            let turns = &mut lock(&self.0)[index].turns;
            *turns = turns.wrapping_sub(1);
        })
    }

    /// Counts one more turn at the stream's post.
    fn assign(&self, chip: &'static Chip, stream: u64) -> Result<(usize, Worker)> {
        let mut posts = lock(&self.0);
        let own = posts.iter().position(|post| post.stream == stream);
        let index = own.or_else(|| posts.iter().position(Post::is_vacant)).unwrap_or(posts.len());
        if index == posts.len() {
            posts.push(Post { stream, worker: Worker::new(chip, Desk::new(chip)?)?, turns: 0 });
        }
        let post = &mut posts[index];
        if post.is_vacant() && post.worker.gpu.prepare().is_err() {
            post.worker = Worker::new(chip, post.worker.courier.desk)?;
        }
        (post.stream, post.turns) = (stream, post.turns.wrapping_add(1));
        Ok((index, post.worker.clone()))
    }
}

impl Delivery for Courier {
    unsafe fn launch(&mut self, desk: Desk, number: u32, order: &Order) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { desk.board.post(number, order) };
        lock(&self.starter).take().into_iter().for_each(Starter::start);
        Ok(())
    }

    unsafe fn copy(&mut self, _: Desk, _: u32, _: [u64; 2], _: usize) -> Result<()> {
        Err(error!(
            InvalidArgument,
            "a buffer is on another GPU, which that of the call's stream cannot reach"
        ))
    }
}
