//! What a [`Device`] must do, checked against the CPU backend.

mod twin;
mod values;

use std::ptr;

use fastrand::Rng;
use oxccl_backend::{
    Conversion, DataType, Device, Direction, MemoryKind, Partial, ReduceOp, Reduction, Reuse,
};

use twin::Twins;
pub use twin::wait;
use values::Values;

/// Where a buffer lies. `None` is ordinary memory, of which the device knows nothing.
pub type Home = Option<MemoryKind>;

const ON_DEVICE: &[Home] = &[Some(MemoryKind::Device)];
const ANYWHERE: &[Home] = &[Some(MemoryKind::Device), None, Some(MemoryKind::Shared), Some(MemoryKind::Host)];

/// Every type, with every reduction that it supports.
fn operations() -> impl Iterator<Item = (DataType, ReduceOp)> {
    let all =
        DataType::ALL.iter().flat_map(|&data_type| ReduceOp::ALL.iter().map(move |&op| (data_type, op)));
    all.filter(|&(data_type, op)| op.supports(data_type))
}

#[derive(Clone, Copy, Debug)]
struct Case {
    data_type: DataType,
    op: ReduceOp,
    sources: usize,
    count: usize,
    /// Each buffer is in one of these, at random.
    homes: &'static [Home],
    is_aligned: bool,
    in_place: bool,
}

impl Case {
    fn new((data_type, op): (DataType, ReduceOp), sources: usize, count: usize) -> Self {
        Self { data_type, op, sources, count, homes: ON_DEVICE, is_aligned: true, in_place: false }
    }

    fn check(self, device: &dyn Device, rng: &mut Rng) {
        let mut values = Values::new(self.data_type, self.count, rng.fork());
        let sources: Vec<_> = (0..self.sources).map(|_| values.buffer()).collect();
        let scales: Vec<_> = (0..self.sources).map(|_| values.scale()).collect();
        self.check_with(device, rng, &sources, &scales);
    }

    fn check_with(self, device: &dyn Device, rng: &mut Rng, contents: &[Vec<u8>], scales: &[u64]) {
        let Self { data_type, op, count, .. } = self;
        let bytes = count * data_type.size();
        let mut twins = Twins::new(device, self.homes, self.sources + 1, bytes);
        let mut location = |rng: &mut Rng| twins.location(rng, bytes, self.is_aligned);
        let sources: Vec<_> = contents.iter().map(|_| location(rng)).collect();
        let destination = if self.in_place { *rng.choice(&sources).unwrap() } else { location(rng) };
        sources.iter().zip(contents).for_each(|(&source, contents)| twins.fill(source, contents));
        twins.run(&format!("{self:?}"), |queue, address| {
            let sources = &sources.iter().map(|&source| address(source).cast_const()).collect::<Vec<_>>();
            let (destination, reuse) = (address(destination), Reuse::Soon);
            // SAFETY: every buffer has `count` elements, and outlives the work.
            unsafe { queue.reduce(&Reduction { data_type, op, sources, scales, destination, count, reuse }) }
        });
    }
}

/// Edge values, with as many sources as one launch takes, with fewer and with more.
pub fn every_reduction_gives_the_cpus_bits(device: &dyn Device) {
    let mut rng = Rng::with_seed(1);
    for operation in operations() {
        for (sources, count) in [(1, 257), (2, 4099), (3, 4099), (8, 515), (9, 515), (23, 131)] {
            Case::new(operation, sources, count).check(device, &mut rng);
        }
        Case::new(operation, 256, 35).check(device, &mut rng);
    }
}

pub fn buffers_lie_anywhere_at_any_alignment(device: &dyn Device) {
    let mut rng = Rng::with_seed(2);
    for operation in operations() {
        for homes in [ON_DEVICE, ON_DEVICE, ANYWHERE, ANYWHERE] {
            let case = Case::new(operation, rng.usize(1..12), rng.usize(1..70));
            Case { homes, is_aligned: false, in_place: rng.bool(), ..case }.check(device, &mut rng);
        }
    }
}

/// Each 16-bit float is widened, and meets others that make it round every way.
pub fn every_half_is_exact(device: &dyn Device) {
    let mut rng = Rng::with_seed(3);
    let all = |step: u16| (0..=u16::MAX).flat_map(|bits| bits.wrapping_mul(step).to_le_bytes()).collect();
    let contents: [Vec<u8>; 3] = [all(1), all(3), all(40_503)];
    for data_type in [DataType::F16, DataType::Bf16] {
        for op in ReduceOp::ALL.iter().copied().filter(|op| op.supports(data_type)) {
            for sources in 1..=3 {
                let case = Case::new((data_type, op), sources, 1 << 16);
                case.check_with(device, &mut rng, &contents[..sources], &[0x3c01, 0xbf81, 0x3555]);
            }
        }
    }
}

pub fn every_pair_of_8_bit_floats_is_exact(device: &dyn Device) {
    let mut rng = Rng::with_seed(6);
    let contents = [0, 1].map(|byte| (0..=u16::MAX).map(|pair| pair.to_le_bytes()[byte]).collect::<Vec<_>>());
    for operation in operations().filter(|(data_type, _)| data_type.is_float() && data_type.size() == 1) {
        Case::new(operation, 2, 1 << 16).check_with(device, &mut rng, &contents, &[0x39, 0xb3]);
    }
}

/// Buffers that go round the bounce memory more than once.
pub fn long_buffers_go_in_pieces(device: &dyn Device) {
    let mut rng = Rng::with_seed(4);
    let homes = &[None, None, Some(MemoryKind::Device)];
    for (operation, sources, count) in [
        ((DataType::F32, ReduceOp::Average), 3, (5 << 20) + 1),
        ((DataType::Bf16, ReduceOp::PreMulSum), 17, (1 << 20) + 3),
        ((DataType::I16, ReduceOp::Average), 256, 100_001),
    ] {
        // Values that repeat with an odd period are quick to make, and still show a piece out of place.
        let mut values = Values::new(operation.0, 10_007, rng.fork());
        let mut contents = vec![Vec::new(); sources];
        for buffer in &mut contents {
            *buffer = values.buffer().repeat(count / 10_007 + 1);
            buffer.truncate(count * operation.0.size());
        }
        let scales: Vec<_> = (0..sources).map(|_| values.scale()).collect();
        let case = Case { homes, in_place: true, ..Case::new(operation, sources, count) };
        case.check_with(device, &mut rng, &contents, &scales);
    }
    // One buffer is equally misaligned with itself, so its first bytes go apart.
    for _ in 0..2 {
        let case = Case::new((DataType::U8, ReduceOp::PreMulSum), 1, 3 << 20);
        Case { is_aligned: false, in_place: true, ..case }.check(device, &mut rng);
    }
}

/// Widens, reduces the partials and narrows, as several hosts would. The CPU must agree on the partials too,
/// since it may be the one that takes them further.
pub fn conversions_give_the_cpus_bits(device: &dyn Device) {
    let mut rng = Rng::with_seed(5);
    for (data_type, op) in operations() {
        let partial = Partial::of(data_type, op);
        for (homes, ranks) in [(ON_DEVICE, 3), (ANYWHERE, 2), (ON_DEVICE, Partial::MAX_RANKS - 1)] {
            let count = rng.usize(500..600);
            let (bytes, wide_bytes) = (count * data_type.size(), count * data_type.size() * partial.growth);
            let mut values = Values::new(data_type, count, rng.fork());
            let mut twins = Twins::new(device, homes, 5, wide_bytes);
            let lengths = [bytes, bytes, wide_bytes, wide_bytes, bytes];
            let [a, b, wide_a, wide_b, result] =
                lengths.map(|bytes| twins.location(&mut rng, bytes, ranks == 3));
            twins.fill(a, &values.buffer());
            twins.fill(b, &values.buffer());
            let scales = [values.scale(), values.scale()];
            twins.run(&format!("{data_type} {op} of {ranks} ranks"), |queue, address| {
                let step = |is_needed: bool, direction, source, destination| {
                    let (source, destination) = (address(source).cast_const(), address(destination));
                    // SAFETY: each buffer is as long as its side of the conversion, and outlives the work.
                    unsafe {
                        if !is_needed {
                            return queue.copy(source, destination, bytes, Reuse::Soon);
                        }
                        queue.convert(&Conversion { data_type, op, direction, source, destination, count })
                    }
                };
                let reduce_partials = |sources: &[*const u8], destination| {
                    let Partial { data_type, op, .. } = partial;
                    let (count, reuse) = (wide_bytes / data_type.size(), Reuse::Soon);
                    let reduction =
                        Reduction { data_type, op, sources, scales: &[], destination, count, reuse };
                    // SAFETY: as above.
                    unsafe { queue.reduce(&reduction) }
                };
                step(partial.widens, Direction::Widen { scale: scales[0] }, a, wide_a)?;
                step(partial.widens, Direction::Widen { scale: scales[1] }, b, wide_b)?;
                // A partial's NaNs may have any payload, until it is reduced.
                reduce_partials(&[address(wide_b)], address(wide_b))?;
                reduce_partials(&[address(wide_a), address(wide_b)], address(wide_a))?;
                step(partial.narrows, Direction::Narrow { ranks }, wide_a, result)
            });
        }
    }
}

/// Many copies and sums between a few ranges that overlap, with no wait between them.
pub fn work_seems_to_run_in_order(device: &dyn Device, seed: u64) {
    const BUFFER_BYTES: usize = 4096;
    let mut rng = Rng::with_seed(seed);
    let mut twins = Twins::new(device, ANYWHERE, 12, BUFFER_BYTES);
    let mut buffers: Vec<_> = (0..12).map(|_| twins.location(&mut rng, BUFFER_BYTES, false)).collect();
    for &buffer in &buffers {
        twins.fill(buffer, &Values::new(DataType::U8, BUFFER_BYTES, rng.fork()).buffer());
    }
    let mut orders = Vec::new();
    for _ in 0..400 {
        rng.shuffle(&mut buffers);
        let (bytes, operands) =
            (4 * rng.usize(0..BUFFER_BYTES / 8), *rng.choice(&[2, 2, 2, 3, 4, 12]).unwrap());
        let ranges: Vec<_> =
            buffers[..operands].iter().map(|&buffer| (buffer, rng.usize(..BUFFER_BYTES / 2))).collect();
        orders.push((ranges, bytes, *rng.choice(&[DataType::U8, DataType::U8, DataType::F32]).unwrap()));
    }
    twins.run(&format!("seed {seed}"), |queue, address| {
        orders.iter().try_for_each(|&(ref ranges, bytes, data_type)| {
            let addresses: Vec<_> = ranges
                .iter()
                .map(|&(buffer, offset)| address(buffer).wrapping_add(offset).cast_const())
                .collect();
            let (destination, sources, reuse) = (addresses[0].cast_mut(), &addresses[1..], Reuse::Soon);
            let (op, count) = (ReduceOp::Sum, bytes / data_type.size());
            // SAFETY: the ranges are in different buffers, which outlive the work.
            unsafe {
                match *sources {
                    [source] => queue.copy(source, destination, bytes, reuse),
                    _ => queue.reduce(&Reduction {
                        data_type,
                        op,
                        sources,
                        scales: &[],
                        destination,
                        count,
                        reuse,
                    }),
                }
            }
        })
    });
}

pub fn memory_is_as_promised(device: &dyn Device) {
    for kind in [MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host] {
        for bytes in [1, 100, 1 << 20] {
            let region = device.allocate(kind, bytes).unwrap();
            assert!(region.address().addr().is_multiple_of(128), "{kind:?}: {region:?}");
            if kind != MemoryKind::Shared {
                let last = region.address().wrapping_add(bytes - 1);
                assert_eq!(device.is_host_memory(last), kind == MemoryKind::Host, "{kind:?}");
            }
        }
        let refusal = device.allocate(kind, 1 << 60).unwrap_err();
        assert_eq!(refusal.kind(), oxccl_backend::ErrorKind::OutOfMemory, "{kind:?}: {refusal}");
    }
    // SAFETY: nothing is touched.
    unsafe { device.copy(ptr::null(), ptr::null_mut(), 0, Reuse::Soon) }.unwrap();
    wait(device);
}
