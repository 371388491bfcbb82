//! The same buffers twice: for the device, and for the CPU.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use oxccl_backend::{Device, Queue, Region, Result, Reuse};
use oxccl_cpu::Cpu;

use super::Home;

/// The room around each buffer, in which a stray write shows.
const MARGIN: usize = 64;
const UNTOUCHED: u8 = 0xa5;

/// Waits for all the work that `queue` has been given.
pub fn wait(queue: &dyn Queue) {
    let (Some(mark), start) = (queue.mark().unwrap(), Instant::now()) else { return };
    while !queue.has_reached(mark).unwrap() {
        assert!(start.elapsed() < Duration::from_secs(200), "the device does not finish");
        thread::sleep(Duration::from_micros(20));
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    arena: usize,
    offset: usize,
}

struct Arena {
    region: Region,
    /// What the CPU works on.
    model: Vec<u8>,
    used: usize,
}

pub struct Twins<'a> {
    device: &'a dyn Device,
    arenas: Vec<Arena>,
}

impl<'a> Twins<'a> {
    /// Room in each of `homes` for so many buffers of so many bytes.
    pub fn new(device: &'a dyn Device, homes: &[Home], buffers: usize, bytes: usize) -> Self {
        let room = buffers * (bytes + 2 * MARGIN) + MARGIN;
        let arena = |home: &Home| {
            let region = home.map_or_else(|| ordinary(room), |kind| device.allocate(kind, room).unwrap());
            Arena { region, model: Vec::new(), used: 0 }
        };
        Self { device, arenas: homes.iter().map(arena).collect() }
    }

    /// A new buffer, in one of the homes.
    pub fn location(&mut self, rng: &mut Rng, bytes: usize, is_aligned: bool) -> Buffer {
        let index = rng.usize(..self.arenas.len());
        let arena = &mut self.arenas[index];
        let offset =
            (arena.used + MARGIN).next_multiple_of(16) + if is_aligned { 0 } else { rng.usize(..16) };
        arena.used = offset + bytes;
        arena.model.resize(arena.used + MARGIN, UNTOUCHED);
        Buffer { arena: index, offset }
    }

    pub fn fill(&mut self, buffer: Buffer, contents: &[u8]) {
        self.arenas[buffer.arena].model[buffer.offset..][..contents.len()].copy_from_slice(contents);
    }

    /// Gives `work` to both, and compares every byte. It gets a queue, and the addresses of the buffers.
    pub fn run(mut self, what: &str, work: impl Fn(&dyn Queue, &dyn Fn(Buffer) -> *mut u8) -> Result<()>) {
        let mut results: Vec<_> = self.arenas.iter().map(|arena| arena.model.clone()).collect();
        let device = self.device;
        // SAFETY: a region is at least as long as its model, and both outlive the wait below.
        let copy = |from, to, bytes| unsafe { device.copy(from, to, bytes, Reuse::Soon) }.unwrap();
        for (arena, result) in self.arenas.iter().zip(&results) {
            copy(result.as_ptr(), arena.region.address(), result.len());
        }
        let address = |buffer: Buffer| self.arenas[buffer.arena].region.address().wrapping_add(buffer.offset);
        work(device, &address).unwrap();
        for (arena, result) in self.arenas.iter().zip(&mut results) {
            copy(arena.region.address(), result.as_mut_ptr(), result.len());
        }
        wait(device);

        let models: Vec<_> = self.arenas.iter_mut().map(|arena| arena.model.as_mut_ptr()).collect();
        work(&Cpu::new(None), &|buffer| models[buffer.arena].wrapping_add(buffer.offset)).unwrap();
        for (Arena { model, .. }, result) in self.arenas.iter().zip(&results) {
            if model != result {
                let wrong = model.iter().zip(result).position(|(right, actual)| right != actual).unwrap();
                let around = wrong / 16 * 16..model.len().min(wrong / 16 * 16 + 16);
                panic!(
                    "{what}: bytes {around:?} are {:02x?}, not {:02x?}",
                    &result[around.clone()],
                    &model[around.clone()]
                );
            }
        }
    }
}

fn ordinary(bytes: usize) -> Region {
    let mut memory = vec![0_u8; bytes];
    Region::new(memory.as_mut_ptr(), move || drop(memory))
}
