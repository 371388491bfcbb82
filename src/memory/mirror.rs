//! Pinned memory that stands in for a collective's device buffers, so that the proxy makes the call on host memory.

use oxccl_backend::gpu::Gpu;
use oxccl_backend::{Region, Result};

use super::Block;
use crate::plan::Kind;
use crate::plan::call::{Call, Span};

/// A call that needs a longer mirror is copied piece by piece, as its steps come to each.
const MAX_BYTES: usize = 256 << 20;
const MIN_BYTES: usize = 1 << 20;

/// The second buffer starts on a page.
const ALIGNMENT: usize = 4096;

/// Valid until its [`Mirrors`] are dropped. Collectives run one at a time, so they all share it.
#[derive(Clone, Copy)]
pub(crate) struct Mirror {
    on_host: usize,
    on_device: usize,
    bytes: usize,
}

impl Mirror {
    /// The same call in the mirror, if that has room.
    pub fn of(self, call: &Call) -> Option<Call> {
        let ([input, output], bytes) = lay_out(call);
        let at = |offset, span: Span| Span { address: self.at(offset), ..span };
        (bytes <= self.bytes).then(|| Call {
            input: at(input, call.input),
            output: at(output, call.output),
            in_place: call.in_place || is_elementwise(call),
            device: None,
            ..*call
        })
    }

    /// Its first `bytes`, if it has so many.
    pub fn span(self, bytes: usize) -> Option<Span> {
        (bytes <= self.bytes).then(|| Span { address: self.at(0), bytes })
    }

    pub fn whole(self) -> Span {
        Span { address: self.at(0), bytes: self.bytes }
    }

    /// Where kernels find an address of the mirror.
    pub fn for_kernels(self, address: *mut u8) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(address.addr() - self.on_host + self.on_device)
    }

    /// The room that [`of`](Self::of) needs.
    pub fn bytes_for(call: &Call) -> usize {
        lay_out(call).1
    }

    fn at(self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.on_host + offset)
    }
}

/// The offsets of the input and the output, and the bytes in all. Buffers that overlap do so in the mirror too.
fn lay_out(call: &Call) -> ([usize; 2], usize) {
    let Call { input, output, .. } = *call;
    let offsets = if is_elementwise(call) || input.bytes == 0 || output.bytes == 0 {
        [0; 2]
    } else if call.in_place {
        [input, output].map(|span| span.address.addr() - input.address.min(output.address).addr())
    } else {
        [0, input.bytes.next_multiple_of(ALIGNMENT)]
    };
    (offsets, (offsets[0] + input.bytes).max(offsets[1] + output.bytes))
}

/// Whether one buffer can always serve as both input and output.
fn is_elementwise(call: &Call) -> bool {
    call.kind == Kind::AllReduce
}

/// A proxy's mirrors, the longest last. To unpin the others would wait for the device, and graphs may still use them.
#[derive(Default)]
pub(crate) struct Mirrors {
    /// Each pin is dropped before its memory.
    all: Vec<(Mirror, Region, Block)>,
    has_failed: bool,
}

impl Mirrors {
    /// Makes a mirror of at least `bytes`, unless one exists, it would be too long, or pinning has failed before.
    pub fn reserve(&mut self, gpu: &dyn Gpu, bytes: usize) -> Result<()> {
        let room = self.longest().map_or(0, |mirror| mirror.bytes);
        if room < bytes && bytes <= MAX_BYTES && !self.has_failed {
            let bytes = bytes.next_power_of_two().max(MIN_BYTES);
            let block = Block::new(bytes);
            // SAFETY: these are whole pages of the block, which is kept with the pin.
            let pin = unsafe { gpu.pin(block.start(), bytes) }.inspect_err(|_| self.has_failed = true)?;
            let [on_host, on_device] =
                [block.start(), pin.address()].map(|address| address.expose_provenance());
            self.all.push((Mirror { on_host, on_device, bytes }, pin, block));
        }
        Ok(())
    }

    pub fn longest(&self) -> Option<Mirror> {
        self.all.last().map(|&(mirror, ..)| mirror)
    }
}
