//! Work in the library's own context: a launch for each command.

use std::ffi::c_void;
use std::ptr;

use oxccl_backend::Result;

use crate::call::number_of;
use crate::chip::{Chip, Site};
use crate::desk::{Delivery, Desk, GROUP_SIZE, Order};

/// Enough that every processor is busy until near the end. Each block ends with a fence, so no more.
const BLOCKS_A_PROCESSOR: usize = 32;

pub struct Launcher {
    site: Site,
    max_blocks: usize,
}

impl Launcher {
    pub fn new(chip: &'static Chip) -> Result<Self> {
        Ok(Self { site: chip.sites()?.own, max_blocks: chip.processors * BLOCKS_A_PROCESSOR })
    }
}

impl Delivery for Launcher {
    unsafe fn launch(&mut self, desk: Desk, number: u32, order: &Order) -> Result<()> {
        let (halves, board): (&[[u8; 128]; 2], _) = (bytemuck::cast_ref(order), number_of(desk.board));
        let mut arguments: [*const c_void; 5] = [
            halves[0].as_ptr().cast(),
            halves[1].as_ptr().cast(),
            ptr::from_ref(&board).cast(),
            ptr::from_ref(&desk.crew).cast(),
            ptr::from_ref(&number).cast(),
        ];
        let blocks = (order.items as usize / GROUP_SIZE).min(self.max_blocks);
        let _entered = self.site.context.enter()?;
        // SAFETY: these are the arguments of `run`, and the caller vouches for the order's memory.
        unsafe { self.site.launch(self.site.stream.0, (blocks, GROUP_SIZE), &mut arguments) }
    }

    unsafe fn copy(&mut self, desk: Desk, number: u32, [from, to]: [u64; 2], bytes: usize) -> Result<()> {
        let (_entered, stream) = (self.site.context.enter()?, self.site.stream.0);
        // SAFETY: the caller vouches for the ranges, and the board is never freed.
        unsafe {
            call!(cuMemcpyAsync(to, from, bytes, stream))?;
            call!(cuStreamWriteValue32_v2(stream, number_of(&desk.board.finished), number, 0))
        }
    }
}
