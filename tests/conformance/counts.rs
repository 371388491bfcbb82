//! The counts at which the library changes how it moves data.

use fastrand::Rng;

use crate::case::{Case, Shape};

/// The smallest `OXCCL_CHUNK`, so that small buffers go round the rings.
pub const CHUNK: usize = 16 << 10;

/// The bytes of a block that goes in a line, in a cell, in one piece, and round the ring.
pub const TIERS: [usize; 4] = [8, 160, 5000, 5 * CHUNK + 8];

/// The bytes in a block at which something changes.
fn boundaries(shape: Shape, size: usize) -> Vec<usize> {
    const LINE: usize = 64;
    let share = |bytes: usize, ranks: usize| bytes / ranks.max(1) / LINE * LINE;
    // What fits beside a header, a line, and the cells of a lane and of a collective.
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
pub fn around_boundaries(size: usize, rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for shape in Shape::ALL {
        cases.extend([0, 1].map(|count| Case { count, ..Case::any(shape, size, rng) }));
        for bytes in boundaries(shape, size).into_iter().filter(|_| shape != Shape::Barrier) {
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
