//! Each of PyTorch's collectives, as calls of the core. Nothing here communicates.

use oxccl::Communicator;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::options::Options;
use super::tensor::Access::{Read, Update, Write};
use super::tensor::Staging;
use crate::arguments::read_counts;
use crate::array::Array;
use crate::call::{Call, Kind};
use crate::error::invalid;

type Object<'py> = Bound<'py, PyAny>;

pub struct Planner<'py> {
    rank: usize,
    size: usize,
    pub options: Options<'py>,
    pub staging: Staging<'py>,
    /// All on one device.
    pub calls: Vec<Call>,
    /// The tensors that will hold the results.
    pub results: Vec<Object<'py>>,
}

impl<'py> Planner<'py> {
    pub fn new(options: Options<'py>, comm: &Communicator) -> Self {
        let (rank, size, staging) = (comm.rank(), comm.size(), Staging::default());
        Self { rank, size, options, staging, calls: Vec::new(), results: Vec::new() }
    }

    /// `name` is that of a method of `c10d::Backend`, and `operands` are its arguments before the options.
    pub fn plan(&mut self, name: &str, operands: &Bound<'py, PyTuple>) -> PyResult<()> {
        let (first, second) = (|| operands.get_item(0), || operands.get_item(1));
        match name {
            "allreduce" => self.all_reduce(only(&first()?)?),
            "allreduce_coalesced" => items(&first()?)?.into_iter().try_for_each(|each| self.all_reduce(each)),
            "reduce" => self.reduce(only(&first()?)?),
            "broadcast" => self.broadcast(only(&first()?)?),
            "allgather" => {
                let outputs = self.one_for_each_rank(&only(&first()?)?)?;
                self.all_gather(
                    outputs.into_iter().map(|output| vec![output]).collect(),
                    &[only(&second()?)?],
                )
            }
            "allgather_coalesced" => {
                let outputs =
                    self.one_for_each_rank(&first()?)?.iter().map(items).collect::<PyResult<_>>()?;
                self.all_gather(outputs, &items(&second()?)?)
            }
            "all_gather_single" => self.all_gather_single(first()?, &second()?),
            "all_gather_single_coalesced" => pairs(&first()?, &second()?)?
                .try_for_each(|(output, input)| self.all_gather_single(output, &input)),
            "reduce_scatter" => self.reduce_scatter(only(&first()?)?, &only(&second()?)?),
            "reduce_scatter_single" => self.reduce_scatter_single(first()?, &second()?),
            "reduce_scatter_single_coalesced" => pairs(&first()?, &second()?)?
                .try_for_each(|(output, input)| self.reduce_scatter_single(output, &input)),
            "gather" => self.gather(&first()?, &only(&second()?)?),
            "gather_single" => self.gather_single(first()?, &second()?),
            "scatter" => self.scatter(only(&first()?)?, &second()?),
            "alltoall" => self.all_to_all(&first()?, &second()?),
            "all_to_all_single" => {
                self.all_to_all_single(first()?, &second()?, &operands.get_item(2)?, &operands.get_item(3)?)
            }
            "barrier" => self.add(Kind::Barrier, None, None),
            _ => Err(invalid(format!("there is no collective named {name:?}"))),
        }
    }

    fn all_reduce(&mut self, tensor: Object<'py>) -> PyResult<()> {
        let array = self.staging.borrow(&tensor, Update)?;
        self.results.push(tensor);
        self.add(Kind::AllReduce { op: self.options.op(array.element)? }, Some(array), None)
    }

    fn reduce(&mut self, tensor: Object<'py>) -> PyResult<()> {
        let root = self.options.root()?;
        let array = self.staging.borrow(&tensor, if root == self.rank { Update } else { Read })?;
        self.results.push(tensor);
        self.add(Kind::Reduce { op: self.options.op(array.element)?, root }, Some(array), None)
    }

    fn broadcast(&mut self, tensor: Object<'py>) -> PyResult<()> {
        let root = self.options.root()?;
        let array = self.staging.borrow(&tensor, if root == self.rank { Read } else { Write })?;
        self.results.push(tensor);
        self.add(Kind::Broadcast { root }, Some(array), None)
    }

    /// `outputs` has, for each rank, a tensor for each of the `inputs`.
    fn all_gather(&mut self, outputs: Vec<Vec<Object<'py>>>, inputs: &[Object<'py>]) -> PyResult<()> {
        if inputs.is_empty() || outputs.iter().any(|block| block.len() != inputs.len()) {
            return Err(invalid(format!(
                "each rank's outputs must be as many as the {} inputs",
                inputs.len()
            )));
        }
        let counts =
            outputs.iter().map(|block| Ok(counts_of(block)?.iter().sum())).collect::<PyResult<_>>()?;
        let own = match inputs {
            [input] => self.staging.borrow(input, Read)?,
            _ => self.staging.copy(inputs, Read)?,
        };
        self.results = outputs.concat();
        let whole = self.staging.copy(&self.results, Write)?;
        self.add(Kind::AllGather { counts: unless_equal(counts) }, Some(own), Some(whole))
    }

    fn all_gather_single(&mut self, output: Object<'py>, input: &Object<'py>) -> PyResult<()> {
        let (mut own, whole) = (self.staging.borrow(input, Read)?, self.staging.borrow(&output, Write)?);
        if self.clashes(&own, &whole) {
            own = self.staging.copy(std::slice::from_ref(input), Read)?;
        }
        self.results.push(output);
        self.add(Kind::AllGather { counts: None }, Some(own), Some(whole))
    }

    fn reduce_scatter(&mut self, output: Object<'py>, inputs: &Object<'py>) -> PyResult<()> {
        let blocks = self.one_for_each_rank(inputs)?;
        let (whole, own) = (self.staging.copy(&blocks, Read)?, self.staging.borrow(&output, Write)?);
        let (op, counts) = (self.options.op(own.element)?, unless_equal(counts_of(&blocks)?));
        self.results.push(output);
        self.add(Kind::ReduceScatter { op, counts }, Some(whole), Some(own))
    }

    fn reduce_scatter_single(&mut self, output: Object<'py>, input: &Object<'py>) -> PyResult<()> {
        let (own, mut whole) = (self.staging.borrow(&output, Write)?, self.staging.borrow(input, Read)?);
        if self.clashes(&own, &whole) {
            whole = self.staging.copy(std::slice::from_ref(input), Read)?;
        }
        self.results.push(output);
        self.add(
            Kind::ReduceScatter { op: self.options.op(own.element)?, counts: None },
            Some(whole),
            Some(own),
        )
    }

    // In the rest a rank cannot tell whether all blocks are equal, so those with lists or splits always use counts.

    fn gather(&mut self, outputs: &Object<'py>, input: &Object<'py>) -> PyResult<()> {
        let (root, own, mut whole) = (self.options.root()?, self.staging.borrow(input, Read)?, None);
        if root == self.rank {
            self.results = self.one_for_each_rank(&only(outputs)?)?;
            whole = Some(self.staging.copy(&self.results, Write)?);
        }
        self.add(Kind::Gather { root, counts: Some(counts_of(&self.results)?) }, Some(own), whole)
    }

    fn gather_single(&mut self, output: Object<'py>, input: &Object<'py>) -> PyResult<()> {
        let (root, own, mut whole) = (self.options.root()?, self.staging.borrow(input, Read)?, None);
        if root == self.rank {
            whole = Some(self.staging.borrow(&output, Write)?);
            self.results.push(output);
        }
        self.add(Kind::Gather { root, counts: None }, Some(own), whole)
    }

    fn scatter(&mut self, output: Object<'py>, inputs: &Object<'py>) -> PyResult<()> {
        let (root, mut counts, mut whole) = (self.options.root()?, Vec::new(), None);
        if root == self.rank {
            let blocks = self.one_for_each_rank(&only(inputs)?)?;
            (counts, whole) = (counts_of(&blocks)?, Some(self.staging.copy(&blocks, Read)?));
        }
        let own = self.staging.borrow(&output, Write)?;
        self.results.push(output);
        self.add(Kind::Scatter { root, counts: Some(counts) }, whole, Some(own))
    }

    fn all_to_all(&mut self, outputs: &Object<'py>, inputs: &Object<'py>) -> PyResult<()> {
        let inputs = self.one_for_each_rank(inputs)?;
        self.results = self.one_for_each_rank(outputs)?;
        let counts = Some([counts_of(&inputs)?, counts_of(&self.results)?]);
        let (sent, received) = (self.staging.copy(&inputs, Read)?, self.staging.copy(&self.results, Write)?);
        self.add(Kind::AllToAll { counts }, Some(sent), Some(received))
    }

    fn all_to_all_single(
        &mut self,
        output: Object<'py>,
        input: &Object<'py>,
        output_rows: &Object<'py>,
        input_rows: &Object<'py>,
    ) -> PyResult<()> {
        let counts = Some([self.split(input, input_rows)?, self.split(&output, output_rows)?]);
        let (mut sent, received) = (self.staging.borrow(input, Read)?, self.staging.borrow(&output, Write)?);
        if overlap(&sent, &received) {
            sent = self.staging.copy(std::slice::from_ref(input), Read)?;
        }
        self.results.push(output);
        self.add(Kind::AllToAll { counts }, Some(sent), Some(received))
    }

    fn add(&mut self, kind: Kind, input: Option<Array>, output: Option<Array>) -> PyResult<()> {
        let arrays = [input, output];
        let earlier = self.calls.first().map(|call| call.device);
        let mut devices = earlier.into_iter().chain(arrays.iter().flatten().map(|array| array.device));
        if let Some(first) = devices.next()
            && let Some(other) = devices.find(|&device| device != first)
        {
            let [first, other] =
                [first, other].map(|gpu| gpu.map_or("cpu".into(), |index| format!("cuda:{index}")));
            return Err(invalid(format!("a call has tensors on both {first} and {other}")));
        }
        self.calls.push(Call::new(kind, arrays, self.rank)?);
        Ok(())
    }

    fn one_for_each_rank(&self, list: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        match items(list)? {
            tensors if tensors.len() == self.size => Ok(tensors),
            tensors => Err(invalid(format!(
                "the list has {} tensors, but the group has {} ranks",
                tensors.len(),
                self.size
            ))),
        }
    }

    /// Whether they overlap, other than as this rank's block and the whole do in place.
    fn clashes(&self, own: &Array, whole: &Array) -> bool {
        overlap(own, whole) && own.memory.addr() != whole.memory.addr() + self.rank * own.memory.len()
    }

    /// The elements for each rank. An empty list of `rows` divides the tensor equally.
    fn split(&self, tensor: &Object<'py>, rows: &Object<'py>) -> PyResult<Vec<usize>> {
        let shape: Vec<usize> = tensor.getattr(intern!(tensor.py(), "shape"))?.extract()?;
        let (length, row) = (shape.first().map_or(1, |&length| length), shape.iter().skip(1).product());
        let mut rows = read_counts(Some(rows))?.unwrap_or_default();
        if rows.is_empty() {
            if length % self.size != 0 {
                return Err(invalid(format!(
                    "all_to_all: {length} rows do not divide among {} ranks",
                    self.size
                )));
            }
            rows = vec![length / self.size; self.size];
        }
        rows.iter_mut().for_each(|count| *count = count.saturating_mul(row));
        Ok(rows)
    }
}

fn items<'py>(list: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    list.extract()
}

/// PyTorch wraps what a rank gives in a list, from the days when a process drove several GPUs.
fn only<'py>(list: &Object<'py>) -> PyResult<Object<'py>> {
    match list.len()? {
        1 => list.get_item(0),
        length => Err(invalid(format!("a rank gives one tensor, not {length}"))),
    }
}

fn pairs<'py>(
    outputs: &Object<'py>,
    inputs: &Object<'py>,
) -> PyResult<impl Iterator<Item = (Object<'py>, Object<'py>)> + use<'py>> {
    let (outputs, inputs) = (items(outputs)?, items(inputs)?);
    if outputs.len() != inputs.len() {
        return Err(invalid(format!("there are {} outputs for {} inputs", outputs.len(), inputs.len())));
    }
    Ok(outputs.into_iter().zip(inputs))
}

fn counts_of(tensors: &[Object<'_>]) -> PyResult<Vec<usize>> {
    tensors.iter().map(|tensor| tensor.call_method0(intern!(tensor.py(), "numel"))?.extract()).collect()
}

fn unless_equal(counts: Vec<usize>) -> Option<Vec<usize>> {
    counts.iter().any(|&count| count != counts[0]).then_some(counts)
}

fn overlap(a: &Array, b: &Array) -> bool {
    let (a, b) = (a.memory, b.memory);
    a.addr() < b.addr() + b.len() && b.addr() < a.addr() + a.len()
}
