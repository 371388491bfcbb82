//! Orders the replays of graphs, with each other and with direct launches, by one event.
//!
//! A graph waits for the event before its first launch, and records it after its last. The driver resolves both
//! when the graph is launched, so replays run in the order in which the application has launched them.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{ptr, slice};

use oxccl_backend::Result;
use oxccl_backend::gpu::ReplayOrder;

use crate::call::{ChangeEdges, Context, Handle, check, open};
use crate::stream::Event;
use crate::sys::{self, CUresult, CUstreamCaptureStatus};
use crate::{Device, Stream};

/// `CU_EVENT_WAIT_EXTERNAL`: the wait is a node, and not an edge.
const WAIT_EXTERNAL: u32 = 1;

type Node = Handle<sys::CUgraphNode_st>;

pub struct EventOrder {
    /// It is left to any graph that outlives this.
    event: ManuallyDrop<Event>,
    context: Context,
    device: &'static Device,
    graphs: Vec<Graph>,
}

/// One capture's part in the order.
struct Graph {
    capture: u64,
    /// The graph shares it, and so does each of its executables until its last replay has ended.
    alive: Arc<()>,
    /// The one node that records the event, and those that it depends on. A node for each call would slow replays down.
    record: Node,
    last: Vec<Node>,
    /// The same point, for the capture's other streams.
    end: Option<Event>,
}

impl Graph {
    fn is_alive(&self) -> bool {
        Arc::strong_count(&self.alive) > 1
    }
}

impl EventOrder {
    pub fn new(device: &'static Device, context: Context) -> Result<Self> {
        Ok(Self { event: ManuallyDrop::new(Event::new(context)?), context, device, graphs: Vec::new() })
    }

    /// Makes the stream wait. Returns whether it is capturing a graph that had no part in the order.
    pub fn precede(&mut self, stream: &Stream) -> Result<bool> {
        let Some((capture, handle)) = capture_of(stream, None)? else {
            return stream.wait_for_event(&self.event, 0).map(|()| false);
        };
        if let Some(graph) = self.graphs.iter().rfind(|graph| graph.capture == capture) {
            return graph.end.iter().try_for_each(|end| stream.wait_for_event(end, 0)).map(|()| false);
        }
        stream.wait_for_event(&self.event, WAIT_EXTERNAL)?;
        let _entered = stream.context.enter()?;
        // SAFETY: the graph is being captured, and the event outlives it.
        let (alive, record) = unsafe {
            (share_with(handle)?, get!(cuGraphAddEventRecordNode(handle, ptr::null(), 0, self.event.0))?)
        };
        self.graphs.retain(Graph::is_alive);
        self.graphs.push(Graph { capture, alive, record: Handle(record), last: Vec::new(), end: None });
        Ok(true)
    }

    /// Records the event after what the stream has.
    pub fn append(&mut self, stream: &Stream) -> Result<()> {
        let mut last = Vec::new();
        let Some((capture, handle)) = capture_of(stream, Some(&mut last))? else {
            if stream.context.0 == self.context.0 {
                return stream.record_again(&self.event);
            }
            // Only a stream of its own context can record an event.
            let relay = Stream::in_context(self.device, self.context)?;
            relay.wait_for_event(&stream.record_event()?, 0)?;
            return relay.record_again(&self.event);
        };
        let graph = self.graphs.iter_mut().rfind(|graph| graph.capture == capture);
        let (graph, extras) = (graph.expect("the stream has followed the order"), open()?);
        let _entered = stream.context.enter()?;
        let change = |change: ChangeEdges, name, nodes: &[Node]| {
            // SAFETY: the nodes are of this graph, whose edges may change during its capture.
            nodes
                .iter()
                .try_for_each(|node| check(unsafe { change(handle, &node.0, &graph.record.0, 1) }, name))
        };
        change(extras.remove_edges, "cuGraphRemoveDependencies", &graph.last)?;
        change(extras.add_edges, "cuGraphAddDependencies", &last)?;
        (graph.last, graph.end) = (last, Some(stream.record_event()?));
        Ok(())
    }
}

impl ReplayOrder for EventOrder {
    fn has_graphs(&self) -> bool {
        self.graphs.iter().rev().any(Graph::is_alive)
    }

    fn is_pending(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.event.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(true),
            result => check(result, "cuEventQuery").map(|()| false),
        }
    }
}

impl Drop for EventOrder {
    fn drop(&mut self) {
        if !self.has_graphs() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.event) };
        }
    }
}

/// The id and the graph of the stream's capture, if it has one. `last` gets the nodes that its next will depend on.
fn capture_of(stream: &Stream, last: Option<&mut Vec<Node>>) -> Result<Option<(u64, sys::CUgraph)>> {
    let _current = stream.context.make_current()?;
    let (mut status, mut id, mut graph) =
        (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0, ptr::null_mut());
    let (mut nodes, mut count) = (ptr::null(), 0);
    // To ask for the nodes fails after an application's kernel whose edges carry data.
    let (to_nodes, to_count) =
        if last.is_some() { (&raw mut nodes, &raw mut count) } else { Default::default() };
    // SAFETY: the stream is alive, and its context is current.
    let result = unsafe {
        (open()?.capture_info)(stream.handle.0, &mut status, &mut id, &mut graph, to_nodes, to_count)
    };
    check(result, "cuStreamGetCaptureInfo")?;
    if let (Some(last), 1..) = (last, count) {
        // SAFETY: the array is valid until the next call on the stream.
        last.extend(unsafe { slice::from_raw_parts(nodes, count) }.iter().copied().map(Handle));
    }
    Ok((status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some((id, graph)))
}

/// # Safety
/// The graph is alive, and a context is current.
unsafe fn share_with(graph: sys::CUgraph) -> Result<Arc<()>> {
    unsafe extern "C" fn release(share: *mut c_void) {
        // SAFETY: the driver calls this once, with the pointer from below.
        drop(unsafe { Arc::from_raw(share.cast::<()>()) });
    }
    let alive = Arc::new(());
    let share = Arc::into_raw(Arc::clone(&alive)).cast_mut().cast();
    let unordered = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    // SAFETY: by this function's own condition. The object's one reference goes to the graph.
    unsafe {
        let object = get!(cuUserObjectCreate(share, Some(release), 1, unordered))?;
        call!(cuGraphRetainUserObject(graph, object, 1, moved)).map(|()| alive)
    }
}
