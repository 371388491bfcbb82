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
use crate::gate::Gate;
use crate::sys::CUstream;

/// As `kernels/build.sh` has it.
const THREADS: usize = 1024;

/// A block fills a processor. A quarter of them move more than a link between GPUs carries, and leave the
/// rest to the application.
const PROCESSORS_A_BLOCK: usize = 4;

/// One for each stream that has turns to come. The kernels of one stream run in order, and so can share it.
struct Post {
    stream: u64,
    desk: Desk,
    gpu: Arc<Gpu>,
    turns: u32,
}

impl Post {
    fn is_vacant(&self) -> bool {
        has_reached(&self.desk.board.turns_left, self.turns)
    }
}

#[derive(Default)]
pub struct Workers(Mutex<Vec<Post>>);

impl Workers {
    /// Puts a worker at the end of `stream`, until `gate` opens. Returns the device that it works for.
    ///
    /// # Safety
    /// The stream is alive, and of the primary context, which is current.
    pub unsafe fn launch(&self, chip: &'static Chip, stream: CUstream, gate: &Gate) -> Result<Arc<Gpu>> {
        let mut id = 0;
        // SAFETY: the contract is the caller's.
        check(unsafe { (open()?.stream_id)(stream, &mut id) }, "cuStreamGetId")?;
        let (index, desk, gpu) = self.assign(chip, id)?;

        let addresses = [number_of(desk.board), desk.crew, gate.address()];
        let [board, crew, flags] =
            addresses.each_ref().map(|address| ptr::from_ref(address).cast::<c_void>());
        let mut arguments = [board, crew, flags, ptr::from_ref(&gate.generation).cast()];
        let shape = (chip.processors.div_ceil(PROCESSORS_A_BLOCK), THREADS);
        // The lock is not held: a launch blocks while its stream has too much work.
        // SAFETY: these are the arguments of `serve`, and none is ever freed.
        let launched = unsafe { chip.sites()?.primary.launch(stream, shape, &mut arguments) };
        launched.map(|()| gpu).inspect_err(|_| {
            let turns = &mut lock(&self.0)[index].turns;
            *turns = turns.wrapping_sub(1);
        })
    }

    /// Counts one more turn at the stream's post.
    fn assign(&self, chip: &'static Chip, stream: u64) -> Result<(usize, Desk, Arc<Gpu>)> {
        let open = |desk| {
            let gpu = Gpu::new(Arc::new(Cuda { chip, worker: Some(desk) }));
            gpu.prepare().map(|()| Arc::new(gpu))
        };
        let mut posts = lock(&self.0);
        let own = posts.iter().position(|post| post.stream == stream);
        let index = own.or_else(|| posts.iter().position(Post::is_vacant)).unwrap_or(posts.len());
        if index == posts.len() {
            let desk = Desk::new(chip)?;
            posts.push(Post { stream, desk, gpu: open(desk)?, turns: 0 });
        }
        let post = &mut posts[index];
        if post.is_vacant() && post.gpu.prepare().is_err() {
            post.gpu = open(post.desk)?;
        }
        (post.stream, post.turns) = (stream, post.turns.wrapping_add(1));
        Ok((index, post.desk, Arc::clone(&post.gpu)))
    }
}

pub struct Courier;

impl Delivery for Courier {
    unsafe fn launch(&mut self, desk: Desk, number: u32, order: &Order) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { desk.board.post(number, order) };
        Ok(())
    }

    unsafe fn copy(&mut self, _: Desk, _: u32, _: [u64; 2], _: usize) -> Result<()> {
        Err(error!(
            InvalidArgument,
            "a buffer is on another GPU, which that of the call's stream cannot reach"
        ))
    }
}
