//! The transfers in one direction, with one peer, on one stream.
//!
//! They share an MPI tag, so MPI keeps them in order. A transfer's own tag, for which MPI's has too few
//! bits, heads its message.

use std::collections::VecDeque;
use std::{ptr, slice};

use oxccl_backend::Result;
use oxccl_backend::transport::{Completion, Fault, MAX_TRANSFER, Transfer};

use crate::group::Group;
use crate::parcel::{Envelope, Parcel, Spares};

/// A lane hands MPI nothing more while MPI has this many of its messages, or of its bytes.
const WINDOW_MESSAGES: usize = 16;
const WINDOW_BYTES: usize = 2 * MAX_TRANSFER;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    To(Envelope),
    From(Envelope),
}

#[derive(Default)]
pub(crate) struct Lane {
    transfers: VecDeque<Transfer>,
    /// For the first transfers.
    parcels: VecDeque<Parcel>,
}

impl Lane {
    /// # Safety
    /// The memory is the lane's until the transfer has finished, or the lane has been dropped.
    pub unsafe fn push(&mut self, transfer: Transfer) {
        self.transfers.push_back(transfer);
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Starts what the window has room for. Returns whether there was anything.
    pub fn start(&mut self, group: Group, route: Route, spares: &mut Spares) -> Result<bool> {
        let before = self.parcels.len();
        while let Some(transfer) = self.transfers.get(self.parcels.len())
            && self.parcels.len() < WINDOW_MESSAGES
            && self.parcels.iter().map(Parcel::bytes).sum::<usize>() < WINDOW_BYTES
        {
            let parcel = match route {
                Route::To(to) => {
                    // SAFETY: by the condition of `push`.
                    let payload = unsafe { payload(transfer) };
                    Some(Parcel::send(group, to, [&transfer.tag.to_le_bytes(), payload], spares)?)
                }
                Route::From(from) => Parcel::receive(group, from, spares)?,
            };
            let Some(parcel) = parcel else { break };
            self.parcels.push_back(parcel);
        }
        Ok(self.parcels.len() > before)
    }

    /// Ends the oldest transfer, if MPI has finished with it.
    pub fn finish(&mut self, route: Route, spares: &mut Spares) -> Result<Option<Completion>> {
        let Some(message) = self.parcels.front_mut().map_or(Ok(None), Parcel::test)? else { return Ok(None) };
        let transfer = self.transfers.pop_front().expect("a parcel has a transfer");
        let outcome = match route {
            Route::To(_) => Ok(()),
            // SAFETY: by the condition of `push`.
            Route::From(_) => unsafe { deliver(message, &transfer) },
        };
        spares.reclaim(self.parcels.pop_front().expect("it has just been tested"));
        Ok(Some(Completion { token: transfer.token, outcome }))
    }
}

/// # Safety
/// The transfer's memory can be read.
unsafe fn payload(send: &Transfer) -> &[u8] {
    // SAFETY: by this function's own condition. Only an empty transfer may have no address.
    if send.bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(send.address, send.bytes) } }
}

/// # Safety
/// The transfer's memory can be written.
unsafe fn deliver(message: &[u8], receive: &Transfer) -> Result<(), Fault> {
    let payload = message.strip_prefix(&receive.tag.to_le_bytes());
    let payload = payload.filter(|payload| payload.len() <= receive.bytes).ok_or(Fault::Unexpected)?;
    // SAFETY: by this function's own condition, and the payload fits.
    unsafe { ptr::copy_nonoverlapping(payload.as_ptr(), receive.address, payload.len()) };
    Ok(())
}
