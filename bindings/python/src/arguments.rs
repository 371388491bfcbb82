//! From the arguments of `oxccl.Collectives` to a call.

use oxccl::{Communicator, Op, Operation};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Kind, element_of};
use crate::cuda::Stream;
use crate::error::invalid;

pub type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A call as `oxccl._collectives` spells it.
#[derive(Default)]
pub struct Arguments<'a, 'py> {
    pub name: &'a str,
    pub array: Argument<'a, 'py>,
    pub out: Argument<'a, 'py>,
    pub op: Argument<'a, 'py>,
    /// Or the root.
    pub peer: Argument<'a, 'py>,
    pub counts: Argument<'a, 'py>,
    pub recv_counts: Argument<'a, 'py>,
    pub tag: Argument<'a, 'py>,
}

impl Arguments<'_, '_> {
    /// Tells the communicator that the call will not be made, so that it still takes a sequence number.
    pub fn refuse(&self, comm: &Communicator) {
        let peer = self.peer().ok().flatten().unwrap_or(usize::MAX);
        match self.name {
            _ if self.tag.is_some() => {}
            "send" => comm.refuse(Operation::Send { to: peer }),
            "recv" => comm.refuse(Operation::Recv { from: peer }),
            _ => comm.refuse(Operation::Barrier),
        }
    }

    pub fn read_or_refuse(&self, comm: &Communicator, stream: Stream) -> PyResult<Call> {
        self.read(comm.rank(), stream).inspect_err(|_| self.refuse(comm))
    }

    /// Checks the arguments. CUDA arrays are then ready for later work in `stream`.
    pub fn read(&self, rank: usize, stream: Stream) -> PyResult<Call> {
        let array = self.array.map(|array| Array::borrow(array, "the array", stream)).transpose()?;
        let out = self.out.map(|out| Array::borrow(out, "out", stream)).transpose()?;
        if array.is_none() && out.is_none() && self.name != "barrier" {
            return Err(PyTypeError::new_err(format!("{} needs an array, not None", self.name)));
        }
        let arrays = [array, out];
        let op = self.op.map_or(Ok(Op::Sum), |op| element_of(&arrays)?.op(op))?;
        Call::new(self.kind(op)?, arrays, rank)
    }

    fn kind(&self, op: Op) -> PyResult<Kind> {
        let (peer, counts) = (self.peer()?, read_counts(self.counts)?);
        let root = peer.unwrap_or(0);
        Ok(match (self.name, self.tag()?) {
            ("all_reduce", _) => Kind::AllReduce { op },
            ("reduce", _) => Kind::Reduce { op, root },
            ("reduce_scatter", _) => Kind::ReduceScatter { op, counts },
            ("all_gather", _) => Kind::AllGather { counts },
            ("broadcast", _) => Kind::Broadcast { root },
            ("gather", _) => Kind::Gather { root, counts },
            ("scatter", _) => Kind::Scatter { root, counts },
            ("all_to_all", _) => match (counts, read_counts(self.recv_counts)?) {
                (Some(sent), Some(received)) => Kind::AllToAll { counts: Some([sent, received]) },
                (None, None) => Kind::AllToAll { counts: None },
                _ => return Err(invalid("all_to_all: give both send_counts and recv_counts, or neither")),
            },
            ("barrier", _) => Kind::Barrier,
            ("send", tag) => {
                let to = peer.ok_or_else(|| PyTypeError::new_err("send needs a rank, not None"))?;
                tag.map_or(Kind::Send { to }, |tag| Kind::SendTagged { to, tag })
            }
            ("recv", Some(tag)) => Kind::RecvTagged { from: peer, tag },
            ("recv", None) => {
                Kind::Recv { from: peer.ok_or_else(|| invalid("recv: a receive from any rank needs a tag"))? }
            }
            (name, _) => return Err(invalid(format!("there is no call named {name:?}"))),
        })
    }

    /// A negative rank wraps, and the core's error shows it as it was.
    fn peer(&self) -> PyResult<Option<usize>> {
        self.peer.map(|peer| Ok(peer.extract::<isize>()? as usize)).transpose()
    }

    fn tag(&self) -> PyResult<Option<u64>> {
        let read = |tag: &Bound<'_, PyAny>| {
            tag.extract().map_err(|_| invalid(format!("the tag is {tag:?}, but must be from 0 to 2**64 - 1")))
        };
        self.tag.map(read).transpose()
    }
}

pub fn read_counts(counts: Argument<'_, '_>) -> PyResult<Option<Vec<usize>>> {
    let read = |count: PyResult<Bound<'_, PyAny>>| {
        let count: isize = count?.extract()?;
        usize::try_from(count).map_err(|_| invalid(format!("a count is negative: {count}")))
    };
    counts.map(|counts| counts.try_iter()?.map(read).collect()).transpose()
}
