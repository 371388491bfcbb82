//! The steps of a compressed reduction, which the CPU does wherever the call's buffers are.

use oxccl_backend::{Partial, ReduceOp};

use super::{Executor, Resources};
use crate::config::backends::{Decompression, Elements};
use crate::plan::call::Call;
use crate::plan::{Operand, Step};

impl Executor {
    /// Returns false while a device has yet to reach the `Flush` before the step.
    pub(super) fn run_compression(
        &mut self,
        step: &Step,
        operands: &[Operand],
        call: &Call,
        resources: &Resources,
    ) -> bool {
        if self.has_deferred() {
            return false;
        }
        let (Call { data_type, op, .. }, cpu) = (*call, &resources.cpu);
        let elements = |executor: &Self, operand, wide| Elements {
            data_type: if wide { Partial::of(data_type, op).data_type } else { data_type },
            address: executor.address(operand, call),
        };
        self.sources.clear();
        let (compression, addend, divisor, to, bytes) = match *step {
            Step::Compress { ref from, ref to, bytes, wide, compression } => {
                let (source, destination) = (elements(self, from, wide), self.address(to, call));
                // SAFETY: the algorithms keep within the buffers and the scratch memory, and off a device's memory.
                unsafe { cpu.compress(compression, source, destination, bytes / data_type.size()) };
                return true;
            }
            Step::Decompress { ref from, ref to, bytes, compression } => {
                self.sources.push(self.address(from, call));
                (compression, None, 1, to, bytes)
            }
            Step::ReduceCompressed { ref sources, ref to, bytes, wide, compression } => {
                let (own, received) =
                    operands[sources.clone()].split_first().expect("each host has an operand");
                for operand in received {
                    self.sources.push(self.address(operand, call));
                }
                let divisor = if op == ReduceOp::Average { resources.size } else { 1 };
                (compression, Some(elements(self, own, wide)), divisor, to, bytes)
            }
            _ => unreachable!("the caller runs the other steps"),
        };
        let (sources, destination, count) =
            (&self.sources, elements(self, to, false), bytes / data_type.size());
        // SAFETY: as above.
        unsafe {
            cpu.decompress(&Decompression { compression, addend, sources, divisor, destination, count })
        };
        true
    }
}
