//! The counts at which the library changes how it moves data.

use fastrand::Rng;
use oxccl::DataType;
use oxccl::backend::ReduceOp;

use super::case::{Case, Shape};
use super::setup::Setup;

/// The smallest `OXCCL_CHUNK`, so that small buffers go round the rings.
pub const CHUNK: usize = 16 << 10;

/// The bytes of a block that goes in a line, in a cell, in one piece, and round the ring.
pub const TIERS: [usize; 4] = [8, 160, 5000, 5 * CHUNK + 8];

/// What a kernel can send with that `OXCCL_CHUNK` before its receiver has taken any.
pub const TRANSFER_RING: usize = 8 * CHUNK;
const COLLECTIVE_RING: usize = 32 * CHUNK;

/// The bytes in a block at which something changes for kernels.
fn kernels_boundaries(shape: Shape, size: usize) -> Vec<usize> {
    // What a thread moves at a time.
    let mut edges = vec![16];
    if shape == Shape::Transfer {
        // A slot, a piece and a ring.
        edges.extend([16, 4, 1].map(|parts| TRANSFER_RING / parts));
    } else {
        // The short protocol's limits, a slot and a piece.
        edges.extend([4096, CHUNK / 2, COLLECTIVE_RING / 16, COLLECTIVE_RING / 4]);
    }
    if matches!(shape, Shape::AllReduce | Shape::Reduce | Shape::Broadcast) && size > 2 {
        // A line for each rank, and where a second hop begins.
        edges.extend([128 * size, (512 << 10) / (size - 1)]);
    }
    edges
}

/// The same for the host's algorithms.
fn boundaries(shape: Shape, size: usize) -> Vec<usize> {
    const LINE: usize = 64;
    let share = |bytes: usize, ranks: usize| bytes / ranks.max(1) / LINE * LINE;
    // What fits beside a header, a line, and the cells of a pair of ranks and of a collective.
    let mut edges = vec![32, LINE, 192, 4096];
    // One piece, two, and as many as a ring holds.
    let pieces = |piece| [piece, 2 * piece, 4 * piece];
    if shape.deals() {
        edges.extend([32 / size, 256 - LINE, share(4096, size), 4096 / size]);
        edges.extend(pieces(share(CHUNK, size)));
    } else {
        edges.extend(pieces(CHUNK));
    }
    if matches!(shape, Shape::AllReduce | Shape::Reduce) {
        // Chunks that are cut into a slice for each owner, who may be all but the root.
        let owners = size - usize::from(shape == Shape::Reduce && size > 1);
        edges.extend([LINE * owners, share(4096, size) * owners]);
        edges.extend(pieces(share(CHUNK, size) * owners));
    }
    edges.sort_unstable();
    edges.dedup();
    edges
}

/// Counts of 0 and 1, and each boundary with an element less and more.
pub fn around_boundaries(setup: &Setup, size: usize, rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for shape in Shape::ALL {
        cases.extend([0, 1].map(|count| Case { count, ..Case::any(shape, size, rng) }));
        let edges =
            if setup.runs_kernels { kernels_boundaries(shape, size) } else { boundaries(shape, size) };
        for bytes in edges.into_iter().filter(|_| shape != Shape::Barrier) {
            for step in [-1, 0, 1] {
                let case = Case::any(shape, size, rng).of_bytes(bytes);
                cases.push(Case { count: case.count.saturating_add_signed(step), ..case });
            }
        }
    }
    rng.shuffle(&mut cases);
    cases
}

/// Each shape, with blocks of each of `bytes`.
pub fn every_shape(size: usize, bytes: &[usize], rng: &mut Rng) -> Vec<Case> {
    let pairs = bytes.iter().flat_map(|&bytes| Shape::ALL.map(|shape| (shape, bytes)));
    pairs.map(|(shape, bytes)| Case::any(shape, size, rng).of_bytes(bytes)).collect()
}

/// Blocks that are longer than a ring, and buffers whose slices are.
pub fn beyond_the_rings(size: usize, rng: &mut Rng) -> Vec<Case> {
    let bytes = COLLECTIVE_RING + COLLECTIVE_RING / 3;
    let sliced = [Shape::AllReduce, Shape::Reduce, Shape::Broadcast];
    let sliced = sliced.map(|shape| Case::any(shape, size, rng).of_bytes(size * bytes));
    let cases = [every_shape(size, &[bytes], rng), sliced.into()].concat();
    let usual = |case: &Case| Case { data_type: DataType::F32, op: ReduceOp::Sum, is_aligned: true, ..*case };
    let usual =
        cases.iter().filter(|case| case.shape.reduces()).map(|case| usual(case).of_bytes(bytes / 16 * 16));
    usual.chain(cases.iter().copied()).collect()
}

/// For kernels with default settings, whose limits depend on the links: sizes at and between the powers of two.
pub fn in_every_octave(size: usize, rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for power in (13..=20).map(|exponent| 1 << exponent) {
        let any = rng.choice(Shape::ALL).unwrap();
        for (shape, bytes) in [(Shape::AllReduce, power), (Shape::AllReduce, power + 8), (any, power / 2)] {
            cases.push(Case::any(shape, size, rng).of_bytes(bytes));
        }
        for shape in [Shape::AllReduce, rng.choice(Shape::ALL).unwrap()] {
            cases.push(Case::any(shape, size, rng).of_bytes(rng.usize(power / 2..power)));
        }
    }
    cases
}
