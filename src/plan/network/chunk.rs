//! One rank's view of one chunk, for the algorithms that deal it out in [`Shares`].

use super::Script;
use super::shares::Shares;
use crate::plan::{Hosts, Operand, Task};

/// Each algorithm has a `layout` of the workspace, and writes its phases as methods for that type.
pub(super) struct Chunk<'a, Layout> {
    pub task: &'a Task,
    pub hosts: &'a Hosts,
    /// This rank's host, its index there, and all the ranks there.
    pub host: usize,
    pub index: usize,
    pub members: &'a [usize],
    pub shares: Shares<'a>,
    /// Of the chunk's workspace.
    pub start: Operand,
    pub layout: Layout,
}

impl<'a, Layout> Chunk<'a, Layout> {
    pub fn new(number: usize, hosts: &'a Hosts, layout: Layout, script: &Script<'a>) -> Self {
        let task = script.task;
        let (host, index) = hosts.place(task.rank);
        let shares = Shares::new(task, hosts, script.shape, number);
        Self {
            task,
            hosts,
            host,
            index,
            members: hosts.members(host),
            shares,
            start: script.scratch(0),
            layout,
        }
    }
}
