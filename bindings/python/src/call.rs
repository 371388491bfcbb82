//! From Python's arguments to a call of the core.

use std::ptr;

use oxccl::{Communicator, DataType, Op, Operation, RawBuffers};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::cuda::Stream;
use crate::element::Element;
use crate::error::invalid;

const NOTHING: *mut [u8] = ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0);

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A call as `oxccl._collectives` spells it.
pub struct Arguments<'a, 'py> {
    pub name: &'a str,
    pub array: Option<Object<'a, 'py>>,
    pub out: Option<Object<'a, 'py>>,
    pub op: Option<Object<'a, 'py>>,
    /// Or the root.
    pub peer: Option<Object<'a, 'py>>,
    pub counts: Option<Object<'a, 'py>>,
    pub recv_counts: Option<Object<'a, 'py>>,
}

/// A call whose arrays have been borrowed.
pub struct Call<'a> {
    name: &'a str,
    op: Op,
    peer: usize,
    counts: [Option<Vec<usize>>; 2],
    /// `None` in place.
    output: Option<*mut [u8]>,
    data_type: DataType,
    /// The CUDA device that an array lies on.
    pub device: Option<usize>,
    pub arrays: [Option<Array>; 2],
}

impl Call<'_> {
    pub fn operation(&self) -> Operation<'_> {
        let [counts, recv_counts] = self.counts.each_ref().map(Option::as_deref);
        operation(self.name, self.op, self.peer, counts, recv_counts)
            .expect("`Arguments::read` has checked it")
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

impl<'a> Arguments<'a, '_> {
    /// Tells the communicator that the call will not be made.
    pub fn refuse(&self, comm: &Communicator) {
        let peer = self.peer().unwrap_or(usize::MAX);
        if let Ok(operation) = operation(self.name, Op::Sum, peer, None, None) {
            comm.refuse(operation);
        }
    }

    /// Checks the arguments. CUDA arrays are then ready for later work in `stream`.
    pub fn read(&self, rank: usize, stream: Stream) -> PyResult<Call<'a>> {
        let peer = self.peer()?;
        let array = self.array.map(|array| Array::borrow(array, "the array", stream)).transpose()?;
        let out = self.out.map(|out| Array::borrow(out, "out", stream)).transpose()?;
        let element = match (&array, &out) {
            (Some(Array { element: sent, .. }), Some(Array { element: received, .. }))
                if sent != received =>
            {
                return Err(PyTypeError::new_err(format!(
                    "the array holds {sent}, but out holds {received}"
                )));
            }
            (Some(either), _) | (_, Some(either)) => either.element,
            (None, None) if self.name == "barrier" => Element::Number(DataType::U8),
            (None, None) => {
                return Err(PyTypeError::new_err(format!("{} needs an array, not None", self.name)));
            }
        };
        let op = self.op.map_or(Ok(Op::Sum), |op| element.op(op))?;
        let counts = [counts(self.counts, element)?, counts(self.recv_counts, element)?];
        let operation = operation(self.name, op, peer, counts[0].as_deref(), counts[1].as_deref())?;

        let output = match (&array, &out) {
            (_, Some(out)) => out.check_writable("out").map(|()| Some(out.memory))?,
            (Some(array), None) if !only_sends(operation, rank) => {
                array.check_writable("the array").map(|()| None)?
            }
            _ => Some(NOTHING),
        };
        let (data_type, device) = (element.data_type(), device_of(&array, &out)?);
        Ok(Call { name: self.name, op, peer, counts, output, data_type, device, arrays: [array, out] })
    }

    /// A negative rank wraps, and the core's error shows it as it was.
    fn peer(&self) -> PyResult<usize> {
        Ok(self.peer.map_or(Ok(0), |peer| peer.extract::<isize>())? as usize)
    }
}

/// The CUDA device that either lies on.
fn device_of(array: &Option<Array>, out: &Option<Array>) -> PyResult<Option<usize>> {
    match [array, out].map(|either| either.as_ref()?.device) {
        [Some(one), Some(other)] if one != other => {
            Err(invalid(format!("the array is on CUDA device {one}, but out is on device {other}")))
        }
        [one, other] => Ok(one.or(other)),
    }
}

fn counts(counts: Option<Object<'_, '_>>, element: Element) -> PyResult<Option<Vec<usize>>> {
    let scaled = |count: PyResult<Bound<'_, PyAny>>| {
        let count: isize = count?.extract()?;
        let count = usize::try_from(count).map_err(|_| invalid(format!("a count is negative: {count}")))?;
        Ok(count * element.parts())
    };
    counts.map(|counts| counts.try_iter()?.map(scaled).collect()).transpose()
}

fn operation<'a>(
    name: &str,
    op: Op,
    peer: usize,
    counts: Option<&'a [usize]>,
    recv_counts: Option<&'a [usize]>,
) -> PyResult<Operation<'a>> {
    let root = peer;
    Ok(match (name, counts, recv_counts) {
        ("all_reduce", ..) => Operation::AllReduce { op },
        ("reduce", ..) => Operation::Reduce { op, root },
        ("reduce_scatter", None, _) => Operation::ReduceScatter { op },
        ("reduce_scatter", Some(counts), _) => Operation::ReduceScatterV { op, counts },
        ("all_gather", None, _) => Operation::AllGather,
        ("all_gather", Some(counts), _) => Operation::AllGatherV { counts },
        ("broadcast", ..) => Operation::Broadcast { root },
        ("gather", None, _) => Operation::Gather { root },
        ("gather", Some(counts), _) => Operation::GatherV { root, counts },
        ("scatter", None, _) => Operation::Scatter { root },
        ("scatter", Some(counts), _) => Operation::ScatterV { root, counts },
        ("all_to_all", None, None) => Operation::AllToAll,
        ("all_to_all", Some(send_counts), Some(recv_counts)) => {
            Operation::AllToAllV { send_counts, recv_counts }
        }
        ("all_to_all", ..) => {
            return Err(invalid("all_to_all: give both send_counts and recv_counts, or neither"));
        }
        ("barrier", ..) => Operation::Barrier,
        ("send", ..) => Operation::Send { to: peer },
        ("recv", ..) => Operation::Recv { from: peer },
        _ => return Err(invalid(format!("there is no call named {name:?}"))),
    })
}

fn only_sends(operation: Operation<'_>, rank: usize) -> bool {
    match operation {
        Operation::Send { .. } => true,
        Operation::Broadcast { root } => root == rank,
        Operation::Reduce { root, .. } | Operation::Gather { root } | Operation::GatherV { root, .. } => {
            root != rank
        }
        _ => false,
    }
}
