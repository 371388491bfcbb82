//! One reduction, run on every instruction set and compared with what it should give.

use std::io::{self, Write};
use std::rc::Rc;
use std::sync::LazyLock;

use oxccl_backend::{Conversion, DataType, Direction, Partial, Queue, ReduceOp, Reduction, Reuse};
use oxccl_cpu::{Caches, Cpu, Isa};
use oxccl_testkit::reference;

use crate::guarded::{Guarded, Placement};

/// A queue for each instruction set that this machine has.
pub static CPUS: LazyLock<Vec<Cpu>> = LazyLock::new(|| {
    let isas: Vec<_> = Isa::ALL.iter().copied().filter(|&isa| isa <= Isa::detect()).collect();
    #[expect(clippy::explicit_write, reason = "the harness hides `eprintln!` when tests pass")]
    writeln!(io::stderr(), "instruction sets under test: {isas:?}").unwrap();
    // With these caches, long buffers take the interleaved path, and their remainders the usual one.
    let far = Caches { own: 2 << 20, last: 100 << 20 };
    isas.into_iter().map(|isa| Cpu::new(Some(isa)).with_caches(far)).collect()
});

/// Every type, with every reduction that it supports.
pub fn operations() -> Vec<(DataType, ReduceOp)> {
    let all =
        DataType::ALL.iter().flat_map(|&data_type| ReduceOp::ALL.iter().map(move |&op| (data_type, op)));
    all.filter(|&(data_type, op)| op.supports(data_type)).collect()
}

pub struct Case {
    pub data_type: DataType,
    pub op: ReduceOp,
    /// The bits of each element of each source.
    pub sources: Vec<Vec<u64>>,
    pub scales: Vec<u64>,
    /// The placements of the destination and then of the sources, repeated as needed.
    pub placements: Vec<Placement>,
    /// The source that is also the destination.
    pub in_place: Option<usize>,
    pub reuse: Reuse,
}

impl Case {
    pub fn new(data_type: DataType, op: ReduceOp, sources: Vec<Vec<u64>>) -> Self {
        let placements = vec![Placement::BeforeGuard(0), Placement::AfterGuard(0)];
        Self { data_type, op, sources, scales: Vec::new(), placements, in_place: None, reuse: Reuse::Soon }
    }

    /// What the reference gives.
    pub fn expected(&self) -> Vec<u64> {
        let reduce = |index| reference::reduce(self.data_type, self.op, &self.column(index), &self.scales);
        (0..self.sources[0].len()).map(reduce).collect()
    }

    pub fn check(&self) {
        self.check_against(&self.expected());
    }

    pub fn check_against(&self, expected: &[u64]) {
        assert_eq!(expected.len(), self.sources[0].len());
        for cpu in CPUS.iter() {
            for (index, (actual, &expected)) in self.run(cpu).into_iter().zip(expected).enumerate() {
                assert!(
                    actual == expected,
                    "{:?} {} {}, element {index} of {}: {:x?} scaled by {:x?} gave {actual:x}, not {expected:x}",
                    cpu.isa(),
                    self.data_type,
                    self.op,
                    self.sources[0].len(),
                    self.column(index),
                    self.scales,
                );
            }
        }
    }

    /// Widens each source, reduces the partial results one at a time, and narrows, as several hosts would.
    pub fn run_in_stages(&self, cpu: &Cpu) -> Vec<u64> {
        let Self { data_type, op, .. } = *self;
        let (partial, count) = (Partial::of(data_type, op), self.sources[0].len());
        let wide_bytes = count * data_type.size() * partial.growth;
        let convert = |from: Guarded, needed: bool, direction, bytes| {
            if !needed {
                return from;
            }
            let to = Guarded::new(&vec![0x5a; bytes], self.placements[0]);
            let (source, destination) = (from.address(), to.address());
            // SAFETY: each buffer holds `count` of its kind, in a mapping of its own.
            unsafe { cpu.convert(&Conversion { data_type, op, direction, source, destination, count }) }
                .unwrap();
            to
        };
        let mut operands = self.sources.iter().enumerate().map(|(index, source)| {
            let source =
                Guarded::new(&encode(source, data_type.size()), self.placements[self.placements.len() - 1]);
            convert(
                source,
                partial.widens,
                Direction::Widen { scale: self.scales.get(index).map_or(0, |&bits| bits) },
                wide_bytes,
            )
        });
        let total = operands.next().unwrap();
        for operand in operands {
            let reduction = Reduction {
                data_type: partial.data_type,
                op: partial.op,
                sources: &[total.address(), operand.address()].map(<*mut u8>::cast_const),
                scales: &[],
                destination: total.address(),
                count: wide_bytes / partial.data_type.size(),
                reuse: self.reuse,
            };
            // SAFETY: as above.
            unsafe { cpu.reduce(&reduction) }.unwrap();
        }
        let direction = Direction::Narrow { ranks: self.sources.len() };
        decode(
            &convert(total, partial.narrows, direction, count * data_type.size()).contents(),
            data_type.size(),
        )
    }

    fn column(&self, index: usize) -> Vec<u64> {
        self.sources.iter().map(|source| source[index]).collect()
    }

    pub fn run(&self, cpu: &Cpu) -> Vec<u64> {
        let (size, count) = (self.data_type.size(), self.sources[0].len());
        let mut placements = self.placements.iter().copied().cycle();
        let out_of_place = Guarded::new(&vec![0x5a; count * size], placements.next().unwrap());
        let inputs: Vec<_> = self.sources.iter().map(|source| encode(source, size)).collect();
        // Mappings are slow to make, so a run of equal sources shares one unless it is to be written.
        let mut sources: Vec<Rc<Guarded>> = Vec::new();
        for (index, (input, placement)) in inputs.iter().zip(placements).enumerate() {
            let shared = index > 0 && self.in_place.is_none() && *input == inputs[index - 1];
            sources.push(if shared {
                sources[index - 1].clone()
            } else {
                Guarded::new(input, placement).into()
            });
        }
        let destination = self.in_place.map_or(&out_of_place, |index| &sources[index]);
        let reduction = Reduction {
            data_type: self.data_type,
            op: self.op,
            sources: &sources.iter().map(|source| source.address().cast_const()).collect::<Vec<_>>(),
            scales: &self.scales,
            destination: destination.address(),
            count,
            reuse: self.reuse,
        };
        // SAFETY: each buffer holds `count` elements, in a mapping of its own.
        unsafe { cpu.reduce(&reduction) }.unwrap();
        for (index, (source, input)) in sources.iter().zip(&inputs).enumerate() {
            assert!(self.in_place == Some(index) || source.contents() == *input, "source {index} changed");
        }
        decode(&destination.contents(), size)
    }
}

fn encode(elements: &[u64], size: usize) -> Vec<u8> {
    elements.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect()
}

fn decode(bytes: &[u8], size: usize) -> Vec<u64> {
    let bits = |element: &[u8]| element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    bytes.chunks(size).map(bits).collect()
}
