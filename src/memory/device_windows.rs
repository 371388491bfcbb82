//! The windows in which every rank's part is device memory that this rank has mapped.

use std::sync::Arc;

use oxccl_backend::abi::{MAX_RANKS, TABLE_WORDS, program_flags};
use oxccl_backend::table::Table;

use super::PeerMemory;
use crate::plan::call::{Call, Span};
use crate::plan::device::Plan;

/// Each rank's part of a window, if this rank's device can reach it.
pub(crate) type DeviceViews = Arc<[Option<PeerMemory>]>;

struct DeviceWindow {
    bytes: usize,
    views: DeviceViews,
}

#[derive(Default)]
pub(crate) struct DeviceWindows {
    /// By this rank's address, and then by a number that is the same on every rank.
    open: Table<DeviceWindow, (usize, u32)>,
    /// How many have been registered.
    count: u32,
}

impl DeviceWindows {
    pub fn has_had_any(&self) -> bool {
        self.count > 0
    }

    /// Every rank calls this for each window that has a part on a device. Returns the key to close it with.
    pub fn open(&mut self, own: Span, views: &DeviceViews) -> (usize, u32) {
        self.count = self.count.wrapping_add(1).max(1);
        let key = (own.address.addr(), self.count);
        if views.len() <= MAX_RANKS && views.iter().all(Option::is_some) {
            self.open.insert(key, DeviceWindow { bytes: own.bytes, views: Arc::clone(views) });
        }
        key
    }

    pub fn close(&mut self, key: (usize, u32)) {
        self.open.remove(key);
    }

    /// Offers the call's buffers to its direct step, if they lie in windows. A rank that has only one buffer offers
    /// that window for both.
    pub fn offer(&self, call: &Call, plan: &mut Plan) {
        let find = |buffer: Span| {
            let &((start, number), ref window) = self.open.at_or_before((buffer.address.addr(), u32::MAX))?;
            let offset = buffer.address.addr() - start;
            (offset + buffer.bytes <= window.bytes).then_some((number, offset as u64, &window.views))
        };
        let or = |buffer: Span, other: Span| if buffer.bytes > 0 { buffer } else { other };
        let (Some(input), Some(output)) =
            (find(or(call.input, call.output)), find(or(call.output, call.input)))
        else {
            return;
        };
        plan.program.offer = [u64::from(input.0) << 32 | u64::from(output.0), input.1, output.1];
        plan.program.flags |= program_flags::WINDOW_TABLE;
        for (half, views) in [(0, input.2), (TABLE_WORDS / 2, output.2)] {
            for (rank, view) in views.iter().flatten().enumerate() {
                plan.table[half + rank] = view.address.expose_provenance() as u64;
            }
        }
    }
}
