//! A call of the core, on borrowed arrays.

use std::ptr;

use oxccl::{DataType, Op, Operation, RawBuffers};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::element::Element;
use crate::error::invalid;

const NOTHING: *mut [u8] = ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0);

/// An [`Operation`] that owns its counts, which are in the array's elements.
pub enum Kind {
    AllReduce { op: Op },
    Reduce { op: Op, root: usize },
    ReduceScatter { op: Op, counts: Option<Vec<usize>> },
    AllGather { counts: Option<Vec<usize>> },
    Broadcast { root: usize },
    Gather { root: usize, counts: Option<Vec<usize>> },
    Scatter { root: usize, counts: Option<Vec<usize>> },
    AllToAll { counts: Option<[Vec<usize>; 2]> },
    Barrier,
    Send { to: usize },
    Recv { from: usize },
    SendTagged { to: usize, tag: u64 },
    RecvTagged { from: Option<usize>, tag: u64 },
}

impl Kind {
    pub fn operation(&self) -> Operation<'_> {
        match *self {
            Self::AllReduce { op } => Operation::AllReduce { op },
            Self::Reduce { op, root } => Operation::Reduce { op, root },
            Self::ReduceScatter { op, counts: None } => Operation::ReduceScatter { op },
            Self::ReduceScatter { op, counts: Some(ref counts) } => Operation::ReduceScatterV { op, counts },
            Self::AllGather { counts: None } => Operation::AllGather,
            Self::AllGather { counts: Some(ref counts) } => Operation::AllGatherV { counts },
            Self::Broadcast { root } => Operation::Broadcast { root },
            Self::Gather { root, counts: None } => Operation::Gather { root },
            Self::Gather { root, counts: Some(ref counts) } => Operation::GatherV { root, counts },
            Self::Scatter { root, counts: None } => Operation::Scatter { root },
            Self::Scatter { root, counts: Some(ref counts) } => Operation::ScatterV { root, counts },
            Self::AllToAll { counts: None } => Operation::AllToAll,
            Self::AllToAll { counts: Some([ref send_counts, ref recv_counts]) } => {
                Operation::AllToAllV { send_counts, recv_counts }
            }
            Self::Barrier => Operation::Barrier,
            Self::Send { to } => Operation::Send { to },
            Self::Recv { from } => Operation::Recv { from },
            Self::SendTagged { to, tag } => Operation::SendTagged { to, tag },
            Self::RecvTagged { from, tag } => Operation::RecvTagged { from, tag },
        }
    }

    pub fn is_collective(&self) -> bool {
        !matches!(
            self,
            Self::Send { .. } | Self::Recv { .. } | Self::SendTagged { .. } | Self::RecvTagged { .. }
        )
    }

    fn only_sends(&self, rank: usize) -> bool {
        match *self {
            Self::Send { .. } | Self::SendTagged { .. } => true,
            Self::Broadcast { root } => root == rank,
            Self::Reduce { root, .. } | Self::Gather { root, .. } => root != rank,
            _ => false,
        }
    }

    fn counts_mut(&mut self) -> &mut [Vec<usize>] {
        match self {
            Self::ReduceScatter { counts, .. }
            | Self::AllGather { counts }
            | Self::Gather { counts, .. }
            | Self::Scatter { counts, .. } => counts.as_mut_slice(),
            Self::AllToAll { counts: Some(both) } => both,
            _ => &mut [],
        }
    }
}

/// A call whose arrays have been borrowed and checked.
pub struct Call {
    pub kind: Kind,
    /// `None` in place.
    output: Option<*mut [u8]>,
    data_type: DataType,
    /// The CUDA device that an array lies on.
    pub device: Option<usize>,
    /// The input, and the output unless the call is in place.
    pub arrays: [Option<Array>; 2],
}

// SAFETY: `output` points into one of the arrays, which may be sent.
unsafe impl Send for Call {}

impl Call {
    /// What `rank` asks for.
    pub fn new(mut kind: Kind, arrays: [Option<Array>; 2], rank: usize) -> PyResult<Self> {
        let element = element_of(&arrays)?;
        for count in kind.counts_mut().iter_mut().flatten() {
            *count = count.saturating_mul(element.parts());
        }
        let output = match &arrays {
            [_, Some(out)] => out.check_writable("out").map(|()| Some(out.memory))?,
            [Some(array), None] if !kind.only_sends(rank) => {
                array.check_writable("the array").map(|()| None)?
            }
            _ => Some(NOTHING),
        };
        Ok(Self { kind, output, data_type: element.data_type(), device: device_of(&arrays)?, arrays })
    }

    /// The length of the longer array.
    pub fn bytes(&self) -> usize {
        self.arrays.iter().flatten().map(|array| array.memory.len()).max().unwrap_or(0)
    }

    /// # Safety
    /// The arrays' memory stays in place until the call has finished.
    pub unsafe fn buffers(&self) -> RawBuffers {
        let input = self.arrays[0].as_ref().map_or(NOTHING, |array| array.memory);
        // SAFETY: by this function's own condition.
        unsafe {
            match self.output {
                Some(output) => RawBuffers::sized(input, output, self.data_type),
                None => RawBuffers::in_place(input, self.data_type),
            }
        }
    }
}

/// What both arrays hold.
pub fn element_of(arrays: &[Option<Array>; 2]) -> PyResult<Element> {
    match arrays.each_ref().map(|array| Some(array.as_ref()?.element)) {
        [Some(sent), Some(received)] if sent != received => {
            Err(PyTypeError::new_err(format!("the array holds {sent}, but out holds {received}")))
        }
        [sent, received] => Ok(sent.or(received).unwrap_or(Element::Number(DataType::U8))),
    }
}

/// The CUDA device that either lies on.
fn device_of(arrays: &[Option<Array>; 2]) -> PyResult<Option<usize>> {
    match arrays.each_ref().map(|either| either.as_ref()?.device) {
        [Some(one), Some(other)] if one != other => {
            Err(invalid(format!("the array is on CUDA device {one}, but out is on device {other}")))
        }
        [one, other] => Ok(one.or(other)),
    }
}
