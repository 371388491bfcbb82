//! A blocking method for each [`Operation`], which says what each buffer holds.

use crate::{Buffer, BufferMut, Buffers, Communicator, Input, Op, Operation, Received, Result};

impl Communicator {
    /// Gives every rank the reduction of all ranks' inputs.
    ///
    /// ```
    /// # use oxccl::{Communicator, Op};
    /// # let comm = Communicator::from_env()?;
    /// let mut steps = [comm.rank() as u64];
    /// comm.all_reduce(&mut steps, Op::Max)?;
    /// assert_eq!(steps[0] as usize, comm.size() - 1);
    ///
    /// let (loss, mut mean) = ([0.25f32], [0.0f32]);
    /// comm.all_reduce((&loss, &mut mean), Op::Average)?;
    /// assert_eq!(mean, [0.25]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn all_reduce(&self, buffers: impl Buffers, op: Op) -> Result<()> {
        self.run(Operation::AllReduce { op }, buffers)
    }

    /// Gives `root` the reduction of all ranks' inputs.
    pub fn reduce(&self, buffers: impl Buffers, op: Op, root: usize) -> Result<()> {
        self.run(Operation::Reduce { op, root }, buffers)
    }

    /// Gives rank `i` the reduction of block `i` of all ranks' inputs.
    ///
    /// ```
    /// # use oxccl::{Communicator, Op};
    /// # let comm = Communicator::from_env()?;
    /// let (gradient, mut shard) = (vec![1i32; 2 * comm.size()], [0; 2]);
    /// comm.reduce_scatter((&gradient, &mut shard), Op::Sum)?;
    /// assert_eq!(shard, [comm.size() as i32; 2]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn reduce_scatter(&self, buffers: impl Buffers, op: Op) -> Result<()> {
        self.run(Operation::ReduceScatter { op }, buffers)
    }

    /// A reduce-scatter in which block `i` has `counts[i]` elements.
    pub fn reduce_scatter_v(&self, buffers: impl Buffers, op: Op, counts: &[usize]) -> Result<()> {
        self.run(Operation::ReduceScatterV { op, counts }, buffers)
    }

    /// Gives every rank all ranks' inputs, in rank order.
    ///
    /// ```
    /// # let comm = oxccl::Communicator::from_env()?;
    /// let mut ranks = vec![0; comm.size()];
    /// comm.all_gather((&[comm.rank() as u32], &mut ranks))?;
    /// assert!(ranks.into_iter().eq(0..comm.size() as u32));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn all_gather(&self, buffers: impl Buffers) -> Result<()> {
        self.run(Operation::AllGather, buffers)
    }

    /// An all-gather in which rank `i` gives `counts[i]` elements.
    pub fn all_gather_v(&self, buffers: impl Buffers, counts: &[usize]) -> Result<()> {
        self.run(Operation::AllGatherV { counts }, buffers)
    }

    /// Gives every rank the input of `root`.
    ///
    /// ```
    /// # let comm = oxccl::Communicator::from_env()?;
    /// let mut seed = [if comm.rank() == 0 { 42u64 } else { 0 }];
    /// comm.broadcast(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn broadcast(&self, buffers: impl Buffers, root: usize) -> Result<()> {
        self.run(Operation::Broadcast { root }, buffers)
    }

    /// Gives `root` all ranks' inputs, in rank order.
    pub fn gather(&self, buffers: impl Buffers, root: usize) -> Result<()> {
        self.run(Operation::Gather { root }, buffers)
    }

    /// A gather in which rank `i` gives `counts[i]` elements. Only the root needs `counts`.
    pub fn gather_v(&self, buffers: impl Buffers, root: usize, counts: &[usize]) -> Result<()> {
        self.run(Operation::GatherV { root, counts }, buffers)
    }

    /// Gives rank `i` block `i` of the input of `root`.
    pub fn scatter(&self, buffers: impl Buffers, root: usize) -> Result<()> {
        self.run(Operation::Scatter { root }, buffers)
    }

    /// A scatter in which rank `i` gets `counts[i]` elements. Only the root needs `counts`.
    pub fn scatter_v(&self, buffers: impl Buffers, root: usize, counts: &[usize]) -> Result<()> {
        self.run(Operation::ScatterV { root, counts }, buffers)
    }

    /// Gives rank `i` block `i` of all ranks' inputs, in rank order.
    pub fn all_to_all(&self, buffers: impl Buffers) -> Result<()> {
        self.run(Operation::AllToAll, buffers)
    }

    /// An all-to-all in which this rank sends `send_counts[i]` elements to rank `i`, and gets
    /// `recv_counts[i]` from it.
    pub fn all_to_all_v(
        &self,
        buffers: impl Buffers,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<()> {
        self.run(Operation::AllToAllV { send_counts, recv_counts }, buffers)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Operation::Barrier, ())
    }

    /// Sends `data` to rank `to`. It may wait for the receive, so ranks that send to each other should
    /// use a [`Batch`](crate::Batch).
    pub fn send(&self, data: impl Buffer, to: usize) -> Result<()> {
        self.run(Operation::Send { to }, Input(data))
    }

    /// Fills `data` with the next send from rank `from`, which has the same count and type.
    pub fn recv(&self, data: impl BufferMut, from: usize) -> Result<()> {
        self.run(Operation::Recv { from }, data)
    }

    /// Sends the bytes of `data`, which is host memory, to a [`recv_tagged`](Self::recv_tagged) of rank `to`. A long
    /// message waits until that rank receives something tagged from this one, or from any.
    pub fn send_tagged(&self, data: impl Buffer, to: usize, tag: u64) -> Result<()> {
        self.run(Operation::SendTagged { to, tag }, Input(data))
    }

    /// Receives the earliest message with `tag` from rank `from`, or with `None` from any rank, into the start of
    /// `data`.
    ///
    /// Only this call fails, and the communicator goes on, if the message is too long, if no rank that could send
    /// it is left, or if none comes within the [timeout](Self::timeout).
    ///
    /// ```
    /// let [first, second] = oxccl::Communicator::local(2)?.try_into().unwrap();
    /// first.send_tagged(b"early", 1, 7)?;
    /// first.send_tagged(b"late", 1, 8)?;
    /// let mut text = [0u8; 100];
    /// let received = second.recv_tagged(&mut text, None, 8)?;
    /// assert_eq!((received.from, &text[..received.bytes]), (0, &b"late"[..]));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn recv_tagged(&self, data: impl BufferMut, from: Option<usize>, tag: u64) -> Result<Received> {
        let received = self.run_with_status(Operation::RecvTagged { from, tag }, data)?;
        Ok(received.expect("a tagged receive that succeeds has a message"))
    }
}
